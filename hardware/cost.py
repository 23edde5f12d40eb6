"""A cost model that predicts a matmul's run time from its tile shape, split-K factor and cluster size.

A multiprocessor computes one tile at a time, so a kernel's time is that of its waves of tiles. Three things
overlap in each step along K, and the slowest sets the pace: the tensor cores, the traffic from L2, and the
memory latency divided by the number of loads in flight. The time to move the operands and the result through
global memory is a lower bound on the whole kernel.
"""

from collections.abc import Iterable
from functools import lru_cache
from math import ceil, gcd, prod
from typing import NamedTuple

from . import tcgen05, wgmma
from .architectures import DEFAULT_ARCHITECTURE, Architecture

LINE_BYTES = 128  # The size of a cache line, and of a swizzled row in shared memory.
ACCUMULATOR_BYTES = 4
MAX_STAGES = 8  # Small tiles need this many stages to hide the memory latency; more gain nothing.
CACHED_BYTES = 24 * 2**20  # How much stays in L2 for a second read. Each half of L2 may hold its own copy.
STAGING_BYTES = 2**15  # The shared memory in which the epilogue stages its results.
WARP_STAGING_BYTES = 2**14  # The same for `mma.sync`, where threads copy results out in chunks.

# The constants below and the last four fields of `Rates` were fitted to about 2400 timings of 94 shapes.
OVERLAP = 5.8  # Overlapping times combine as a p-norm with this p, which is a smooth maximum.
POWER = 0.2  # The clock rises when fewer multiprocessors are busy, with this exponent.
CONTENTION = 0.44  # Each busy multiprocessor then also gets more of L2's bandwidth, with this exponent.
ENERGY = 0.05  # Memory traffic draws power, so this fraction of its time is never hidden.
# The slowdown for each row alignment in bytes. A misaligned row straddles more cache lines and sectors.
MISALIGNED = {64: 1.15, 32: 1.6, 16: 2.35}
OUTSIDE = 6.5  # The slowdown for a row that is out of bounds, which TMA fills with zeros.
STAGED = 1.85  # The cost of rounding a tile and staging it in shared memory, relative to only storing it.
TRANSPOSED = 3.45  # The same for a transposed tile, whose warps wait for each other.
SCATTERED = 6.85  # A transposed tile of few rows is stored element by element.

# The seconds that TMA takes on an H200 for a row of a box: one that the view's edge cuts, one that overlaps
# the next, and an ordinary one. A whole line of an image, which no other block loads, waits longer for L2.
CUT_ROW, OVERLAPPING_ROW, WHOLE_ROW, IMAGE_LINE = 2.4e-9, 2.3e-9, 0.9e-9, 1.8e-9
# The seconds that one multiprocessor of an H200 takes for an element that is gathered by itself, for one that
# is gathered in a vector, and for one of an unaligned window.
GATHERED_SINGLY, GATHERED_IN_VECTORS, UNALIGNED = 0.105e-9, 0.055e-9, 0.05e-9
GATHER_STALL = 0.15e-6  # Of each step of a loop that gathers into registers.


class Rates(NamedTuple):
    """The rates that a target's usual card reaches in a short burst, in bytes, operations and seconds."""

    operations: float
    """The throughput of one multiprocessor's tensor cores on 16-bit operands."""
    intake: float
    """The bandwidth from L2 into one multiprocessor."""
    outflow: float
    """The bandwidth from one multiprocessor's accumulators to L2."""
    memory: float
    latency: float
    """The latency of a load from global memory."""
    launch: float
    """The time from the end of one kernel until the next one receives its first data."""
    requests: float
    """The bandwidth from L2 to one multiprocessor's TMA while all the others are loading too."""
    read_back: float
    """The bandwidth at which split-K's partial results are written, read back and added."""
    relaunch: float
    """The least time that split-K's reduction kernel takes."""
    pairing: float
    """The extra time that a cluster takes to start and to finish."""


RATES = {
    # Measured on an H200, which has the H100's chip. `memory` is the H100's.
    "sm_90a": Rates(
        operations=6.8e12,
        intake=125e9,
        outflow=100e9,
        memory=3.05e12,
        latency=0.7e-6,
        launch=1.3e-6,
        requests=148e9,
        read_back=3.1e12,
        relaunch=1.75e-6,
        pairing=0.4e-6,
    ),
}


def rates_of(target: Architecture) -> Rates:
    """The target's measured rates, or the default target's if it has none."""
    return RATES.get(target.name) or RATES[DEFAULT_ARCHITECTURE]


class MatmulProblem(NamedTuple):
    """A batch of matmuls of [rows, k] by [k, columns]."""

    rows: int
    columns: int
    k: int
    batch: int = 1
    left_bytes: float = 2
    right_bytes: float = 2
    result_bytes: float = 2
    matmuls: int = 1
    """How many right operands, each with its own accumulator, share the left one."""
    left_k_major: bool = True
    right_k_major: bool = False
    """Whether an operand is contiguous along K, as row-major [M, K] and [N, K] arrays are."""
    promoted: bool = False
    """Whether each step's result is scaled and added to the accumulator outside the tensor cores."""

    @property
    def rate(self) -> float:
        """The tensor cores' throughput relative to 16-bit operands: 2 for 8-bit ones, and 0.5 for tf32."""
        return 2 / max(self.left_bytes, self.right_bytes)


class TileShape(NamedTuple):
    rows: int
    columns: int
    k: int


class MatmulConfig(NamedTuple):
    tile: TileShape
    split: int = 1
    """The split-K factor: how many blocks share each tile's loop over K."""
    cluster: int = 1
    """How many neighbouring blocks load their common operand together, by multicast."""


class CostTerms(NamedTuple):
    """In seconds. Unless memory-bound, a kernel takes `waves * (steps * step + epilogue) + fixed`."""

    waves: int
    step: float
    epilogue: float
    fixed: float
    activities: tuple[float, float, float]
    """What overlaps in a step: the tensor cores, the traffic from L2, and the latency."""


class Estimate(NamedTuple):
    seconds: float
    limit: str
    """The bottleneck: "tensor cores", "L2", "latency" or "memory"."""


def _round_up(extent: int, step: int) -> int:
    return -(-extent // step) * step


@lru_cache(1024)
def swaps(rows: int, columns: int) -> bool:
    """Whether a tile needs less padding when transposed. An MMA's M is a multiple of 64, and its N of 8."""

    def padded(m: int, n: int) -> int:
        return _round_up(m, wgmma.ROWS) * _round_up(n, wgmma.COLUMN_STEP)

    return padded(columns, rows) < padded(rows, columns)


def _stage_bytes(problem: MatmulProblem, tile: TileShape) -> float:
    left, right = sides_of(problem, tile)
    return tile.k * (left + right)


def stages_of(
    problem: MatmulProblem, tile: TileShape, target: Architecture, wanted: int | None = None
) -> int:
    room = target.shared_bytes - (WARP_STAGING_BYTES if target.multiplies_by_warp else STAGING_BYTES)
    return min(int(room // _stage_bytes(problem, tile)), wanted or MAX_STAGES)


def sides_of(problem: MatmulProblem, tile: TileShape) -> tuple[float, float]:
    """The bytes of a tile's left and right operands for each element of K."""
    return tile.rows * problem.left_bytes, problem.matmuls * tile.columns * problem.right_bytes


def footprint(problem: MatmulProblem, choice: MatmulConfig) -> tuple[int, int]:
    """The rows and columns that a cluster covers. Its blocks share the larger operand."""
    (tile, _, cluster), (left, right) = choice, sides_of(problem, choice.tile)
    return (tile.rows, tile.columns * cluster) if left > right else (tile.rows * cluster, tile.columns)


def blocks_of(problem: MatmulProblem, choice: MatmulConfig) -> int:
    rows, columns = footprint(problem, choice)
    clusters = problem.batch * ceil(problem.rows / rows) * ceil(problem.columns / columns)
    return clusters * choice.cluster * choice.split


@lru_cache(4096)
def _misalignment_factor(extents: tuple[int, int], window: tuple[int, int], size: float) -> float:
    """TMA's slowdown on a window, relative to whole, aligned cache lines. The contiguous axis comes last."""
    inside = prod(extent / max(_round_up(extent, length), 1) for extent, length in zip(extents, window))
    pitch, run = (gcd(int(x * size), LINE_BYTES) for x in (extents[1], window[1]))
    return LINE_BYTES / run * (inside * MISALIGNED.get(pitch, 1) + (1 - inside) * OUTSIDE)


def requested_bytes(problem: MatmulProblem, choice: MatmulConfig) -> tuple[float, float]:
    """What a block requests from TMA in each step, of either operand. A cluster divides the larger."""
    left, right = sides_of(problem, choice.tile)
    left, right = left * choice.tile.k, right * choice.tile.k
    return (left / choice.cluster, right) if left > right else (left, right / choice.cluster)


def _slowdowns(problem: MatmulProblem, tile: TileShape) -> tuple[float, float]:
    """How much the misalignment of either operand slows TMA down."""

    def slowdown(extent: int, length: int, k_major: bool, size: float) -> float:
        if k_major:
            return _misalignment_factor((extent, problem.k), (length, tile.k), size)
        return _misalignment_factor((problem.k, extent), (tile.k, length), size)

    return (
        slowdown(problem.rows, tile.rows, problem.left_k_major, problem.left_bytes),
        slowdown(problem.columns, tile.columns, problem.right_k_major, problem.right_bytes),
    )


def step_limits(problem: MatmulProblem, tile: TileShape, target: Architecture) -> tuple[float, float, float]:
    """The least time of a step along K that the tensor cores, the intake from L2 and its latency allow."""
    # A tcgen05 MMA of 64 rows takes as long as one of 128.
    rows = tile.rows * (2 if "tcgen05" in target.features and tile.rows % tcgen05.LANES else 1)
    work, rates = 2 * rows * tile.columns * problem.matmuls * tile.k, rates_of(target)
    return (
        work / (rates.operations * problem.rate),
        _stage_bytes(problem, tile) / rates.intake,
        rates.latency / max(stages_of(problem, tile, target) - 1, 1),
    )


def overlapped(times: Iterable[float], power: float = OVERLAP) -> float:
    """The time of overlapping activities: a little more than the longest, as they contend with each other."""
    return sum([time**power for time in times]) ** (1 / power)


@lru_cache(64)
def _of_tile(problem: MatmulProblem, tile: TileShape, target: Architecture) -> tuple[float, ...]:
    """What all splits and clusters share: the limits of a step, the slowdowns, and the epilogue's time."""
    stored = min(tile.rows, problem.rows) * min(tile.columns, problem.columns) * problem.result_bytes
    transposed = SCATTERED if tile.rows < wgmma.ROWS else TRANSPOSED
    epilogue = stored / rates_of(target).outflow * (transposed if swaps(tile.rows, tile.columns) else STAGED)
    return *step_limits(problem, tile, target), *_slowdowns(problem, tile), epilogue


def cost_terms(problem: MatmulProblem, choice: MatmulConfig, target: Architecture) -> CostTerms:
    (tile, split, cluster), rates, blocks = choice, rates_of(target), blocks_of(problem, choice)
    multiplying, taking, waiting, slow_left, slow_right, epilogue = _of_tile(problem, tile, target)
    waves, (left, right) = ceil(blocks / target.resident_blocks(cluster)), requested_bytes(problem, choice)
    busy = blocks / max(waves, 1) / target.processors
    requests = (left * slow_left + right * slow_right) * busy**CONTENTION / rates.requests
    activities = multiplying * busy**POWER + ENERGY * requests, overlapped([taking, requests]), waiting
    fixed = rates.launch + rates.latency + (cluster > 1) * rates.pairing
    if split > 1:  # A second kernel adds up the partial results.
        parts = split * problem.batch * problem.rows * problem.columns * problem.matmuls * ACCUMULATOR_BYTES
        fixed += rates.relaunch + parts / rates.read_back
    return CostTerms(waves, overlapped(activities), epilogue, fixed, activities)


def _memory_seconds(problem: MatmulProblem, target: Architecture) -> float:
    read = problem.rows * problem.left_bytes + problem.matmuls * problem.columns * problem.right_bytes
    traffic = problem.k * read + problem.rows * problem.columns * problem.result_bytes
    return problem.batch * traffic / rates_of(target).memory


def _steps(problem: MatmulProblem, choice: MatmulConfig) -> int:
    """How many steps along K one block takes for each tile."""
    return ceil(problem.k / (choice.tile.k * choice.split))


def seconds(problem: MatmulProblem, choice: MatmulConfig, target: Architecture) -> float:
    waves, step, epilogue, fixed, _ = cost_terms(problem, choice, target)
    first = _stage_bytes(problem, choice.tile) / rates_of(target).intake
    busy = first + waves * (_steps(problem, choice) * step + epilogue)
    return fixed + overlapped([busy, _memory_seconds(problem, target)])


def estimate(problem: MatmulProblem, choice: MatmulConfig, target: Architecture) -> Estimate:
    terms = cost_terms(problem, choice, target)
    steps = terms.waves * _steps(problem, choice)
    totals = {name: steps * time for name, time in zip(("tensor cores", "L2", "latency"), terms.activities)}
    totals["memory"] = _memory_seconds(problem, target)
    return Estimate(seconds(problem, choice, target), max(totals, key=lambda name: totals[name]))
