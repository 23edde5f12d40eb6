"""Retile a kernel without tensor cores for its place in a merged kernel.

The best tiling of a kernel on its own counts on many small blocks for each multiprocessor. A merged kernel
has one block there, of the same few warps in every stage, and no clusters. That block hides the latency of
memory by a ring buffer, which wants tiles of several rows and many kilobytes.
"""

from functools import lru_cache
from math import prod

from ....hardware.architectures import LANES, VECTOR_BYTES, WARPGROUP, Architecture
from ....hardware.latencies import CLOCK, FLOAT_LANES
from ....hardware.shared_layout import SWIZZLE_ROWS
from ...options import Options
from ...tile.block_shape import MAX_ELEMENTS_PER_THREAD
from ..plan import Launch, Part, Variants
from . import plain
from .plain_cost import TileSizes, seconds, tiles_of
from .workload import Sample, Workload

STAGE_WARPS = WARPGROUP  # Any matmul can be tiled for one warpgroup, but a thin one cannot be for two.
STREAMED_ROWS = 2 * SWIZZLE_ROWS  # A TMA box then has 2 kB, and 2,048 rows are still 128 work tiles.
STEP_CYCLES = 250  # With one warp for each scheduler, nothing hides a tile's barriers and shared loads.


def _streaming(work: Workload, elements: int) -> TileSizes | None:
    """For sums along the rows of matrices, each of which is read once: some rows, a chunk at a time."""
    largest = max((x.footprint for x in work.accesses), default=0)
    matrices = [x for x in work.accesses if 2 * x.footprint > largest]
    if len({x.axes for x in matrices}) != 1 or any(x.written or x.gathers or x.passes > 1 for x in matrices):
        return None
    if len(axes := matrices[0].axes[:2]) != 2 or not all(
        work.loops[x].tiled and work.loops[x].fixed and not work.loops[x].whole for x in axes
    ):
        return None
    along, across = (work.loops[axis] for axis in axes)
    parallel = {axis for axis, loop in enumerate(work.loops) if loop.role != "serial"}
    if along.role != "serial" or parallel != set(matrices[0].axes[1:]) or across.extent < STREAMED_ROWS:
        return None
    # Each thread holds an accumulator for each element that it loads in one step.
    chunk = elements // STREAMED_ROWS // (1 << (len(matrices) - 1).bit_length())
    sizes = dict(zip(axes, (min(chunk, 1 << (along.extent - 1).bit_length()), STREAMED_ROWS)))
    return TileSizes(tuple(sizes.get(axis, 1) for axis in range(len(work.loops))), False) if chunk else None


def draining_seconds(work: Workload, target: Architecture) -> float | None:
    """How long a stage takes to multiply the matrices that TMA brings it, or None if TMA brings none."""
    choice = _streaming(work, STAGE_WARPS * LANES * MAX_ELEMENTS_PER_THREAD)
    if not choice or max(work.accesses, key=lambda x: x.footprint).vector < VECTOR_BYTES:
        return None
    counts = [
        (-(-loop.extent // size), loop.role == "serial") for loop, size in zip(work.loops, choice.sizes)
    ]
    tiles, steps = (prod(count for count, serial in counts if serial == side) for side in (False, True))
    slots = sum(x.slots * prod(choice.sizes[axis] for axis in x.axes) for x in work.arithmetic)
    return (
        -(-tiles // target.processors) * (steps * (STEP_CYCLES + slots / FLOAT_LANES) + STEP_CYCLES) / CLOCK
    )


@lru_cache(maxsize=4096)
def _best(work: Workload, target: Architecture, elements: int) -> TileSizes:
    """The quickest tiling among those whose tiles have at most so many elements, if there are any."""

    def rank(choice: TileSizes) -> tuple[int, float]:
        largest = max(prod(choice.sizes[axis] for axis in tile) for tile in tiles_of(work))
        tiles = prod(-(-loop.extent // size) for loop, size in zip(work.loops, choice.sizes))
        return max(largest, elements), seconds(work, choice, target) + plain.TIE_SECONDS * tiles**0.5

    return _streaming(work, elements) or min(plain.choices(work, target), key=rank)


def _retiled(part: Part, target: Architecture, warps: int) -> Part:
    if part.tiling.matmuls:
        return part
    axes, work = Sample().workload(kernel := part.kernel)
    if not work.loops or not all(loop.fixed for loop in work.loops):
        return part
    choice = _best(work, target, warps * LANES * MAX_ELEMENTS_PER_THREAD)
    return Part(kernel, plain.tiling_of(kernel, axes, work, choice))


def as_stage(step: Launch | Variants, target: Architecture, options: Options) -> Launch | Variants:
    if isinstance(step, Variants):
        return step
    return Launch(tuple(_retiled(part, target, options.warps or STAGE_WARPS) for part in step.parts))
