"""Ways to lower a program's peak memory, at a bounded cost in time."""

from collections.abc import Sequence, Set
from itertools import accumulate

from ..algebra.matmuls import matmuls_in
from ..algebra.nodes import Node, Read, Reduce, Tensor
from ..algebra.rewrite import find, reads_of
from ..algebra.windows import innermost_first
from ..fusion.layouts import renamed
from ..plan import Kernel, Launch, Part, place_in
from .convolution import convolutions_in
from .matmul import Timed
from .search import Schedule, Search
from .siblings import independent_tail
from .staging import with_reductions_stored
from .workload import Sample

LEAST_SAVING = 0.1  # Of the peak.
MOST_SLOWDOWN = 1.35  # Of a convolution that does without a copy.
_NEGLIGIBLE_BYTES = 2**20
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


def within(spare: float, kernel: Kernel, best: Schedule, search: Search) -> Schedule:
    """A convolution does without a padded copy of a channels-last image, if there is no room for one."""

    def fits(schedule: Schedule) -> bool:
        temporaries = {x for timed in schedule.steps for x in timed.step.outputs} - kernel.outputs
        return sum(map(search.sample.bytes, temporaries)) <= max(spare, _NEGLIGIBLE_BYTES)

    if fits(best) or not (found := convolutions_in(kernel, search.target, search.options)):
        return best
    if any(innermost_first(x)[:1] != [own.channels] for own in found for x in find(Read, [own.image])):
        return best
    frugal = search.cautious()
    frugal.pads = False
    lean = (x for x in frugal.candidates(kernel) if fits(x))
    return next((x for x in lean if x.seconds <= MOST_SLOWDOWN * best.seconds), best)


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
