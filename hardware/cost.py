"""How long a matrix product takes with a given tile, split and cluster.

A multiprocessor runs one tile at a time, so a kernel takes as long as its waves of tiles. Each step along K
takes as long as the slowest of the things that overlap in it: the tensor cores, the traffic from L2, and the
latency of memory divided by the loads in flight. The whole cannot beat the traffic from memory.
"""

from collections.abc import Iterable
from math import ceil, gcd, prod
from typing import NamedTuple

from . import tcgen05, wgmma
from .architectures import DEFAULT_ARCHITECTURE, Architecture

LINE_BYTES = 128  # Of the caches, and of a swizzled row in shared memory.
ACCUMULATOR_BYTES = 4
MAX_STAGES = 8  # Small tiles need this many to cover the latency of memory; more gain nothing.
STAGING_BYTES = 2**15  # Shared memory through which results leave.
WARP_STAGING_BYTES = 2**14  # Threads copy them out a chunk at a time.

# Fitted, with the last four of `Rates`, to about 2400 timings of 94 shapes.
OVERLAP = 5.8  # The power of the norm that stands for the longest of several times.
POWER = 0.2  # Fewer busy multiprocessors run at a higher clock: this is the exponent.
CONTENTION = 0.44  # They also get more of L2 each.
ENERGY = 0.05  # Traffic draws power, and so this share of its time is never hidden.
# By the alignment of rows, in bytes: each row then straddles more lines and sectors.
MISALIGNED = {64: 1.15, 32: 1.6, 16: 2.35}
OUTSIDE = 6.5  # TMA fills a row outside the array with zeros more slowly than it loads one.
STAGED = 1.85  # Rounding a tile and passing it through shared memory, against only sending it.
TURNED = 3.45  # The same for a transposed tile, whose warps wait for each other.
SCATTERED = 6.85  # A transposed tile of few rows is stored element by element.


class Rates(NamedTuple):
    """What the usual card of a target does in a short burst, in bytes, operations and seconds."""

    operations: float
    """Of one multiprocessor's tensor cores, on 16-bit operands."""
    intake: float
    """From L2 into one multiprocessor."""
    outflow: float
    """From one multiprocessor's accumulators to L2."""
    memory: float
    latency: float
    """Of a load from memory."""
    launch: float
    """From the end of one kernel to the first data of the next."""
    requests: float
    """What L2 serves to one multiprocessor's TMA while all the others ask too."""
    read_back: float
    """At which the parts of a split are written, read again and added."""
    relaunch: float
    """What the kernel that adds up the parts of a split takes, however small."""
    pairing: float
    """What starting and ending as a cluster adds."""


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
    """A target without a row is taken to have the default's proportions."""
    return RATES.get(target.name, RATES[DEFAULT_ARCHITECTURE])


class Problem(NamedTuple):
    """`batch` products of [rows, depth] by [depth, columns]."""

    rows: int
    columns: int
    depth: int
    batch: int = 1
    left_bytes: float = 2
    right_bytes: float = 2
    result_bytes: float = 2
    products: int = 1
    """How many right operands, each with its own accumulator, share the left one."""
    left_by_depth: bool = True
    right_by_depth: bool = False
    """Whether an operand's neighbours along K are adjacent in memory, as they are in [M, K] and in [N, K]."""

    @property
    def rate(self) -> float:
        """Of the tensor cores, against 16-bit operands: 2 for 8-bit ones, and 0.5 for tf32."""
        return 2 / max(self.left_bytes, self.right_bytes)


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int


class Choice(NamedTuple):
    tile: Tile
    split: int = 1
    """How many blocks share each tile's steps along K."""
    cluster: int = 1
    """How many neighbouring blocks load their common operand together, by multicast."""


class Prices(NamedTuple):
    """In seconds. While memory keeps up, a kernel takes about `waves * (steps * step + leaving) + fixed`."""

    step: float
    leaving: float
    fixed: float


class Estimate(NamedTuple):
    seconds: float
    limit: str
    """What the time mostly goes to: "tensor cores", "L2", "latency" or "memory"."""


def _round_up(extent: int, step: int) -> int:
    return -(-extent // step) * step


def swaps(rows: int, columns: int) -> bool:
    """Whether a tile is better computed transposed. The instruction's rows come in 64s, its columns in 8s."""

    def padded(m: int, n: int) -> int:
        return _round_up(m, wgmma.ROWS) * _round_up(n, wgmma.COLUMN_STEP)

    return padded(columns, rows) < padded(rows, columns)


def _stage_bytes(problem: Problem, tile: Tile) -> float:
    return tile.depth * sum(sides_of(problem, tile))


def stages_of(problem: Problem, tile: Tile, target: Architecture, wanted: int | None = None) -> int:
    room = target.shared_bytes - (WARP_STAGING_BYTES if target.multiplies_by_warp else STAGING_BYTES)
    return min(int(room // _stage_bytes(problem, tile)), wanted or MAX_STAGES)


def sides_of(problem: Problem, tile: Tile) -> tuple[float, float]:
    """The bytes of a tile's left and right operands for each element of K."""
    return tile.rows * problem.left_bytes, problem.products * tile.columns * problem.right_bytes


def footprint(problem: Problem, choice: Choice) -> tuple[int, int]:
    """The rows and columns that a cluster covers. Its blocks share the larger operand."""
    (tile, _, cluster), (left, right) = choice, sides_of(problem, choice.tile)
    return (tile.rows, tile.columns * cluster) if left > right else (tile.rows * cluster, tile.columns)


def blocks_of(problem: Problem, choice: Choice) -> int:
    rows, columns = footprint(problem, choice)
    clusters = problem.batch * ceil(problem.rows / rows) * ceil(problem.columns / columns)
    return clusters * choice.cluster * choice.split


def _waves(problem: Problem, choice: Choice, target: Architecture) -> int:
    return ceil(blocks_of(problem, choice) / target.resident_blocks(choice.cluster))


def _awkwardness(extents: tuple[int, int], window: tuple[int, int], size: float) -> float:
    """How much longer TMA takes over a window than over whole, aligned lines. The minor axis comes last."""
    inside = prod(extent / max(_round_up(extent, length), 1) for extent, length in zip(extents, window))
    pitch, run = (gcd(int(x * size), LINE_BYTES) for x in (extents[1], window[1]))
    return LINE_BYTES / run * (inside * MISALIGNED.get(pitch, 1) + (1 - inside) * OUTSIDE)


def _requested(problem: Problem, choice: Choice) -> float:
    """The bytes that a block asks TMA for in each step, weighted by how awkward they are."""
    (rows, columns, depth), sides = choice.tile, sides_of(problem, choice.tile)

    def awkwardness(extent: int, length: int, by_depth: bool, size: float) -> float:
        if by_depth:
            return _awkwardness((extent, problem.depth), (length, depth), size)
        return _awkwardness((problem.depth, extent), (depth, length), size)

    weighted = [
        sides[0] * awkwardness(problem.rows, rows, problem.left_by_depth, problem.left_bytes),
        sides[1] * awkwardness(problem.columns, columns, problem.right_by_depth, problem.right_bytes),
    ]
    weighted[sides[0] <= sides[1]] /= choice.cluster
    return depth * sum(weighted)


def _step_seconds(problem: Problem, choice: Choice, target: Architecture) -> dict[str, float]:
    """What each of the things that overlap in one step along K takes."""
    rates, tile = rates_of(target), choice.tile
    # With tensor memory, an instruction of 64 rows takes as long as one of 128.
    rows = tile.rows * (2 if "tcgen05" in target.features and tile.rows % tcgen05.LANES else 1)
    work = 2 * rows * tile.columns * problem.products * tile.depth
    busy = blocks_of(problem, choice) / max(_waves(problem, choice, target), 1) / target.processors
    requests = _requested(problem, choice) * busy**CONTENTION / rates.requests
    return {
        "tensor cores": work * busy**POWER / (rates.operations * problem.rate) + ENERGY * requests,
        "L2": _overlapped([_stage_bytes(problem, tile) / rates.intake, requests]),
        "latency": rates.latency / max(stages_of(problem, tile, target) - 1, 1),
    }


def _overlapped(times: Iterable[float]) -> float:
    """A little more than the longest: things that take about as long get in each other's way."""
    return sum(time**OVERLAP for time in times) ** (1 / OVERLAP)


def prices(problem: Problem, choice: Choice, target: Architecture) -> Prices:
    (tile, split, cluster), rates = choice, rates_of(target)
    stored = min(tile.rows, problem.rows) * min(tile.columns, problem.columns) * problem.result_bytes
    turned = SCATTERED if tile.rows < wgmma.ROWS else TURNED
    leaving = stored / rates.outflow * (turned if swaps(tile.rows, tile.columns) else STAGED)
    fixed = rates.launch + rates.latency + (cluster > 1) * rates.pairing
    if split > 1:  # A second kernel reads the parts back.
        parts = split * problem.batch * problem.rows * problem.columns * problem.products * ACCUMULATOR_BYTES
        fixed += rates.relaunch + parts / rates.read_back
    return Prices(_overlapped(_step_seconds(problem, choice, target).values()), leaving, fixed)


def _memory_seconds(problem: Problem, target: Architecture) -> float:
    read = problem.rows * problem.left_bytes + problem.products * problem.columns * problem.right_bytes
    traffic = problem.depth * read + problem.rows * problem.columns * problem.result_bytes
    return problem.batch * traffic / rates_of(target).memory


def _steps(problem: Problem, choice: Choice) -> int:
    """Of one tile."""
    return ceil(problem.depth / (choice.tile.depth * choice.split))


def seconds(problem: Problem, choice: Choice, target: Architecture) -> float:
    step, leaving, fixed = prices(problem, choice, target)
    first = _stage_bytes(problem, choice.tile) / rates_of(target).intake
    busy = first + _waves(problem, choice, target) * (_steps(problem, choice) * step + leaving)
    return fixed + _overlapped([busy, _memory_seconds(problem, target)])


def estimate(problem: Problem, choice: Choice, target: Architecture) -> Estimate:
    steps = _waves(problem, choice, target) * _steps(problem, choice)
    totals = {name: steps * time for name, time in _step_seconds(problem, choice, target).items()}
    totals["memory"] = _memory_seconds(problem, target)
    return Estimate(seconds(problem, choice, target), max(totals, key=lambda name: totals[name]))
