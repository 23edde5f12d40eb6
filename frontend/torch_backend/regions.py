"""Cutting an FX graph into regions for warploom, with the rest left between them.

A view belongs to no region. PyTorch keeps it, which costs nothing and keeps its aliasing, and each region
that reads it makes it again from its base. So only whole new tensors cross a region's border.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .lifetimes import cuts
from .mutations import is_mutation, outputs_other_than, storages
from .random import is_random
from .report import reason_for
from .streams import stream_of
from .symbols import (
    dense_origin,
    example,
    expression,
    is_tensor,
    is_view,
    likely_sizes,
    symbol_nodes,
    symbols_of,
    tensors_of,
)
from .table import RULES
from .translate import Translation

aten = torch.ops.aten
_BOOKKEEPING = ("_assert", "sym_")  # Ops that touch no element.


@dataclass
class FxRegion:
    nodes: list[Node]
    """In order, with the views that they read."""
    inputs: list[Node]
    outputs: list[Node]
    symbols: list[sympy.Symbol]
    """All the symbolic integers that its shapes, strides and arguments are made of."""
    by_value: set[Node]
    """The inputs that a program takes as scalars: the floats that `dynamic=True` wraps in CPU tensors."""

    @property
    def written(self) -> dict[Node, Node]:
        """The inputs that it changes in place, each with the node that does so."""
        return {node.all_input_nodes[0]: node for node in self.nodes if is_mutation(node)}


def _sources(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if tensors_of(source)]


def computations(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if not is_view(node) and node.target is not operator.getitem]


def _is_bookkeeping(node: Node) -> bool:
    return node.target is operator.getitem or getattr(node.target, "__name__", "").startswith(_BOOKKEEPING)


def _is_barrier(node: Node) -> bool:
    """Whether it may have effects besides its results. Only PyTorch's own operators are known not to."""
    if is_mutation(node):  # It is ordered after the readers of what it overwrites.
        return False
    if node.target in RULES and node.target is not aten.copy_.default:
        return False
    if isinstance(op := node.target, OpOverload):
        return op.namespace not in ("aten", "prims") or op._schema.is_mutable or not op._schema.returns
    return isinstance(op, HigherOrderOperator)


def _is_number(tensor: torch.Tensor) -> bool:
    """PyTorch lets a CPU tensor with no axes stand for a number, beside tensors that are anywhere."""
    return not tensor.ndim and tensor.device.type == "cpu"


_printed = lru_cache(1024)(str)  # SymPy prints slowly.


def _signature(steps: Iterable[Node]) -> str:
    """What decides whether some ops can be translated: their arguments, and their tensors' metadata."""

    def numbers(values: Iterable[Any]) -> list[Any]:
        return [x if type(x) is int else _printed(expression(x)) for x in values]

    def described(node: Node) -> Any:
        layouts = [
            (x.dtype, numbers((*x.shape, *x.stride(), x.storage_offset())))
            if x.layout == torch.strided and not x.is_nested
            else node
            for x in tensors_of(node)
        ]
        return node.op == "placeholder" or node.target, layouts or example(node)

    return repr([(described(x), map_arg(x.args, described), map_arg(x.kwargs, described)) for x in steps])


class Partition:
    """Which nodes of a graph warploom runs, and when."""

    def __init__(self, graph: Graph, eager_random: bool = False, is_backward: bool = False) -> None:
        self.is_backward = is_backward
        self.graph, self.order = graph, {node: k for k, node in enumerate(graph.nodes)}
        tensors = [tensor for node in graph.nodes for tensor in tensors_of(node)]
        self.device = next((x.device for x in tensors if x.device.type == "cuda"), torch.device("cpu"))
        """Where the regions run: on the first GPU that the graph uses, if it uses one."""
        self.symbols = symbol_nodes(graph)
        self.extents = likely_sizes(size for x in tensors if not x.is_nested for size in x.shape)
        self.ours: set[Node] = set()
        self.reasons: dict[Node, str] = {}
        """For each other op that computes on tensors, why PyTorch runs it."""
        self._foreign: set[Hashable] = set()
        """The storages that hold what PyTorch makes, and those that it makes views of."""
        self._translatable: set[str] = set()
        """The signatures of the ops that have passed a trial, so that a model's other layers need none."""
        for node in graph.nodes:
            if node.op == "call_function":
                self._sort_out(node)
                self._foreign |= set() if node in self.ours or is_mutation(node) else storages(node)
        self._leave_random_ops(eager_random)
        self._leave_unusual_layouts()

    def reason_to_leave(self, node: Node) -> str | None:
        """Why PyTorch computes the node. None if there is nothing to compute, as for a view."""
        if node in self.reasons or not computations([node]):
            return self.reasons.get(node)
        if node in self.ours:
            return "internal error: no region gives its result"
        return "it only copies a tensor that no region makes" if is_mutation(node) else None

    def _leave_random_ops(self, always: bool) -> None:
        """If PyTorch runs one it runs them all, so they draw in their order and give eager's numbers."""
        drawing = list(filter(is_random, self.graph.nodes))
        if always or not self.ours.issuperset(drawing):
            for node in (node for node in drawing if node in self.ours):
                self.ours -= {node, *(x for x in node.users if x.target is operator.getitem)}
                self.reasons[node] = "PyTorch draws this graph's random numbers"

    def _sort_out(self, node: Node) -> None:
        if not tensors_of(node):
            if _sources(node) and not _is_bookkeeping(node):
                self.reasons[node] = "warploom has no rule for it"
        elif node.target is operator.getitem:
            self.ours |= {node} if node.args[0] in self.ours else set()
        elif is_mutation(node) and not self._foreign.isdisjoint(storages(*node.all_input_nodes)):
            pass  # A program would only copy, or would be given memory that it writes under a second name.
        elif reason := self._obstacle(node):
            is_kernel = getattr(node.target, "namespace", None) == "warploom" and node.target not in RULES
            self.reasons |= (
                {} if is_kernel or is_view(node) or self._is_for_the_host(node) else {node: reason}
            )
        else:
            self.ours.add(node)

    def _is_float(self, node: Node) -> bool:
        is_beside = is_tensor(node) and _is_number(x := example(node)) and x.device != self.device
        return is_beside and example(node).dtype in (torch.float32, torch.float64)

    def _is_for_the_host(self, node: Node) -> bool:
        """Whether it only makes numbers from numbers, beside a graph that runs elsewhere."""
        tensors = [x for each in (node, *node.all_input_nodes) for x in tensors_of(each)]
        return self.device.type != "cpu" and all(map(_is_number, tensors))

    def _obstacle(self, node: Node) -> str | None:
        """Why an op cannot be translated. The surest way to tell is to try."""
        if node.target not in RULES or (node.target is aten.copy_.default and not is_mutation(node)):
            return "warploom has no rule for it"
        operands = [x for source in node.all_input_nodes for x in tensors_of(source) if not _is_number(x)]
        if any(tensor.device != self.device for tensor in (*tensors_of(node), *operands)):
            return f"its tensors are not all on {self.device}"
        if node.kwargs.get("pin_memory"):
            return "its result is in pinned memory"
        if not symbols_of([node, *node.all_input_nodes]) <= self.symbols.keys():
            return "a size depends on the elements of a tensor"
        steps = node, *(x for x in node.users if x.target is operator.getitem and x.users)
        if (signature := _signature(steps)) in self._translatable:
            return None
        try:
            trial = Translation(_sources(node), self.extents, set(_sources(node)[: is_mutation(node)]))
            for step in steps:
                trial.add(step)
        except Exception as error:
            return reason_for(error)
        self._translatable.add(signature)
        return None

    def _leave_unusual_layouts(self) -> None:
        """A program's results are dense, so PyTorch makes any other tensor that it will look at."""
        # An input's new value is only copied into that input.
        seen = set(outputs_other_than(self.graph, InputMutationAOTOutput))
        for node in reversed(self.graph.nodes):
            if is_mutation(node):
                continue
            if node in self.ours and node in seen and not is_view(node):
                maker = node.all_input_nodes[0] if node.target is operator.getitem else node
                if not dense_origin(node):
                    self.ours -= {maker, *(x for x in maker.users if x.target is operator.getitem)}
                    self.reasons[maker] = (
                        "its result must keep strides or an offset that leave gaps in memory"
                    )
                    seen.update(maker.all_input_nodes[:1])  # The operand that it takes its layout from.
                    continue
            if node.op != "output" and (node not in self.ours or (node in seen and is_view(node))):
                seen.update(node.all_input_nodes)
        self.symbols = symbol_nodes(self.graph)  # A new guard may have made two symbols one.

    def stages(self) -> Iterator[tuple[list[Node], bool]]:
        """Groups of nodes in the order to run them, and whether each is a region.

        A node runs as early as it can: regions have the odd stages, and PyTorch the even ones. Nothing
        crosses a barrier or a change of stream, random ops and assertions keep their order, and an input is
        written after its readers. In a backward graph nothing crosses any op that PyTorch runs: what it
        computes again would otherwise run at the start, and be stored until it is needed.
        """
        when: dict[Node, int] = {}
        groups: dict[int, list[Node]] = defaultdict(list)
        last_use: dict[Hashable, int] = defaultdict(int)
        floor = latest = last_effect = 0
        stream, borders = None, set[Node]()
        if self.is_backward:
            borders = {*self.reasons, *filter(_is_barrier, self.graph.nodes)}
            borders |= cuts(self.graph, borders)
        for node in self.graph.nodes:
            sources = _sources(node) if node in self.ours else node.all_input_nodes
            when[node] = max((when[source] for source in sources), default=0)
            if is_mutation(node):
                when[node] = max(when[node], *(last_use[x] for x in storages(node)))
            is_formula = node.op == "call_function" and isinstance(
                example(node), torch.SymInt | torch.SymFloat
            )
            if node.op == "output" or (is_view(node) and node in self.ours):
                continue
            if is_formula and not _sources(node) and not isinstance(node.target, OpOverload):
                continue  # It is worked out if and when PyTorch needs it.
            computes = node.op == "call_function" and node.target is not operator.getitem and tensors_of(node)
            is_barrier = _is_barrier(node) or node in borders
            if (is_barrier and not _is_bookkeeping(node)) or (computes and stream_of(node) != stream):
                floor, stream = latest + latest % 2, stream_of(node) if computes else stream
            stage = when[node] if node.target is operator.getitem else max(when[node], floor)
            if node in self.ours:
                stage |= 1
            else:
                stage += stage % 2
                if node.op == "call_function" and node.is_impure():
                    stage = last_effect = max(stage, last_effect)
            when[node], latest = stage, max(latest, stage)
            groups[stage].append(node)
            last_use |= {x: max(last_use[x], stage) for x in storages(*node.all_input_nodes)}
        return ((groups[stage], stage % 2 == 1) for stage in sorted(groups))

    def region(self, members: list[Node]) -> FxRegion:
        """The region of some nodes that are no views."""
        inside, inputs, waiting = set(members), set(), list(members)
        while waiting:
            for source in _sources(waiting.pop()):
                if source in self.ours and is_view(source) and source not in inside:
                    inside.add(source)
                    waiting.append(source)
                elif source not in inside:
                    inputs.add(source)

        def escapes(node: Node) -> bool:
            readers = list(node.users)
            for reader in readers:
                if reader in self.ours and is_view(reader):
                    readers += reader.users
                elif reader not in inside:
                    return True
            return False

        outputs = [node for node in members if is_tensor(node) and not is_mutation(node) and escapes(node)]
        needed = symbols_of([*inside, *(source for node in inside for source in node.all_input_nodes)])
        strides = (expression(stride) for node in outputs for stride in example(node).stride())
        needed |= {symbol for stride in strides for symbol in stride.free_symbols} & self.symbols.keys()
        nodes, arguments = (sorted(group, key=self.order.__getitem__) for group in (inside, inputs))
        return FxRegion(
            nodes, arguments, outputs, sorted(needed, key=str), set(filter(self._is_float, inputs))
        )
