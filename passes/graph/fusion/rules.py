"""Whether a kernel can hold its reductions: each computed once, with work enough for every block."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from ..algebra.integers import estimate, points
from ..algebra.nodes import Axis, Node, Read, Reduce, is_call, known
from ..algebra.products import Product, as_product, products_in, unconverted
from ..algebra.rewrite import find, walk
from ..plan import Kernel

MAX_COLUMNS = 256  # The widest accumulator of the tensor cores.
MAX_PRODUCTS = 3  # Accumulators that can share a block's registers and still be worth their instructions.
FEW_ROWS = 64  # With fewer independent rows than this, a block for each leaves most of the GPU idle.
LONG_ROW = 2**18  # Elements that one block gets through in the time of a few launches.
_DEEP_ENOUGH = 4  # How much larger than its neighbours a product must be for storing it to cost too much.


class Matrix(NamedTuple):
    """The two axes along which a kernel with products is tiled."""

    rows: Axis
    columns: Axis
    outer: list[Product]
    inner: list[Product]
    """Those inside the loop of another."""
    others: list[Reduce]
    whole: bool
    """Whether one tile must hold all the columns."""


def depth_axis(node: Reduce) -> Axis:
    """The axis that a product steps through a tile at a time."""
    return max(reversed(node.bound), key=lambda axis: min(estimate(axis.extent), MAX_COLUMNS))


def missing(kernel: Kernel, node: Node) -> list[Axis]:
    """The kernel's axes along which a value does not change."""
    names = {axis.name for axis in node.axes}
    return [axis for axis in kernel.axes if axis.name not in names]


def _is_weight(node: Node) -> bool:
    """Whether it is an exponential, or will be once the tensor that it reads is computed in place."""
    while isinstance(node := unconverted(node), Read) and node.tensor.body:
        node = node.tensor.body
    return is_call(node, "exp", "exp2")


def _can_go_online(node: Reduce) -> bool:
    return node.combiner in ("max", "and") or (node.combiner == "add" and _is_weight(node.body))


def _arranged(kernel: Kernel, products: list[Product], rows: Axis, columns: Axis) -> Matrix | None:
    outer = [x for x in products if x.separates(rows.name, columns.name) and not missing(kernel, x.node)]
    nested = set(find(Reduce, [product.node.body for product in outer]))
    outer = [product for product in outer if product.node not in nested]
    inner = [product for product in products if product not in outer]
    others = [node for node in find(Reduce, kernel.values) if not as_product(node)]
    if not outer or max(len(outer), len(inner)) > MAX_PRODUCTS:
        return None
    narrow = (known(columns.extent) or MAX_COLUMNS + 1) <= MAX_COLUMNS
    loops = {product.node.bound for product in outer}
    along_row = [node for node in others if node.bound == (columns,)]
    online = [node for node in others if node not in along_row]
    if any(not set(missing(kernel, node)) <= {columns} or columns in node.axes for node in others):
        return None
    if any(
        node.bound not in loops or not _can_go_online(node) or not node.axes <= set(kernel.axes)
        for node in online
    ):
        return None
    for product in inner:
        (depth, *_) = (depth_axis(x.node) for x in outer)
        if (
            len(outer) > 1
            or not product.separates(rows.name, depth.name)
            or missing(kernel, product.node) != [columns]
        ):
            return None
        small = _DEEP_ENOUGH * max(points(product.node.bound), estimate(columns.extent))
        if not online and not (narrow and small <= min(points([rows]), points([depth]))):
            return None
    whole = bool(along_row) or columns not in kernel.axes
    if whole and not narrow:
        return None
    return Matrix(rows, columns, outer, inner, others, whole or (narrow and bool(online or inner)))


def matrix_of(kernel: Kernel) -> Matrix | None:
    """How a kernel's products can all run on tiles; None if it has none, or they cannot."""
    products = products_in(kernel.values)
    if not products or any(not value.kinds.isdisjoint(("Fold", "Scan")) for value in kernel.values):
        return None
    widest = {axis.name: axis for axis in kernel.axes}
    order = list(widest)

    def place(axis: Axis) -> int:
        return order.index(axis.name) if axis.name in order else len(order)

    def longest(group: Sequence[Axis]) -> Axis:
        best = max(group, key=lambda axis: (min(estimate(axis.extent), MAX_COLUMNS), place(axis)))
        return widest.get(best.name, best)

    # The output's contiguous axis is best along the columns, but the rest of the kernel may not allow it.
    first, second = sorted(map(longest, (products[-1].rows, products[-1].columns)), key=place)
    for rows, columns in ((first, second), (second, first)):
        if rows in kernel.axes and (matrix := _arranged(kernel, products, rows, columns)):
            return matrix
    return None


def outermost_reductions(kernel: Kernel) -> list[Reduce]:
    return [x for x in find(Reduce, kernel.values) if x.axes <= set(kernel.axes)]


def swept_axes(kernel: Kernel) -> list[Axis]:
    """The axes that a block must cover all of, since some reduction serves every point along them."""
    lacking = [missing(kernel, node) for node in outermost_reductions(kernel)]
    counts = {axis: sum(axis in axes for axes in lacking) for axis in kernel.axes}
    return sorted((axis for axis in kernel.axes if counts[axis]), key=lambda axis: counts[axis])


def holds(kernel: Kernel) -> bool:
    if any(not value.kinds.isdisjoint(("Fold", "Scan")) for value in kernel.values):
        return False
    if products_in(kernel.values):
        return matrix_of(kernel) is not None
    outermost, swept = outermost_reductions(kernel), swept_axes(kernel)
    nested = [node for node in find(Reduce, kernel.values) if node not in outermost]
    if nested and (swept or len(outermost) > 1 or any(missing(kernel, node) for node in nested)):
        return False
    served = sorted((node.axes for node in outermost), key=len)
    if not all(a <= b for a, b in pairwise(served)):
        return False
    rows = points(axis for axis in kernel.axes if axis not in swept)
    serial = [swept, *(list(node.axes - set(kernel.axes)) + list(node.bound) for node in nested)]
    if swept:
        serial += [list(node.bound) for node in outermost]
    unknown = any(known(axis.extent) is None for axes in serial for axis in axes)
    return rows >= FEW_ROWS or (max(map(points, serial)) <= LONG_ROW and not (unknown and rows == 1))


def size_of(kernel: Kernel) -> int:
    return sum(1 for _ in walk(kernel.values))
