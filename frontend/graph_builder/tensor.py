"""Symbolic tensors and extents, and how NumPy's calls on them reach the functions that record them."""

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from xdsl.ir import SSAValue

from ...interpreter.elements import numpy_dtype
from ..language.dtypes import as_dtype
from .graph import GraphBuilder, Output, Size, element, refusals
from .scalars import cast

Recorder = TypeVar("Recorder", bound=Callable[..., Any])

# By the name of NumPy's function or the tensor's method. Each takes the graph, then the call's arguments.
RECORDERS: dict[str, Callable[..., Any]] = {}


def records(*names: str) -> Callable[[Recorder], Recorder]:
    def register(recorder: Recorder) -> Recorder:
        RECORDERS.update(dict.fromkeys(names, recorder))
        return recorder

    return register


def _record(graph: GraphBuilder, name: str, /, *arguments: Any, **keywords: Any) -> Any:
    with refusals(graph, name):
        if name not in RECORDERS:
            raise ValueError("it cannot be traced; write it with the functions that docs/graphs.md lists")
        try:
            return RECORDERS[name](graph, *arguments, **keywords)
        except TypeError:  # If the arguments are at fault, `bind` says so more plainly.
            inspect.signature(RECORDERS[name]).bind(graph, *arguments, **keywords)
            raise


def dtype_named(name: Any) -> np.dtype:
    return _checked(name) if isinstance(name, np.dtype) else _checked.__wrapped__(name)


@cache
def _checked(name: Any) -> np.dtype:
    dtype = as_dtype(np.dtype(name) if name in (int, float) else name).ir_dtype
    if dtype.kind == "unsigned":
        raise TypeError(f"graphs have no unsigned integers such as {dtype.numpy}; use a signed type")
    return numpy_dtype(dtype)


class _Symbolic(NDArrayOperatorsMixin):
    """Python's operators become ufuncs, and NumPy hands those and its functions back here."""

    graph: GraphBuilder

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method != "__call__":
            return _record(self.graph, f"{ufunc.__name__}.{method}")
        if ufunc is np.matmul:
            return _record(self.graph, "matmul", *inputs, **keywords)
        with refusals(self.graph, ufunc.__name__):
            if "out" in keywords:
                raise ValueError("tensors cannot change in place; write `x = x + y` for `x += y`")
            return RECORDERS["ufunc"](self.graph, ufunc, *inputs, **keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return _record(self.graph, function.__name__, *arguments, **keywords)

    def _has_no_value(self, *_: Any, **__: Any) -> NoReturn:
        with refusals(self.graph, repr(self)):
            raise ValueError("its value is known only at run time; to choose by it, use np.where")
        raise AssertionError

    __bool__ = __int__ = __float__ = __array__ = _has_no_value


class Extent(_Symbolic):
    """An axis's length, known only at run time. It works in shapes and slices, and as a Python integer."""

    def __init__(self, graph: GraphBuilder, value: SSAValue) -> None:
        self.graph, self.value = graph, value

    def __repr__(self) -> str:
        return "?"


def extent(graph: GraphBuilder, size: Size) -> int | Extent:
    return size if isinstance(size, int) else Extent(graph, size)


def size_of(given: Any) -> Size:
    return given.value if isinstance(given, Extent) else operator.index(given)


def product(graph: GraphBuilder, sizes: Sequence[Size]) -> Size:
    return reduce(lambda a, b: graph.size("mul", a, b), sizes, 1)


def _method(name: str, spread: bool = False) -> Callable[..., Any]:
    """With `spread`, a shape may be given as several arguments."""

    def method(self: "SymbolicTensor", *arguments: Any, **keywords: Any) -> Any:
        arguments = (arguments,) if spread and len(arguments) > 1 else arguments
        return _record(self.graph, name, self, *arguments, **keywords)

    return method


class SymbolicTensor(_Symbolic):
    def __init__(self, graph: GraphBuilder, value: SSAValue, sizes: Sequence[Size], dtype: np.dtype) -> None:
        self.graph, self.value, self.sizes, self.dtype = graph, value, tuple(sizes), dtype

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def shape(self) -> tuple[int | Extent, ...]:
        return tuple(extent(self.graph, size) for size in self.sizes)

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def size(self) -> int | Extent:
        return extent(self.graph, product(self.graph, self.sizes))

    def __len__(self) -> int:
        with refusals(self.graph, "len"):
            if not self.sizes or not isinstance(self.sizes[0], int):
                raise TypeError(f"{self} has no fixed length; use .shape")
        return self.sizes[0]

    def __iter__(self) -> Any:
        return (self[row] for row in range(len(self)))

    __getitem__, __setitem__ = _method("indexing"), _method("assigning to an element")
    T, mT = property(_method("transpose")), property(_method("matrix_transpose"))
    reshape, transpose = _method("reshape", spread=True), _method("transpose", spread=True)
    astype, clip, cumsum, squeeze, swapaxes = map(
        _method, ("astype", "clip", "cumsum", "squeeze", "swapaxes")
    )
    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin, any, all = map(_method, ("max", "min", "argmax", "argmin", "any", "all"))
    ravel = flatten = _method("ravel")


class Number(SymbolicTensor):
    """What operators make of extents, such as `n ** -0.5`. It is promoted as a Python number is."""


def as_tensor(graph: GraphBuilder, given: Any, dtype: np.dtype | None = None) -> SymbolicTensor:
    """A tensor as it is; an extent, a number or an array as a new tensor, of `dtype` if that is given."""
    if isinstance(given, _Symbolic) and given.graph is not graph:
        raise ValueError("this tensor belongs to another trace; pass it in as an argument")
    if isinstance(given, SymbolicTensor):
        return given
    if isinstance(given, Extent):
        dtype = dtype or np.dtype(np.int64)
        type, whole = element(dtype), element(np.dtype(np.int64))
        (value,) = graph.nest(
            [], [], [Output(dtype)], lambda b, _: [cast(b, cast(b, given.value, whole), type)]
        )
        return SymbolicTensor(graph, value, (), dtype)
    array = np.asarray(given, dtype)
    array = array.astype(dtype_named(array.dtype.name))
    return SymbolicTensor(graph, graph.array(array), array.shape, array.dtype)
