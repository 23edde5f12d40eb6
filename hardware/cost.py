"""How long a matrix product takes, and the tile and split that make that least. No IR, and no tuning.

A multiprocessor runs one tile at a time, so a kernel takes as long as its waves of tiles. Each step along K
takes as long as the slowest of the things that overlap in it: the tensor cores, the traffic from L2, and the
latency of memory divided by the loads in flight. The whole cannot beat the traffic from memory.

    >>> problem = Problem(3072, 3072, 3072)
    >>> best(problem, architecture("sm_90a")).tile       # Three waves, like 128x256, but a quarter smaller.
    Tile(rows=128, columns=192, depth=64)
"""

from collections.abc import Iterable, Iterator, Sequence
from math import ceil
from statistics import geometric_mean
from typing import NamedTuple

from . import tcgen05, wgmma
from .architectures import DEFAULT_ARCHITECTURE, LANES, WARPGROUP, Architecture

LINE_BYTES = 128  # Of the caches, and of a swizzled row in shared memory.
ACCUMULATOR_BYTES = 4
MAX_STAGES = 8  # Small tiles need this many to cover the latency of memory; more gain nothing.
MAX_SPLIT = 128  # One block adds up all the parts of a row.
STAGING_BYTES = 2**15  # Shared memory through which results leave.
MAX_WARP_TILE = 128 * 128  # With `mma.sync`, a larger one leaves no room for a second block.
LEAST_STAGES = 3
LEAST_WARP_STAGES = 2  # A step of `mma.sync` is long enough to hide the next one's loads.
COLUMN_STEP = 16
MAX_VARIANTS = 4  # Of a kernel for `?` extents. Each adds to the time that compiling takes.
WORTH_A_VARIANT = 1.03

SHAPES = (
    *((128, columns, 1) for columns in (256, 192, 128, 64)),
    *((64, columns, 1) for columns in (256, 128)),
    *((64, columns, 2) for columns in (64, 32)),
    *((rows, columns, 2) for rows in (32, 16) for columns in (128, 64)),
)
"""Rows, columns, and depth in swizzled rows. Small tiles are deeper, to have enough bytes on their way."""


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


class Prices(NamedTuple):
    """In seconds. While memory keeps up, a kernel takes `waves * (steps * step + leaving) + fixed`."""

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
    return tile.depth * (
        tile.rows * problem.left_bytes + problem.products * tile.columns * problem.right_bytes
    )


def _stages(problem: Problem, tile: Tile, target: Architecture, wanted: int | None = None) -> int:
    room = target.shared_bytes - STAGING_BYTES
    return min(int(room // _stage_bytes(problem, tile)), wanted or MAX_STAGES)


def _tiles(problem: Problem, tile: Tile) -> int:
    return problem.batch * ceil(problem.rows / tile.rows) * ceil(problem.columns / tile.columns)


def _step_seconds(problem: Problem, tile: Tile, target: Architecture) -> dict[str, float]:
    """What each of the things that overlap in one step along K takes."""
    # With tensor memory, an instruction of 64 rows takes as long as one of 128.
    rows = tile.rows * (2 if "tcgen05" in target.features and tile.rows % tcgen05.LANES else 1)
    rates, held = rates_of(target), rows * tile.columns * problem.products
    return {
        "tensor cores": 2 * held * tile.depth / (rates.operations * problem.rate),
        "L2": _stage_bytes(problem, tile) / rates.intake,
        "latency": rates.latency / max(_stages(problem, tile, target) - 1, 1),
    }


def prices(problem: Problem, choice: Choice, target: Architecture) -> Prices:
    (tile, split), rates = choice, rates_of(target)
    stored = ACCUMULATOR_BYTES * problem.products if split > 1 else problem.result_bytes
    leaving = tile.rows * tile.columns * stored / rates.outflow
    fixed = rates.launch + rates.latency
    if split > 1:  # A second kernel reads the parts back.
        leaving, fixed = 2 * leaving, 2 * fixed
    return Prices(max(_step_seconds(problem, tile, target).values()), leaving, fixed)


def estimate(problem: Problem, choice: Choice, target: Architecture) -> Estimate:
    (tile, split), (step, leaving, fixed) = choice, prices(problem, choice, target)
    waves = ceil(_tiles(problem, tile) * split / target.processors)
    steps = waves * ceil(problem.depth / (tile.depth * split))
    read = problem.rows * problem.left_bytes + problem.products * problem.columns * problem.right_bytes
    traffic = problem.depth * read + problem.rows * problem.columns * problem.result_bytes
    memory = problem.batch * traffic / rates_of(target).memory
    limits = _step_seconds(problem, tile, target)
    limit = "memory" if memory > steps * step else max(limits, key=lambda name: limits[name])
    return Estimate(fixed + max(steps * step, memory) + waves * leaving, limit)


def usual_depth(problem: Problem) -> int:
    """That of one swizzled row."""
    return int(LINE_BYTES / max(problem.left_bytes, problem.right_bytes))


def tiles(
    problem: Problem, target: Architecture, warps: int | None = None, stages: int | None = None
) -> list[Tile]:
    """The tiles worth considering, or if some of them can have so many warps and stages, those."""
    depth, share = usual_depth(problem), problem.products
    least = LEAST_WARP_STAGES if target.multiplies_by_warp else LEAST_STAGES
    every = [
        Tile(rows, width, depth * deeper)
        for rows, columns, deeper in SHAPES
        if (width := columns // share // COLUMN_STEP * COLUMN_STEP)
        and swaps(rows, width) == swaps(rows, columns)
        and (rows * columns <= MAX_WARP_TILE or not target.multiplies_by_warp)
    ]

    def fits(tile: Tile) -> bool:
        shape = tile[1::-1] if swaps(tile.rows, tile.columns) else tile[:2]
        held = tile.rows * tile.columns * share
        shared = not warps or (wgmma.split(*shape, warps) and held <= _sums_of(warps, target))
        return bool(shared) and _stages(problem, tile, target, stages) >= (stages or least)

    return list(filter(fits, every)) or every


def _sums_of(warps: int, target: Architecture) -> int:
    """The accumulators that so many warps can hold, beside a warpgroup that loads."""
    return warps * LANES * min(target.registers_per_thread(warps + WARPGROUP) - 40, 128)


def _choices(problem: Problem, among: Iterable[Tile], target: Architecture) -> Iterator[Choice]:
    """Each tile unsplit, and split as far as one wave allows."""
    for tile in among:
        yield Choice(tile)
        most = min(target.processors // max(_tiles(problem, tile), 1), problem.depth // tile.depth, MAX_SPLIT)
        if most > 1:
            yield Choice(tile, most)


def best(problem: Problem, target: Architecture, among: Iterable[Tile] | None = None) -> Choice:
    """The quickest choice. `among` gives the tiles that the caller's kernel can have."""
    choices = _choices(problem, among or tiles(problem, target), target)
    return min(choices, key=lambda choice: estimate(problem, choice, target).seconds)


def shortlist(problems: Sequence[Problem], target: Architecture, among: Sequence[Tile]) -> list[Choice]:
    """The first problem's best choice, and a few more, so that each problem has one near its best."""
    winners = dict.fromkeys(best(problem, target, among) for problem in problems)
    times = {choice: [estimate(x, choice, target).seconds for x in problems] for choice in winners}

    def mean_time(choices: Sequence[Choice]) -> float:
        return geometric_mean(map(min, zip(*(times[choice] for choice in choices))))

    chosen = list(winners)[:1]
    while len(chosen) < MAX_VARIANTS:
        longer = min(([*chosen, choice] for choice in winners), key=mean_time)
        if mean_time(longer) * WORTH_A_VARIANT > mean_time(chosen):
            break
        chosen = longer
    return chosen
