"""Join neighbouring kernels that touch the same elements, so that those cross the memory bus once.

Fusion gives a tensor to one reader, and stores it for the others. It also keeps scans apart from other loops.
Here a kernel joins the one whose result it reads, or one that reads what it does, if that is quicker.
The gradient of `silu(a) * b` is such a case: one matmul gives both gradients, and need not be stored at all.
So are a row's mean and its variance, a second result, and a softmax with its running sum.
"""

from collections.abc import Iterator, Sequence, Set

from ..algebra.integers import flatten, linear, points
from ..algebra.matmuls import matmuls_in
from ..algebra.nodes import ONE, TRUE, ZERO, Axis, Node, Read, Scan, Tensor, known
from ..algebra.rewrite import can_fail, find, has_loop, replace, substitute
from ..algebra.windows import innermost_first
from ..fusion.axes import share_rows
from ..fusion.rules import holds_with_scans, matmul_nest_of, size_of
from ..plan import MAX_STORES, Kernel
from .search import DOUBT, Search
from .siblings import independent_tail
from .staging import is_scattered
from .steps import Schedule

_MAX_NODES = 300


def _walk_of(access: Read) -> tuple[list[tuple[Axis, Node, Node]], Node] | None:
    """Each axis with its step in memory and its count of steps from the lowest address; and that address."""
    if access.guard is not TRUE or not (form := linear(flatten(access.indices, access.tensor.shape))):
        return None
    axes, start = list[tuple[Axis, Node, Node]](), form[1]
    for axis, step in form[0].items():
        if (known(step) or 0) < 0:
            axes.append((axis, step * -1, axis.extent - axis - 1))
            start += step * (axis.extent - 1)
        else:
            axes.append((axis, step, axis))
    return axes, start


def _coordinates(own: Read, given: Read) -> dict[Axis, Node]:
    """For the axes of one access, the values at which it is at the same element as another.

    An axis is left out unless it is exactly as long as those of `given` that it spans, together.
    """
    mine, theirs = _walk_of(own), _walk_of(given)
    if not (mine and theirs) or mine[1] is not theirs[1]:
        return {}
    found: dict[Axis, Node] = {}
    parts = {step: (axis, count) for axis, step, count in theirs[0]}
    for axis, step, count in mine[0]:
        value, covered = ZERO, ONE
        while covered is not axis.extent and (part := parts.pop(step * covered, None)):
            value, covered = value + part[1] * covered, covered * part[0].extent
        if covered is axis.extent:
            found[axis] = value if count is axis else axis.extent - value - 1
    return found


def _aligned(kernel: Kernel, base: Kernel) -> Iterator[Kernel]:
    """The kernel over some or all of another's axes, in each way that makes them meet at a large tensor."""
    scanned = {scan.axis for scan in find(Scan, kernel.values)}
    shared = (x for x in kernel.accesses if x.tensor in base.inputs or x.tensor in base.outputs)
    ways = [
        {
            x: at
            for x, at in _coordinates(own, given).items()
            if x in kernel.axes and at.axes <= set(base.axes)
        }
        for own in sorted(shared, key=lambda x: -points(x.axes))
        for given in base.accesses
        if given.tensor is own.tensor
    ]
    if [x.extent for x in kernel.axes] == [x.extent for x in base.axes]:
        ways.append(dict(zip(kernel.axes, base.axes)))
    for values in {tuple(map(x.get, kernel.axes)): x for x in ways if len(x) == len(kernel.axes)}.values():
        used = frozenset().union(*(at.axes for at in values.values()))
        may_repeat = not (scanned or kernel.writes_in_place or base.writes_in_place)
        if all(isinstance(values.get(x, x), Axis) for x in scanned) and (
            may_repeat or len(used) == len(base.axes)
        ):
            yield kernel.over([x for x in base.axes if x in used], values)


def _forwarded(first: Kernel, second: Kernel) -> dict[Node, Node] | None:
    """The value of each read that one kernel makes of another's results, if all of them are known."""
    found: dict[Node, Node] = {}
    for access in (x for x in find(Read, second.values) if x.tensor in first.outputs):
        (place, value, _), *others = (x for x in first.stores if x.place.tensor is access.tensor)
        at = _coordinates(place, access)
        if others or value.dtype != access.dtype or not place.axes == at.keys() >= value.axes:
            return None
        if access.axes != frozenset().union(*(x.axes for x in at.values())):
            return None
        if not all(isinstance(at.get(x.axis, x.axis), Axis) for x in find(Scan, [value])):
            return None
        (found[access],) = substitute([value], at)
    return found


def _can_run(both: Kernel, second: Kernel) -> bool:
    if len(both.stores) > MAX_STORES or size_of(both) > _MAX_NODES:
        return False
    if not matmuls_in(both.values):
        return holds_with_scans(share_rows(both))
    nest, orders = matmul_nest_of(both), {tuple(innermost_first(x.place)) for x in both.stores}
    is_epilogue = len(orders) == 1 and not any(has_loop(x) or can_fail(x) for x in second.values)
    if not nest or not is_epilogue or nest.inner or nest.others:
        return False
    return not is_scattered(both.stores[0], nest.outer[0], nest)


def _joined(first: Kernel, second: Kernel, needed: Set[Tensor | Node]) -> Kernel | None:
    """The two as one kernel, which does not store what only `second` reads."""
    feeds, multiplies = not first.outputs.isdisjoint(second.inputs), bool(matmuls_in(first.values))
    if first.splits or second.splits or matmuls_in(second.values) or (multiplies and not feeds):
        return None
    if first.inputs & second.outputs or first.outputs & second.outputs:
        return None
    if feeds and (first.writes_in_place or second.writes_in_place):
        return None
    pairs = [(first, x, first.axes) for x in _aligned(second, first)]
    pairs += [] if multiplies else [(x, second, second.axes) for x in _aligned(first, second)]
    if feeds and not multiplies and first.outputs <= second.inputs - {*needed} and find(Scan, first.values):
        pairs.append((first, second, second.axes))  # It stores nothing, so it needs no axes of its own.
    for earlier, later, axes in pairs:
        if (forwarded := _forwarded(earlier, later)) is None:
            continue
        kept = (x for x in earlier.stores if x.place.tensor in needed or x.place.tensor not in later.inputs)
        stores = (*kept, *later.with_values(replace(later.values, forwarded)).stores)
        used = frozenset().union(*(x.place.axes | x.value.axes for x in stores))
        axes = tuple(x for x in axes if x in used or not feeds)
        both = Kernel(axes, stores, first.op, first.fused + second.fused)
        if (feeds or _shares_a_read(both, [earlier, later])) and _can_run(both, later):
            return both
    return None


def _shares_a_read(both: Kernel, parts: Sequence[Kernel]) -> bool:
    joined, *apart = (len(find(Read, share_rows(x).values)) for x in (both, *parts))
    return joined < sum(apart)


def is_quicker(both: Kernel, parts: Sequence[Kernel], search: Search) -> bool:
    together, apart = search.best(both), Schedule.joining(map(search.best, parts))
    is_plain = len(together.steps) == 1 and not matmuls_in(both.values)
    return together.seconds * (1 if is_plain else DOUBT) < apart.seconds


def join_neighbours(
    kernels: Sequence[Kernel], search: Search, needed: Set[Tensor | Node], equals_only: bool = False
) -> list[Kernel]:
    """A kernel moves up to its partner, which may be the last kernel that it depends on.

    `needed` has the tensors that something other than these kernels uses. With `equals_only`, partners have
    equally many points, so no kernel that passes over rows is joined with a sum down its columns.
    """
    done: list[Kernel] = []
    last_uses = {x: number for number, kernel in enumerate(kernels) for x in kernel.inputs | kernel.outputs}
    for number, kernel in enumerate(kernels):
        free = list(independent_tail(done, kernel))
        for position in [len(done) - len(free) - 1, *free][len(free) == len(done) :]:
            other = done[position]
            if kernel.inputs.isdisjoint(other.inputs | other.outputs):
                continue
            if equals_only and points(other.axes) != points(kernel.axes):
                continue
            read_since = frozenset().union(*(x.inputs for x in done[position + 1 :]))
            used = {x for x in other.outputs if x in needed or x in read_since or last_uses[x] > number}
            if (both := _joined(other, kernel, used)) and is_quicker(both, [other, kernel], search):
                done[position] = both
                break
        else:
            done.append(kernel)
    return done
