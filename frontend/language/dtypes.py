"""Number formats as kernels name them, and the format in which two operands meet.

Promotion is NumPy's, except that nothing becomes f64 unless an operand is. Python's numbers are weak: they
take the format of what they meet. So are their run-time counterparts, such as extents and loop counters.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.dialects import builtin
from xdsl.dialects.builtin import IntegerType, Signedness
from xdsl.ir import Attribute

from ...dialects.tile import format_of
from .trace import Mistake


class DType:
    """A number format. Calling it converts a number or a tile."""

    def __init__(self, name: str, element: Attribute) -> None:
        self.name, self.element, self.format = name, element, format_of(element)
        self.kind, self.itemsize = self.format.kind, self.format.bytes

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return self is _named(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __call__(self, value: Any) -> Any:
        from .tiles import cast  # Tiles are built on this module.

        return cast(value, self)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    def holds(self, number: int) -> bool:
        """Whether an integer format has this value."""
        count = 2 ** (8 * self.itemsize)
        return 0 <= number + (count // 2 if self.kind == "signed" else 0) < count


f64, f32 = DType("f64", builtin.f64), DType("f32", builtin.f32)
f16, bf16 = DType("f16", builtin.f16), DType("bf16", builtin.bf16)
f8e4m3, f8e5m2 = DType("f8e4m3", builtin.Float8E4M3FNType()), DType("f8e5m2", builtin.Float8E5M2Type())
i8, i16, i32, i64 = SIGNED = [DType(f"i{bits}", IntegerType(bits)) for bits in (8, 16, 32, 64)]
u8, u16, u32, u64 = UNSIGNED = [
    DType(f"u{bits}", IntegerType(bits, Signedness.UNSIGNED)) for bits in (8, 16, 32, 64)
]
boolean = DType("bool", builtin.i1)
DTYPES = (f64, f32, f16, bf16, f8e4m3, f8e5m2, *SIGNED, *UNSIGNED, boolean)

_BY_ELEMENT = {builtin.IndexType(): i64} | {dtype.element: dtype for dtype in DTYPES}
_BY_NAME = {"float": f32, "int": i32} | {
    name: dtype for dtype in DTYPES for name in (dtype.name, dtype.format.name, dtype.format.numpy)
}


def _named(name: object) -> DType | None:
    if isinstance(name, DType):
        return name
    return _BY_NAME.get(name.__name__ if isinstance(name, type) else str(name).removeprefix("torch."))


def as_dtype(name: object) -> DType:
    """Ours, NumPy's or torch's name for a format. Python's `float` and `int` mean 32 bits."""
    if (dtype := _named(name)) is None:
        raise Mistake(f"{name!r} is not a number format; use one of wl.{', wl.'.join(map(repr, DTYPES))}")
    return dtype


def dtype_of(element: Attribute) -> DType:
    return _BY_ELEMENT[element]


class Kind(NamedTuple):
    """All that is known of a number or a tile before it is computed."""

    dtype: DType
    shape: tuple[int, ...] = ()
    weak: bool = False
    known: int | None = None
    """The value of a Python integer."""

    @property
    def element(self) -> Attribute:
        return builtin.IndexType() if self.weak and self.dtype is i64 else self.dtype.element

    def __str__(self) -> str:
        if self.shape:
            return f"a tile of {self.dtype} in the shape {self.shape}"
        return f"a scalar {self.dtype}"


def _common(a: DType, b: DType) -> DType:
    if a is b or b is boolean:
        return a
    if a is boolean:
        return b
    if a.is_float != b.is_float:
        real, whole = (a, b) if a.is_float else (b, a)
        return real if real.itemsize > whole.itemsize or real is f64 else f32
    if a.kind == b.kind:
        return f32 if a.itemsize == b.itemsize else max(a, b, key=lambda dtype: dtype.itemsize)
    signed, unsigned = (a, b) if a.kind == "signed" else (b, a)
    size = max(signed.itemsize, 2 * unsigned.itemsize)
    return next((dtype for dtype in SIGNED if dtype.itemsize == size), i64)


def _beside(dtype: DType, weak: Kind) -> DType:
    """What a format becomes beside a weak number. It widens rather than cut a value short."""
    if dtype.is_float:
        return dtype
    if weak.dtype.is_float:
        return f32
    if weak.known is None:
        return dtype if dtype.itemsize >= i32.itemsize else i32
    if dtype.is_integer and dtype.holds(weak.known):
        return dtype
    return _common(dtype, next((wide for wide in (i32, i64) if wide.holds(weak.known)), u64))


def promote(kinds: Sequence[Kind], shape: tuple[int, ...]) -> Kind:
    """The kind of a result of this shape. Only scalars stay weak."""
    dtype = boolean
    for kind in kinds:
        dtype = dtype if kind.weak else _common(dtype, kind.dtype)
    weak = [kind for kind in kinds if kind.weak]
    if weak and dtype is boolean and not shape:
        return Kind(f64 if any(kind.dtype.is_float for kind in weak) else i64, weak=True)
    for kind in weak:
        dtype = _beside(dtype, kind)
    return Kind(dtype, shape)


def accumulator_of(dtype: DType) -> DType:
    """The format in which sums and products of many elements are kept: one of at least 32 bits."""
    return dtype if dtype.itemsize >= 4 else f32 if dtype.is_float else i32
