"""Have a kernel that passes over rows also take their column sums, which would need a pass of their own.

A norm's gradient is such a pair: one kernel writes each row's, and one sums the weight's over the rows.
Joined, each block takes a few rows and stores their column sums, and a small second kernel adds those up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace as with_fields

from ..algebra.matmuls import matmuls_in
from ..algebra.nodes import INT, Axis, Node, Read, Reduce, known
from ..algebra.rewrite import find, replace
from ..fusion.axes import as_one_axis, flattened
from ..plan import MAX_STORES, Kernel, launches_in
from . import splitting
from .search import DOUBT, Search
from .siblings import independent_tail
from .steps import Schedule

PIECE_ROWS = (8, 16, 32, 64)
_LEAST_PIECES = 4
# More pieces only add partial sums. The model misses that, since it counts a second read in a loop over rows.
_ENOUGH_PIECES = 1024


def _is_plain(kernel: Kernel) -> bool:
    """Whether a kernel has fixed extents, and no matmul, scan, split or write in place."""
    axes = [*kernel.axes, *(axis for node in find(Reduce, kernel.values) for axis in node.bound)]
    return all(known(x.extent) for x in axes) and not (
        kernel.has_ordered_loops or kernel.splits or kernel.writes_in_place or matmuls_in(kernel.values)
    )


def _joined(rows: Kernel, columns: Kernel, search: Search) -> Iterator[list[Kernel]]:
    """For each length of piece, the two kernels that replace these."""
    if len(columns.axes) != 1 or len(rows.axes) < 2 or rows.axes[-1].extent is not columns.axes[0].extent:
        return
    if not (_is_plain(rows) and _is_plain(columns)) or not rows.inputs.isdisjoint(columns.outputs):
        return
    while len(rows.axes) > 2:
        *others, outer, inner, last = rows.axes
        one, values = as_one_axis(outer, inner)
        rows = rows.over([*others, one, last], values)
    height, width = (axis.extent for axis in rows.axes)
    sums = find(Reduce, (columns := flattened(columns)).values)
    if {x.extent for node in sums for x in node.bound} != {height}:
        return
    if any(len(node.bound) > 1 or "Reduce" in node.body.kinds for node in sums):
        return
    # With the names that the reductions along them have, both kinds of sum share each load.
    row, column = Axis(INT, "r0", height), Axis(INT, "r1", width)
    rows = rows.over([row, column], dict(zip(rows.axes, [row, column])))
    if any(row not in node.axes for node in find(Reduce, rows.values)):
        return  # A reduction that all the rows share, as a softmax down the columns has, would be cut too.
    columns = columns.over([column], {columns.axes[0]: column})
    written: dict[Node, Node] = {store.place: store.value for store in rows.stores}
    wanted = {x for x in find(Read, columns.values) if x.tensor in rows.outputs}
    shared = set(find(Read, columns.values)) & {*find(Read, rows.values), *written}
    if not wanted <= written.keys() or not any(x.axes == {row, column} for x in shared):
        return
    for length in (x for x in PIECE_ROWS if x * _LEAST_PIECES <= search.sample(row.extent)):
        if staged := splitting.split(columns, length, search.sample, search.temporaries):
            (partials,) = staged.earlier
            partials = partials.with_values(replace(partials.values, written))
            if len(stores := rows.stores + partials.stores) <= MAX_STORES:
                axes, fused = (partials.splits[0].piece, row, column), rows.fused + columns.fused
                both = with_fields(partials, axes=axes, stores=stores, op=rows.op, fused=fused)
                # If a tile held only part of a row, each part would take the row's own sums again.
                parts = (x for own in launches_in(x.step for x in search.best(both).steps) for x in own.parts)
                if not find(Reduce, rows.values) or all(x.tiling.is_whole(column) for x in parts):
                    yield [both, staged.last]


def join_column_sums(kernels: Sequence[Kernel], search: Search) -> list[Kernel]:
    """A kernel moves up to its partner, which may be the first kernel that it depends on."""

    def seconds(some: Sequence[Kernel]) -> float:
        return Schedule.joining(map(search.best, some)).seconds

    done: list[Kernel] = []
    for kernel in kernels:
        free = list(independent_tail(done, kernel))
        for position in [*free, len(done) - len(free) - 1][: len(done)]:
            earlier = done[position]
            found = [*_joined(earlier, kernel, search), *_joined(kernel, earlier, search)]
            if found and min(map(seconds, found)) * DOUBT < seconds([earlier, kernel]):
                few = [x for x in found if search.sample(x[0].splits[0].piece.extent) <= _ENOUGH_PIECES]
                done[position : position + 1] = min(few or found[-1:], key=seconds)
                break
        else:
            done.append(kernel)
    return done
