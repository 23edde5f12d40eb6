"""Rewrites that share one long reduction, or one long scan, among many blocks.

A first kernel folds each piece of the axis and stores the partial results. The kernel itself then folds
those, in a fixed order, so equal calls give equal bits. Reductions that need one another still take a single
pass over their input if their partial results can be corrected afterwards:

- Online softmax: `sum(exp(s - m) * v)`, where `m = max(s)`. Each piece uses its own maximum `m'`, and its
  result is then scaled by `exp(m' - m)`.
- Variance: `sum((x - c)^2)`. Each piece uses its own mean `c'`, and then adds `n' * (c' - c)^2`.
- Argmax: the first position at which `x` is `max(x)`. Each piece finds its own, which counts only if the
  piece has the overall maximum.
"""

from collections.abc import Sequence
from dataclasses import replace as with_fields
from math import inf

from ..algebra.build import apply, constant, convert, neutral, select
from ..algebra.integers import at_least_zero, floordiv
from ..algebra.matmuls import online_weight
from ..algebra.nodes import INT, Axis, Node, Read, Reduce, Scan, index, is_call
from ..algebra.rewrite import find, reduce, replace, substitute
from ..fusion.rules import outermost_reductions, whole_axes
from ..plan import Kernel, Split, Store, place_in
from .staging import Staged, Temporaries
from .workload import Sample


def _splits(kernel: Kernel, axes: Sequence[Axis], length: int, sample: Sample) -> tuple[Split, ...]:
    """Cut the outer axes, so that a piece has about `length` elements."""
    splits: list[Split] = []
    for axis in reversed(axes):
        own = 1 << (max(length, 1).bit_length() - 1)
        if sample(axis.extent) > own:
            count = floordiv(axis.extent + (own - 1), index(own))
            splits.insert(0, Split(axis, Axis(INT, kernel.unused_name(len(splits)), count), own))
        length //= max(sample(axis.extent), 1)
    return tuple(splits)


class _Partials:
    """The stores of the kernel that folds the pieces."""

    def __init__(self, kernel: Kernel, splits: tuple[Split, ...], temporaries: Temporaries) -> None:
        self.kernel, self.splits, self.temporaries = kernel, splits, temporaries
        self.pieces = [split.piece for split in splits]
        self.stores: dict[Node, Store] = {}

    def of(self, node: Node) -> Read:
        """The value for one piece, as the later kernel reads it."""
        if node not in self.stores:
            own = [axis for axis in self.kernel.axes if axis in node.axes]
            # Neighbouring results lie together if the terms of their sums do.
            across = any(own and own[-1] in x.indices[-1].axes for x in find(Read, [node]) if x.indices)
            axes = [*own[:-1], *self.pieces, own[-1]] if across else [*own, *self.pieces]
            tensor = self.temporaries.tensor(node, axes, self.kernel.op, self.splits)
            self.stores[node] = Store(place_in(tensor, axes), node)
        return self.stores[node].place

    def count(self, bound: Sequence[Axis], like: Node) -> Node:
        """The number of terms in one piece."""
        lengths = {
            x.axis: apply("min", x.axis.extent - x.piece * x.length, index(x.length)) for x in self.splits
        }
        total = constant(1, like.dtype)
        for axis in bound:
            total = apply("mul", total, convert(lengths.get(axis, axis.extent), like.dtype))
        return total

    def finished(self) -> Kernel:
        used = frozenset().union(*(node.axes for node in self.stores))
        axes = [axis for axis in self.kernel.axes if axis in used]
        stores = tuple(self.stores.values())
        return Kernel(
            (*axes[:-1], *self.pieces, *axes[-1:]), stores, self.kernel.op, self.kernel.fused, self.splits
        )


def _siblings_in(value: Node, node: Reduce) -> list[Reduce]:
    """The reductions in a value that run over some axis of another, and so would be cut with it."""
    return [x for x in find(Reduce, [value]) if not set(x.bound).isdisjoint(node.bound)]


def _term(node: Reduce, done: dict[Node, Node], partials: _Partials) -> Node | None:
    """What each piece adds to a reduction, in terms of the original kernel's reductions; if that is known."""
    needs = _siblings_in(node.body, node)
    if not needs:
        return partials.of(node)
    if (online := online_weight(node)) and needs == [top := online[1]] and top in done:
        own, zero = partials.of(top), constant(0, node.dtype)
        scale = apply("exp", convert(apply("sub", own, top), node.dtype))
        return apply(
            "mul", scale, select(apply("eq", own, constant(-inf, own.dtype)), zero, partials.of(node))
        )
    if node.combiner == "add" and node.dtype.is_float and (deviation := _deviation(node)):
        x, centre = deviation
        count = partials.count(node.bound, x)
        mean = apply("div", reduce("add", node.bound, x), count)
        own, shift = apply("sub", x, mean), apply("sub", partials.of(mean), centre)
        squares = partials.of(reduce("add", node.bound, apply("mul", own, own)))
        return apply("add", squares, apply("mul", count, apply("mul", shift, shift)))
    if node.combiner == "min" and len(needs) == 1 and needs[0] in done and _finds_position(node, needs[0]):
        (top,), (condition, _, beyond) = needs, node.body.operands
        return select(
            replace([condition], {top: top, top.body: partials.of(top)})[0], partials.of(node), beyond
        )
    return None


def _deviation(node: Reduce) -> tuple[Node, Node] | None:
    """`x` and `c`, if the terms are `(x - c)^2` and `c` is the same in all of them."""
    if not is_call(node.body, "mul") or len(set(node.body.operands)) > 1:
        return None
    if not is_call(difference := node.body.operands[0], "sub"):
        return None
    x, centre = difference.operands
    return (x, centre) if centre.axes.isdisjoint(node.bound) and not _siblings_in(x, node) else None


def _finds_position(node: Reduce, top: Reduce) -> bool:
    """Whether the terms are `x == top ? j : n`, or also `j` at a NaN, where `top` is the best `x`."""
    if top.combiner not in ("max", "min") or top.bound != node.bound or not is_call(node.body, "select"):
        return False
    (condition, position, beyond), x = node.body.operands, top.body
    equal = apply("eq", x, top)
    hits = (equal, apply("or", equal, apply("ne", x, x)))
    return condition in hits and (position,) == node.bound and beyond is node.bound[0].extent


def long_axes(kernel: Kernel, sample: Sample) -> tuple[Axis, ...]:
    """The axes of the reduction or scan that would be split."""
    if kernel.splits or any("Fold" in value.kinds for value in kernel.values):
        return ()
    if (scans := find(Scan, kernel.values)) and not whole_axes(kernel):
        simple = all(x.detail and x.axis is scans[0].axis and "Scan" not in x.body.kinds for x in scans)
        return (scans[0].axis,) if simple and not find(Reduce, kernel.values) else ()
    first = [node for node in outermost_reductions(kernel) if not _siblings_in(node.body, node)]
    longest = max(first, key=lambda node: sample.points([*node.axes, *node.bound]), default=None)
    return longest.bound if longest else ()


def split(kernel: Kernel, length: int, sample: Sample, temporaries: Temporaries) -> Staged | None:
    """With pieces of about `length` terms."""
    axes = long_axes(kernel, sample)
    splits, whole = _splits(kernel, axes, length, sample), whole_axes(kernel)
    if not splits or any(x.axis in whole for x in splits):
        return None
    partials = _Partials(kernel, splits, temporaries)
    if (scans := find(Scan, kernel.values)) and not whole:
        return _split_scans(kernel, scans, partials)
    done: dict[Node, Node] = {}
    for node in outermost_reductions(kernel):
        if node.bound == axes and (term := _term(node, done, partials)):
            done[node] = reduce(node.combiner, partials.pieces, replace([term], done)[0])
    last = kernel.with_values(replace(kernel.values, done))
    first = partials.finished()
    wanted = tuple(store for store in first.stores if store.place.tensor in last.inputs)
    return Staged([with_fields(first, stores=wanted)], last)


def _split_scans(kernel: Kernel, scans: list[Scan], partials: _Partials) -> Staged:
    """Each piece is scanned by itself, on top of the totals of the pieces before it."""
    (cut,) = partials.splits
    other = Axis(INT, "earlier", cut.piece.extent)
    whole: dict[Node, Node] = {}
    for scan in scans:
        total = reduce(scan.detail, [scan.axis], scan.body)
        assert isinstance(total, Reduce)
        partials.splits = (cut._replace(axis=total.bound[0]),)
        (term,) = substitute([partials.of(total)], {cut.piece: other})
        before = select(at_least_zero(cut.piece - other - 1), term, neutral(scan.detail, scan.dtype))
        whole[scan] = apply(scan.detail, reduce(scan.detail, [other], before), scan)
    axes = [new for axis in kernel.axes for new in ((cut.piece, axis) if axis is cut.axis else (axis,))]
    last = with_fields(kernel.with_values(replace(kernel.values, whole)), axes=tuple(axes), splits=(cut,))
    return Staged([partials.finished()], last)
