"""Walks over a traced graph, and edits that keep each node's fake tensor and source line."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from .symbols import example, is_tensor

aten = torch.ops.aten
CONVERSIONS = aten._to_copy.default, torch.ops.prims.convert_element_type.default
COPIES = (*CONVERSIONS, aten.alias.default, aten.detach.default, aten.clone.default)
RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default)
_INHERITED = (
    "stack_trace",
    "nn_module_stack",
    "source_fn_stack",
    "original_aten",
    "partitioner_tag",
    "ac_graph_id",
    "custom",
)


def is_elementwise(node: Node) -> bool:
    moves = node.target in (*COPIES, *RESHAPES, aten.permute.default)
    return moves or torch.Tag.pointwise in getattr(node.target, "tags", ())


def reached(starts: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found = set(starts)
    waiting = list(found)
    while waiting:
        new = set(step(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def recompute(node: Node) -> Node:
    """Forbid the partitioner to save the node's value."""
    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    node.meta.setdefault("ac_graph_id", 0)
    return node


def retrace(node: Node) -> None:
    """Work the node's fake value out from its arguments'."""
    op: Any = node.target
    mode = next(example(other).fake_mode for other in node.graph.nodes if is_tensor(other))
    with mode, enable_python_dispatcher(), torch._C._DisableAutocast():
        node.meta["val"] = op(*map_arg(node.args, example), **map_arg(node.kwargs, example))  # pyright: ignore
    node.meta.pop("tensor_meta", None)


def insert_before(user: Node, op: Any, *arguments: Any, **keywords: Any) -> Node:
    with user.graph.inserting_before(user):
        node = user.graph.call_function(op, arguments, keywords)
    node.meta = {key: user.meta[key] for key in _INHERITED if key in user.meta}
    retrace(node)
    return node


def convert_before(user: Node, source: Node, dtype: torch.dtype) -> Node:
    if example(source).dtype == dtype:
        return source
    return insert_before(user, torch.ops.aten._to_copy.default, source, dtype=dtype)
