"""Run-time values: tiles, and scalars as tiles with no axes.

Python numbers stay Python numbers until an operation combines one with a `Tile`. It then becomes a constant
in the IR, in the dtype that promotion chooses.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias, Union

import numpy as np
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from ...dialects import tile
from ...dialects.builder import INDEX, integer_of
from ...dialects.tile.functions import COMPARISONS, FLOATS, FUNCTIONS
from ...hardware.mma_dtypes import is_fp8
from . import rearranging, shapes
from .dtypes import (
    KernelDType,
    ValueKind,
    accumulator_of,
    as_dtype,
    boolean,
    f32,
    f64,
    i32,
    i64,
    kernel_dtype_of,
    promote,
    u32,
    u64,
)
from .shapes import Shape
from .trace import UnlocatedError, builder

Number: TypeAlias = Union["Tile", float]
Axes: TypeAlias = int | Sequence[int] | None

NARROWED = "narrowed"  # Marks a conversion until `check_narrowed_scalars` has seen it.
NEGATIVE_POWER = "an integer has a negative exponent; write the base as a float, as in 2.0 ** n"

_LARGEST = {"f32": 3.4028234663852886e38, "bf16": 3.38e38, "f16": 65504.0, "f8e4m3": 448.0, "f8e5m2": 57344.0}
_KEEPS_ANY_DTYPE = ("select", "min", "max", "and", "or", "xor", "not", *COMPARISONS)
_MAX_EXPANDED_POWER = 16  # Beyond this, repeated multiplication is less accurate than `pow`.


def _operator(function: str, reflected: bool = False) -> Callable[["Tile", Number], "Tile"]:
    return lambda self, other: apply(function, *((other, self) if reflected else (self, other)))


def _operators(function: str) -> tuple[Callable[["Tile", Number], "Tile"], ...]:
    return _operator(function), _operator(function, reflected=True)


class Tile:
    """An immutable array in registers, whose shape is known at compile time."""

    __array_ufunc__ = None  # This makes NumPy defer to the tile in `np.float32(2) * tile`.

    def __init__(self, value: SSAValue, weak: bool = False) -> None:
        self.value, self.weak = value, weak or value.type == INDEX

    def __repr__(self) -> str:
        return f"<{kind_of(self)}>"

    @property
    def shape(self) -> Shape:
        return tile.shape_of(self.value.type)

    @property
    def dtype(self) -> KernelDType:
        return kernel_dtype_of(tile.element_of(self.value.type))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise UnlocatedError("a scalar has no length, and cannot be unpacked or looped over")
        return self.shape[0]

    def __iter__(self) -> Any:
        return iter([self[row] for row in range(len(self))])

    def _not_known(self) -> NoReturn:
        raise UnlocatedError(
            f"Python needs this value when compiling, but it is {kind_of(self)} known only at run time; "
            "pass it as a wl.Const parameter, or use a function of wl"
        )

    __bool__ = __index__ = __float__ = _not_known
    __hash__ = _not_known  # pyright: ignore[reportAssignmentType]

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __mod__, __rmod__ = _operators("mod")
    __and__, __rand__ = _operators("and")
    __or__, __ror__ = _operators("or")
    __xor__, __rxor__ = _operators("xor")
    __lshift__, __rlshift__ = _operators("shl")
    __rshift__, __rrshift__ = _operators("shr")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # pyright: ignore[reportAssignmentType]
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))

    def __neg__(self) -> "Tile":
        return apply("neg", self)

    def __pos__(self) -> "Tile":
        return self

    def __abs__(self) -> "Tile":
        return apply("abs", self)

    def __invert__(self) -> "Tile":
        return apply("not", self)

    def __divmod__(self, other: Number) -> "tuple[Tile, Tile]":
        return self // other, self % other

    def __rdivmod__(self, other: Number) -> "tuple[Tile, Tile]":
        return other // self, other % self

    def __pow__(self, exponent: Number) -> "Tile":
        return power(self, exponent)

    def __rpow__(self, base: Number) -> "Tile":
        return power(base, self)

    def __matmul__(self, other: "Tile") -> "Tile":
        return matmul(self, other)

    def astype(self, dtype: Any) -> "Tile":
        """Convert each element.

        Conversions to floats round to nearest even, and those to integers truncate.
        """
        return cast(self, dtype)

    to = astype

    def bitcast(self, dtype: Any) -> "Tile":
        """Read the same bits as another dtype of the same size."""
        source, target = cast(self, self.dtype), as_dtype(dtype)
        if target.itemsize != self.dtype.itemsize or boolean in (target, self.dtype):
            raise UnlocatedError(
                f"cannot read the bits of {self.dtype} as {target}; use astype to convert values"
            )
        type = tile.with_element(source.value.type, target.element)
        return Tile(builder().value(tile.BitcastOp(source.value, type)))

    def item(self) -> "Tile":
        """Return the tile's only element as a scalar."""
        if self.size != 1:
            raise UnlocatedError(
                f"this needs one value, but has {kind_of(self)}; reduce it with .any(), .all() or .sum(), "
                "or choose for each element with wl.where"
            )
        return self.reshape(()) if self.shape else self

    def reshape(self, *shape: Any) -> "Tile":
        """Return the same elements, in row-major order, in a new shape. One extent may be -1."""
        extents = [shapes.fixed(extent, "a tile's extent") for extent in shapes.spread(shape)]
        if extents.count(-1) == 1 and (rest := -math.prod(extents)) > 0:
            extents[extents.index(-1)] = self.size // rest
        if math.prod(extents) != self.size:
            raise UnlocatedError(
                f"cannot reshape {self.shape} to {shapes.spread(shape)}; the sizes must agree"
            )
        source = convert(self, promote([kind_of(self)], tuple(extents)))
        return Tile(rearranging.reshape(source, shapes.tile_shape(extents)))

    def flatten(self) -> "Tile":
        return self.reshape(-1)

    def squeeze(self, axis: Axes = None) -> "Tile":
        """Drop the given axes of extent 1, or all of them."""
        axes = shapes.axis_numbers(axis, self.ndim)
        if axis is not None and any(self.shape[a] != 1 for a in axes):
            raise UnlocatedError(
                f"cannot squeeze axis {axis} of the shape {self.shape}; its extent must be 1"
            )
        return self.reshape([extent for a, extent in enumerate(self.shape) if a not in axes or extent != 1])

    def broadcast_to(self, *shape: Any) -> "Tile":
        target = shapes.tile_shape(shapes.spread(shape))
        if shapes.broadcast_shape([self.shape, target]) != target:
            raise UnlocatedError(f"cannot broadcast {self.shape} to {target}; only extents of 1 grow")
        return Tile(stretch(self, promote([kind_of(self)], target)))

    def transpose(self, *axes: Any) -> "Tile":
        """Axis i of the result is axis `axes[i]`. With no axes given, they are reversed."""
        order = shapes.permutation(shapes.spread(axes), self.ndim)
        return self if order == sorted(order) else Tile(builder().value(tile.TransposeOp(self.value, order)))

    permute = transpose

    def swapaxes(self, first: int, second: int) -> "Tile":
        return self.transpose(shapes.swapped(first, second, self.ndim))

    @property
    def T(self) -> "Tile":
        return self.transpose()

    def __getitem__(self, key: Any) -> "Tile":
        items = shapes.subscripts(key, self.ndim)
        source = self if self.shape else self.reshape([1] * len(items))
        return Tile(rearranging.subscript(source.value, items)) if self.shape else source

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise UnlocatedError("a tile is immutable; build a new one with wl.where or wl.concatenate")

    def _reduce(self, function: str, dtype: KernelDType, axis: Axes, keepdims: bool) -> "Tile":
        if not isinstance(keepdims, int | np.bool_ | None):  # NumPy has a dtype in that position.
            raise UnlocatedError(f"`keepdims` is {keepdims!r}; give True or False, and a dtype by keyword")
        axes = shapes.axis_numbers(axis, self.ndim)
        value = cast(self, dtype).value
        for number in axes:
            if self.shape[number] > 1:
                value = builder().value(tile.ReduceOp(function, value, number))
        return Tile(value) if keepdims else Tile(value).squeeze(axes)

    def sum(self, axis: Axes = None, keepdims: bool = False, dtype: Any = None) -> "Tile":
        """Sum along some axes, or all of them, in at least 32 bits unless `dtype` is given."""
        return self._reduce("add", as_dtype(dtype or accumulator_of(self.dtype)), axis, keepdims)

    def prod(self, axis: Axes = None, keepdims: bool = False) -> "Tile":
        return self._reduce("mul", accumulator_of(self.dtype), axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> "Tile":
        total = self.sum(axis, keepdims, f64 if self.dtype is f64 else f32)
        return total / (self.size // total.size)

    def max(self, axis: Axes = None, keepdims: bool = False) -> "Tile":
        """Return the maximum along some axes, or all of them. It is NaN if any element is."""
        return self._reduce("max", _computable(self.dtype), axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> "Tile":
        return self._reduce("min", _computable(self.dtype), axis, keepdims)

    def any(self, axis: Axes = None, keepdims: bool = False) -> "Tile":
        return self._reduce("or", boolean, axis, keepdims)

    def all(self, axis: Axes = None, keepdims: bool = False) -> "Tile":
        return self._reduce("and", boolean, axis, keepdims)

    def _position(self, best: "Tile", axis: int | None, keepdims: bool) -> "Tile":
        """Return the index at which `best` first occurs along an axis, or in row-major order."""
        axes = shapes.axis_numbers(axis, self.ndim)
        place: Any = 0
        for number in axes:
            place = place * self.shape[number] + iota(self.shape, number)
        found = (self == best) | (self != self) if self.dtype.is_float else self == best
        return apply("select", found, place, self.size).min(axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> "Tile":
        """Return the i32 index of the first largest element. NaN counts as largest."""
        return self._position(self.max(axis, keepdims=True), axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> "Tile":
        return self._position(self.min(axis, keepdims=True), axis, keepdims)

    def _scan(self, function: str, axis: int | None) -> "Tile":
        source = cast(self.flatten() if axis is None else self, accumulator_of(self.dtype))
        number = shapes.axis_number(axis or 0, source.ndim)
        return Tile(builder().value(tile.ScanOp(function, source.value, number)))

    def cumsum(self, axis: int | None = None) -> "Tile":
        """Return the running sums, in at least 32 bits. With no axis, the tile is flattened first."""
        return self._scan("add", axis)

    def cumprod(self, axis: int | None = None) -> "Tile":
        return self._scan("mul", axis)


def is_number(value: object) -> bool:
    return isinstance(value, Tile | int | float | np.generic)


def kind_of(value: Any) -> ValueKind:
    if isinstance(value, Tile):
        return ValueKind(value.dtype, value.shape, value.weak)
    if isinstance(value, np.generic):
        return ValueKind(as_dtype(value.dtype))
    if isinstance(value, bool):
        return ValueKind(boolean)
    if isinstance(value, int):
        if not (i64.holds(value) or u64.holds(value)):
            raise UnlocatedError(f"{value} does not fit in 64 bits; write it as a float")
        return ValueKind(i64, weak=True, known=value)
    if isinstance(value, float):
        return ValueKind(f64, weak=True)
    if refuse := getattr(value, "refuse_arithmetic", None):
        refuse()
    if hasattr(value, "__dlpack__"):
        raise UnlocatedError(
            "a kernel cannot compute with an array from outside; pass it as an argument and load it"
        )
    raise UnlocatedError(f"this needs a number or a tile, not {value!r}")


def _constant(number: Any, kind: ValueKind) -> SSAValue:
    number, dtype = number.item() if isinstance(number, np.generic) else number, kind.dtype
    if dtype is boolean:
        return builder().constant(bool(number), kind.element)
    if dtype.is_float:
        direct = abs(number) <= _LARGEST.get(dtype.name, math.inf)
        direct |= dtype.itemsize > 1 and not math.isfinite(number)
    else:
        direct = isinstance(number, int) or (math.isfinite(number) and dtype.holds(int(number)))
    if direct:
        return builder().constant(number, kind.element)
    return builder().convert(builder().constant(number, f64.element), kind.element)  # This saturates.


def convert(value: Number, kind: ValueKind) -> SSAValue:
    """Convert a value to the dtype of `kind`, keeping its shape."""
    kind_of(value)
    return builder().convert(value.value, kind.element) if isinstance(value, Tile) else _constant(value, kind)


def promoted(value: Number, kind: ValueKind) -> Number:
    """Convert a 64-bit scalar that promotion narrows, and mark the conversion. Leave other values alone."""
    narrows = kind.dtype.is_integer and kind.dtype.itemsize < i64.itemsize
    if not (narrows and isinstance(value, Tile) and value.value.type == INDEX):
        return value
    if isinstance(op := (narrow := convert(value, kind)).owner, tile.ConvertOp) and op.source is value.value:
        op.attributes[NARROWED] = UnitAttr()
    return Tile(narrow)


def operand(value: Number, kind: ValueKind) -> SSAValue:
    """Convert a value to the dtype of `kind`. A tile is also broadcast to its shape, and a scalar is not."""
    converted = convert(value, kind)
    if not (shape := tile.shape_of(converted.type)):
        return converted
    if shapes.broadcast_shape([shape, kind.shape]) != kind.shape:
        raise UnlocatedError(f"cannot broadcast {shape} to {kind.shape}; only extents of 1 grow")
    padded = rearranging.reshape(converted, (1,) * (len(kind.shape) - len(shape)) + shape)
    return builder().broadcast(padded, kind.shape)


def stretch(value: Number, kind: ValueKind) -> SSAValue:
    """Convert and broadcast a value, even a scalar, to exactly this kind."""
    return builder().broadcast(operand(value, kind), kind.shape)


def cast(value: Number, dtype: Any) -> Tile:
    return Tile(convert(value, ValueKind(as_dtype(dtype))))


def as_tile(value: Number) -> Tile:
    kind = kind_of(value)
    return value if isinstance(value, Tile) else Tile(convert(value, kind), kind.weak)


def as_index(value: Any, what: str) -> SSAValue:
    """An integer scalar, or a tile of one integer, as an `index`."""
    kind = kind_of(value)
    if not kind.dtype.is_integer or math.prod(kind.shape) != 1:
        remedy = "divide with //, or convert with int()" if kind.dtype.is_float else "give one integer"
        raise UnlocatedError(f"{what} must be an integer, not {kind}; {remedy}")
    return convert(value.item() if kind.shape else value, ValueKind(i64, weak=True))


def wrap(value: SSAValue, weak: bool = False) -> Any:
    """Wrap an SSA value as a `Tile`, or return a Python integer or bool if it has folded to a constant."""
    known = integer_of(value) if value.type in (INDEX, boolean.element) else None
    if known is None:
        return Tile(value, weak)
    return known if value.type == INDEX else bool(known)


def iota(shape: Shape, axis: int) -> Tile:
    return Tile(builder().value(tile.IotaOp(shape, axis)))


def _computable(dtype: KernelDType) -> KernelDType:
    """fp8 is only stored and multiplied in matmuls, so other operations on it are computed in f32."""
    return f32 if dtype.is_float and dtype.itemsize == 1 else dtype


def _may_exceed_i64(kind: ValueKind) -> bool:
    return kind.dtype is u64 or (kind.known is not None and not i64.holds(kind.known))


def _may_be_negative(kind: ValueKind) -> bool:
    return kind.dtype.kind == "signed" and (kind.known is None or kind.known < 0)


def _working_kind(function: str, kinds: Sequence[ValueKind], shape: Shape) -> ValueKind:
    kind = promote(kinds, shape)
    allowed = FLOATS if function == "div" else FUNCTIONS[function].kinds
    if allowed == FLOATS and not kind.dtype.is_float:
        return kind._replace(dtype=f64 if kind.weak else f32)
    if kind.dtype is boolean and function not in _KEEPS_ANY_DTYPE:
        return promote([ValueKind(i64, weak=True)], shape)
    if kind.dtype.kind not in allowed:
        raise UnlocatedError(f"`{function}` takes integers, not {kind.dtype}; convert with astype or bitcast")
    if function in COMPARISONS and kind.dtype is u32 and any(map(_may_be_negative, kinds)):
        return kind._replace(dtype=i64)
    return kind if function == "select" else kind._replace(dtype=_computable(kind.dtype))


def apply(function: str, *operands: Number) -> Any:
    """Apply a function of `tile.elementwise`, with promotion and broadcasting. `div` is Python's `/`."""
    kinds = [kind_of(value) for value in operands]
    if function in COMPARISONS and any(map(_may_exceed_i64, kinds)) and any(map(_may_be_negative, kinds)):
        side = int(_may_be_negative(kinds[1]))  # No dtype holds both, so a negative value decides by itself.
        answer = function in (("ne", "gt", "ge") if side else ("ne", "lt", "le"))
        unsigned = apply(function, *(cast(value, u64) for value in operands))
        return apply("select", apply("lt", operands[side], 0), answer, unsigned)
    shape = shapes.broadcast_shape([kind.shape for kind in kinds])
    conditions = int(function == "select")
    kind = _working_kind(function, kinds[conditions:], shape)
    targets = [ValueKind(boolean, shape)] * conditions + [kind] * (len(operands) - conditions)
    result = builder().apply(function, *map(operand, map(promoted, operands, targets), targets))
    return wrap(result, kind.weak and function not in COMPARISONS)


def matmul(a: Tile, b: Tile, tf32: bool = False) -> Tile:
    kinds = [kind_of(a), kind_of(b)]
    if isinstance(b, Tile) and all(is_fp8(tile.dtype_of(x.value.type)) for x in (a, b)):
        return Tile(rearranging.matmul(a.value, b.value, f32.element))
    dtype = promote(kinds, a.shape).dtype
    left, right = (convert(x, ValueKind(i32 if dtype is boolean else dtype)) for x in (a, b))
    return Tile(rearranging.matmul(left, right, accumulator_of(dtype).element, tf32=tf32 and dtype is f32))


def power(base: Number, exponent: Number) -> Tile:
    is_real = kind_of(base).dtype.is_float or kind_of(exponent).dtype.is_float
    if isinstance(exponent, int) and exponent > 0 and (exponent <= _MAX_EXPANDED_POWER or not is_real):
        if exponent == 1:
            return as_tile(base)
        half = power(base, exponent // 2)
        return half * half * base if exponent % 2 else half * half
    if is_real or (isinstance(exponent, int) and exponent < 0):
        return apply("pow", base, exponent)
    if isinstance(exponent, int):
        return as_tile(base) * 0 + 1
    if isinstance(base, int) and base == 2:
        if kind_of(exponent).dtype.kind == "signed" and (is_valid := exponent >= 0) is not True:
            builder().insert(tile.AssertOp(cast(is_valid, boolean).value, NEGATIVE_POWER))
        return apply("shl", 1, exponent)
    raise UnlocatedError("an integer's exponent must be known when compiling; convert the base to a float")
