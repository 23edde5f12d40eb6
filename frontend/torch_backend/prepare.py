"""Tidying a graph before it is cut into regions."""

from collections.abc import Sequence, Set
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .mutations import is_mutation, mutate_early
from .symbols import example, expression, formula_source, function_from, is_view, symbol_nodes, symbols_of
from .table import RULES

aten = torch.ops.aten
_QUERIES = (aten.sym_size.int, aten.sym_numel.default, aten.sym_stride.int, aten.sym_storage_offset.default)
# The arguments that go into a loop nest's indexing maps, where only constants may multiply a loop.
_FIXED = ("stride", "padding", "dilation", "output_padding", "groups", "kernel_size")


def trace_offsets(inputs: Sequence[Any]) -> None:
    """Turn off the cache of fake tensors if an input starts within its storage.

    A scatter that is found in that cache loses the offset, so a custom op would write to the wrong elements.
    """
    dense = (x for x in inputs if isinstance(x, torch.Tensor) and x.layout == torch.strided)
    if any(x.storage_offset() for x in dense) and (mode := detect_fake_mode(inputs)):
        mode.cache_enabled = False


def _specialise(node: Node, known: Set[Any]) -> None:
    """PyTorch guards on each value that this reads, and compiles again for another."""

    def fixed(source: Node) -> Any:
        return int(example(source)) if symbols_of([source]) <= known else source

    op: Any = node.target
    for position, (argument, given) in enumerate(zip(op._schema.arguments, node.args)):
        if argument.name in _FIXED and op is not aten.empty_strided.default:
            node.update_arg(position, map_arg(given, fixed))


def _fix_taps(node: Node) -> None:
    """The gradients of a convolution are written differently for each size of window."""
    is_backward = node.target is aten.convolution_backward.default
    if is_backward or (node.target is aten.convolution.default and node.args[6]):
        weight: Any = node.args[2 if is_backward else 1]
        list(map(int, example(weight).shape[2:]))


def _fill_where_read(graph: Graph) -> None:
    """The partitioner shares equal constants. One region would then store zeros for the later ones."""
    for node in graph.find_nodes(op="call_function", target=aten.full.default):
        readers = sorted(user for user in node.users if user.op != "output")
        if all(user.target in RULES and not is_view(user) and not is_mutation(user) for user in readers):
            for user in readers:
                with graph.inserting_before(user):
                    user.replace_input_with(node, graph.node_copy(node))


def prepare(graph: Graph) -> None:
    """Fix windows' geometry, and remove what would have a tensor stored only to be asked for its size."""
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    known = symbol_nodes(graph)
    for node in graph.nodes:
        if node.target in RULES:
            _specialise(node, known.keys())
            _fix_taps(node)
    known = symbol_nodes(graph)
    for node in graph.nodes:
        if node.target in _QUERIES and example(node) is not None and symbols_of([node]) <= known.keys():
            symbols = list(symbols_of([node]))
            function = function_from(formula_source(symbols, expression(example(node))))
            with graph.inserting_before(node):
                formula = graph.call_function(function, tuple(known[symbol] for symbol in symbols))
            node.replace_all_uses_with(formula, propagate_meta=True)
    _fill_where_read(graph)
    graph.eliminate_dead_code()
    mutate_early(graph)
