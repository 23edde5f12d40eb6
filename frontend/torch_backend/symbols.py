"""What PyTorch recorded about a node while tracing: its fake tensors, their layouts, and symbolic numbers."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._sympy.printers import PythonPrinter

from ...hardware.architectures import MAX_EXTENT

aten = torch.ops.aten
_LEAST_EXTENT = 16  # A matmul with fewer rows might not be given tensor cores.
_LEAST_POINTS = 4096  # Of all the symbols multiplied together. As many rows fill a GPU.

# These copy their first operand's whole storage, and keep its strides and its offset.
_KEEPING_LAYOUT = (
    aten.slice_scatter.default,
    aten.select_scatter.default,
    aten.diagonal_scatter.default,
    aten.as_strided_scatter.default,
    aten.copy.default,
)


def example(node: Node) -> Any:
    """What the node gives: a fake tensor, a symbolic number, or a sequence of those."""
    return node.meta.get("val")


def is_tensor(node: Node) -> bool:
    return isinstance(example(node), torch.Tensor)


def tensors_of(node: Node) -> list[torch.Tensor]:
    values = example(node) if isinstance(example(node), list | tuple) else [example(node)]
    return [value for value in values if isinstance(value, torch.Tensor)]


def expression(number: float | torch.SymInt | torch.SymFloat) -> Any:
    return sympy.sympify(number) if isinstance(number, int | float) else number.node.expr


def symbols_of(nodes: Iterable[Node]) -> set[sympy.Symbol]:
    """The symbols in these nodes' numbers and shapes."""
    numbers = []
    for node in nodes:
        numbers += [example(node)] if isinstance(example(node), torch.SymInt | torch.SymFloat) else []
        numbers += [size for tensor in tensors_of(node) for size in tensor.shape]
    return {symbol for number in numbers for symbol in expression(number).free_symbols}


def symbol_nodes(graph: Graph) -> dict[sympy.Symbol, Node]:
    """The graph's arguments that are symbolic integers."""
    found = (node for node in graph.find_nodes(op="placeholder") if isinstance(example(node), torch.SymInt))
    return {symbol: node for node in found if (symbol := expression(example(node))).is_Symbol}


def python_for(formulas: Any) -> str:
    """The Python expression for a formula, or for nested lists of formulas."""
    if isinstance(formulas, list):
        return f"[{', '.join(map(python_for, formulas))}]"
    return str(formulas.p) if isinstance(formulas, sympy.Integer) else PythonPrinter().doprint(formulas)


def formula_source(symbols: Sequence[sympy.Symbol], formulas: Any) -> str:
    """The source of a function from the symbols' values to those of the formulas."""
    return f"def sym_formula({', '.join(map(str, symbols))}): return {python_for(formulas)}"


def function_from(source: str) -> Callable[..., Any]:
    """The one function that `source` defines. It keeps that as its attribute `source`."""
    names = {"math": math, "torch": torch, "device": torch.device, "inf": math.inf, "nan": math.nan}
    exec(source, names | {"__name__": __name__}, defined := dict[str, Any]())
    (function,) = defined.values()
    function.source = source
    return function


def hint(number: int | torch.SymInt) -> int:
    """Its value in the call that was traced."""
    return number if isinstance(number, int) else number.node.hint or 0


def likely_sizes(sizes: Iterable[int | torch.SymInt]) -> dict[Any, int]:
    """The value to schedule for, of each of these sizes, or 0 if there is none.

    That is its value in the traced call, unless that call is small. A schedule for large sizes costs a small
    call only microseconds, but one for small sizes could cost a large call many times its due.
    """
    given = {expression(size): hint(size) for size in sizes}
    symbols = {x: max(value, _LEAST_EXTENT) for x, value in given.items() if x.is_Symbol and value}
    growth = max(_LEAST_POINTS / math.prod(symbols.values()), 1) ** (1 / max(len(symbols), 1))
    values = {x: sympy.Integer(round(value * growth)) for x, value in symbols.items()}
    found = {formula: formula.xreplace(values) for formula in given}
    return {formula: min(int(x), MAX_EXTENT) if x.is_Integer else 0 for formula, x in found.items()}


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes from the outermost to the contiguous one."""
    strides = list(map(hint, tensor.stride()))
    # Axes of extent 1 and broadcast ones have no place in memory, so they keep the one that they have.
    placed = [axis for axis, size in enumerate(tensor.shape) if expression(size) != 1 and strides[axis]]
    by_stride = iter(sorted(placed, key=lambda axis: -strides[axis]))
    return [next(by_stride) if axis in placed else axis for axis in range(tensor.ndim)]


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def fills_storage(tensor: torch.Tensor) -> bool:
    """Whether each element of the storage is exactly one of the tensor's. PyTorch then guards on that."""
    equal, count = [(tensor.storage_offset(), 0)], 1
    if any(expression(size) == 0 for size in tensor.shape):
        return expression(tensor.storage_offset()) == 0
    for axis in reversed(memory_order(tensor)):
        if expression(tensor.shape[axis]) != 1:
            equal.append((tensor.stride(axis), count))
            count = count * tensor.shape[axis]
    if hint(tensor.untyped_storage().nbytes()) != hint(count) * tensor.itemsize:
        return False
    return all(hint(a) == hint(b) for a, b in equal) and all(guard_or_false(a == b) for a, b in equal)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def direct_view(node: Node, bases: Set[Node]) -> tuple[Node, tuple[int, ...], tuple[int, ...], int] | None:
    """For a view of one of the `bases` with no symbolic size: the base, a shape, strides and an offset."""
    base = node
    while base not in bases and is_view(base):
        base = base.all_input_nodes[0]
    if base is node or base not in bases or not is_tensor(node) or symbols_of([node, base]):
        return None
    view, whole = example(node), example(base)
    numbers = *view.shape, *view.stride(), view.storage_offset(), *whole.stride()
    is_alike = view.dtype == whole.dtype and not (view.is_neg() or view.is_conj())
    is_inside = view.untyped_storage()._cdata == whole.untyped_storage()._cdata
    if is_alike and is_inside and {*map(type, numbers)} == {int} and fills_storage(whole):
        return base, tuple(view.shape), view.stride(), view.storage_offset()
    return None


def dense_origin(node: Node) -> Node | None:
    """The node whose offset this one inherits, if each tensor on the way fills its storage.

    What inherits an offset may have been traced without it.
    """
    while all(map(fills_storage, tensors_of(node))):
        if node.target not in _KEEPING_LAYOUT and not is_view(node):
            return node
        node = node.all_input_nodes[0]
    return None
