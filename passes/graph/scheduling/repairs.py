"""Make up for a convolution that multiplies real elements by filler zeros among its weights.

Zero times an infinity is NaN, so an infinity could spoil results that do not depend on it. It leaves no
filter's sum finite at that pixel, so the kernel marks the pixels at which the first filter's is not. A second
kernel reads the marks, and computes those pixels again with no filler.
"""

from collections.abc import Callable
from dataclasses import replace as with_fields
from math import inf

from ..algebra.build import apply, constant, negation, select
from ..algebra.integers import at_least_zero
from ..algebra.nodes import INT, ZERO, Axis, Node, Read, Reduce, index
from ..algebra.rewrite import can_fail, find, substitute
from ..plan import Kernel, Launch, Part, Store, launches_in, place_in
from .staging import Temporaries
from .steps import Timed

_MARKED = 2  # Filters. An axis of one would lose the guard that keeps the others from storing.
_SKIPPING = 0.2  # The share of the time of a copy that its blocks take if they only read a few marks.


def can_be_repaired(kernel: Kernel) -> bool:
    def is_plain(store: Store) -> bool:
        return not store.combiner and store.place.axes == set(kernel.axes) and store.place.dtype.is_float

    if kernel.writes_in_place or len(kernel.values) > len(kernel.stores) or any(map(can_fail, kernel.values)):
        return False
    return all(map(is_plain, kernel.stores)) and len(find(Reduce, kernel.values)) == 1


def marking(kernel: Kernel, filters: Axis, temporaries: Temporaries) -> tuple[Kernel, Read]:
    """The kernel, which also marks the pixels at which its one sum is not finite; and a pixel's mark."""
    (total,), pixels = find(Reduce, kernel.values), [x for x in kernel.axes if x is not filters]
    is_bad = negation(apply("lt", apply("abs", total), constant(inf, total.dtype)))
    first = Axis(INT, filters.name, index(_MARKED))
    marks = temporaries.tensor(substitute([is_bad], {filters: first})[0], [*pixels, first], kernel.op)
    store = Store(place_in(marks, [*pixels, filters], at_least_zero(first.extent - filters - 1)), is_bad)
    return with_fields(kernel, stores=(*kernel.stores, store)), place_in(marks, [*pixels, ZERO])


def repair_of(kernel: Kernel, mark: Node) -> Kernel:
    """The same kernel, for those of its points that are marked."""
    return kernel.with_values([select(mark, value, place) for place, value, _ in kernel.stores])


def timed_repair(repair: Kernel, plain: Callable[[Kernel], Timed]) -> Timed:
    """Tile the repair as a copy of the result, and time it as a kernel that only reads that."""
    place = repair.stores[0].place
    launch, seconds = plain(with_fields(repair, stores=(Store(place, place),)))
    tiling = next(launches_in([launch])).parts[0].tiling
    return Timed(Launch((Part(repair, tiling),)), seconds * _SKIPPING)
