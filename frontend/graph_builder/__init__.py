"""Builds graph IR by calling a NumPy function on symbolic tensors.

A `SymbolicTensor` takes part in NumPy's own dispatch, so `np.exp(x)` and `x @ w` record linalg ops instead of
computing. The same function, called on arrays, is therefore its own reference.

| Module | Holds |
| --- | --- |
| `graph` | the function being built, and its loop nests |
| `tensor` | the symbolic tensor, and NumPy's dispatch |
| `scalars` | each ufunc on scalars |
| `arithmetic`, `shaping` | NumPy's functions |
| `convolutions` | convolutions and their gradients, for PyTorch and the kernel library |
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from ...dialects.verify import verify
from . import arithmetic, shaping  # noqa: F401 (they register NumPy's functions)
from .graph import GraphBuilder, refusals
from .tensor import SymbolicTensor, as_tensor, dtype_named


class TensorSpec(NamedTuple):
    """The shape and type of an argument of `trace`. An extent of None takes any size at run time."""

    shape: Sequence[int | None]
    dtype: Any


def trace(function: Callable[..., Any], *arguments: Any) -> ModuleOp:
    """The graph IR of a NumPy function, for `wl.compile`.

    Each argument is a `TensorSpec`, or an array to take the shape and type from. The function returns a
    tensor or a tuple of them. NumPy arrays that it uses become constants.
    """
    graph = GraphBuilder()
    with refusals(graph, "trace"):
        tensors = [_parameter(graph, argument) for argument in arguments]
    returned = function(*tensors)
    with refusals(graph, "trace"):
        if returned is None:
            raise ValueError("the function returned nothing; return a tensor or a tuple of them")
        results = returned if isinstance(returned, tuple | list) else [returned]
        name = getattr(function, "__name__", "")
        module = graph.finish(
            name if name.isidentifier() else "main", [as_tensor(graph, x).value for x in results]
        )
    verify(module)
    return module


def _parameter(graph: GraphBuilder, argument: Any) -> SymbolicTensor:
    if not (hasattr(argument, "shape") and hasattr(argument, "dtype")):
        raise TypeError(f"each argument must be an array or a wl.TensorSpec, not {type(argument).__name__}")
    shape, dtype = list(argument.shape), dtype_named(argument.dtype)
    if not all(extent is None or (isinstance(extent, int) and extent >= 0) for extent in shape):
        raise ValueError(f"each extent must be None or a whole number, but the shape is {tuple(shape)}")
    return SymbolicTensor(graph, *graph.parameter(shape, dtype), dtype)
