"""The schedule for sliding windows: each thread computes a small patch of the result, in registers.

It serves depthwise convolutions, pooling, resizing and stencils. A patch is one vector along the result's
contiguous axis, times a few rows. The rows and the window's taps are unrolled, so a value that several of
them read is one node, and is loaded once. The patches are numbered in the order of memory and dealt to
consecutive threads, so that no lane idles whatever the extents are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace as with_fields
from functools import partial, reduce
from itertools import product as combinations
from math import gcd, inf, prod

from ....hardware import cost
from ....hardware.architectures import LANES, MAX_EXTENT, VECTOR_BYTES, WARPGROUP, Architecture
from ....hardware.latencies import CLOCK, DIVISION_SLOTS, QUARTERS
from ....hardware.occupancy import occupancy
from ..algebra import nodes
from ..algebra.build import all_of, apply, unwidened
from ..algebra.integers import at_least_zero, floordiv, linear, points, unflatten
from ..algebra.matmuls import matmuls_in
from ..algebra.memo import remembered
from ..algebra.nodes import (
    INT,
    ONE,
    ZERO,
    Axis,
    Node,
    Read,
    Reduce,
    Times,
    axes_among,
    axis,
    index,
    is_call,
    known,
)
from ..algebra.rewrite import find, guarded, has_loop, replace, substitute, transform, walk
from ..algebra.rewrite import reduce as reduction
from ..algebra.windows import innermost_first
from ..fusion.rules import slots_of
from ..plan import MAX_STORES, Kernel, Launch, Part, PatchWork, Store, Tiling, place_in
from .plain_cost import CONSTANTS
from .staging import Staged, Temporaries
from .steps import Timed
from .workload import Sample, traffic

THREADS = WARPGROUP * LANES
MAX_TAPS = 1024  # Of a window. A longer reduction is better shared among threads.
MAX_UNROLLED = 100  # Taps times rows, beyond which the code is long and the registers run out.
MAX_READS = 1000  # Of one row. A reduction of reductions would otherwise unroll to the product of their taps.
MAX_STRIP = 8  # Rows. Taller strips leave too few threads.
MAX_REGISTERS = 200
MAX_SIDE = 8  # Of a matmul, such as the filters of a group. A wider one belongs on the tensor cores.
LEAST_GAIN = 1.03  # More rows must be this much quicker, since they take longer to compile.
SMALL_SHARE = 16  # A table is small if the kernel has this many points for each of its elements.


def _sliding_axes(kernel: Kernel) -> list[Axis]:
    """The kernel's axes along which a read is shifted, strided or scaled, innermost first."""
    indices = (at for x in find(Read, kernel.values) for at in x.indices)
    moved = {x for at in indices if not (isinstance(at, Axis) or at.tensors) for x in at.axes}
    return [x for x in innermost_first(kernel.stores[0].place) if x in moved]


def _suits(kernel: Kernel) -> bool:
    if kernel.splits or kernel.writes_in_place or not _sliding_axes(kernel):
        return False
    if any(min(points(x.rows), points(x.columns)) > MAX_SIDE for x in matmuls_in(kernel.values)):
        return False
    if kernel.has_ordered_loops:
        return False
    whole = all(store.place.axes == set(kernel.axes) for store in kernel.stores)
    return whole and all(
        prod(known(x.extent) or inf for x in node.bound) <= MAX_TAPS for node in find(Reduce, kernel.values)
    )


@remembered
def _with_taps_unrolled(node: Reduce, taps: tuple[Axis, ...]) -> Node:
    places = combinations(*(range(known(x.extent)) for x in taps))
    terms = [substitute([node.body], dict(zip(taps, map(index, at))))[0] for at in places]
    rest = [x for x in node.bound if x not in taps]
    return reduction(node.combiner, rest, reduce(partial(apply, node.combiner), terms))


def _unrolled(kernel: Kernel, shared: Sequence[Axis], rows: int) -> Kernel | None:
    """Unroll the taps that slide along the `shared` axes, and the others too while the code stays short."""

    def rule(node: Node) -> Node:
        if not isinstance(node, Reduce):
            return node
        indices = [at for x in find(Read, [node.body]) for at in x.indices if not at.axes.isdisjoint(shared)]
        taps = [x for x in node.bound if any(x in at.axes for at in indices)]
        if points(node.bound) * rows <= MAX_UNROLLED:
            taps = node.bound
        reads = sum(not x.axes.isdisjoint(taps) for x in find(Read, [node.body]))
        if points(taps) * rows > MAX_UNROLLED or points(taps) * reads > MAX_READS:
            raise OverflowError
        return _with_taps_unrolled(node, tuple(taps))

    try:
        return kernel.with_values(transform(kernel.values, rule, has_loop))
    except OverflowError:
        return None


def _jammed(kernel: Kernel, old: Axis, rows: int) -> tuple[Kernel, Node]:
    """Let each point make the stores of several steps along an axis. Also return the new, shorter axis."""
    new, stores = axis(old.name, floordiv(old.extent + (rows - 1), index(rows))), list[Store]()
    for row in range(rows):
        exists = at_least_zero(old.extent - new * rows - row - 1)
        for place, value, combiner in kernel.over([], {old: new * rows + row}).stores:
            guard = all_of([place.guard, exists])
            stores.append(
                Store(place_in(place.tensor, place.indices, guard), guarded(value, exists), combiner)
            )
    axes = axes_among(new if x is old else x for x in kernel.axes)
    return with_fields(kernel, axes=axes, stores=tuple(stores)), new


def _vector_length(kernel: Kernel, contiguous: Axis) -> int:
    narrowest = min(store.place.dtype.bytes for store in kernel.stores)
    return gcd(VECTOR_BYTES // max(narrowest, 2), known(contiguous.extent) or 1)


def _patch(
    kernel: Kernel, order: Sequence[Axis], along: Axis | None, rows: int, length: int
) -> Kernel | None:
    """The kernel over its patches, and last over the lanes of each. `order` is its axes, outermost first."""
    outer, lanes = list[Node](order), Axis(INT, kernel.unused_name(), index(length))
    if length > 1:
        outer[-1] = axis(order[-1].name, floordiv(order[-1].extent, index(length)))
        kernel = kernel.over([*outer, lanes], {order[-1]: outer[-1] * length + lanes})
    shared = [x for x, count in ((along, rows), (lanes, length)) if x and count > 1]
    if (unrolled := _unrolled(kernel, shared, rows)) is None:
        return None
    if along and rows > 1:
        unrolled, outer[outer.index(along)] = _jammed(unrolled, along, rows)
    return with_fields(unrolled, axes=(*axes_among(outer), lanes))


def _dealt(patch: Kernel, work: PatchWork) -> Part | None:
    """The same with the patches numbered along one axis. If that might be too long, the outermost stays."""
    *axes, lanes = patch.axes
    fits = (known(nodes.product(x.extent for x in axes)) or inf) <= MAX_EXTENT
    kept, axes = ([], axes) if fits or len(axes) < 2 else (axes[:1], axes[1:])
    count = nodes.product(x.extent for x in axes)
    if not axes or (known(count) or 0) > MAX_EXTENT:
        return None
    thread = Axis(INT, axes[-1].name, count)
    sizes = {thread: THREADS} | ({} if lanes.extent is ONE else {lanes: known(lanes.extent)})
    kernel = patch.over([*kept, *sizes], dict(zip(axes, unflatten(thread, [x.extent for x in axes]))))
    positions = {x.name: position for position, x in enumerate(sizes)}
    return Part(kernel, Tiling(len(sizes), list(kernel.axes), [], sizes, positions, patch=work))


def tilings(kernel: Kernel, sample: Sample, target: Architecture) -> Iterator[Timed]:
    """The quickest patch, if the kernel slides a window and has no tables to transpose first."""
    if not _suits(kernel) or _crossed_tables(kernel):
        return
    order, sliding = innermost_first(kernel.stores[0].place)[::-1], _sliding_axes(kernel)
    # Neighbouring threads share the innermost halo through L1, so a thread's own rows run along the next.
    along = next((x for x in reversed(sliding[:2]) if x is not order[-1]), None)
    counts = range(1, MAX_STORES // len(kernel.stores) + 1)
    even = [x for x in counts if along and (known(along.extent) or 1) % x == 0]
    length = _vector_length(kernel, order[-1])
    if not along and length == 1:  # The loads can be vectors even so.
        along = order[-1]
    counts = even if len(even) > 1 else [x for x in counts if x in (1, 2, 4)] if along else [1]
    best, least, moved = None, inf, traffic(kernel, sample)
    for lanes in dict.fromkeys((length, 1)):  # A vector of large windows may not fit the registers.
        for patch in filter(None, (_patch(kernel, order, along, rows, lanes) for rows in counts)):
            work = _Thread(patch).work()
            time = _seconds(work, -(-sample.points(patch.axes[:-1]) // THREADS), moved, target)
            if time * LEAST_GAIN > least:
                break
            if time < inf:  # More rows can take fewer registers, since their taps are then a loop.
                best, least = (patch, work), time
        if best:
            break
    if best and (part := _dealt(*best)):
        yield Timed(Launch((part,)), seconds(*part, sample, target))


def _crossed_tables(kernel: Kernel) -> list[Read]:
    """The reads of small tables, such as flipped filters, that are not contiguous along a patch's vector."""
    contiguous = innermost_first(kernel.stores[0].place)[0]
    return [
        access
        for access in find(Read, kernel.values)
        if all(not at.axes or (len(at.axes) == 1 and linear(at)) for at in access.operands)
        and points(access.axes) * SMALL_SHARE <= points(kernel.axes)
        and contiguous in innermost_first(access)[1:]
    ]


def with_tables_transposed(kernel: Kernel, temporaries: Temporaries) -> Staged | None:
    """Copy those tables, so that a thread loads one vector of each for a tap."""
    if not _suits(kernel):
        return None
    contiguous, reads = innermost_first(kernel.stores[0].place)[0], dict[Node, Node]()
    for access in _crossed_tables(kernel):
        axes = sorted(innermost_first(access)[::-1], key=lambda x: x is contiguous)
        reads[access] = place_in(temporaries.tensor(access, axes, kernel.op), axes)
    copies = dict.fromkeys(tensor for place in reads.values() for tensor in place.tensors)
    earlier = [kernel.helper(x) for x in copies]
    return Staged(earlier, kernel.with_values(replace(kernel.values, reads))) if reads else None


def in_strips(kernel: Kernel, temporaries: Temporaries) -> Iterator[Staged]:
    """A sum over whole channels-last images, such as a depthwise filter's gradient, as sums over strips.

    A strip is a few rows of one image. It is small enough to be a window, and so patches can sum it.
    """
    sums, taps = find(Reduce, kernel.values), _sliding_axes(kernel)
    if len(sums) != 1 or not taps or points((node := sums[0]).bound) <= MAX_TAPS or matmuls_in(sums):
        return
    if not (images := list(filter(innermost_first, find(Read, sums)))):
        return
    channels, *order = innermost_first(max(images, key=lambda x: len(x.axes)))
    pixels, taps = [x for x in order if x in node.bound], [x for x in order if x in taps]
    is_windowed = channels in node.axes and channels not in taps and min(len(pixels), len(taps)) > 1
    if not (is_windowed and node.axes <= set(kernel.axes) and node.axes >= set(taps)):
        return
    (columns, rows), extent = pixels[:2], known(pixels[1].extent) or 1
    outer = [x for x in reversed(node.bound) if x not in (rows, columns)]
    others = [x for x in kernel.axes if x in node.axes and x not in (*taps, channels)]
    for height in [x for x in range(MAX_STRIP, 0, -1) if extent % x == 0][:2]:
        strip, row = axis("strip", floordiv(rows.extent, index(height))), axis(rows.name, index(height))
        part = reduction(
            node.combiner, [columns, row], *substitute([node.body], {rows: strip * height + row})
        )
        pieces = axes_among([*outer, strip])
        tensor = temporaries.tensor(part, axes := [*pieces, *others, *taps[::-1], channels], kernel.op)
        last = kernel.with_values(
            replace(kernel.values, {node: reduction(node.combiner, pieces, place_in(tensor, axes))})
        )
        yield Staged([kernel.helper(tensor)], last)


class _Thread:
    """Counts what one thread does for its patch."""

    def __init__(self, patch: Kernel) -> None:
        self.own, self.lanes = set(patch.axes), patch.axes[-1]
        self.length = points([self.lanes])
        self.slots = CONSTANTS.setup + len(patch.stores) * CONSTANTS.access
        self.slots += sum(DIVISION_SLOTS / (4 if known(x.extent) else 1) for x in patch.axes[1:-1])
        places = (store.place for store in patch.stores)
        self.l1_cycles = sum(
            _l1_cycles(max(x.indices[-1].terms.values(), default=1) * x.dtype.bytes) for x in places
        )
        self.registers = CONSTANTS.registers + len(patch.stores) * self.length
        self.steps = max((points(node.bound) for node in find(Reduce, patch.values)), default=1)
        self._elements, self._vectors = set[object](), set[object]()
        for node in walk(patch.values):
            if isinstance(node, Read):
                self._load(node)
            elif node.axes:
                self.slots += self._trips(node) * self._slots(node)

    def work(self) -> PatchWork:
        return PatchWork(self.slots, self.l1_cycles, self.registers, self.steps)

    def _trips(self, node: Node) -> int:
        if isinstance(node, Reduce):
            return points((node.axes - self.own).union(node.bound))
        return 1 if node.axes <= self.own else points(node.axes - self.own)

    def _slots(self, node: Node) -> float:
        """A load's padding is free, its widening is counted with it, and a multiplication joins its sum."""
        if not (node.tensors or node.dtype.is_float or "convert" in node.kinds):
            return 1  # Indices differ between lanes by constants.
        source = unwidened(node)
        if is_call(source, "select") and not source.operands[2].axes:
            source = source.operands[1]
        if isinstance(source, Read):
            return 0
        if is_call(node, "add") and any(is_call(x, "mul") or isinstance(x, Times) for x in node.operands):
            return 0
        return (self.length if self.lanes in node.axes else 1) * max(slots_of(node), 1)

    def _load(self, access: Read) -> None:
        size, trips, (*rows, last) = access.dtype.bytes, self._trips(access), access.indices or [ZERO]
        across, length = (
            any(self.lanes in at.axes for at in rows),
            known((ONE, *access.tensor.shape)[-1]) or 1,
        )
        row = access.tensor, *rows
        for lane in range(self.length if self.lanes in access.axes else 1):
            if across:
                row = access.tensor, *(_in_lane(at, self.lanes, lane) for at in rows)
            if (key := (row, at := _in_lane(last, self.lanes, lane))) in self._elements:
                continue
            self._elements.add(key)
            self.slots += trips * (size < 4)
            vector, width, step = _vector_of(at, gcd(VECTOR_BYTES // size, length))
            if (key := (row, vector)) not in self._vectors:
                self._vectors.add(key)
                self.slots += trips * CONSTANTS.access
                self.l1_cycles += trips * _l1_cycles(cost.LINE_BYTES if across else step * size)
                self.registers += max(width * size / 4, 1)


@remembered
def _in_lane(at: Node, lanes: Axis, lane: int) -> Node:
    return substitute([at], {lanes: index(lane)})[0]


@remembered
def _vector_of(at: Node, widest: int) -> tuple[Node, int, int]:
    """The first index of the aligned vector that holds an index, its length, and the longest step."""
    steps = [factor for atoms, factor in at.terms.items() if atoms]
    width = gcd(widest, *steps) if steps else 1
    return at - at.terms.get((), 0) % width, width, max(steps, default=0)


def _l1_cycles(step: float) -> float:
    """How long L1 takes for a warp's access, if its lanes lie this many bytes apart."""
    return min(max(LANES * step / cost.LINE_BYTES, 1), LANES)


def _seconds(work: PatchWork, blocks: int, moved: int, target: Architecture) -> float:
    """The same overlap of memory, instructions and latency as in `plain_cost`, with L1 in place of L2."""
    if work.registers > MAX_REGISTERS:
        return inf
    in_turn = -(-blocks // target.processors)
    resident = occupancy(target, WARPGROUP, work.registers).blocks
    alone = work.steps * CONSTANTS.latency + CONSTANTS.drain + work.slots * CONSTANTS.dependent / CLOCK
    times = (
        moved / cost.rates_of(target).memory,
        in_turn * WARPGROUP * work.l1_cycles / CLOCK,
        in_turn * WARPGROUP * work.slots / (QUARTERS * CLOCK),
        max(in_turn / resident, 1) * alone,
        blocks * CONSTANTS.dispatch,
    )
    return CONSTANTS.launch + CONSTANTS.tail * alone + cost.overlapped(times, CONSTANTS.overlap)


def seconds(kernel: Kernel, tiling: Tiling, sample: Sample, target: Architecture) -> float:
    assert tiling.patch is not None
    blocks = prod(-(-sample(x.extent) // tiling.size(x)) for x in tiling.grid)
    return _seconds(tiling.patch, blocks, traffic(kernel, sample), target)
