"""A matmul's tile and split: what `hardware.cost` finds quickest, among the tiles that its kernel allows.

Where extents are `?`, the kernel gets a few variants that between them do well on a spread of extents, and
the host plan works out the model's time for each and runs the quickest.
"""

from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from math import ceil
from typing import NamedTuple

from ....hardware import cost, tile_selection
from ....hardware.architectures import VECTOR_BYTES, Architecture
from ....hardware.cost import MatmulConfig, MatmulProblem, TileShape
from ...options import Options
from ..algebra.build import apply, constant, select
from ..algebra.integers import floordiv, mod
from ..algebra.nodes import INT, TRUE, Node, known

K_STEP = 64  # One 128-byte swizzled row of 16-bit elements.
_COMPUTED_COLUMNS = 128  # An operand that is computed or gathered needs registers too.
_SCALAR_TILES = (TileShape(128, 256, 8), TileShape(128, 128, 16), TileShape(64, 64, 16))
_PIECES_IN_A_LINE = cost.LINE_BYTES // VECTOR_BYTES
_NANOSECONDS = 1e9  # The plan's arithmetic is on integers.
_UNHIDDEN = 8  # Of two times that overlap, about an eighth of the shorter shows.


class Extents(NamedTuple):
    rows: Node
    columns: Node
    k: Node
    batch: Node


# The likeliest extents, whose choice is the default variant. They are not multiples of a cache line, so that
# this variant is ready for unaligned rows.
_LIKELIEST = (4080, 4080, 4096, 16)
# The other values that each `?` of `Extents` is tried at.
_SAMPLES = (
    (8, 16, 64, 128, 264, 512, 1024, 2056, 4096, 8192),
    (24, 64, 136, 256, 520, 1024, 2056, 4096, 8192, 14336),
    (64, 264, 512, 1024, 2056, 4096, 4096, 8200, 16384),
    (16, 1),
)
# Stepping through each list by an irrational share of its length spreads a few combinations evenly.
_STEPS = (0.8191725, 0.6710436, 0.5497005, 0.4142136)
# These are by the number of `?`. Each adds to the time that scheduling takes.
_COMBINATIONS, _MOST_VARIANTS = (1, 32, 32, 64, 64), (1, 4, 7, 20, 20)
_CONTENDING = 1.6  # A variant that is slower than the best by more is not mistaken for it.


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
    """`cost.seconds` as a formula. A step has the price that it has in `problem`."""

    def over(count: Node, size: float) -> Node:
        return floordiv(count + (ceil(size) - 1), constant(ceil(size), INT))

    minor = ("k" if problem.left_k_major else "rows", "k" if problem.right_k_major else "columns")
    unknown = {name: x for name, x in extents._asdict().items() if name in minor and known(x) is None}
    step, rates = _step(problem, choice, unknown, target), cost.rates_of(target)
    # With no batch there are no partial results, whose cost depends on the extents.
    terms = cost.cost_terms(problem._replace(batch=0), choice, target)
    _, leaving, fixed = (round(x * _NANOSECONDS) for x in terms)
    rows, columns = cost.footprint(problem, choice)
    clusters = extents.batch * over(extents.rows, rows) * over(extents.columns, columns)
    waves = over(clusters * (choice.cluster * choice.split), target.resident_blocks(choice.cluster))
    busy = waves * (over(extents.k, choice.tile.k * choice.split) * step + leaving)

    results = extents.batch * extents.rows * extents.columns
    operands = extents.rows * ceil(problem.left_bytes)
    operands += extents.columns * ceil(problem.matmuls * problem.right_bytes)
    traffic = extents.batch * extents.k * operands + results * ceil(problem.result_bytes)
    memory = over(traffic, rates.memory / _NANOSECONDS)
    parts = (choice.split > 1) * choice.split * problem.matmuls * cost.ACCUMULATOR_BYTES
    overlapped = apply("max", busy, memory) + over(apply("min", busy, memory), _UNHIDDEN)
    return overlapped + over(results * parts, rates.read_back / _NANOSECONDS) + fixed


@lru_cache(256)
def _shortlist(
    likeliest: MatmulProblem,
    unknown: tuple[int, ...],
    target: Architecture,
    options: Options,
    may_split: bool,
) -> list[tuple[MatmulConfig, MatmulProblem]]:
    """The configurations for these `?` extents, the default first, each with a problem that it suits."""
    winners: dict[MatmulProblem, MatmulConfig] = {}
    for n in range(_COMBINATIONS[len(unknown)]):
        values = {Extents._fields[x]: _SAMPLES[x][int(n * _STEPS[x] % 1 * len(_SAMPLES[x]))] for x in unknown}
        if (problem := likeliest._replace(**values) if n else likeliest) not in winners:
            among = tile_selection.tiles(problem, target, options.warps, options.stages, tailored=False)
            winners[problem] = tile_selection.best(problem, target, among, may_split or not n)
    most = _MOST_VARIANTS[len(unknown)]
    chosen = tile_selection.shortlist(winners, target, [winners[likeliest]], lambda x: len(x) <= most)
    times = {x: [cost.seconds(x, choice, target) for choice in chosen] for x in winners}

    def typical(number: int, choice: MatmulConfig) -> MatmulProblem:
        """Of the problems for which the choice is a contender, the one with the median price of a step."""
        close = [x for x, own in times.items() if own[number] <= _CONTENDING * min(own)] or [likeliest]
        return sorted(close, key=lambda x: cost.cost_terms(x, choice, target).step)[len(close) // 2]

    return [(choice, typical(number, choice)) for number, choice in enumerate(chosen)]


def variants(
    problem: MatmulProblem,
    extents: Extents,
    target: Architecture,
    options: Options,
    light: bool,
    may_split: bool = True,
) -> list[tuple[MatmulConfig, Node]]:
    """Each choice, and when to take it if none before it was taken. The last is for any extents.

    Only a `light` epilogue fits beside the largest accumulators. `may_split` does not limit the last.
    """
    unknown = tuple(n for n, x in enumerate(extents) if known(x) is None)
    sizes = (_LIKELIEST[n] if n in unknown else known(x) for n, x in enumerate(extents))
    likeliest = problem._replace(**dict(zip(Extents._fields, sizes)))
    if not unknown:
        among = tile_selection.tiles(likeliest, target, options.warps, options.stages, light)
        return [(tile_selection.best(likeliest, target, among), TRUE)]
    choices = _shortlist(likeliest, unknown, target, options, may_split and not options.split)[::-1]
    times = [_time(suited, choice, extents, target) for choice, suited in choices]
    later = [reduce(partial(apply, "min"), times[:at:-1]) for at in range(len(times) - 1)]
    wins = [*(apply("lt", time, least) for time, least in zip(times, later)), TRUE]
    return [(choice, win) for (choice, _), win in zip(choices, wins)]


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
