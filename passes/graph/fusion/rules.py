"""Whether one kernel can hold some reductions at all. Whether it should is for the cost model to say."""

from collections.abc import Sequence
from itertools import pairwise
from math import inf, prod
from typing import NamedTuple

from ....hardware import wgmma
from ....hardware.latencies import FUNCTION_SLOTS
from ..algebra.integers import estimate, points
from ..algebra.matmuls import Matmul, as_matmul, matmuls_in, unconverted
from ..algebra.memo import remembered
from ..algebra.nodes import Apply, Axis, Check, Node, Read, Reduce, Scan, is_call, known
from ..algebra.rewrite import find, nodes_of
from ..plan import Kernel

MAX_COLUMNS = 256  # The widest accumulator of the tensor cores.
MAX_MATMULS = 3  # Accumulators that can share a block's registers and still be worth their instructions.
_CACHED_BYTES = 2**14  # A block's share of L1.
_MAX_SCANNED = 2**14  # The elements of a tile that one block's registers hold.


class MatmulNest(NamedTuple):
    """The two axes along which a kernel with matmuls is tiled."""

    rows: Axis
    columns: Axis
    outer: list[Matmul]
    inner: list[Matmul]
    """Those inside the loop of another."""
    others: list[Reduce]
    whole: bool
    """Whether one tile must hold all the columns."""


def k_axis(node: Reduce) -> Axis:
    """The axis that a matmul steps through a tile at a time."""
    return max(reversed(node.bound), key=lambda axis: min(estimate(axis.extent), MAX_COLUMNS))


def missing(kernel: Kernel, node: Node) -> list[Axis]:
    """The kernel's axes along which a value does not change."""
    names = {axis.name for axis in (*node.axes, *(split.piece for split in kernel.splits))}
    return [axis for axis in kernel.axes if axis.name not in names]


def is_weight(node: Node) -> bool:
    """Whether it is an exponential, or will be once the tensor that it reads is computed in place."""
    while isinstance(node := unconverted(node), Read) and node.tensor.body:
        node = node.tensor.body
    return is_call(node, "exp", "exp2")


def _can_go_online(node: Reduce) -> bool:
    return node.combiner in ("max", "and") or (node.combiner == "add" and is_weight(node.body))


def _encloses(node: Reduce, matmuls: list[Matmul], tile: set[Axis]) -> bool:
    """Whether it adds up a function of all these matmuls' results along their batch axes. Each K is short."""
    inside = set(find(Reduce, [node.body]))
    is_batch = all(x.node.axes >= set(node.bound) for x in matmuls) and node.axes >= tile
    is_short = all(points(x.node.bound) <= MAX_COLUMNS for x in matmuls)
    is_function = inside == {x.node for x in matmuls} and unconverted(node.body) not in inside
    return node.combiner == "add" and is_batch and is_short and is_function


def _arranged(kernel: Kernel, matmuls: list[Matmul], rows: Axis, columns: Axis) -> MatmulNest | None:
    outer = [x for x in matmuls if x.separates(rows.name, columns.name) and not missing(kernel, x.node)]
    nested = set(find(Reduce, [matmul.node.body for matmul in outer]))
    outer = [matmul for matmul in outer if matmul.node not in nested]
    inner = [matmul for matmul in matmuls if matmul not in outer]
    others = [node for node in find(Reduce, kernel.values) if not as_matmul(node)]
    if not outer or max(len(outer), len(inner)) > MAX_MATMULS:
        return None
    narrow = (known(columns.extent) or MAX_COLUMNS + 1) <= MAX_COLUMNS
    loops = {matmul.node.bound for matmul in outer}
    # A sum over the batch of whole tiles that matmuls give is a loop around those.
    around = [x for x in others if not (inner or missing(kernel, x)) and _encloses(x, outer, {rows, columns})]
    across = [node for node in others if node not in around]
    along_row = [node for node in across if node.bound == (columns,)]
    online = [node for node in across if node not in along_row]
    if any(not set(missing(kernel, node)) <= {columns} or columns in node.axes for node in across):
        return None
    if any(
        node.bound not in loops or not _can_go_online(node) or not node.axes <= set(kernel.axes)
        for node in online
    ):
        return None
    for matmul in inner:
        (k, *_) = (k_axis(x.node) for x in outer)
        if (
            len(outer) > 1
            or not matmul.separates(rows.name, k.name)
            or missing(kernel, matmul.node) != [columns]
        ):
            return None
        if not online and not narrow:
            return None
    whole = bool(along_row) or columns not in kernel.axes
    if whole and not narrow:
        return None
    return MatmulNest(rows, columns, outer, inner, others, whole or (narrow and bool(online or inner)))


@remembered
def matmul_nest_of(kernel: Kernel) -> MatmulNest | None:
    """How a kernel's matmuls can all run on tiles; None if it has none, or they cannot."""
    matmuls = matmuls_in(kernel.values)
    if not matmuls or kernel.has_ordered_loops:
        return None
    widest = {axis.name: axis for axis in kernel.axes}
    order = list(widest)

    def place(axis: Axis) -> int:
        return order.index(axis.name) if axis.name in order else len(order)

    def longest(group: Sequence[Axis]) -> Axis:
        def length(axis: Axis) -> int:
            """Any other axis than the output's contiguous one would scatter the stores."""
            is_last = place(axis) == len(order) - 1 and estimate(axis.extent) >= wgmma.ROWS
            return MAX_COLUMNS if is_last else min(estimate(axis.extent), MAX_COLUMNS)

        best = max(group, key=lambda axis: (length(axis), place(axis)))
        return widest.get(best.name, best)

    # The output's contiguous axis is best along the columns, but the rest of the kernel may not allow it.
    first, second = sorted(map(longest, (matmuls[-1].rows, matmuls[-1].columns)), key=place)
    for rows, columns in ((first, second), (second, first)):
        if rows in kernel.axes and (nest := _arranged(kernel, matmuls, rows, columns)):
            return nest
    return None


def outermost_reductions(kernel: Kernel) -> list[Reduce]:
    return [x for x in find(Reduce, kernel.values) if x.axes <= set(kernel.axes)]


def holds(kernel: Kernel) -> bool:
    """Whether the kernel has some tiling under which no block repeats another's reductions."""
    if kernel.has_ordered_loops:
        return False
    if matmuls_in(kernel.values):
        return matmul_nest_of(kernel) is not None
    return _reductions_nest(kernel)


def whole_axes(kernel: Kernel) -> set[Axis]:
    """The axes that one tile must cover, because no loop could carry the totals of the scans along them.

    A loop can if it is the only one around the stores, and only elementwise work follows the scans.
    """
    if not (scans := find(Scan, kernel.values)) or any(x.axis is scans[0].axis for x in kernel.splits):
        return set()
    along, nested = {x.axis for x in scans}, any("Scan" in x.body.kinds for x in scans)
    nested = nested or any("Scan" in x.kinds for x in find(Reduce, kernel.values))
    serve_rows = all(set(missing(kernel, x)) == along for x in outermost_reductions(kernel))
    return set() if len(along) == 1 and serve_rows and not nested else along


def holds_with_scans(kernel: Kernel) -> bool:
    """As `holds`, for a kernel without matmuls that may also have scans."""
    if any("Fold" in x.kinds for x in kernel.values) or not all(x.detail for x in find(Scan, kernel.values)):
        return False
    whole = whole_axes(kernel)
    tiles = {x.axes & whole for x in nodes_of(kernel.values)} if whole else ()
    fits = all(prod(known(x.extent) or inf for x in tile) <= _MAX_SCANNED for tile in tiles)
    return fits and len(whole) <= 2 and _reductions_nest(kernel)


def _reductions_nest(kernel: Kernel) -> bool:
    outermost = outermost_reductions(kernel)
    for node in (node for node in find(Reduce, kernel.values) if node not in outermost):
        if any(not inner.axes.isdisjoint(node.bound) for inner in find(Reduce, [node.body])):
            return False
        if prod(known(axis.extent) or inf for axis in missing(kernel, node)) > MAX_COLUMNS:
            return False
    served = sorted((node.axes for node in outermost), key=len)
    return all(a <= b for a, b in pairwise(served))


def cached_row(access: Read) -> int:
    """The bytes of a row, if a gather takes single elements from within rows that L1 can hold. Else 0.

    A loop that searches a row may have a longer one, since its threads mostly probe the same places.
    """
    indices, shape = access.indices, access.tensor.shape
    if not indices or any(at.tensors or "State" in at.kinds for at in indices[:-1]):
        return 0
    size = estimate(shape[-1]) * access.dtype.bytes
    if "State" in indices[-1].kinds:
        return min(size, _CACHED_BYTES)
    return size if indices[-1].tensors and size <= _CACHED_BYTES else 0


@remembered
def gathers_apart(access: Read) -> bool:
    """Whether a gather takes each element from another place, in rows and a table too large for L1."""
    indirect = any(at.tensors and not at.axes.isdisjoint(access.indices[-1].axes) for at in access.indices)
    is_large = estimate(access.tensor.size) * access.dtype.bytes > _CACHED_BYTES
    return indirect and is_large and not cached_row(access)


def size_of(kernel: Kernel) -> int:
    return len(nodes_of(kernel.values))


@remembered
def slots_of(node: Node) -> float:
    """The issue slots that one element of a node takes, apart from its operands and from memory."""
    if not isinstance(node, Apply):
        return float(isinstance(node, Check))
    widest = max(node.dtype.bytes, node.operands[-1].dtype.bytes)
    doubled = widest == 8 and bool(node.tensors)
    return FUNCTION_SLOTS.get(node.function, 1) * (3 if doubled else 1)
