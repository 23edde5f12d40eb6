"""How long a matrix product takes, and the tile and split that make that least. No IR, and no tuning.

A multiprocessor runs one tile at a time, so a kernel takes as long as its waves of tiles. Each step along K
takes as long as the slowest of the things that overlap in it: the tensor cores, the traffic from L2, and the
latency of memory divided by the loads in flight. The whole cannot beat the traffic from memory.

    >>> problem = Problem(3072, 3072, 3072)
    >>> best(problem, architecture("sm_90a")).tile       # Three waves, like 128x256, but a quarter smaller.
    Tile(rows=128, columns=192, depth=64)
"""

from collections.abc import Iterable, Iterator
from math import ceil
from typing import NamedTuple

from . import wgmma
from .architectures import DEFAULT_ARCHITECTURE, Architecture

LINE_BYTES = 128  # Of the caches, and of a swizzled row in shared memory.
ACCUMULATOR_BYTES = 4
MAX_STAGES = 8  # Small tiles need this many to cover the latency of memory; more gain nothing.
MAX_SPLIT = 128  # One block adds up all the parts of a row.
STAGING_BYTES = 2**15  # Shared memory through which results leave.


class Rates(NamedTuple):
    """What the usual card of a target does in a short burst, in bytes, operations and seconds."""

    operations: float
    """Of one multiprocessor's tensor cores, on 16-bit operands."""
    intake: float
    """From L2 into one multiprocessor."""
    outflow: float
    """From one multiprocessor's accumulators to L2."""
    memory: float
    cache_bytes: float
    latency: float
    """Of a load from memory."""
    launch: float
    """From the end of one kernel to the first load of the next."""


RATES = {
    "sm_90a": Rates(6.5e12, 88e9, 45e9, 2.95e12, 30e6, 1.0e-6, 1.2e-6),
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
    rate: float = 1
    """Of the tensor cores, against 16-bit operands: 2 for 8-bit ones, and 0.5 for tf32."""
    products: int = 1
    """How many right operands, each with its own accumulator, share the left one."""
    left_by_depth: bool = True
    right_by_depth: bool = False
    """Whether an operand's neighbours along K are adjacent in memory, as they are in [M, K] and in [N, K]."""


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int


class Choice(NamedTuple):
    tile: Tile
    split: int = 1
    """How many blocks share each tile's steps along K."""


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
    return tile.depth * (
        tile.rows * problem.left_bytes + problem.products * tile.columns * problem.right_bytes
    )


def _stages(problem: Problem, tile: Tile, target: Architecture) -> int:
    return min(int((target.shared_bytes - STAGING_BYTES) // _stage_bytes(problem, tile)), MAX_STAGES)


def _tiles(problem: Problem, tile: Tile) -> int:
    return problem.batch * ceil(problem.rows / tile.rows) * ceil(problem.columns / tile.columns)


def estimate(problem: Problem, choice: Choice, target: Architecture) -> Estimate:
    (tile, split), rates = choice, rates_of(target)
    waves = ceil(_tiles(problem, tile) * split / target.processors)
    steps = ceil(ceil(problem.depth / tile.depth) / split)
    held = tile.rows * tile.columns * problem.products
    step = {
        "tensor cores": 2 * held * tile.depth / (rates.operations * problem.rate),
        "L2": _stage_bytes(problem, tile) / rates.intake,
        "latency": rates.latency / max(_stages(problem, tile, target) - 1, 1),
    }
    times = {limit: waves * steps * seconds for limit, seconds in step.items()}
    stored = ACCUMULATOR_BYTES * problem.products if split > 1 else problem.result_bytes
    storing = waves * tile.rows * tile.columns * stored / rates.outflow
    read = problem.rows * problem.left_bytes + problem.products * problem.columns * problem.right_bytes
    results = problem.batch * problem.rows * problem.columns
    times["memory"] = (problem.batch * problem.depth * read + results * problem.result_bytes) / rates.memory
    limit = max(times, key=lambda name: times[name])
    seconds = rates.launch + rates.latency + times[limit] + storing
    if split > 1:
        seconds += rates.launch + rates.latency + results * split * stored / rates.memory
    return Estimate(seconds, limit)


def tiles(problem: Problem) -> Iterator[Tile]:
    """The tiles worth considering."""
    depth = int(LINE_BYTES / max(problem.left_bytes, problem.right_bytes))
    for rows, columns in [(128, 256), (128, 192), (128, 128), (128, 64), (64, 256), (64, 128), (64, 64)]:
        if columns % (problem.products * 32) == 0:
            yield Tile(rows, columns // problem.products, depth)
    yield Tile(64, 32, depth)


def splits(problem: Problem, tile: Tile, target: Architecture) -> list[int]:
    """The splits worth considering: none, and the most that fit in one wave."""
    most = min(
        target.processors // max(_tiles(problem, tile), 1), problem.depth // (2 * tile.depth), MAX_SPLIT
    )
    return [1, most] if most > 1 else [1]


def best(problem: Problem, target: Architecture, among: Iterable[Tile] | None = None) -> Choice:
    """The quickest choice. `among` gives the tiles that the caller's kernel can have."""
    choices = (
        Choice(tile, split) for tile in among or tiles(problem) for split in splits(problem, tile, target)
    )
    return min(choices, key=lambda choice: estimate(problem, choice, target).seconds)
