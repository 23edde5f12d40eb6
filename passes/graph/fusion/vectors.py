"""A vector times a matrix, as a product of one row.

Sums along a matrix's contiguous axis stream well with plain loads. Sums across it do not: each thread would
hold a partial sum for every element that it has on its way. The tensor cores' rings have no such limit, so
the vector gets an axis of rows, of extent 1, and the kernel is then tiled like any other product.
"""

from ..algebra.build import read, unwidened
from ..algebra.integers import points
from ..algebra.nodes import INT, ONE, TRUE, Axis, Node, Read, Reduce, Times
from ..algebra.products import factors
from ..algebra.rewrite import find, reduce, replace
from ..algebra.windows import innermost_first
from ..plan import Kernel, Store
from .arithmetic import F32, is_half
from .rules import matrix_of

_LEAST_ELEMENTS = 2**18  # A smaller matrix is read in the time of a launch either way.
_ROW = Axis(INT, "p_row", ONE)


def _along_row(access: Read) -> Node:
    """The same element, since the row is always 0."""
    return read(access.tensor, [at + _ROW if at.axes else at for at in access.indices])


def _as_product(node: Reduce, columns: Axis) -> Node | None:
    sides = [unwidened(factor) for factor in factors(node.body)]
    reads = [x for x in sides if isinstance(x, Read) and is_half(x.format) and x.guard is TRUE]
    if (node.combiner, node.format, len(node.bound), len(sides), len(reads)) != ("add", F32, 1, 2, 2):
        return None
    vector, matrix = sorted(reads, key=lambda x: len(x.axes))
    if vector.axes != set(node.bound) or innermost_first(matrix) != [columns, *node.bound]:
        return None
    if vector.format != matrix.format or points(matrix.axes) < _LEAST_ELEMENTS:
        return None
    return reduce("add", node.bound, Times(node.format, "times", _along_row(vector), matrix))


def with_a_row(kernel: Kernel) -> Kernel:
    """The kernel as products, if all its reductions are of that kind; else as it is."""
    if len(kernel.axes) != 1 or kernel.writes_in_place:
        return kernel
    found = {node: _as_product(node, kernel.axes[0]) for node in find(Reduce, kernel.values)}
    products: dict[Node, Node] = {old: new for old, new in found.items() if new is not None}
    if not products or len(products) < len(found):
        return kernel
    places = [place for store in kernel.stores if isinstance(place := _along_row(store.place), Read)]
    stores = tuple(map(Store, places, replace(kernel.values, products)))
    widened = Kernel((_ROW, *kernel.axes), stores, kernel.op)
    return widened if len(stores) == len(kernel.stores) and matrix_of(widened) else kernel
