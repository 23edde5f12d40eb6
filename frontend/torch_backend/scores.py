"""Keeps attention's scores out of memory in training, whatever masks and score functions a model writes.

*Scores* are the result of a batched matmul with a short K, and all that is computed from it elementwise, if
in the end they feed only matmuls with few columns. The forward graph saves just their row statistics.
Fusion then has each matmul of the backward graph compute them again, in registers.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ...passes.graph.fusion.rules import MAX_COLUMNS
from .editing import (
    CONVERSIONS,
    COPIES,
    RESHAPES,
    convert_before,
    insert_before,
    is_elementwise,
    reached,
    recompute,
    retrace,
)
from .symbols import example, expression, hint, is_tensor

aten = torch.ops.aten
_SCORE = "warploom_score"
_STATISTICS = (aten.amax.default, aten.sum.dim_IntList)
_FACTORIES = (aten.arange.start_step, aten.full.default, aten.scalar_tensor.default, aten.unsqueeze.default)


def _size(node: Node) -> Any:
    return expression(example(node).numel()) if is_tensor(node) else None


def _is_narrow(matmul: Node, operand: int) -> bool:
    """Whether it is a batched matmul of floats, one of whose operands has rows that fit in a tile."""
    if matmul.target is not aten.bmm.default or not example(matmul).is_floating_point():
        return False
    return hint(example(matmul.args[operand]).shape[2]) <= MAX_COLUMNS  # pyright: ignore[reportArgumentType]


def _is_row_statistic(node: Node) -> bool:
    if node.target not in _STATISTICS or len(node.args) < 3 or not node.args[2]:
        return False
    return node.args[1] in ([-1], [example(node).ndim - 1])


def _copied(node: Node, through: tuple[Any, ...] = COPIES) -> Node:
    """The node that this one is a copy of, in the same order. A conversion must give floats."""
    while node.target in through and _size(source := node.all_input_nodes[0]) == _size(node):
        if node.target in CONVERSIONS and not example(node).is_floating_point():
            break
        node = source
    return node


def _factors(node: Node) -> Counter[Hashable]:
    """The numbers and tensors whose product it is. A broadcast one comes with the shape that it takes."""
    node = _copied(node, (*COPIES, *RESHAPES))
    if node.target not in (aten.mul.Tensor, aten.mul.Scalar):
        return Counter([node])
    found, shape = Counter[Any](), tuple(map(expression, example(node).shape))
    for x in node.args:
        if isinstance(x, Node) and _size(x) == _size(node):
            found += _factors(x)
        else:
            found[(_copied(x), shape) if isinstance(x, Node) else x] += 1
    return found


def _sum_through_the_result(total: Node, outputs: Iterable[Node]) -> None:
    """Rewrite the row sum in softmax's gradient: `sum(p * (g @ v.T))` is `sum(g * (p @ v))`."""
    terms, statistic = total.all_input_nodes[0], example(total)
    for output in outputs:
        weights, values = output.args
        assert isinstance(weights, Node) and isinstance(values, Node)
        ours, theirs = _factors(terms), _factors(weights)
        if not theirs <= ours or (ours - theirs).total() != 1:
            continue
        (matmul,) = ours - theirs
        if not isinstance(matmul, Node) or matmul.target is not aten.bmm.default:
            continue
        gradient, turned = matmul.args
        assert isinstance(gradient, Node) and isinstance(turned, Node)
        is_turned = turned.target is aten.permute.default and turned.args[1] == [0, 2, 1]
        lengths = {expression(example(x).shape[-1]) for x in (terms, weights, matmul)}
        if is_turned and len(lengths) == 1 and _copied(turned.all_input_nodes[0]) is _copied(values):
            wide = (convert_before(total, x, statistic.dtype) for x in (gradient, output))
            rows = insert_before(
                total, total.target, insert_before(total, aten.mul.Tensor, *wide), [-1], True
            )
            shape = [
                size if isinstance(size, int) else insert_before(total, aten.sym_size.int, terms, axis)
                for axis, size in enumerate(statistic.shape)
            ]
            total.replace_all_uses_with(insert_before(total, aten.view.default, rows, shape))
            return


def _widen(scores: list[Node]) -> None:
    """Compute 16-bit scores in f32. Both graphs then agree on them, whichever roundings fusion might drop."""
    narrow = {x: example(x).dtype for x in scores if example(x).dtype in (torch.float16, torch.bfloat16)}
    for node in (node for node in scores if node in narrow):
        if node.target is aten._to_copy.default:
            node.update_kwarg("dtype", torch.float32)
        elif node.target in CONVERSIONS:
            node.update_arg(1, torch.float32)
        for source in node.all_input_nodes:
            if is_tensor(source) and example(source).dtype == narrow[node]:
                node.replace_input_with(source, recompute(convert_before(node, source, torch.float32)))
        retrace(node)
    for node, dtype in narrow.items():
        for user in [x for x in node.users if x not in narrow and x.target not in CONVERSIONS]:
            user.replace_input_with(node, recompute(convert_before(user, node, dtype)))


def _recompute_from(first: Node, late: set[Node], constant: set[Node]) -> None:
    """`late` nodes depend on the gradients that come in, and `constant` ones on no tensor at all."""
    size, graph = _size(first), first.graph

    def is_score(node: Node) -> bool:
        return is_elementwise(node) and _size(node) == size

    early = reached([first], lambda node: (x for x in node.users if is_score(x) and x not in late))
    readers = {x for node in early for x in node.users if x not in early and x not in late and is_tensor(x)}
    statistics = set(filter(_is_row_statistic, readers))
    outputs = [x for x in graph.nodes if x in readers - statistics]
    queries, keys, head = map(hint, (*example(first).shape[1:], example(first.all_input_nodes[0]).shape[2]))
    is_returned = not early.isdisjoint(graph.output_node().all_input_nodes)
    if is_returned or not outputs or not all(_is_narrow(x, 1) and x.args[1] not in early for x in outputs):
        return
    if not statistics and min(queries, keys) <= head:
        return
    for x in (
        first.all_input_nodes[0],
        *outputs,
    ):  # Fusion needs fixed head dimensions. PyTorch guards on them.
        int(example(x).shape[2])

    def connected() -> set[Node]:
        found = reached(early, lambda node: filter(is_score, node.users))
        return reached(
            found,
            lambda node: (
                x
                for x in (node.all_input_nodes if node.target is not aten.bmm.default else ())
                if x in late and (is_score(x) or (_is_narrow(x, 0) and _size(x) == size))
            ),
        )

    for total in [x for node in connected() for x in node.users if x in late and _is_row_statistic(x)]:
        if total.target is aten.sum.dim_IntList:
            _sum_through_the_result(total, outputs)
    scores = connected()
    masks = reached(early, lambda node: (x for x in node.all_input_nodes if x in constant))
    for node in (masks | scores) - late:
        recompute(node)
    for node in early:
        node.meta[_SCORE] = True
    for node in statistics:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    _widen([node for node in graph.nodes if node in scores])


def recompute_scores(joint: Graph) -> None:
    tangents = (x for x in joint.find_nodes(op="placeholder") if x.name.startswith("tangents"))
    late, constant = reached(tangents, lambda node: node.users), set[Node]()
    for node in joint.nodes:
        sources = filter(is_tensor, node.all_input_nodes)
        if (is_elementwise(node) or node.target in _FACTORIES) and constant.issuperset(sources):
            constant.add(node)
    for node in joint.find_nodes(op="call_function", target=aten.bmm.default):
        if node not in late and _is_narrow(node, 0):
            _recompute_from(node, late, constant)
    joint.eliminate_dead_code()


def _is_minus_infinity(node: Any) -> bool:
    node = _copied(node)
    return node.target is aten.scalar_tensor.default and node.args[0] == -torch.inf


def zero_masked_weights(backward: Graph) -> None:
    """Mask a recomputed softmax's weights as well as its scores, so that masked tiles can be skipped.

    That changes only a row with no key at all, whose output was NaN.
    """
    for weights in backward.find_nodes(op="call_function", target=aten.div.Tensor):
        masked = weights
        for op in (aten.exp.default, aten.sub.Tensor, aten.where.self):
            masked = _copied(masked.all_input_nodes[0]) if masked.all_input_nodes else masked
            if masked.target is not op or _SCORE not in masked.meta:
                break
        else:
            condition, *sides = masked.args
            sides = [0.0 if _is_minus_infinity(side) else weights for side in sides]
            if sides.count(weights) == 1:
                users, like = list(weights.users), example(weights)
                zero = insert_before(
                    weights, aten.scalar_tensor.default, 0, dtype=like.dtype, device=like.device
                )
                zeroed = insert_before(weights.next, aten.where.self, condition, *(x or zero for x in sides))
                for user in users:
                    user.replace_input_with(weights, zeroed)
