"""A matmul's tile and split: what `hardware.cost` finds quickest, among the tiles that its kernel allows.

Where extents are `?`, the kernel gets two variants that between them do well on a spread of extents, and
the host plan works out the model's time for each and runs the quickest.
"""

from collections.abc import Sequence
from itertools import product
from math import ceil
from typing import NamedTuple

from ....hardware import cost, tile_selection
from ....hardware.architectures import VECTOR_BYTES, Architecture
from ....hardware.cost import MatmulConfig, MatmulProblem, TileShape
from ...options import Options
from ..algebra.build import all_of, apply, constant, select
from ..algebra.integers import floordiv, mod
from ..algebra.nodes import INT, Node, known

K_STEP = 64  # One 128-byte swizzled row of 16-bit elements.
_COMPUTED_COLUMNS = 128  # An operand that is computed or gathered needs registers too.
_SCALAR_TILES = (TileShape(128, 256, 8), TileShape(128, 128, 16), TileShape(64, 64, 16))
_PIECES_IN_A_LINE = cost.LINE_BYTES // VECTOR_BYTES
_NANOSECONDS = 1e9  # The plan's arithmetic is on integers.


class Extents(NamedTuple):
    rows: Node
    columns: Node
    k: Node
    batch: Node


# What each `?` of `Extents` is tried at. The first is the most likely, and its choice is always a variant.
# It is not a multiple of a cache line, so that this variant is ready for unaligned rows.
_SAMPLES = ((4080, 1024, 256, 64, 16), (4080, 2048), (4096, 1024), (16, 1))


def computed_tiles(problem: MatmulProblem, tiles: Sequence[TileShape]) -> list[TileShape]:
    """Those that suit a matmul whose operands pass through registers."""
    narrow = (tile for tile in tiles if tile.columns * problem.matmuls <= _COMPUTED_COLUMNS)
    upright = (tile for tile in narrow if tile.rows in (64, 128))
    return list(
        dict.fromkeys(tile._replace(k=tile_selection.default_tile_k(problem) // 2) for tile in upright)
    )


def _step(
    problem: MatmulProblem, choice: MatmulConfig, unknown: dict[str, Node], target: Architecture
) -> Node:
    """The price of a step, which is higher for each of these lengths of an operand's rows if it is uneven."""
    if not unknown:
        return constant(round(cost.cost_terms(problem, choice, target).step * _NANOSECONDS), INT)
    (name, extent), *others = unknown.items()
    line = tile_selection.default_tile_k(problem)
    whole = ceil(getattr(problem, name) / line) * line
    even, uneven = (problem._replace(**{name: whole + x}) for x in (0, line // _PIECES_IN_A_LINE))
    halves = apply("eq", mod(extent, constant(line // 2, INT)), constant(0, INT))
    return select(halves, *(_step(x, choice, dict(others), target) for x in (even, uneven)))


def _time(problem: MatmulProblem, choice: MatmulConfig, extents: Extents, target: Architecture) -> Node:
    """`cost.seconds` as a formula, without the traffic from memory, which is the same for every choice."""

    def over(count: Node, size: int) -> Node:
        return floordiv(count + (size - 1), constant(size, INT))

    minor = ("k" if problem.left_k_major else "rows", "k" if problem.right_k_major else "columns")
    unknown = {name: x for name, x in extents._asdict().items() if name in minor and known(x) is None}
    step = _step(problem, choice, unknown, target)
    _, leaving, fixed = (round(x * _NANOSECONDS) for x in cost.cost_terms(problem, choice, target))
    rows, columns = cost.footprint(problem, choice)
    clusters = extents.batch * over(extents.rows, rows) * over(extents.columns, columns)
    waves = over(clusters * (choice.cluster * choice.split), target.resident_blocks(choice.cluster))
    return waves * (over(extents.k, choice.tile.k * choice.split) * step + leaving) + fixed


def variants(
    problem: MatmulProblem, extents: Extents, target: Architecture, options: Options, light: bool
) -> list[tuple[MatmulConfig, Node]]:
    """Each choice, and when to take it if none before it was taken. The last is for any extents.

    Only a `light` epilogue fits beside the largest accumulators.
    """
    tried = [samples if (value := known(x)) is None else [value] for x, samples in zip(extents, _SAMPLES)]
    problems = [problem._replace(**dict(zip(Extents._fields, sample))) for sample in product(*tried)]
    choices = tile_selection.shortlist(problems, target, options.warps, options.stages, light)[::-1]
    times = [_time(problem, choice, extents, target) for choice in choices]
    wins = [all_of(apply("lt", time, other) for other in times[at + 1 :]) for at, time in enumerate(times)]
    return list(zip(choices, wins))


def scalar_tile(
    rows: int, columns: int, batch: int, bytes_per_element: int, processors: int, guessed: bool = False
) -> TileShape:
    """The tile of a matmul that runs on plain multiply-adds. The bytes are those of all its accumulators.

    The widest is slow on small matrices, so it is never chosen for extents that are only `guessed`.
    """
    wide, large, small = _SCALAR_TILES
    count = batch * ceil(rows / large.rows) * ceil(columns / large.columns)
    fills = count >= processors and min(rows, columns) > small.rows
    if not fills or bytes_per_element > 4:
        return small
    # The wide tile's patches of 8 x 16 are about a tenth quicker, which its longer last wave must not undo.
    waves = ceil(batch * ceil(rows / wide.rows) * ceil(columns / wide.columns) / processors)
    return wide if not guessed and 2 * waves <= 1.1 * ceil(count / processors) else large
