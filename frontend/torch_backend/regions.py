"""Cutting an FX graph into regions for warploom, with the rest left between them.

A view belongs to no region. PyTorch keeps it, which costs nothing and keeps its aliasing, and each region
that reads it makes it again from its base. So only whole new tensors cross a region's border.
"""

import operator
from collections.abc import Iterable
from dataclasses import dataclass

import sympy
import torch
from torch.fx import Graph, Node

from .table import RULES, Unsupported
from .translate import Translation, example, expression, is_tensor

_BOOKKEEPING = ("_assert", "sym_")  # Ops that touch no element.


@dataclass
class Region:
    nodes: list[Node]
    """In order, with the views that they read."""
    inputs: list[Node]
    outputs: list[Node]
    symbols: list[sympy.Basic]
    """Symbolic sizes that it needs, and that no input has as an extent."""


def _tensors(node: Node) -> list[torch.Tensor]:
    values = example(node) if isinstance(example(node), list | tuple) else [example(node)]
    return [value for value in values if isinstance(value, torch.Tensor)]


def _symbols(nodes: Iterable[Node]) -> set[sympy.Basic]:
    sizes = []
    for node in nodes:
        sizes += [example(node)] if isinstance(example(node), torch.SymInt | torch.SymFloat) else []
        sizes += [size for tensor in _tensors(node) for size in tensor.shape]
    return {symbol for size in sizes for symbol in expression(size).free_symbols}


def _sources(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if _tensors(source)]


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def symbol_nodes(graph: Graph) -> dict[sympy.Basic, Node]:
    """The graph's arguments that are symbolic sizes."""
    found = (node for node in graph.find_nodes(op="placeholder") if isinstance(example(node), torch.SymInt))
    return {expression(example(node)): node for node in found}


def _is_number(tensor: torch.Tensor) -> bool:
    """PyTorch lets a CPU tensor with no axes stand for a number, beside tensors that are anywhere."""
    return not tensor.ndim and tensor.device.type == "cpu"


def _is_for_the_host(node: Node, device: torch.device) -> bool:
    """Whether it only makes numbers from numbers, beside a graph that runs elsewhere."""
    tensors = [x for each in (node, *node.all_input_nodes) for x in _tensors(each)]
    return device.type != "cpu" and all(map(_is_number, tensors))


def _obstacle(node: Node, known: set[sympy.Basic], device: torch.device) -> str | None:
    """Why an op cannot be translated. The surest way to tell is to try."""
    if node.target not in RULES:
        return "warploom has no rule for it"
    operands = [x for source in node.all_input_nodes for x in _tensors(source) if not _is_number(x)]
    if any(tensor.device != device for tensor in (*_tensors(node), *operands)):
        return f"its tensors are not all on {device}"
    symbols = _symbols([node, *node.all_input_nodes])
    if not symbols <= known:
        return "a size depends on the elements of a tensor"
    try:
        trial = Translation(sorted(symbols, key=str), _sources(node))
        for step in (node, *(user for user in node.users if user.target is operator.getitem and user.users)):
            trial.add(step)
    except Unsupported as reason:
        return str(reason)
    return None


def device_of(graph: Graph) -> torch.device:
    """Where the regions run: on the first GPU that the graph uses, if it uses one."""
    devices = (tensor.device for node in graph.nodes for tensor in _tensors(node))
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def sort_out(graph: Graph, device: torch.device) -> tuple[set[Node], dict[Node, str]]:
    """The nodes that can be translated; and for each other op that computes on tensors, why not."""
    known, ours, reasons = set(symbol_nodes(graph)), set(), {}
    for node in graph.nodes:
        if node.op != "call_function" or not _tensors(node):
            if _sources(node) and node.op == "call_function" and not _is_bookkeeping(node):
                reasons[node] = "warploom has no rule for it"
        elif node.target is operator.getitem:
            ours |= {node} if node.args[0] in ours else set()
        elif reason := _obstacle(node, known, device):
            reasons |= {} if is_view(node) or _is_for_the_host(node, device) else {node: reason}
        else:
            ours.add(node)
    return ours, reasons


def _is_bookkeeping(node: Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "__name__", "").startswith(_BOOKKEEPING)


def stages(graph: Graph, ours: set[Node]) -> dict[Node, int]:
    """When each node runs, as early as it can: warploom's in odd stages, and PyTorch's in even ones."""
    found: dict[Node, int] = {}
    effects = 0  # Ops with side effects, and random ones, keep their order.
    for node in graph.nodes:
        sources = _sources(node) if node in ours else node.all_input_nodes
        earliest = max((found[source] for source in sources), default=0)
        if node in ours and is_view(node):
            found[node] = earliest
        elif node in ours:
            found[node] = earliest | 1
        elif node.op == "call_function" and node.is_impure():
            found[node] = effects = max(earliest + earliest % 2, effects)
        else:
            found[node] = earliest + earliest % 2
    return found


def region(members: list[Node], ours: set[Node], order: dict[Node, int]) -> Region:
    """The region of some nodes that are no views."""
    inside, inputs, waiting = set(members), set(), list(members)
    while waiting:
        for source in _sources(waiting.pop()):
            if source in ours and is_view(source) and source not in inside:
                inside.add(source)
                waiting.append(source)
            elif source not in inside:
                inputs.add(source)

    def escapes(node: Node) -> bool:
        return any(escapes(x) if x in ours and is_view(x) else x not in inside for x in node.users)

    extents = {expression(size) for node in inputs for size in example(node).shape}
    needed = _symbols([*inside, *(source for node in inside for source in node.all_input_nodes)])
    outputs = [node for node in members if is_tensor(node) and escapes(node)]
    nodes, arguments = (sorted(group, key=order.__getitem__) for group in (inside, inputs))
    # With no argument at all, a program could not tell which device to run on.
    symbols = sorted(needed - extents, key=str) or ([] if inputs else [sympy.Dummy()])
    return Region(nodes, arguments, outputs, symbols)
