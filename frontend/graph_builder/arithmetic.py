"""NumPy's elementwise functions, reductions and products, with NumPy's rules for types and broadcasting."""

import string
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from xdsl.dialects.builtin import UnrealizedConversionCastOp, i64
from xdsl.ir import Block, Region, SSAValue
from xdsl.ir.affine import AffineExpr

from ...dialects.builder import Builder
from ...dialects.tile.functions import identity
from ...dialects.upstream import linalg, tm_tensor
from ...interpreter.elements import is_float
from ..language.dtypes import as_dtype
from .graph import Axes, GraphBuilder, Output, Size, element
from .scalars import UFUNCS, Scalar, cast, compare, op, select
from .tensor import (
    RECORDERS,
    Extent,
    Number,
    SymbolicTensor,
    as_tensor,
    dtype_named,
    extent,
    product,
    records,
    size_of,
)

BOOL, INT64, FLOAT32, FLOAT64 = map(np.dtype, (bool, np.int64, np.float32, np.float64))
_ON_EXTENTS: dict[str, Callable[..., Any]] = {
    "negative": lambda a: 0 - a,
    "remainder": lambda a, b: a - a // b * b,
}
_SIZE_FUNCTIONS = {"add": "add", "subtract": "sub", "multiply": "mul", "floor_divide": "floordiv"}
_OPERATORS = {*_ON_EXTENTS, *_SIZE_FUNCTIONS, "divide", "power", "absolute"}
_NUMBERS = (bool, int, float, Extent, Number)


def common_size(sizes: Sequence[Size], operands: Sequence[SymbolicTensor]) -> Size:
    """The extent that these broadcast to. Only a fixed 1 stretches: a `?` must match at run time."""
    fixed = {size for size in sizes if isinstance(size, int)} - {1}
    if len(fixed) > 1:
        raise ValueError(f"mismatched shapes: {' and '.join(map(repr, operands))}")
    return fixed.pop() if fixed else next((size for size in sizes if size != 1), 1)


def stretched(x: SymbolicTensor, loops: Sequence[int], sizes: Sequence[Size]) -> tuple[SSAValue, Axes]:
    """`x` indexed by these loops, but for its axes of extent 1 that are broadcast."""
    pairs = zip(loops, x.sizes)
    return x.value, [AffineExpr.constant(0) if size == 1 != sizes[loop] else loop for loop, size in pairs]


def pointwise(
    graph: GraphBuilder, operands: Sequence[Any], dtypes: Sequence[np.dtype], function: Scalar
) -> SymbolicTensor:
    """`function` of the operands, broadcast and converted to `dtypes`, whose last is the result's."""
    given = [
        x if isinstance(x, int | float) else as_tensor(graph, x, dtype) for x, dtype in zip(operands, dtypes)
    ]
    tensors = [x for x in given if isinstance(x, SymbolicTensor)]
    rank = max((x.ndim for x in tensors), default=0)
    sizes = [
        common_size([x.sizes[-back] for x in tensors if x.ndim >= back], tensors)
        for back in range(rank, 0, -1)
    ]

    def body(builder: Builder, *elements: SSAValue) -> list[SSAValue]:
        rest = iter(elements)
        scalars = [
            cast(builder, next(rest), element(dtype))
            if isinstance(x, SymbolicTensor)
            else builder.constant(np.array(x, dtype).item(), element(dtype))
            for x, dtype in zip(given, dtypes)
        ]
        return [function(builder, *scalars)]

    inputs = [stretched(x, range(rank - x.ndim, rank), sizes) for x in tensors]
    (value,) = graph.nest(sizes, inputs, [Output(dtypes[-1])], body)
    return SymbolicTensor(graph, value, sizes, dtypes[-1])


def common_dtype(operands: Sequence[Any]) -> np.dtype:
    """NumPy's promotion. Python's numbers, and extents, take the type of the floats that they meet."""
    numbers = [x for x in operands if type(x) in _NUMBERS]
    numbers = [
        x.dtype.type(0).item() if type(x) is Number else 0 if type(x) is Extent else x for x in numbers
    ]
    arrays = [x for x in operands if type(x) not in _NUMBERS]
    dtypes = [x.dtype if isinstance(x, SymbolicTensor) else np.asarray(x).dtype for x in arrays]
    return dtype_named(np.result_type(*dtypes, *([] if any(map(is_float, dtypes)) else numbers)))


def _scalar(name: str, dtype: np.dtype) -> Scalar:
    if (function := UFUNCS[as_dtype(dtype).kind].get(name)) is None:
        raise TypeError(
            f"it cannot be traced on {dtype}; write it with the functions that docs/graphs.md lists"
        )
    return function


@records("ufunc")
def _ufunc(
    graph: GraphBuilder, ufunc: np.ufunc, *operands: Any, dtype: Any = None
) -> SymbolicTensor | Extent | int:
    name = ufunc.__name__
    if all(isinstance(x, Extent | int) for x in operands):
        if name in _SIZE_FUNCTIONS:
            return extent(graph, graph.size(_SIZE_FUNCTIONS[name], *map(size_of, operands)))
        if name in _ON_EXTENTS:
            return _ON_EXTENTS[name](*operands)
    is_number = name in _OPERATORS and dtype is None and all(type(x) in _NUMBERS for x in operands)
    if name == "power" and type(operands[1]) is int and operands[1] == 2:
        ufunc, operands = np.square, operands[:1]
    common = common_dtype(operands) if dtype is None else dtype_named(dtype)
    dtypes = ufunc.resolve_dtypes((common,) * ufunc.nin + (None,) * ufunc.nout)
    result = pointwise(graph, operands, dtypes, _scalar(ufunc.__name__, dtypes[0]))
    return Number(graph, result.value, (), result.dtype) if is_number else result


@records("astype")
def astype(graph: GraphBuilder, x: SymbolicTensor, dtype: Any) -> SymbolicTensor:
    target = dtype_named(dtype)
    return (
        x
        if x.dtype == target and type(x) is not Number
        else pointwise(graph, [x], [target] * 2, lambda _, value: value)
    )


@records("where")
def where(graph: GraphBuilder, condition: Any, a: Any, b: Any) -> SymbolicTensor:
    return pointwise(graph, [condition, a, b], [BOOL, *[common_dtype([a, b])] * 3], select)


@records("clip")
def _clip(graph: GraphBuilder, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


def _accumulator(dtype: np.dtype) -> np.dtype:
    """Sums of narrow floats are kept in f32 and rounded once."""
    return FLOAT32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def _sum_dtype(x: SymbolicTensor, dtype: Any) -> np.dtype:
    return dtype_named(dtype) if dtype is not None else x.dtype if is_float(x.dtype) else INT64


def _bound_so_far(name: str, dtype: np.dtype) -> Output:
    """Where a running "minimum" or "maximum" starts."""
    return Output(dtype, identity(name[:3], as_dtype(dtype).ir_dtype))


def _axes(x: SymbolicTensor, axis: Any) -> Sequence[int]:
    return range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _fold(
    x: SymbolicTensor, axis: Any, keepdims: bool, outputs: Sequence[Output], body: Any
) -> SymbolicTensor:
    """The last output of a reduction along `axis`."""
    axes = _axes(x, axis)
    kept = [loop for loop in range(x.ndim) if loop not in axes]
    *_, value = x.graph.nest(x.sizes, [(x.value, range(x.ndim))], outputs, body, kept)
    result = SymbolicTensor(x.graph, value, [x.sizes[loop] for loop in kept], outputs[-1].dtype)
    return RECORDERS["expand_dims"](x.graph, result, tuple(axes)) if keepdims else result


def _reduce(x: SymbolicTensor, name: str, output: Output, axis: Any, keepdims: bool) -> SymbolicTensor:
    combine = _scalar(name, output.dtype)
    return _fold(x, axis, keepdims, [output], lambda b, new, old: [combine(b, old, cast(b, new, old.type))])


def _accumulate(
    name: str,
    graph: GraphBuilder,
    x: SymbolicTensor,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
) -> SymbolicTensor:
    result = _sum_dtype(x, dtype)
    total = _reduce(x, name, Output(_accumulator(result), int(name == "multiply")), axis, keepdims)
    return astype(graph, total, result)


def _bound(
    name: str, graph: GraphBuilder, x: SymbolicTensor, axis: Any = None, *, keepdims: bool = False
) -> SymbolicTensor:
    if any(x.sizes[number] == 0 for number in _axes(x, axis)):
        raise ValueError(f"an empty axis of {x} has no {name}")
    return _reduce(x, name, _bound_so_far(name, x.dtype), axis, keepdims)


def _truth(
    name: str, graph: GraphBuilder, x: SymbolicTensor, axis: Any = None, *, keepdims: bool = False
) -> SymbolicTensor:
    return _reduce(x, name, _bound_so_far(name, BOOL), axis, keepdims)


def _position(
    name: str, graph: GraphBuilder, x: SymbolicTensor, axis: int | None = None, *, keepdims: bool = False
) -> SymbolicTensor:
    """As in NumPy, the first of equals wins, and so does the first NaN."""
    if axis is None:
        found = _position(name, graph, RECORDERS["ravel"](graph, x), 0)
        return found.reshape([1] * x.ndim) if keepdims else found
    loop = normalize_axis_index(axis, x.ndim)

    def body(builder: Builder, new: SSAValue, best: SSAValue, position: SSAValue) -> list[SSAValue]:
        better = compare(builder, "gt" if name == "maximum" else "lt", new, best)
        if is_float(x.dtype):
            first_nan = op("arith.andi")(
                builder, compare(builder, "ne", new, new), compare(builder, "eq", best, best)
            )
            better = op("arith.ori")(builder, better, first_nan)
        here = cast(builder, builder.value(linalg.IndexOp(loop)), i64)
        return [_scalar(name, x.dtype)(builder, new, best), select(builder, better, here, position)]

    return _fold(x, axis, keepdims, [_bound_so_far(name, x.dtype), Output(INT64, 0)], body)


records("sum")(partial(_accumulate, "add"))
records("prod")(partial(_accumulate, "multiply"))
records("max", "amax")(partial(_bound, "maximum"))
records("min", "amin")(partial(_bound, "minimum"))
records("any")(partial(_truth, "maximum"))
records("all")(partial(_truth, "minimum"))
records("argmax")(partial(_position, "maximum"))
records("argmin")(partial(_position, "minimum"))


def _mean_dtype(x: SymbolicTensor, dtype: Any) -> np.dtype:
    return dtype_named(dtype) if dtype is not None else x.dtype if is_float(x.dtype) else FLOAT64


def _count(x: SymbolicTensor, axis: Any) -> int | Extent:
    return extent(x.graph, product(x.graph, [x.sizes[number] for number in _axes(x, axis)]))


@records("mean")
def _mean(
    graph: GraphBuilder, x: SymbolicTensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> SymbolicTensor:
    result = _mean_dtype(x, dtype)
    return astype(graph, x.sum(axis, _accumulator(result), keepdims=keepdims) / _count(x, axis), result)


@records("var")
def _variance(
    graph: GraphBuilder,
    x: SymbolicTensor,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: int = 0,
    keepdims: bool = False,
) -> SymbolicTensor:
    result = _mean_dtype(x, dtype)
    x = astype(graph, x, _accumulator(result))
    squares = (x - x.mean(axis, keepdims=True)) ** 2
    freedom = extent(graph, graph.size("max", size_of(_count(x, axis) - ddof), 0))
    return astype(graph, squares.sum(axis, keepdims=keepdims) / freedom, result)


@records("std")
def _deviation(graph: GraphBuilder, x: SymbolicTensor, *arguments: Any, **keywords: Any) -> Any:
    return np.sqrt(x.var(*arguments, **keywords))


def scanned(x: SymbolicTensor, axis: int, combine: str | Scalar) -> SymbolicTensor:
    """The running results along an axis of an associative function, or of the ufunc of that name."""
    graph, axis = x.graph, normalize_axis_index(axis, x.ndim)
    block = Block(arg_types=[element(x.dtype)] * 2)
    inside = graph.inside(block)
    combine = _scalar(combine, x.dtype) if isinstance(combine, str) else combine
    inside.insert(tm_tensor.YieldOp(combine(inside, *block.args)))
    outputs = [
        graph.filled(sizes, Output(x.dtype, 0)) for sizes in (x.sizes, x.sizes[:axis] + x.sizes[axis + 1 :])
    ]
    scan = graph.insert(tm_tensor.ScanOp([x.value], outputs, Region(block), axis, inclusive=True))
    return SymbolicTensor(graph, scan.results[0], x.sizes, x.dtype)


@records("cumsum")
def _cumsum(
    graph: GraphBuilder, x: SymbolicTensor, axis: int | None = None, dtype: Any = None
) -> SymbolicTensor:
    result = _sum_dtype(x, dtype)
    x = astype(graph, x.ravel() if axis is None else x, _accumulator(result))
    return astype(graph, scanned(x, axis or 0, "add"), result)


@records("einsum")
def _einsum(graph: GraphBuilder, formula: str, *operands: Any, dtype: Any = None) -> SymbolicTensor:
    """One loop nest, in the order written. With three operands or more, pair them yourself."""
    left, arrow, output = formula.replace(" ", "").partition("->")
    subscripts, tensors = left.split(","), [as_tensor(graph, x) for x in operands]
    letters = "".join(subscripts)
    if not arrow:
        output = "".join(sorted(letter for letter in letters if letters.count(letter) == 1))
    if [len(axes) for axes in subscripts] != [x.ndim for x in tensors] or not set(letters) <= set(
        string.ascii_letters
    ):
        raise ValueError(
            f"{formula!r} must have a letter for each axis of {' and '.join(map(repr, tensors))}"
        )
    if len(set(output)) != len(output) or not set(output) <= set(letters):
        raise ValueError(f"the output of {formula!r} may use each of the inputs' letters once")
    loops = list(dict.fromkeys(output + letters))
    named = [(letter, size) for axes, x in zip(subscripts, tensors) for letter, size in zip(axes, x.sizes)]
    sizes = [common_size([size for letter, size in named if letter == loop], tensors) for loop in loops]
    result = common_dtype(tensors) if dtype is None else dtype_named(dtype)
    wide = _accumulator(result)

    def body(builder: Builder, *elements: SSAValue) -> list[SSAValue]:
        *factors, old = (cast(builder, x, element(wide)) for x in elements)
        return [
            _scalar("add", wide)(builder, old, reduce(partial(_scalar("multiply", wide), builder), factors))
        ]

    inputs = [
        stretched(x, [loops.index(letter) for letter in axes], sizes) for axes, x in zip(subscripts, tensors)
    ]
    (value,) = graph.nest(sizes, inputs, [Output(wide, 0)], body, range(len(output)))
    return astype(graph, SymbolicTensor(graph, value, sizes[: len(output)], wide), result)


@records("matmul")
def _matmul(graph: GraphBuilder, a: Any, b: Any, *, dtype: Any = None) -> SymbolicTensor:
    a, b = as_tensor(graph, a), as_tensor(graph, b)
    if 0 in (a.ndim, b.ndim):
        raise ValueError(f"mismatched shapes: {a} and {b}; multiply by a scalar with *")
    k_sizes = a.sizes[-1], b.sizes[max(b.ndim - 2, 0)]
    if 1 in k_sizes and k_sizes[0] != k_sizes[1]:  # einsum would stretch it.
        raise ValueError(f"mismatched shapes: {a} and {b}")
    batch = string.ascii_uppercase[: max(a.ndim, b.ndim, 2) - 2]
    rows, columns = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    left, right = (batch[len(batch) - max(x.ndim - 2, 0) :] for x in (a, b))
    return _einsum(graph, f"{left}{rows}k,{right}k{columns}->{batch}{rows}{columns}", a, b, dtype=dtype)


def with_signedness(x: SymbolicTensor, dtype: np.dtype) -> SymbolicTensor:
    """The same bits as integers of another signedness. Only arguments and results may be unsigned."""

    def body(builder: Builder, value: SSAValue, _: SSAValue) -> list[SSAValue]:
        return [builder.value(UnrealizedConversionCastOp.get([value], [element(dtype)]))]

    (value,) = x.graph.nest(x.sizes, [(x.value, range(x.ndim))], [Output(dtype)], body)
    return SymbolicTensor(x.graph, value, x.sizes, dtype)
