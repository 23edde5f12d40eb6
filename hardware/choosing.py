"""The tiles that a matrix product can have, and the choice that `cost` finds quickest. No IR, and no tuning.

At 3072 cubed, 288 tiles of 128x256 make three waves on 132 multiprocessors. The 256 tiles of 192x192 are only
an eighth larger, and make two.
"""

from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean

from . import wgmma
from .architectures import LANES, WARPGROUP, Architecture
from .cost import LINE_BYTES, Choice, Problem, Tile, blocks_of, seconds, sides_of, stages_of, swaps
from .shared_layout import SWIZZLE_ROWS

MAX_SPLIT = 128  # One block adds up all the parts of a row.
MAX_WARP_TILE = 128 * 128  # With `mma.sync`, a larger one leaves no room for a second block.
LONE_WARP_TILE = 256, 128  # Of 16-bit operands, it makes up for that, given `LEAST_STAGES`.
LEAST_STAGES = 3
LEAST_WARP_STAGES = 2  # A step of `mma.sync` is long enough to hide the next one's loads.
COLUMN_STEP = 16
MAX_VARIANTS = 2  # Of a kernel for `?` extents. Each adds to the time that compiling takes.
WORTH_A_VARIANT = 1.03
CLUSTERS = (2, 4)
LONG_DEPTH = 1024  # From here on a tile's stores matter little.

SHAPES = (
    *((128, columns, 1) for columns in (256, 192, 160, 128)),
    *((192, columns, 1) for columns in (192, 128, 64)),
    *((rows, columns, 1) for rows, columns in ((256, 128), (64, 192))),
    *((128, columns, 2) for columns in (64, 32, 16)),
    *((64, columns, 2) for columns in (128, 64, 32, 16)),
    *((rows, columns, 2) for rows in (48, 32, 24, 16, 8) for columns in (128, 64)),
)
"""Rows, columns, and depth in swizzled rows. Small tiles are deeper, to have enough bytes on their way."""
TAILORED_SHAPES = (
    (256, 192, 1),
    *((rows, 256, 1) for rows in (192, 184, 176, 168, 160, 152, 144, 136, 112)),
    *((rows, 192, 1) for rows in (208, 176, 160)),
    *((rows, 128, 1) for rows in (240, 224, 176, 160, 112, 96)),
)
"""For one long 16-bit product with `wgmma`. Most are computed transposed, and only fill the last wave."""


def usual_depth(problem: Problem) -> int:
    """That of one swizzled row."""
    return int(LINE_BYTES / max(problem.left_bytes, problem.right_bytes))


def _suits(problem: Problem, rows: int, columns: int, target: Architecture) -> bool:
    """Whether the target and the operands' formats allow this shape, and it might be the best."""
    if swaps(rows, columns):  # Only 16-bit operands can be read along either axis.
        whole = columns // problem.products % wgmma.ROWS == 0 and (
            problem.rate == 1 or problem.right_by_depth
        )
        return whole and problem.rows <= rows and (rows % COLUMN_STEP == 0 or "wgmma" in target.features)
    if "wgmma" in target.features and problem.rate == 1:
        return True
    if target.multiplies_by_warp and rows * columns > MAX_WARP_TILE:
        stages = stages_of(problem, Tile(rows, columns // problem.products, usual_depth(problem)), target)
        return (rows, columns) == LONE_WARP_TILE and problem.rate == 1 and stages >= LEAST_STAGES
    return rows in (64, 128) and columns in (32, 64, 128, 192, 256)


def tiles(
    problem: Problem,
    target: Architecture,
    warps: int | None = None,
    stages: int | None = None,
    tailored: bool = True,
) -> list[Tile]:
    """The tiles worth considering, or if some of them can have so many warps and stages, those.

    The `tailored` ones need known extents, and leave few registers for an epilogue.
    """
    usual, share = usual_depth(problem), problem.products
    enough = max(1 << (problem.depth - 1).bit_length(), usual * wgmma.DEPTH_BYTES // LINE_BYTES)
    least = LEAST_WARP_STAGES if target.multiplies_by_warp else LEAST_STAGES
    shapes = [x for x in SHAPES if x[1] >= share * COLUMN_STEP and _suits(problem, *x[:2], target)]
    if tailored and "wgmma" in target.features and problem.rate == share == 1 and problem.depth >= LONG_DEPTH:
        shapes += TAILORED_SHAPES
    every = [
        Tile(rows, columns // share // COLUMN_STEP * COLUMN_STEP, min(usual * deeper, enough))
        for rows, columns, deeper in shapes
    ]

    def fits(tile: Tile) -> bool:
        rows, columns = (tile.columns, tile.rows) if swaps(tile.rows, tile.columns) else tile[:2]
        held = tile.rows * tile.columns * share
        shared = not warps or (wgmma.split(rows, columns, warps) and held <= _sums_of(warps, target))
        return bool(shared) and stages_of(problem, tile, target, stages) >= (stages or least)

    return list(filter(fits, every)) or every


def _sums_of(warps: int, target: Architecture) -> int:
    """The accumulators that so many warps can hold, beside a warpgroup that loads."""
    return warps * LANES * min(target.registers_per_thread(warps + WARPGROUP) - 40, 128)


def _clusters(problem: Problem, tile: Tile, target: Architecture) -> list[int]:
    """The sizes of cluster among whose blocks the larger operand divides, in whole swizzles."""
    left, right = sides_of(problem, tile)
    by_depth = problem.left_by_depth if left > right else problem.right_by_depth
    rows = (tile.rows if left > right else tile.columns) if by_depth else tile.depth
    return [1, *(x for x in CLUSTERS if "wgmma" in target.features and rows % (x * SWIZZLE_ROWS) == 0)]


def _choices(problem: Problem, among: Iterable[Tile], target: Architecture) -> Iterator[Choice]:
    """Each tile alone and in clusters, and each of those unsplit and split as far as one wave allows."""
    for tile in among:
        for cluster in _clusters(problem, tile, target):
            yield (whole := Choice(tile, 1, cluster))
            most = target.resident_blocks(cluster) // max(blocks_of(problem, whole), 1)
            if (split := min(most, problem.depth // tile.depth, MAX_SPLIT)) > 1:
                yield whole._replace(split=split)


def best(problem: Problem, target: Architecture, among: Iterable[Tile] | None = None) -> Choice:
    """The quickest choice. `among` gives the tiles that the caller's kernel can have."""
    choices = _choices(problem, among or tiles(problem, target), target)
    return min(choices, key=lambda choice: seconds(problem, choice, target))


def overrides(choice: Choice, target: Architecture, blocks: int | None = None) -> dict[str, int]:
    """What a kernel must be told beside its tile. Other tensor cores have their own rules for clusters."""
    paired = {"cluster": min(choice.cluster, blocks or choice.cluster)} if "wgmma" in target.features else {}
    return {"split": choice.split, **paired}


def shortlist(
    problems: Sequence[Problem], target: Architecture, warps: int | None, stages: int | None, tailored: bool
) -> list[Choice]:
    """The first problem's best choice, and what best makes up for it on the others.

    A split would be one more kernel to compile, so only the first choice may have one.
    """

    def among(problem: Problem) -> list[Tile]:
        return tiles(problem, target, warps, stages, tailored and len(problems) == 1)

    def unsplit(problem: Problem) -> Choice:
        choices = _choices(problem, among(problem), target)
        return min((x for x in choices if x.split == 1), key=lambda x: seconds(problem, x, target))

    first, *others = problems
    chosen = [best(first, target, among(first))]
    winners = dict.fromkeys([*chosen, *map(unsplit, others)])
    times = {choice: [seconds(x, choice, target) for x in problems] for choice in winners}

    def mean_time(choices: Sequence[Choice]) -> float:
        return geometric_mean(map(min, zip(*(times[choice] for choice in choices))))

    while len(chosen) < MAX_VARIANTS:
        longer = min(([*chosen, choice] for choice in winners), key=mean_time)
        if mean_time(longer) * WORTH_A_VARIANT > mean_time(chosen):
            break
        chosen = longer
    return chosen
