"""The back end that `torch.compile` calls."""

import logging
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch.fx import Graph, GraphModule, Node

from ...errors import CompileError
from ..compile import compile, options_from
from ..program import Program
from .regions import Region, device_of, is_view, region, sort_out, stages, symbol_nodes
from .table import RULES
from .translate import Translation, example, expression, inverse, memory_order

_LOG = logging.getLogger("warploom")
# Beyond PyTorch's core set: its own definitions of these, in ops that have rules.
_DECOMPOSED = """
    _adaptive_avg_pool2d _log_softmax _native_batch_norm_legit _native_batch_norm_legit_no_training _softmax
    elu gelu hardtanh leaky_relu native_layer_norm addmv hypot linalg_vector_norm
"""


class Leftover(NamedTuple):
    """An op that PyTorch runs, why, and how often it occurs."""

    op: str
    reason: str
    occurrences: int


_LEFT: Counter[tuple[str, str]] = Counter()


def leftovers(clear: bool = False) -> list[Leftover]:
    """What has been left to PyTorch in the graphs compiled so far, or since the last call with `clear`."""
    found = [Leftover(op, reason, count) for (op, reason), count in _LEFT.most_common()]
    if clear:
        _LEFT.clear()
    return found


def _leave(op: object, reason: str) -> None:
    _LOG.info("%s is left to PyTorch: %s", op, reason)
    _LEFT[str(op), reason] += 1


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    extra = get_decompositions([getattr(torch.ops.aten, name) for name in _DECOMPOSED.split()])
    return {op: rule for op, rule in {**core_aten_decompositions(), **extra}.items() if op not in RULES}


def _boxed(module: GraphModule) -> Callable[..., Any]:
    """In AOTAutograd's calling convention: the arguments come as one list."""

    def call(arguments: list[Any]) -> Any:
        return module.forward(*arguments)

    call._boxed_call = True  # pyright: ignore[reportFunctionMemberAccess]
    return call


def backend(
    module: GraphModule, inputs: Sequence[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Compile a graph that TorchDynamo has captured. `options` are those of `wl.compile`."""
    chosen = dict(options or {})
    options_from(chosen)

    def forward(graph: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return _boxed(_compiled(graph, chosen))

    def backward(graph: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        _leave("the backward graph", "warploom compiles only inference")
        return _boxed(graph)

    return aot_autograd(fw_compiler=forward, bw_compiler=backward, decompositions=_decompositions())(
        module, inputs
    )


def _passable(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if not tensor.ndim and tensor.device != device:  # A number. Copying it over would wait for the GPU.
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
    # Weights that are mapped from a file can lie at any address, and a program takes only aligned ones.
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor.clone() if tensor.data_ptr() % tensor.itemsize else tensor


def _permuted(tensor: torch.Tensor, order: list[int] | None) -> torch.Tensor:
    return tensor if order is None else tensor.permute(order)


def _caller(program: Program, part: Region, device: torch.device) -> Callable[..., list[torch.Tensor]]:
    """A function of the region's symbols and inputs."""
    count = len(part.symbols)
    orders = [memory_order(example(node)) for node in part.inputs]
    inverses = [inverse(memory_order(example(node))) for node in part.outputs]
    orders, inverses = ([None if x == sorted(x) else x for x in group] for group in (orders, inverses))

    def warploom_region(*arguments: Any) -> list[torch.Tensor]:
        sizes = [torch.empty((size, 0), dtype=torch.bool, device=device) for size in arguments[:count]]
        tensors = (_permuted(_passable(x, device), order) for x, order in zip(arguments[count:], orders))
        results = program(*sizes, *tensors)
        results = results if isinstance(results, tuple) else (results,)
        return list(map(_permuted, results, inverses))

    return warploom_region


def _program(part: Region, options: dict[str, Any]) -> Program | None:
    translation = Translation(part.symbols, part.inputs)
    for node in part.nodes:
        translation.add(node)
    try:
        return compile(translation.finish(part.outputs), **options)
    except CompileError as refusal:
        for node in part.nodes:
            if not is_view(node) and node.target is not operator.getitem:
                _leave(node.target, f"its region was refused: {refusal}")
        return None


def _drop_bookkeeping(graph: Graph) -> None:
    """Remove what would have a region store a tensor only to be asked for its type or its size."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    symbols = symbol_nodes(graph)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
        node.replace_all_uses_with(symbols.get(expression(example(node)), node))
    graph.eliminate_dead_code()


def _compiled(module: GraphModule, options: dict[str, Any]) -> GraphModule:
    """The same computation, with each region replaced by a call of its program."""
    old, new = module.graph, Graph()
    _drop_bookkeeping(old)
    device = device_of(old)
    ours, reasons = sort_out(old, device)
    for node, reason in reasons.items():
        _leave(node.target, reason)
    when, order, symbols = stages(old, ours), {node: k for k, node in enumerate(old.nodes)}, symbol_nodes(old)
    copies: dict[Node, Node] = {}

    def copied(node: Node) -> Node:
        if node not in copies:
            copies[node] = new.node_copy(node, copied)
        return copies[node]

    for stage in range(max(when.values()) + 1):
        nodes = [
            x for x in old.nodes if when[x] == stage and x.op != "output" and not (x in ours and is_view(x))
        ]
        if stage % 2:
            part = region(nodes, ours, order)
            if part.outputs and (program := _program(part, options)):
                sizes = [copied(symbols[symbol]) if symbol in symbols else 0 for symbol in part.symbols]
                call = new.call_function(_caller(program, part, device), (*sizes, *map(copied, part.inputs)))
                copies |= {
                    x: new.call_function(operator.getitem, (call, k)) for k, x in enumerate(part.outputs)
                }
                continue
        for node in nodes:
            copied(node)
    copied(old.output_node())
    return GraphModule(module, new)
