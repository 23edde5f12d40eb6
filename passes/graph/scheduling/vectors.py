"""A vector times a matrix, as a matmul of one row.

Sums along a matrix's contiguous axis stream well with plain loads. Sums across it do not: each thread would
hold a partial sum for every element that it has on its way. A matmul's buffers in shared memory have no such
limit, so the vector gets an axis of rows, of extent 1. Attention with one query is two such matmuls.
"""

from dataclasses import replace as with_fields

from ..algebra.build import unwidened
from ..algebra.matmuls import factors
from ..algebra.nodes import INT, ONE, TRUE, Axis, Node, Read, Reduce
from ..algebra.rewrite import find, replace
from ..algebra.windows import innermost_first
from ..fusion.arithmetic import choose_dtypes, is_half
from ..fusion.rules import matmul_nest_of
from ..plan import Kernel, place_in
from .staging import Staged


def _along(row: Axis, access: Read) -> Read:
    """The same element, since the row is always 0."""
    return place_in(access.tensor, [at + row if at.axes else at for at in access.indices])


def _halves(node: Reduce) -> list[Read]:
    """The factors of a sum that are 16-bit reads, the one with the fewest axes first."""
    sides = map(unwidened, factors(node.body) if node.combiner == "add" else ())
    reads = (x for x in sides if isinstance(x, Read) and is_half(x.dtype) and x.guard is TRUE and x.axes)
    return sorted(reads, key=lambda x: len(x.axes))


def with_a_row(kernel: Kernel, exact: bool) -> Staged | None:
    sums = {node: reads for node in find(Reduce, kernel.values) if (reads := _halves(node))}
    across = any(innermost_first(reads[-1])[0] not in node.bound for node, reads in sums.items())
    vectors = [reads[0] for reads in sums.values() if len(reads) == 2 and reads[0].axes < reads[1].axes]
    if not (across and vectors and kernel.axes) or kernel.writes_in_place:
        return None
    row = Axis(INT, kernel.unused_name(), ONE)
    widened: dict[Node, Node] = {vector: _along(row, vector) for vector in vectors}
    stores = [store._replace(place=_along(row, store.place)) for store in kernel.stores]
    kernel = with_fields(kernel, axes=(*kernel.axes[:-1], row, kernel.axes[-1]), stores=tuple(stores))
    kernel = choose_dtypes(kernel.with_values(replace(kernel.values, widened)), exact)
    return Staged([], kernel) if matmul_nest_of(kernel) else None
