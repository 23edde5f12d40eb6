"""Make up for a convolution that multiplies real elements by filler zeros among its weights.

Zero times an infinity is NaN, so an infinity could spoil results that do not depend on it. So the kernel
stores NaN wherever its sum is NaN. A second kernel looks for those, and computes them again with no filler.
"""

from collections.abc import Callable
from dataclasses import replace as with_fields
from math import nan

from ..algebra.build import apply, constant, select
from ..algebra.nodes import Node, Reduce
from ..algebra.rewrite import can_fail, find
from ..plan import Kernel, Launch, Part, Store, launches_in
from .matmul import Timed

_READING = 0.6  # The share of the time of a copy that reading alone takes.


def _is_nan(value: Node) -> Node:
    return apply("ne", value, value)


def can_be_repaired(kernel: Kernel) -> bool:
    def is_plain(store: Store) -> bool:
        return not store.combiner and store.place.axes == set(kernel.axes) and store.place.dtype.is_float

    if kernel.writes_in_place or len(kernel.values) > len(kernel.stores) or any(map(can_fail, kernel.values)):
        return False
    return all(map(is_plain, kernel.stores)) and len(find(Reduce, kernel.values)) == 1


def marking_nans(kernel: Kernel) -> Kernel:
    """The kernel, with NaN in its first result wherever its one sum is NaN."""
    (total,), (first, *others) = find(Reduce, kernel.values), kernel.values
    return kernel.with_values([select(_is_nan(total), constant(nan, first.dtype), first), *others])


def repair_of(kernel: Kernel) -> Kernel:
    """The same kernel, for those of its points at which the first result holds NaN."""
    spoilt = _is_nan(kernel.stores[0].place)
    return kernel.with_values([select(spoilt, value, place) for place, value, _ in kernel.stores])


def timed_repair(repair: Kernel, plain: Callable[[Kernel], Timed]) -> Timed:
    """Tile the repair as a copy of the result, and time it as a kernel that only reads that."""
    place = repair.stores[0].place
    launch, seconds = plain(with_fields(repair, stores=(Store(place, place),)))
    tiling = next(launches_in([launch])).parts[0].tiling
    return Timed(Launch((Part(repair, tiling),)), seconds * _READING)
