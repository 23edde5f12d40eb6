"""Ways to lower a program's peak memory, at a bounded cost in time."""

from collections.abc import Sequence, Set
from dataclasses import replace as with_fields
from itertools import accumulate

from ....hardware.architectures import VECTOR_BYTES
from ....hardware.cost import ACCUMULATOR_BYTES
from ..algebra.build import apply
from ..algebra.convolutions import Convolution, as_convolution
from ..algebra.matmuls import as_matmul, matmuls_in
from ..algebra.nodes import F32, INT, Axis, Node, Read, Reduce, Tensor, index, known
from ..algebra.rewrite import find, has_loop, reads_of, reduce, replace, substitute
from ..algebra.windows import innermost_first
from ..fusion.axes import merge_axes
from ..fusion.layouts import renamed
from ..plan import Kernel, Launch, Part, Store, launches_in, place_in
from .matmul_tiles import K_STEP
from .search import Search
from .siblings import independent_tail
from .staging import with_reductions_stored
from .steps import Schedule, Timed
from .workload import Sample, traffic

LEAST_SAVING = 0.1  # Of the peak.
MOST_SLOWDOWN = 1.8  # Of a convolution that does without a copy or a split.
_TURNS = (16, 8, 4, 2)
_NEGLIGIBLE_BYTES = 2**18
PRICE = 1 / 3  # The share of the program's time that it may lose, for each share of the peak that it saves.


def _live_bytes(kernels: Sequence[Kernel], needed: Set[Tensor | Node], sample: Sample) -> list[int]:
    """For each kernel, the bytes of the tensors that have been computed and are still wanted."""
    lives: dict[Tensor, tuple[int, int]] = {}
    for position, kernel in enumerate(kernels):
        for tensor in (x for x in kernel.inputs | kernel.outputs if x.body is not None):
            lives[tensor] = (
                lives.get(tensor, [position])[0],
                len(kernels) if tensor in needed else position + 1,
            )
    changes = [0] * (len(kernels) + 1)
    for tensor, (start, stop) in lives.items():
        changes[start] += sample.bytes(tensor)
        changes[stop] -= sample.bytes(tensor)
    return list(accumulate(changes))[:-1]


def with_the_peak_divided(kernels: list[Kernel], needed: Set[Tensor | Node], search: Search) -> list[Kernel]:
    """A fused kernel needs all its inputs and its result at once. In two parts it may need much less."""
    live = _live_bytes(kernels, needed, search.sample)
    kernel = kernels[position := live.index(max(live))]
    if len(find(Reduce, kernel.values)) < 2 or not (
        staged := with_reductions_stored(kernel, search.temporaries)
    ):
        return kernels
    divided = [*kernels[:position], *(parts := [*staged.earlier, staged.last]), *kernels[position + 1 :]]
    if (saving := 1 - max(_live_bytes(divided, needed, search.sample)) / max(*live, 1)) < LEAST_SAVING:
        return kernels
    whole, apart, fused = (sum(search.best(x).seconds for x in own) for own in (kernels, parts, [kernel]))
    return divided if apart - fused <= PRICE * saving * whole else kernels


def with_small_results_first(kernels: Sequence[Kernel], sample: Sample) -> list[Kernel]:
    """A weight's gradient runs before the input's, whose memory can then hold its partial sums."""

    def size(kernel: Kernel) -> int:
        return sum(map(sample.bytes, kernel.outputs))

    done: list[Kernel] = []
    for kernel in kernels:
        place = len(done)
        for position in independent_tail(done, kernel) if matmuls_in(kernel.values) else ():
            other = done[position]
            if kernel.inputs.isdisjoint(other.inputs) or size(kernel) > LEAST_SAVING * size(other):
                break
            place = position
        done.insert(place, kernel)
    return done


def spare_bytes(kernels: Sequence[Kernel], needed: Set[Tensor | Node], sample: Sample) -> list[float]:
    """For each kernel, the temporaries of its own that would raise the peak by no more than a tenth."""
    live = _live_bytes(kernels, needed, sample)
    given = sum(map(sample.bytes, {x for kernel in kernels for x in kernel.inputs if x.body is None}))
    return [(given + max(live)) * (1 + LEAST_SAVING) - given - own for own in live]


def _scratch_bytes(kernel: Kernel, schedule: Schedule, sample: Sample) -> int:
    """The copies that a schedule makes, and the partial sums of its splits of K."""
    launches = list(launches_in(timed.step for timed in schedule.steps))
    copies = {x for launch in launches for x in launch.outputs} - kernel.outputs
    splits = ((x.tiling.overrides.get("split", 1), x.kernel.axes) for own in launches for x in own.parts)
    partials = sum(count * sample.points(axes) for count, axes in splits if count > 1)
    return sum(map(sample.bytes, copies)) + partials * ACCUMULATOR_BYTES


def _needed_copy_bytes(convolution: Convolution, sample: Sample) -> int:
    """An image with many channels that are not in aligned vectors is too slow to load without a copy."""
    count, run = sample(convolution.channels.extent), VECTOR_BYTES // convolution.image.dtype.bytes
    reads = find(Read, [convolution.image])
    is_last = all(innermost_first(x)[:1] == [convolution.channels] for x in reads)
    if count < run or (is_last and count % run == 0):
        return 0
    return max((sample.bytes(x.tensor) for x in reads), default=0) * (count + -count % run) // count


def _in_turns(kernel: Kernel, count: int) -> list[Kernel]:
    """A matmul with an f32 result, as kernels that each add a piece of K to that result."""
    ((place, value, _),), (node,) = kernel.stores, find(Reduce, kernel.values)
    (k,), whole, turns = node.bound, known(node.bound[0].extent), list[Kernel]()
    length = -(-whole // (count * K_STEP)) * K_STEP
    for start in range(0, whole, length):
        piece = Axis(INT, k.name, index(min(length, whole - start)))
        total = reduce("add", [piece], *substitute([node.body], {k: piece + start}))
        store = Store(place, total, "add" if start else None)
        if start + length >= whole and value is not node:
            store = Store(place, replace([value], {node: apply("add", place, total)})[0])
        turns.append(with_fields(kernel, stores=(store,)))
    return turns


def _with_shorter_copies(spare: float, kernel: Kernel, best: Schedule, search: Search) -> Schedule:
    """Copies of an f32 matmul's operands, such as their bf16 parts, can hold one piece of K at a time."""
    kernel, sample = merge_axes(kernel), search.sample
    (place, _, combiner), sums = kernel.stores[0], find(Reduce, kernel.values)
    if len(kernel.stores) > 1 or combiner or kernel.writes_in_place or len(sums) != 1 or search.options.merge:
        return best
    node, scratch = sums[0], _scratch_bytes(kernel, best, sample)
    is_plain = place.axes == node.axes == set(kernel.axes) and place.dtype == node.dtype == F32
    is_known = all(known(x.extent) for x in (*kernel.axes, *node.bound))
    if not (is_plain and is_known and as_matmul(node) and len(node.bound) == 1 and len(best.steps) > 1):
        return best
    for count in (x for x in _TURNS if x * K_STEP < sample.points(node.bound) and scratch / x * 2 > spare):
        saving = scratch * (1 - 1 / count) / (traffic(kernel, sample) + scratch)
        turns = Schedule.joining(map(search.best, _in_turns(kernel, count)))
        if turns.seconds - turns.doubt <= (best.seconds - best.doubt) * (1 + PRICE * saving):
            return turns
    return best


def within(spare: float, kernel: Kernel, best: Schedule, search: Search) -> Schedule:
    """Without room, a convolution does without a copy or a split, and a matmul makes shorter copies."""

    def fits(schedule: Schedule) -> bool:
        return _scratch_bytes(kernel, schedule, search.sample) <= max(spare, _NEGLIGIBLE_BYTES)

    # What lies between two chained matmuls is the program's own tensor, and no copy.
    if fits(best) or any(has_loop(x.term) for x in matmuls_in(kernel.values)):
        return best
    found = [x for x in map(as_convolution, matmuls_in(kernel.values)) if x]
    if not found or found[0].sums_pixels or (found[0].image.dtype == F32 and not found[0].slides):
        return _with_shorter_copies(spare, kernel, best, search)
    spare += sum(_needed_copy_bytes(x, search.sample) for x in found if x.slides)
    if fits(best):
        return best
    frugal = search.cautious()
    frugal.pads = False
    lean = (x for x in frugal.candidates(kernel) if fits(x))
    return next((x for x in lean if x.seconds <= MOST_SLOWDOWN * (best.seconds - best.doubt)), best)


def _replaced_input(step: Launch, needed: Set[Tensor | Node]) -> Tensor | None:
    """A temporary of which each block loads just the tile that it then stores."""
    (kernel, tiling), *others = step.parts
    (place, _, combiner), *more = kernel.stores
    if others or more or combiner or tiling.matmuls or tiling.looks_back or kernel.splits:
        return None
    result, sums = place.tensor, find(Reduce, kernel.values)
    is_whole = all(tiling.is_whole(axis) for node in sums for axis in node.bound)
    if not (is_whole and result in needed and result.body and place.axes == set(kernel.axes)):
        return None
    for tensor in sorted(kernel.inputs - needed, key=lambda x: x.number):
        is_alike = (tensor.shape, tensor.element) == (result.shape, result.element) and not tensor.zero_padded
        if tensor.body and is_alike and reads_of(tensor, kernel.values) == [place_in(tensor, place.indices)]:
            return tensor
    return None


def with_the_last_step_in_place(steps: list[Timed], needed: Set[Tensor | Node]) -> list[Timed]:
    """Let the kernels before a final norm or activation write into its result."""
    launches = [x.step for x in steps if isinstance(x.step, Launch)]
    if len(launches) < max(len(steps), 2) or not (old := _replaced_input(launches[-1], needed)):
        return steps
    (result,), earlier = launches[-1].outputs, launches[:-1]
    if any(result in x.inputs | x.outputs for x in earlier) or all(old not in x.outputs for x in earlier):
        return steps

    def in_place(launch: Launch) -> Launch:
        return Launch(tuple(Part(renamed(kernel, old, result), tiling) for kernel, tiling in launch.parts))

    return [timed._replace(step=in_place(launch)) for timed, launch in zip(steps, launches)]
