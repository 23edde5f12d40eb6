"""Rewrites that compute part of a kernel in another kernel before it, and read the stored result.

Fusion takes in all that one kernel can hold. These are the ways back, for when the parts are quicker.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace as with_fields
from itertools import islice, permutations, takewhile
from math import inf
from typing import NamedTuple

from xdsl.ir import Operation

from ....hardware.architectures import VECTOR_BYTES
from ....hardware.cost import LINE_BYTES
from ....hardware.latencies import SECTOR_BYTES
from ..algebra.build import constant, element_type, read, select, unwidened
from ..algebra.convolutions import as_convolution
from ..algebra.integers import (
    TYPICAL_EXTENT,
    at_least_zero,
    bounds,
    estimate,
    flatten,
    linear,
    points,
    unflatten,
)
from ..algebra.matmuls import Matmul, matmuls_in
from ..algebra.nodes import (
    BOOL,
    INT,
    Apply,
    Axis,
    Check,
    Node,
    Read,
    Reduce,
    Tensor,
    Times,
    axes_of,
    in_order,
    index,
    is_call,
    known,
    product,
)
from ..algebra.rewrite import find, guarded, has_loop, nodes_of, reduce, replace, substitute, walk
from ..algebra.windows import innermost_first
from ..fusion.axes import flattened, merge_axes, split_axes
from ..fusion.rules import (
    MAX_COLUMNS,
    MatmulNest,
    cached_row,
    gathers_apart,
    matmul_nest_of,
    missing,
    outermost_reductions,
    slots_of,
)
from ..plan import Kernel, Store, place_in
from .workload import Sample, suits_tma

_SHORT = 16  # Elements. A row of fewer is too short to load well.
_AFFINE = frozenset(("Sum", "Const", "Symbol", "floordiv", "mod"))
_CLAMPED = _AFFINE | {"min", "max"}
_LEAST_SLOTS = 4  # Less arithmetic than this is as cheap as a load.
_MANY_LAYERS = 4
_COMPUTED_GROWTH = 4
_MAX_ORDERS = 120  # Those of five axes.
_MANY_ELEMENTS = 2**16  # To scatter fewer takes less time than a launch.
_REPEATS = 1.5  # Padding alone makes a tensor at most about this much larger.


class Staged(NamedTuple):
    """Kernels that together do what one did. The last one makes its stores."""

    earlier: list[Kernel]
    last: Kernel
    growth: float = 1
    """How many times larger than usual its temporaries may be."""
    repair: Kernel | None = None
    """One more kernel, which checks their results and seldom has to change any."""


def _as_body(node: Node, axes: Sequence[Axis]) -> Node:
    """The formula with these axes renamed to those of a tensor."""
    return substitute([node], dict(zip(axes, axes_of(tuple(axis.extent for axis in axes)))))[0]


class Temporaries:
    """Makes the tensors that hold parts of formulas. Equal parts get the same tensor."""

    def __init__(self, numbers: Iterator[int]) -> None:
        self._numbers = numbers
        self._tensors: dict[object, Tensor] = {}
        self._keys: dict[Tensor, object] = {}

    def tensor(self, node: Node, axes: Sequence[Axis], op: Operation, key: object = ()) -> Tensor:
        """For a formula whose free axes are among these, which become the tensor's."""
        shape, body = tuple(axis.extent for axis in axes), _as_body(node, axes)
        if (body, shape, key) not in self._tensors:
            tensor = Tensor(next(self._numbers), shape, element_type(node.dtype), node.dtype, op, body)
            self._tensors[body, shape, key], self._keys[tensor] = tensor, key
        return self._tensors[body, shape, key]

    def like(self, model: Tensor, body: Node, op: Operation) -> Tensor:
        """A temporary that is laid out as another is, and holds another formula."""
        if (key := (body, model.shape, self._keys[model])) not in self._tensors:
            tensor = with_fields(model, number=next(self._numbers), op=op, body=body)
            self._tensors[key], self._keys[tensor] = tensor, self._keys[model]
        return self._tensors[key]


def memory_order(node: Node) -> list[Axis]:
    """A value's axes, outermost first: as in the largest tensor that it reads, but a long one last.

    The result of a convolution is channels-last.
    """
    for convolution in filter(None, map(as_convolution, matmuls_in([node]))):
        is_last = all(
            innermost_first(x)[:1] == [convolution.channels] for x in find(Read, [convolution.image])
        )
        if (
            (convolution.slides or is_last)
            and not convolution.sums_pixels
            and convolution.node.axes == node.axes
        ):
            others = [x for x in in_order(node.axes) if x not in (*convolution.pixels, convolution.filters)]
            return [*convolution.pixels, *others, convolution.filters]
    largest = max(find(Read, [node]), key=lambda access: points(access.axes), default=None)
    if (
        largest
        and not largest.axes >= node.axes
        and any(x.node.axes == node.axes for x in matmuls_in([node]))
    ):
        largest = None  # An operand says nothing about the order of a matmul's result.
    regular = (
        {x for at in largest.indices if at.kinds <= _CLAMPED for x in at.axes & node.axes}
        if largest
        else set()
    )
    known_order = [x for x in innermost_first(largest) if x in regular] if largest else []
    if largest and cached_row(largest):  # Neighbouring threads then gather from one row.
        known_order = [*in_order(largest.indices[-1].axes & node.axes - regular)[::-1], *known_order]
    order = list(dict.fromkeys([*known_order, *reversed(in_order(node.axes))]))[::-1]
    last = next((x for x in reversed(order) if points([x]) >= _SHORT), None)
    return sorted(order, key=lambda x: x is last)


def _reads_for_copies(kernel: Kernel, part: Node, tensor: Tensor) -> dict[Node, Node]:
    """Each pass of a softmax or a norm has its own copy of a part, along other axes. All read its tensor."""
    reads: dict[Node, Node] = {}
    for node in walk(kernel.values, lambda node: node.depth >= part.depth):
        if (node.depth, node.tensors) == (part.depth, part.tensors):
            orders = islice(permutations(memory_order(node)), _MAX_ORDERS)
            fitting = (axes for axes in orders if tuple(x.extent for x in axes) == tensor.shape)
            if (axes := next((x for x in fitting if _as_body(node, x) is tensor.body), None)) is not None:
                reads[node] = read(tensor, axes)
    return reads


def with_parts_stored(kernel: Kernel, parts: Iterable[Node], temporaries: Temporaries) -> Staged | None:
    """Parts with the same axes share a kernel, and so their loads."""
    stores, reads = defaultdict[tuple[Axis, ...], dict[Tensor, Store]](dict), dict[Node, Node]()
    for part in (x for x in parts if x not in reads):
        axes = memory_order(part)
        tensor = temporaries.tensor(part, axes, kernel.op)
        own = Kernel.storing(tensor)
        stores[own.axes][tensor] = own.stores[0]
        reads |= _reads_for_copies(kernel, part, tensor)
    if not reads:
        return None
    earlier = [
        Kernel(axes, tuple(own.values()), next(iter(own)).op, kernel.fused) for axes, own in stores.items()
    ]
    return Staged(earlier, kernel.with_values(replace(kernel.values, reads)))


def overlaps(access: Read) -> bool:
    """Whether it reads overlapping windows, so that a copy would be unfolded."""
    ranges = ((at, *bounds(at, TYPICAL_EXTENT)) for at in access.indices if linear(at))
    return any(len(at.axes) > 1 and points(at.axes) > high - low + 1 for at, low, high in ranges)


def unfolds(node: Node) -> bool:
    """Whether it slides a window, as a convolution does: stored, it would be many times its source."""
    sliding = (
        x for x in find(Read, [node]) if any(len(at.axes) > 1 and at.kinds <= _AFFINE for at in x.indices)
    )
    return any(points(x.axes) > estimate(x.tensor.size) * _REPEATS for x in sliding)


def _is_worth_sharing(node: Node, matmuls: bool) -> bool:
    """Masks are left in place, since later passes skip the tiles that they hide."""
    if isinstance(node, Reduce) or not node.axes or not node.kinds.isdisjoint(("State", "Scan")):
        return False
    is_mask = node.dtype == BOOL or (is_call(node, "select") and not node.operands[-1].tensors)
    if is_mask or (matmuls and has_loop(node)) or unfolds(node):
        return False
    return sum(map(slots_of, nodes_of([node]))) >= _LEAST_SLOTS


def _shared_values(kernel: Kernel) -> list[Node]:
    parts, matmuls = dict[Node, None](), bool(find(Times, kernel.values))
    for user in walk(kernel.values, lambda node: node not in parts):
        for operand in map(unwidened, user.operands) if isinstance(user, Apply) else ():
            if operand.axes < user.axes and missing(kernel, operand) and _is_worth_sharing(operand, matmuls):
                parts[operand] = None
    inner = {x for part in parts for x in walk(part.operands)}
    return [part for part in parts if part not in inner]


def with_shared_values_stored(kernel: Kernel, temporaries: Temporaries) -> Staged | None:
    """Compute once the values that are broadcast: a normalised vector, say, or a table of sines."""
    return with_parts_stored(kernel, _shared_values(kernel), temporaries)


def with_gathers_stored(kernel: Kernel, temporaries: Temporaries) -> Staged | None:
    """Store what a scattered gather finds, with its checks, if several passes would each gather it."""
    checks = [x for x in find(Check, kernel.values) if not has_loop(x) and "State" not in x.kinds]
    parts = [x for x in checks if any(map(gathers_apart, find(Read, [x])))]
    inner = set(walk(operand for part in parts for operand in part.operands))
    outermost = [x for x in parts if x not in inner]
    passes = len(outermost) + len(find(Reduce, kernel.values))
    return with_parts_stored(kernel, outermost, temporaries) if outermost and passes > 2 else None


def with_column_values_first(kernels: Sequence[Kernel], temporaries: Temporaries) -> list[Kernel]:
    """Store the slow functions of a matmul's column, such as a batch norm's scale, if many matmuls have some.

    One such kernel seldom pays for its launch. But they are independent, and so will share a few launches.
    """

    def values(kernel: Kernel) -> list[Node]:
        nest = matmul_nest_of(kernel)
        own = [x for x in _shared_values(kernel) if x.axes == {nest.columns}] if nest else []
        return [x for x in own if max(map(slots_of, walk([x]))) > 1]

    found = [(kernel, values(kernel)) for kernel in kernels]
    if sum(bool(parts) for _, parts in found) < _MANY_LAYERS:
        return list(kernels)
    staged = (with_parts_stored(kernel, parts, temporaries) or Staged([], kernel) for kernel, parts in found)
    return [kernel for x in staged for kernel in (*x.earlier, x.last)]


def packed(operand: Node, matmul: Matmul, kernel: Kernel, temporaries: Temporaries) -> Read:
    """A copy that is a batch of matrices. Several axes of a side lie as in the result, so they can merge."""
    sides, order = {*matmul.rows, *matmul.columns}, memory_order(operand)
    groups = {x: "K" if x in matmul.node.bound else "side" if x in sides else "batch" for x in order}
    last = next(groups[x] for x in reversed(order) if groups[x] != "batch")
    if len(side := [x for x in kernel.axes if groups.get(x) == "side"]) > 1:
        order, last = [*(x for x in order if x not in side), *side], "K"
    axes = sorted(order, key=lambda x: (groups[x] != "batch", groups[x] == last))
    return padded_copy(operand, axes, kernel, temporaries)


def lengthened(operand: Node, along: Axis, length: Node | int) -> tuple[Node, Axis]:
    """A value with zeros after its end along an axis, and the longer axis."""
    longer = Axis(INT, along.name, index(length))
    exists = at_least_zero(along.extent - longer - 1)
    element = guarded(substitute([operand], {along: longer})[0], exists)
    return select(exists, element, constant(0, operand.dtype)), longer


def padded_copy(operand: Node, axes: Sequence[Axis], kernel: Kernel, temporaries: Temporaries) -> Read:
    """A copy with these axes. Zeros fill rows to whole vectors or lines."""
    length, size = known(axes[-1].extent) or 0, operand.dtype.bytes
    if not (spare := -length % ((LINE_BYTES if length * size > 8 * LINE_BYTES else VECTOR_BYTES) // size)):
        return place_in(temporaries.tensor(operand, axes, kernel.op), axes)
    padded, longer = lengthened(operand, axes[-1], length + spare)
    tensor = temporaries.tensor(padded, [*axes[:-1], longer], kernel.op, "padded")
    tensor.zero_padded = True
    return place_in(tensor, axes)


def growth_for(operands: Iterable[Node]) -> float:
    """An operand may have more axes than anything that it reads. The program as written stores it too."""
    is_larger = any(all(y.axes < x.axes for y in find(Read, [x])) for x in operands)
    return _COMPUTED_GROWTH if is_larger else 1


def with_operands_stored(kernel: Kernel, temporaries: Temporaries) -> Staged | None:
    """Store each operand of a matmul that TMA cannot load: computed, unaligned, strided or gathered."""
    sides = (x for node in find(Times, kernel.values) for x in node.operands if not has_loop(x))
    if any(map(overlaps, find(Read, sides))):  # `repacking` copies a convolution's operands.
        return None
    kernel, reads = merge_axes(kernel), dict[Node, Node]()
    names = (nest.rows.name, nest.columns.name) if (nest := matmul_nest_of(kernel)) else ()
    for matmul in (x for x in matmuls_in(kernel.values) if isinstance(x.node.body, Times)):
        tiled = {
            x for x in (*matmul.rows, *matmul.columns) if not nest or x.name in names or x not in kernel.axes
        }
        batch = matmul.node.axes - tiled
        for side in () if matmul.term.scale else matmul.term.sides:
            operand = side if side.dtype.bytes == 2 else unwidened(side)
            loadable = isinstance(operand, Read) and suits_tma(operand, batch, Sample())
            if operand.tensors and not (loadable or has_loop(operand) or unfolds(operand)):
                reads[operand] = packed(operand, matmul, kernel, temporaries)
    copies = dict.fromkeys(tensor for place in reads.values() for tensor in place.tensors)
    earlier = [split_axes(kernel.helper(x)) for x in copies]
    last = kernel.with_values(replace(kernel.values, reads))
    return Staged(earlier, last, growth_for(reads)) if reads else None


def crossed_reads(kernel: Kernel) -> list[Read]:
    """The whole tiles that a matmul's epilogue loads across the direction in which it stores."""
    if not (nest := matmul_nest_of(kernel)):
        return []
    whole = (x for x in kernel.epilogue if isinstance(x, Read) and x.axes >= {nest.rows, nest.columns})
    return [x for x in whole if innermost_first(x)[:1] != innermost_first(kernel.stores[0].place)[:1]]


def _materialisation_point(kernel: Kernel, start: Reduce, layer: Sequence[Reduce]) -> Node:
    """Follow a reduction's elementwise users, and take the last one with the smallest dtype."""
    users = defaultdict[Node, list[Node]](list)
    for node in walk(kernel.values, has_loop):
        for operand in set(node.operands):
            users[operand].append(node)
    best = node = start
    crossed = set(crossed_reads(kernel))
    while len(users[node]) == 1 and node not in kernel.values:
        (node,) = users[node]
        if not isinstance(node, Apply) or node.axes != start.axes or "State" in node.kinds:
            break
        if any(x not in layer for x in find(Reduce, [node])) or not crossed.isdisjoint(find(Read, [node])):
            break
        if node.dtype.bytes <= best.dtype.bytes:
            best = node
    return best


def _weighs_scores(nest: MatmulNest) -> bool:
    """Whether the outer matmuls of a chain take exponentials of the inner ones, as attention's do."""
    weights = (x for x in walk(x.node.body for x in nest.outer) if is_call(x, "exp", "exp2") and has_loop(x))
    is_narrow = all(points(x.node.bound) <= MAX_COLUMNS for x in nest.inner)
    return bool(is_narrow or nest.others) and any(weights)


def with_reductions_stored(kernel: Kernel, temporaries: Temporaries) -> Staged | None:
    """Store a reduction that needs no other, and those over the same axes: a row's statistics, say.

    Attention's scores grow with the square of its length. They are stored only if that length is known, and
    the head is so wide that several tiles would each compute them.
    """
    nest = matmul_nest_of(kernel)
    are_scores = nest is not None and bool(nest.inner) and _weighs_scores(nest)
    if nest and are_scores and nest.others:
        lengths = nest.rows, *nest.outer[0].node.bound
        is_narrow = nest.whole and all(points(x.node.bound) <= MAX_COLUMNS for x in nest.inner)
        if is_narrow or not all(known(x.extent) for x in lengths):
            return None
    found = [node for node in find(Reduce, kernel.values) if "State" not in node.kinds]
    first = next((node for node in found if "Reduce" not in node.body.kinds), None)
    layer = [node for node in found if first and (node.axes, node.bound) == (first.axes, first.bound)]
    layer = [node for node in layer if set(find(Reduce, [node])) <= set(layer)]
    if len(layer) > 1 and all(isinstance(x.body, Times) for x in layer):
        # Matmuls with no operand in common gain nothing from one loop, and each narrows the others' tiles.
        layer = [x for x in layer if not set(x.body.operands).isdisjoint(layer[0].body.operands)]
    parts = dict.fromkeys(_materialisation_point(kernel, node, layer) for node in layer)
    is_all = len(layer) == len(found) and not any(missing(kernel, x) for x in parts)
    if kernel.splits or (is_all and not crossed_reads(kernel)):
        return None
    staged = with_parts_stored(kernel, parts, temporaries)
    left = find(Reduce, staged.last.values) if staged else ()
    if any((x.depth, x.tensors) == (layer[0].depth, layer[0].tensors) for x in left):
        staged = with_parts_stored(kernel, layer, temporaries)  # Its copies have different users.
    # The program as written stores a matmul's result too, however large it is.
    is_fixed = all(known(x.extent) for part in parts for x in part.axes)
    return staged and staged._replace(growth=inf if is_fixed and matmuls_in(parts) and not are_scores else 1)


def with_row_totals_stored(kernel: Kernel, temporaries: Temporaries) -> Staged | None:
    """Reduce each row first, if the terms of a reduction over several rows need statistics of their own row.

    A mean of divergences between softmaxes is such a case. A block then reads each row once.
    """
    for node in outermost_reductions(kernel) if not matmuls_in(kernel.values) else ():
        inner = frozenset().union(*(x.axes for x in find(Reduce, [node.body])))
        rows, rest = ([x for x in node.bound if (x in inner) == wanted] for wanted in (True, False))
        if rows and rest and "State" not in node.kinds:
            part = reduce(node.combiner, rest, node.body)
            axes = memory_order(part)
            tensor = temporaries.tensor(part, axes, kernel.op)
            total = reduce(node.combiner, rows, read(tensor, axes))
            first = kernel.helper(tensor)
            return Staged([first], kernel.with_values(replace(kernel.values, {node: total})))
    return None


def is_scattered(store: Store, matmul: Matmul, nest: MatmulNest) -> bool:
    """Whether a tile of the matmul holds only a few of the bytes of each memory sector that it writes."""
    order, (filters, pixels) = innermost_first(store.place), sorted((matmul.rows, matmul.columns), key=points)
    side = next((x for x in (filters, pixels) if set(order[:1]) & set(x)), ())
    run = list(takewhile(side.__contains__, order))
    is_short = points(run) * store.place.dtype.bytes < SECTOR_BYTES
    is_partial = len(run) < len(side) if side is filters else {nest.rows, nest.columns}.isdisjoint(run)
    return is_short and is_partial and points(order) >= _MANY_ELEMENTS


def with_results_unscattered(kernel: Kernel, temporaries: Temporaries) -> list[Kernel]:
    """Store a matmul with its filters last and transpose that, if its result interleaves the two sides.

    A pixel shuffle does, and so does a transposed convolution whose result is channels-first.
    """
    nest, (store, *others) = matmul_nest_of(kernel), kernel.stores
    if not nest or others or kernel.writes_in_place or len(find(Reduce, kernel.values)) > 1:
        return [kernel]
    if not is_scattered(store, matmul := nest.outer[0], nest):
        return [kernel]
    # The rest of the epilogue goes with the transposition, if it reads tensors that lie as the result does.
    whole = (x for x in walk([store.value], has_loop) if x.axes == matmul.node.axes)
    alone = [x for x in whole if all(y.axes < x.axes or y.axes - x.axes for y in find(Read, [x]))]
    enough = (x for x in alone[::-1] if not has_loop(replace([store.value], {x: constant(0, x.dtype)})[0]))
    part = min(enough, key=lambda x: x.dtype.bytes, default=matmul.node)
    order, side = innermost_first(store.place)[::-1], min((matmul.rows, matmul.columns), key=points)
    longest = max(side, key=lambda x: estimate(x.extent))
    last = [longest] if points([longest]) >= _SHORT else [x for x in order if x in side]
    outer, extents = [x for x in order if x not in last], [x.extent for x in last]
    filters = Axis(INT, longest.name, product(extents))
    (merged,) = substitute([part], dict(zip(last, unflatten(filters, extents))))
    tensor = temporaries.tensor(merged, [*outer, filters], kernel.op)
    first, place = kernel.helper(tensor), [*outer, flatten(last, extents)]
    return [first, flattened(kernel.with_values(replace(kernel.values, {part: read(tensor, place)})))]
