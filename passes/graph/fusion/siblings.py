"""Join independent kernels that read the same memory, so that it is read once: Q, K and V, say."""

from dataclasses import replace
from itertools import chain

from ..algebra.integers import estimate, points
from ..algebra.nodes import INT, Axis, Read, Reduce, known
from ..algebra.products import products_in
from ..algebra.rewrite import find, has_loop
from ..plan import Kernel, Store
from .axes import share_rows
from .rules import holds, matrix_of, size_of

_LOOK_BACK = 16  # Kernels. Siblings are written near each other, and a limit keeps the search linear.
_MAX_NODES = 200
_FEW_ROWS = 256  # Up to here a product waits for its weights, and idle tensor cores cost nothing.
_LAUNCH_WORK = 2**29  # The multiply-adds that fit in the time of one launch.


def _together(first: Kernel, second: Kernel) -> Kernel | None:
    if len(first.axes) != len(second.axes) or first.inputs.isdisjoint(second.inputs):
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
    if not products_in(both.values):
        large = any(points(access.axes) >= points(axes) for access in shared)
        simple = not any(map(has_loop, both.values))
        return both if large and not uneven and (simple or holds(share_rows(both))) else None
    matrix = matrix_of(both)
    if not matrix or matrix.inner or matrix.others or not all(products_in(x.values) for x in (first, second)):
        return None
    loops = {product.node.bound for product in matrix.outer}
    if len(loops) > 1 or not any(access.axes.issuperset(*loops) for access in shared):
        return None
    if any(a.name != matrix.columns.name for a, _ in uneven):
        return None
    # Narrower accumulators, and columns that only one of the products has, both waste the tensor cores.
    small = points([matrix.rows]) <= _FEW_ROWS or points([*axes, *loops.pop()]) <= _LAUNCH_WORK
    return both if small or (not uneven and len(matrix.outer) <= 2) else None


def uneven_parts(kernel: Kernel, columns: Axis) -> list[Kernel]:
    """If joined products differ in their columns, the kernels that have no product in common; else none."""
    groups: list[list[Store]] = []
    for store in kernel.stores:
        own = set(find(Reduce, [store.value]))
        linked = [x for x in groups if not own.isdisjoint(find(Reduce, [other.value for other in x]))]
        groups = [x for x in groups if x not in linked] + [[*chain(*linked), store]]
    widths = [{x for store in group for x in store.place.axes if x.name == columns.name} for group in groups]
    if any(len(width) != 1 for width in widths) or all(width == {columns} for width in widths):
        return []
    return [
        replace(kernel, axes=tuple(own if x is columns else x for x in kernel.axes), stores=tuple(group))
        for group, (own,) in zip(groups, widths)
    ]


def join_siblings(kernels: list[Kernel]) -> list[Kernel]:
    """A kernel moves up to its sibling, past those whose results it does not need."""
    done: list[Kernel] = []
    for kernel in kernels:
        for position in reversed(range(max(0, len(done) - _LOOK_BACK), len(done))):
            earlier = done[position]
            if (
                not earlier.outputs.isdisjoint(kernel.inputs)
                or earlier.writes_in_place
                or kernel.writes_in_place
            ):
                done.append(kernel)
                break
            if both := _together(earlier, kernel):
                done[position] = both
                break
        else:
            done.append(kernel)
    return done
