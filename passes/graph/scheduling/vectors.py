"""A vector times a matrix, as a matmul of one row.

With plain loads, a block has nothing in flight while it reduces and stores, and its registers limit what it
has at other times. A matmul's ring buffer keeps the memory busy throughout, so the vector may get an axis of
rows, of extent 1. Attention with one query is two such matmuls.
"""

from collections.abc import Iterator
from dataclasses import replace as with_fields
from typing import NamedTuple

from ....hardware.architectures import VECTOR_BYTES
from ..algebra.build import unwidened
from ..algebra.integers import points
from ..algebra.matmuls import factors, matmuls_in, online_weight
from ..algebra.nodes import INT, ONE, TRUE, Axis, Node, Read, Reduce
from ..algebra.rewrite import find, replace
from ..fusion.arithmetic import choose_dtypes, is_half
from ..fusion.rules import matmul_nest_of
from ..plan import Kernel, place_in
from .staging import Staged, Temporaries, with_parts_stored
from .workload import Sample

# On an H200, plain loads stream a large matrix at 3.0 to 3.9 TB/s, and TMA does so at 3.5 to 4.5.
PLAIN_SLOWDOWN = 0.25
SHORTEST = 64  # A matrix with fewer rows or columns would leave most of a matmul's tile empty.


class _Product(NamedTuple):
    node: Reduce
    vector: Node
    matrix: Read


def _two_factors(body: Node) -> list[Node]:
    return factors(body, lambda node: node is not body)


def _products(kernel: Kernel) -> Iterator[_Product]:
    """The sums that multiply a 16-bit matrix in memory by a vector."""
    for node in find(Reduce, kernel.values):
        sides = _two_factors(node.body) if node.combiner == "add" else []
        if len(sides) != 2:
            continue
        vector, matrix = sorted(map(unwidened, sides), key=lambda side: points(side.axes))
        if not (isinstance(matrix, Read) and is_half(matrix.dtype) and matrix.guard is TRUE):
            continue
        is_matrix = all(len(at.axes) < 2 for at in matrix.indices) or len(node.bound) == 1
        is_vector = points(vector.axes - matrix.axes) == 1 and vector.axes.issuperset(node.bound)
        if is_matrix and is_vector and min(points(node.bound), points(matrix.axes - vector.axes)) >= SHORTEST:
            yield _Product(node, vector, matrix)


def unhidden_bytes(kernel: Kernel, sample: Sample) -> float:
    """The time that plain loads of a kernel's matrices lose against TMA, as bytes that memory could move."""
    sizes = {x.tensor: sample.points(x.axes) * x.dtype.bytes for _, _, x in _products(kernel)}
    return PLAIN_SLOWDOWN * sum(min(size, sample.bytes(tensor)) for tensor, size in sizes.items())


def _along(row: Axis, access: Read) -> Read:
    """The same element, since the row is always 0. Its stride is one that TMA accepts."""
    return place_in(access.tensor, [at + row * VECTOR_BYTES if at.axes else at for at in access.indices])


def with_a_row(kernel: Kernel, temporaries: Temporaries, exact: bool) -> Staged | None:
    """A computed vector is stored first, unless it is the weights of an online softmax."""
    if kernel.writes_in_place or kernel.splits or any(x.extent is ONE for x in kernel.axes):
        return None
    if matmuls_in(kernel.values):
        return None
    vectors = [x.vector for x in _products(kernel) if is_half(x.vector.dtype) and not online_weight(x.node)]
    computed = dict.fromkeys(x for x in vectors if not (isinstance(x, Read) and x.guard is TRUE))
    earlier, kernel, *_ = with_parts_stored(kernel, computed, temporaries) or Staged([], kernel)
    reads = [x.vector for x in _products(kernel) if isinstance(x.vector, Read)] if vectors else []
    if not (reads and kernel.axes):
        return None
    row = Axis(INT, kernel.unused_name(), ONE)
    widened: dict[Node, Node] = {vector: _along(row, vector) for vector in reads}
    stores = [store._replace(place=_along(row, store.place)) for store in kernel.stores]
    kernel = with_fields(kernel, axes=(*kernel.axes[:-1], row, kernel.axes[-1]), stores=tuple(stores))
    kernel = choose_dtypes(kernel.with_values(replace(kernel.values, widened)), exact)
    return Staged(earlier, kernel) if matmul_nest_of(kernel) else None
