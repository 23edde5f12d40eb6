"""Join independent matmuls that have an operand in common, so that it is read once: Q, K and V, say."""

from collections.abc import Iterator, Sequence

from ..algebra.integers import estimate
from ..algebra.matmuls import matmuls_in
from ..algebra.nodes import INT, Axis, Read, known
from ..algebra.rewrite import find
from ..fusion.rules import matmul_nest_of, size_of
from ..plan import Kernel, Launch, Variants
from .search import Search
from .steps import Schedule

_LOOK_BACK = 16  # Steps. Siblings are written near each other, and a limit keeps the search linear.
_MAX_NODES = 200


def independent_tail(
    earlier: Sequence[Kernel | Launch | Variants], step: Kernel | Launch | Variants
) -> Iterator[int]:
    """The positions of the last steps that another could run before, or together with; the latest first."""
    for position in reversed(range(max(0, len(earlier) - _LOOK_BACK), len(earlier))):
        other = earlier[position]
        if other.outputs & (step.inputs | step.outputs) or step.outputs & other.inputs:
            return
        yield position


def _together(first: Kernel, second: Kernel) -> Kernel | None:
    """The two as one kernel, if they have reads in common and one kernel can hold both."""
    if len(first.axes) != len(second.axes) or first.inputs.isdisjoint(second.inputs):
        return None
    if not all(matmuls_in(x.values) for x in (first, second)):
        return None
    own = [Axis(INT, theirs.name, axis.extent) for theirs, axis in zip(first.axes, second.axes)]
    second = second.over(own, dict(zip(second.axes, own)))
    uneven = [(a, b) for a, b in zip(first.axes, own) if a is not b]
    if any(known(axis.extent) is None for pair in uneven for axis in pair):
        return None
    axes = tuple(max(pair, key=lambda axis: estimate(axis.extent)) for pair in zip(first.axes, own))
    both = Kernel(axes, first.stores + second.stores, first.op, first.fused + second.fused)
    shared = set(find(Read, first.values)) & set(find(Read, second.values))
    if size_of(both) > _MAX_NODES or not shared:
        return None
    nest = matmul_nest_of(both)
    if not nest or nest.inner or nest.others:
        return None
    loops = {matmul.node.bound for matmul in nest.outer}
    if len(loops) > 1 or not any(access.axes.issuperset(*loops) for access in shared):
        return None
    return None if any(a.name != nest.columns.name for a, _ in uneven) else both


def join_siblings(kernels: Sequence[Kernel], search: Search) -> list[Kernel]:
    """A kernel moves up to its sibling if the two are no slower as one."""
    done: list[Kernel] = []
    for kernel in kernels:
        for position in independent_tail(done, kernel):
            if both := _together(done[position], kernel):
                apart = Schedule.joining(map(search.best, (done[position], kernel)))
                if search.best(both).seconds < apart.seconds + search.rates.launch:
                    done[position] = both
                    break
        else:
            done.append(kernel)
    return done
