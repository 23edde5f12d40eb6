"""Walking and rewriting formulas.

A reduction calls its axes r0, r1, ...: the first names that are not free in it. So two reductions that mean
the same are one node, and those that could share a loop already share its axis.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from itertools import count
from typing import TypeVar

from .build import all_of, apply, bitcast, check, convert, negation, neutral, read
from .integers import recombine
from .memo import remembered
from .nodes import (
    INT,
    TRUE,
    ZERO,
    Apply,
    Axis,
    Check,
    Node,
    Read,
    Reduce,
    Repeat,
    Sum,
    Tensor,
    axes_among,
    product,
    total,
)

NodeT = TypeVar("NodeT", bound=Node)


def walk(roots: Iterable[Node], enter: Callable[[Node], object] = lambda _: True) -> Iterator[Node]:
    """Each node once, operands first. It leaves out those that `enter` rejects, and what only they use."""
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(list(roots)))]
    while stack:
        user, operands = stack[-1]
        for node in operands:
            if node not in seen and enter(node):
                seen.add(node)
                if node.operands and type(node) is not Axis:
                    stack.append((node, iter(node.operands)))
                    break
                yield node
        else:
            stack.pop()
            if user:
                yield user


def nodes_of(roots: Iterable[Node]) -> Sequence[Node]:
    """All that `walk` gives."""
    return _nodes_of(*roots)


@remembered
def _nodes_of(*roots: Node) -> Sequence[Node]:
    return tuple(walk(roots))


def find(kind: type[NodeT], roots: Iterable[Node]) -> list[NodeT]:
    """The nodes of one class in some formulas, operands first."""
    return list(_found(kind, *roots))


@remembered
def _found(kind: type[NodeT], *roots: Node) -> list[NodeT]:
    name = kind.__name__
    if not any([name in root.kinds for root in roots]):
        return []
    return [x for x in walk(roots, lambda node: name in node.kinds) if isinstance(x, kind)]


def reads_of(tensor: Tensor, roots: Iterable[Node]) -> list[Read]:
    nodes = walk(roots, lambda node: tensor in node.tensors)
    return [node for node in nodes if type(node) is Read and node.detail is tensor]


def rebuild(node: Node, operands: Sequence[Node]) -> Node:
    """The same kind of node over other operands, simplified."""
    if tuple(operands) == node.operands:
        return node
    if (kind := type(node)) is Apply:
        if (function := node.detail) in ("convert", "bitcast"):
            return (convert if function == "convert" else bitcast)(operands[0], node.dtype)
        return apply(function, *operands)
    if kind is Read:
        return read(node.detail, operands[1:], operands[0])
    if isinstance(node, Sum):
        return _rebuilt_sum(node, *operands)
    if kind is Check:
        return check(operands[0], operands[1], node.detail)
    if isinstance(node, Reduce):
        return reduce(node.combiner, operands[:-1], operands[-1])
    return kind(node.dtype, node.detail, *operands)


@remembered
def _rebuilt_sum(node: Sum, *operands: Node) -> Node:
    return recombine(total([product(atoms) * factor for atoms, factor in node.terms_over(operands)]))


def transform(
    roots: Sequence[Node], rule: Callable[[Node], Node], enter: Callable[[Node], object] = lambda _: True
) -> list[Node]:
    """Apply a rule from the leaves up. It must leave each node's free axes as they are, or drop some."""
    return transform_pairs(roots, lambda _, node: rule(node), enter)


def transform_pairs(
    roots: Sequence[Node],
    rule: Callable[[Node, Node], Node],
    enter: Callable[[Node], object] = lambda _: True,
) -> list[Node]:
    """The same for a rule that is given each node as it was, and as it is with its new operands."""
    new: dict[Node, Node] = {}
    for node in walk(roots, enter):
        new[node] = rule(node, rebuild(node, [new.get(operand, operand) for operand in node.operands]))
    return [new.get(root, root) for root in roots]


def replace(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Put other nodes in place of some, from the roots down."""
    new = dict(replacements)
    for node in walk(roots, lambda node: node not in replacements):
        new[node] = rebuild(node, [new.get(operand, operand) for operand in node.operands])
    return [new.get(root, root) for root in roots]


def substitute(roots: Sequence[Node], values: Mapping[Axis, Node]) -> list[Node]:
    """Give values to free axes, all at once."""
    new: dict[Node, Node] = {axis: value for axis, value in values.items() if value is not axis}
    changed = frozenset(new)
    return [x if x.axes.isdisjoint(changed) else new.get(x) or _substituted(x, changed, new) for x in roots]


def _substituted(node: Node, changed: Set[Node], new: dict[Node, Node]) -> Node:
    """This is not a closure, since a recursive one would keep `new` alive until a garbage collection."""
    if type(node) is Reduce:
        result = _substituted_reduction(node, *[new.get(axis, axis) for axis in node.axes])
    else:
        operands = []
        for x in node.operands:
            operands.append(x if x.axes.isdisjoint(changed) else new.get(x) or _substituted(x, changed, new))
        result = rebuild(node, operands)
    new[node] = result
    return result


@remembered
def _substituted_reduction(node: Reduce, *values: Node) -> Node:
    """There is a value for each of its free axes."""
    bound = _named(node.bound, (axis for value in values for axis in value.axes))
    (body,) = substitute([node.body], dict(zip((*node.axes, *node.bound), (*values, *bound))))
    return reduce(node.combiner, bound, body)


def _named(bound: Sequence[Axis], free: Iterable[Axis]) -> tuple[Axis, ...]:
    taken = {axis.name for axis in free}
    names = (name for number in count() if (name := f"r{number}") not in taken)
    return tuple(Axis(INT, name, axis.extent) for axis, name in zip(bound, names))


def reduce(combiner: str, over: Sequence[Node], body: Node) -> Node:
    bound = axes_among(over)
    if any(axis.extent is ZERO for axis in bound):
        return neutral(combiner, body.dtype)
    if not bound:
        return body
    return _reduction(combiner, bound, body)


@remembered
def _reduction(combiner: str, bound: tuple[Axis, ...], body: Node) -> Node:
    named = _named(bound, body.axes - set(bound))
    return Reduce(body.dtype, (combiner, len(bound)), *named, *substitute([body], dict(zip(bound, named))))


def guarded(root: Node, guard: Node, given: Iterable[Node] = ()) -> Node:
    """The same value where the guard holds. Elsewhere it reads nothing, raises no error and never hangs.

    The guard and the `given` values are computed in any case, so they stay as they are.
    """

    if guard is TRUE:
        return root

    def rule(node: Node) -> Node:
        if isinstance(node, Read):
            return read(node.tensor, node.indices, all_of([guard, node.guard]))
        if isinstance(node, Check):
            return check(node.operands[0], apply("or", negation(guard), node.operands[1]), node.detail)
        if isinstance(node, Repeat):
            trip, going, *others = node.operands
            return rebuild(node, [trip, all_of([guard, going]), *others])
        return node

    computed = set(walk([guard, *given], lambda node: node.tensors or can_fail(node)))
    return transform([root], rule, lambda x: (x.tensors or can_fail(x)) and x not in computed)[0]


def can_fail(node: Node) -> bool:
    """Whether some inputs may make a formula raise an error, or never end."""
    return not node.kinds.isdisjoint(("Check", "Repeat"))


def element(tensor: Tensor, indices: Sequence[Node], guard: Node = TRUE) -> Node:
    """A tensor's formula at some indices."""
    assert tensor.body is not None
    values = {axis: at for axis, at in zip(tensor.indices, indices) if axis is not at and type(axis) is Axis}
    return guarded(substitute([tensor.body], values)[0] if values else tensor.body, guard, indices)


def inline(roots: Sequence[Node], tensor: Tensor) -> list[Node]:
    """Compute a tensor's elements where they are read."""

    new: dict[Node, Node] = {}
    return [_inlined(root, tensor, new) if tensor in root.tensors else root for root in roots]


def _inlined(node: Node, tensor: Tensor, new: dict[Node, Node]) -> Node:
    operands = []
    for x in node.operands:
        operands.append(new.get(x) or _inlined(x, tensor, new) if tensor in x.tensors else x)
    result = rebuild(node, operands)
    if type(result) is Read and result.detail is tensor:
        result = element(tensor, result.indices, result.guard)
    new[node] = result
    return result


def has_loop(node: Node) -> bool:
    return not node.kinds.isdisjoint(("Reduce", "Fold", "Scan"))


def needs_kernel(node: Node) -> bool:
    """Whether a formula is more than arithmetic on scalars and indices."""
    return bool(node.tensors) or has_loop(node) or "Check" in node.kinds
