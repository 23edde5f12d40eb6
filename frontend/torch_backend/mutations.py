"""Input mutations. AOTAutograd ends a graph with a `copy_` of its new value into each input that changes."""

from collections.abc import Hashable

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTOutput
from torch.fx import Graph, Node

from .symbols import example, expression, tensors_of


def is_mutation(node: Node) -> bool:
    return node.target is torch.ops.aten.copy_.default and node.all_input_nodes[0].op == "placeholder"


def storages(*nodes: Node) -> set[Hashable]:
    """The memory that the nodes' tensors lay in when they were traced, which their views share."""
    tensors = (x for node in nodes for x in tensors_of(node) if x.layout == torch.strided)
    return {x.untyped_storage()._cdata for x in tensors}


def _layout(node: Node) -> list[object]:
    x = example(node)
    return [x.dtype, x.device, *map(expression, (*x.shape, *x.stride(), x.storage_offset()))]


def outputs_other_than(graph: Graph, role: type) -> list[Node]:
    """The graph's outputs, less those that AOTAutograd is known to have given this role."""
    end = graph.output_node()
    (outputs,), roles = end.args, end.meta.get("desc")
    if not isinstance(outputs, list | tuple) or roles is None or len(roles) != len(outputs):
        return end.all_input_nodes
    return [x for x, own in zip(outputs, roles) if isinstance(x, Node) and not isinstance(own, role)]


def mutate_early(graph: Graph) -> None:
    """Write each input once nothing reads its old value, and have later readers of the new one read it there.

    Then the write shares a region with the op that makes the value, and the value needs no array of its own.
    """
    # What PyTorch may keep for a backward pass must outlast the next mutation.
    nodes, saved = list(graph.nodes), storages(*outputs_other_than(graph, PlainAOTOutput))
    order, last_use = {node: k for k, node in enumerate(nodes)}, dict[Hashable, int]()
    for position, node in enumerate(nodes):
        if not is_mutation(node) or len(node.all_input_nodes) != 2:
            last_use |= dict.fromkeys(storages(node, *node.all_input_nodes), position)
            continue
        target, new = node.all_input_nodes
        earliest = max([order[new], *(last_use[x] for x in storages(target))])
        while nodes[earliest + 1].op == "placeholder":
            earliest += 1
        nodes[earliest].append(node)
        last_use |= dict.fromkeys(storages(new), position)
        if new.op == "call_function" and _layout(new) == _layout(target) and saved.isdisjoint(storages(new)):
            for user in [x for x in new.users if order[x] > earliest and not is_mutation(x)]:
                user.replace_input_with(new, node)
