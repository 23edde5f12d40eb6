"""Chooses a matmul's tile shape: lists the candidates, and takes the one that `cost` predicts is fastest.

There is no autotuning here. Wave quantisation often decides: for M = N = K = 3072, the 288 tiles of
128x256 take three waves on 132 multiprocessors, while the 256 tiles of 192x192 are only an eighth larger and
take two.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from math import hypot
from operator import truediv

from . import wgmma
from .architectures import LANES, WARPGROUP, Architecture
from .cost import (
    LINE_BYTES,
    MatmulConfig,
    MatmulProblem,
    TileShape,
    blocks_of,
    seconds,
    sides_of,
    stages_of,
    swaps,
)
from .shared_layout import SWIZZLE_ROWS

MAX_SPLIT = 128  # The largest split-K factor, as one block adds up all the partial results of a row.
MAX_WARP_TILE = 128 * 128  # With `mma.sync`, a larger tile leaves no room for a second resident block.
LONE_WARP_TILE = 256, 128  # With 16-bit operands and `LEAST_STAGES`, this tile is fast without one.
LEAST_STAGES = 3
LEAST_WARP_STAGES = 2  # A step of `mma.sync` is long enough to hide the next step's loads.
COLUMN_STEP = 16
WORTH_A_VARIANT = 1.001  # The least mean speed-up, over all the samples, for which a kernel is added.
CLUSTERS = (2, 4)
LONG_K = 1024  # With K at least this long, the cost of the epilogue matters little.

SHAPES = (
    *((128, columns, 1) for columns in (256, 192, 160, 128)),
    *((192, columns, 1) for columns in (192, 128, 64)),
    *((rows, columns, 1) for rows, columns in ((256, 128), (64, 192))),
    *((128, columns, 2) for columns in (64, 32, 16)),
    *((64, columns, 2) for columns in (128, 64, 32, 16)),
    *((rows, columns, 2) for rows in (48, 32, 24, 16, 8) for columns in (128, 64)),
)
"""Candidate tiles as (rows, columns, K in units of 128 bytes).

Small tiles take more of K per step, to keep enough bytes in flight.
"""
TAILORED_SHAPES = (
    (256, 192, 1),
    *((rows, 256, 1) for rows in (192, 184, 176, 168, 160, 152, 144, 136, 112)),
    *((rows, 192, 1) for rows in (208, 176, 160)),
    *((rows, 128, 1) for rows in (240, 224, 176, 160, 112, 96)),
)
"""More candidates for a single 16-bit `wgmma` matmul with a long K.

Most are computed transposed, and serve only to fill the last wave.
"""


FOR_ANY_SHAPE = tuple(
    MatmulConfig(TileShape(rows, columns, k), split, cluster)
    for (rows, columns, k), ways in {
        (128, 256, 64): [(1, 2)],
        (256, 192, 64): [(1, 2)],
        (152, 256, 64): [(1, 2)],
        **{(rows, 192, 64): [(1, 2)] for rows in (208, 192, 176, 128)},
        **{(rows, 128, 64): [(1, 2)] for rows in (224, 176, 160, 112)},
        (128, 128, 64): [(1, 1), (1, 4), (2, 2), (3, 4), (4, 2)],
        (96, 128, 64): [(1, 4)],
        (192, 64, 64): [(1, 4), (3, 4), (5, 4)],
        (64, 192, 64): [(1, 1), (1, 2), (2, 4), (7, 4), (15, 4)],
        (128, 64, 128): [(1, 2)],
        (64, 128, 128): [(1, 4), (3, 4), (7, 4)],
        (64, 64, 128): [(1, 1), (1, 2), (1, 4), (8, 1)],
        (64, 32, 128): [(1, 1)],
        (64, 16, 128): [(1, 1), (1, 4), (33, 1)],
        (24, 64, 128): [(1, 1), (16, 1)],
        (8, 64, 128): [(1, 1)],
    }.items()
    for split, cluster in ways
)
"""What `shortlist` gives a single 16-bit `wgmma` matmul for over a thousand shapes, the default first.

To find them takes too long for each compilation.
"""


def default_tile_k(problem: MatmulProblem) -> int:
    """The K extent of a tile whose rows are one 128-byte swizzle atom wide."""
    return int(LINE_BYTES / max(problem.left_bytes, problem.right_bytes))


def _suits(problem: MatmulProblem, rows: int, columns: int, target: Architecture) -> bool:
    """Whether the target and the operand dtypes allow this tile shape, and it could be the fastest."""
    if swaps(rows, columns):  # Only 16-bit operands may be MN-major.
        whole = columns // problem.matmuls % wgmma.ROWS == 0 and (problem.rate == 1 or problem.right_k_major)
        return whole and problem.rows <= rows and (rows % COLUMN_STEP == 0 or "wgmma" in target.features)
    if "wgmma" in target.features and problem.rate == 1 and not problem.promoted:
        return True
    if target.multiplies_by_warp and rows * columns > MAX_WARP_TILE:
        stages = stages_of(
            problem, TileShape(rows, columns // problem.matmuls, default_tile_k(problem)), target
        )
        return (rows, columns) == LONE_WARP_TILE and problem.rate == 1 and stages >= LEAST_STAGES
    return rows in (64, 128) and columns in (32, 64, 128, 192, 256)


def tiles(
    problem: MatmulProblem,
    target: Architecture,
    warps: int | None = None,
    stages: int | None = None,
    tailored: bool = True,
) -> list[TileShape]:
    """The candidate tiles that can have the given warps and stages, or all candidates if none can.

    `tailored` adds `TAILORED_SHAPES`, which suit few shapes and leave few registers for an epilogue.
    """
    usual, share = default_tile_k(problem), problem.matmuls
    enough = max(1 << (problem.k - 1).bit_length(), usual * wgmma.K_BYTES // LINE_BYTES)
    least = LEAST_WARP_STAGES if target.multiplies_by_warp else LEAST_STAGES
    shapes = [x for x in SHAPES if x[1] >= share * COLUMN_STEP and _suits(problem, *x[:2], target)]
    if tailored and "wgmma" in target.features and problem.rate == share == 1 and problem.k >= LONG_K:
        shapes += () if problem.promoted else TAILORED_SHAPES
    every = [
        TileShape(rows, columns // share // COLUMN_STEP * COLUMN_STEP, min(usual * k_atoms, enough))
        for rows, columns, k_atoms in shapes
    ]

    def fits(tile: TileShape) -> bool:
        rows, columns = (tile.columns, tile.rows) if swaps(tile.rows, tile.columns) else tile[:2]
        held = tile.rows * tile.columns * share
        shared = not warps or (
            wgmma.split(rows, columns, warps) and held <= _accumulator_capacity(warps, target)
        )
        return bool(shared) and stages_of(problem, tile, target, stages) >= (stages or least)

    return list(filter(fits, every)) or every


def _accumulator_capacity(warps: int, target: Architecture) -> int:
    """How many accumulator elements `warps` consumer warps can hold beside a producer warpgroup."""
    return warps * LANES * min(target.registers_per_thread(warps + WARPGROUP) - 40, 128)


def _clusters(problem: MatmulProblem, tile: TileShape, target: Architecture) -> list[int]:
    """The cluster sizes whose blocks can split the larger operand evenly, in whole swizzle atoms."""
    left, right = sides_of(problem, tile)
    k_major = problem.left_k_major if left > right else problem.right_k_major
    rows = (tile.rows if left > right else tile.columns) if k_major else tile.k
    return [1, *(x for x in CLUSTERS if "wgmma" in target.features and rows % (x * SWIZZLE_ROWS) == 0)]


def _choices(
    problem: MatmulProblem, among: Iterable[TileShape], target: Architecture
) -> Iterator[MatmulConfig]:
    """Each tile with each cluster size, both without split-K and with the largest split that fits a wave."""
    for tile in among:
        for cluster in _clusters(problem, tile, target):
            yield (whole := MatmulConfig(tile, 1, cluster))
            most = target.resident_blocks(cluster) // max(blocks_of(problem, whole), 1)
            if (split := min(most, problem.k // tile.k, MAX_SPLIT)) > 1:
                yield whole._replace(split=split)


def best(
    problem: MatmulProblem,
    target: Architecture,
    among: Iterable[TileShape] | None = None,
    may_split: bool = True,
) -> MatmulConfig:
    """The fastest configuration. `among` lists the tiles that the caller's kernel can use."""
    return _best(problem, target, tuple(among or tiles(problem, target)), may_split)


@lru_cache(1024)  # A model's layers ask the same questions.
def _best(
    problem: MatmulProblem, target: Architecture, among: tuple[TileShape, ...], may_split: bool
) -> MatmulConfig:
    choices = (x for x in _choices(problem, among, target) if may_split or x.split == 1)
    return min(choices, key=lambda choice: seconds(problem, choice, target))


def for_any_shape(problem: MatmulProblem, target: Architecture) -> list[MatmulConfig]:
    """Those of `FOR_ANY_SHAPE` that suit the operands' layouts; none if it is not for this kind of matmul."""
    if "wgmma" not in target.features or not problem.rate == problem.matmuls == 1 or problem.promoted:
        return []
    return [x for x in FOR_ANY_SHAPE if x.cluster in _clusters(problem, x.tile, target)]


def overrides(choice: MatmulConfig, target: Architecture, blocks: int | None = None) -> dict[str, int]:
    """The `tile.grid` overrides for a configuration. Only wgmma kernels take their cluster size from it."""
    paired = {"cluster": min(choice.cluster, blocks or choice.cluster)} if "wgmma" in target.features else {}
    return {"split": choice.split, **paired}


def shortlist(
    winners: Mapping[MatmulProblem, MatmulConfig],
    target: Architecture,
    chosen: Sequence[MatmulConfig],
    room: Callable[[Sequence[MatmulConfig]], bool],
) -> list[MatmulConfig]:
    """Extend `chosen` to a few configurations that between them do well on a sample of problems.

    `winners` has the best for each problem, and `room` says whether a list is short enough.
    """
    times = {x: [seconds(problem, x, target) for problem in winners] for x in (*chosen, *winners.values())}
    least = list(map(min, zip(*times.values())))

    def slowdown(choices: Sequence[MatmulConfig]) -> float:
        """A root mean square, so that one bad case weighs more than many small losses."""
        reached = map(min, zip(*(times[choice] for choice in choices)))
        return hypot(*map(truediv, reached, least))

    chosen = list(chosen)
    while longer := min(filter(room, ([*chosen, x] for x in times)), key=slowdown, default=None):
        if slowdown(longer) * WORTH_A_VARIANT > slowdown(chosen):
            break
        chosen = longer
    return chosen
