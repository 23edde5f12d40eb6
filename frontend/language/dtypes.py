"""The dtypes of the tile language, and type promotion.

Promotion follows NumPy, except that no result is f64 unless an operand is. Python's numbers are weakly typed,
which means that they take the dtype of the other operand. Their run-time counterparts, such as extents, loop
counters and scalar arguments, are weakly typed too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.dialects import builtin
from xdsl.dialects.builtin import IntegerType, Signedness
from xdsl.ir import Attribute

from ...dialects.tile import dtype_of
from .trace import UnlocatedError, current


class KernelDType:
    """An element type. Calling it converts a number or a tile to it."""

    def __init__(self, name: str, element: Attribute) -> None:
        self.name, self.element, self.ir_dtype = name, element, dtype_of(element)
        self.kind, self.itemsize = self.ir_dtype.kind, self.ir_dtype.bytes

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return self is _named(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __call__(self, value: Any) -> Any:
        return current().cast(value, self)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    def holds(self, number: int) -> bool:
        """Whether an integer dtype can represent this value."""
        count = 2 ** (8 * self.itemsize)
        return 0 <= number + (count // 2 if self.kind == "signed" else 0) < count


f64, f32 = KernelDType("f64", builtin.f64), KernelDType("f32", builtin.f32)
f16, bf16 = KernelDType("f16", builtin.f16), KernelDType("bf16", builtin.bf16)
f8e4m3, f8e5m2 = (
    KernelDType("f8e4m3", builtin.Float8E4M3FNType()),
    KernelDType("f8e5m2", builtin.Float8E5M2Type()),
)
i8, i16, i32, i64 = SIGNED = [KernelDType(f"i{bits}", IntegerType(bits)) for bits in (8, 16, 32, 64)]
u8, u16, u32, u64 = UNSIGNED = [
    KernelDType(f"u{bits}", IntegerType(bits, Signedness.UNSIGNED)) for bits in (8, 16, 32, 64)
]
boolean = KernelDType("bool", builtin.i1)
KERNEL_DTYPES = (f64, f32, f16, bf16, f8e4m3, f8e5m2, *SIGNED, *UNSIGNED, boolean)

_BY_ELEMENT = {builtin.IndexType(): i64} | {dtype.element: dtype for dtype in KERNEL_DTYPES}
_BY_NAME = {"float": f32, "int": i32} | {
    name: dtype for dtype in KERNEL_DTYPES for name in (dtype.name, dtype.ir_dtype.name, dtype.ir_dtype.numpy)
}


def _named(name: object) -> KernelDType | None:
    if isinstance(name, KernelDType):
        return name
    return _BY_NAME.get(name.__name__ if isinstance(name, type) else str(name).removeprefix("torch."))


def as_dtype(name: object) -> KernelDType:
    """Look up a dtype of warploom, NumPy or torch. Python's `float` and `int` mean 32 bits."""
    if (dtype := _named(name)) is None:
        raise UnlocatedError(
            f"{name!r} is not a dtype; use one of wl.{', wl.'.join(map(repr, KERNEL_DTYPES))}"
        )
    return dtype


def kernel_dtype_of(element: Attribute) -> KernelDType:
    return _BY_ELEMENT[element]


class ValueKind(NamedTuple):
    """The static type of a number or a tile: its dtype, its shape and whether it is weakly typed."""

    dtype: KernelDType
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


def _common(a: KernelDType, b: KernelDType) -> KernelDType:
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


def _beside(dtype: KernelDType, weak: ValueKind) -> KernelDType:
    """Promote a dtype with a weakly typed number. It is widened if a constant would not fit in it."""
    if dtype.is_float:
        return dtype
    if weak.dtype.is_float:
        return f32
    if weak.known is None:
        return dtype if dtype.itemsize >= i32.itemsize else i32
    if dtype.is_integer and dtype.holds(weak.known):
        return dtype
    return _common(dtype, next((wide for wide in (i32, i64) if wide.holds(weak.known)), u64))


def promote(kinds: Sequence[ValueKind], shape: tuple[int, ...]) -> ValueKind:
    """Return the promoted type of a result with this shape. Only scalars stay weakly typed."""
    dtype = boolean
    for kind in kinds:
        dtype = dtype if kind.weak else _common(dtype, kind.dtype)
    weak = [kind for kind in kinds if kind.weak]
    if weak and dtype is boolean and not shape:
        return ValueKind(f64 if any(kind.dtype.is_float for kind in weak) else i64, weak=True)
    for kind in weak:
        dtype = _beside(dtype, kind)
    return ValueKind(dtype, shape)


def accumulator_of(dtype: KernelDType) -> KernelDType:
    """The dtype in which reductions and matmuls accumulate. It has at least 32 bits."""
    return dtype if dtype.itemsize >= 4 else f32 if dtype.is_float else i32
