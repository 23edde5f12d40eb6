"""A matmul's tile and split: what `hardware.cost` finds quickest, among the tiles that its kernel allows.

Where extents are `?`, the kernel gets a few variants that between them do well on a spread of extents, and
the host plan works out the model's time for each and runs the quickest.
"""

from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from math import ceil, gcd, prod
from typing import NamedTuple

from ....hardware import cost, tile_selection, wgmma
from ....hardware.architectures import Architecture
from ....hardware.cost import MatmulConfig, MatmulProblem, TileShape
from ...options import Options
from ..algebra.build import apply, select
from ..algebra.integers import at_least_zero, floordiv, mod
from ..algebra.nodes import ONE, TRUE, ZERO, Node, index, known

K_STEP = 64  # One 128-byte swizzled row of 16-bit elements.
_COMPUTED_COLUMNS = 128  # An operand that is computed or gathered needs registers too.
_SCALAR_TILES = (TileShape(128, 256, 8), TileShape(128, 128, 16), TileShape(64, 64, 16))
_NANOSECONDS, _PRECISION = 1e9, 1024  # The plan's arithmetic is on integers.
_SHOWING = 30  # Of `_PRECISION`, the share of the shorter of two overlapping times that is never hidden.
_UNFITTED = 1.4
_TYPICALLY_BUSY = 0.25  # With fewer of the multiprocessors at work than this, latency decides.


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
# By the number of `?`: the combinations that are tried, and the most variants. Both add to the compile time.
_COMBINATIONS, _MOST_VARIANTS = (1, 32, 32, 64, 64), (1, 4, 7, 20, 20)


def computed_tiles(problem: MatmulProblem, tiles: Sequence[TileShape]) -> list[TileShape]:
    """Those that suit a matmul whose operands pass through registers."""
    narrow = (tile for tile in tiles if tile.columns * problem.matmuls <= _COMPUTED_COLUMNS)
    upright = (tile for tile in narrow if tile.rows in (64, 128))
    return list(
        dict.fromkeys(tile._replace(k=tile_selection.default_tile_k(problem) // 2) for tile in upright)
    )


def _over(count: Node, size: float) -> Node:
    return floordiv(count + (ceil(size) - 1), index(ceil(size)))


def _scaled(count: Node, factor: float) -> Node:
    return floordiv(count * round(factor * _PRECISION), index(_PRECISION))


def _overlapped(a: Node, b: Node) -> Node:
    """`cost.overlapped`, to within 3%. The shorter time always counts a little, so that it breaks ties."""
    both = a + b
    longer = apply("max", a, b) * (_PRECISION - _SHOWING) + both * _SHOWING
    return floordiv(
        apply("max", longer, both * round(cost.overlapped([0.5, 0.5]) * _PRECISION)), index(_PRECISION)
    )


def _misalignment(extents: Sequence[Node], window: Sequence[int], size: float) -> Node:
    """TMA's slowdown on a window, in hundredths. The contiguous axis comes last."""
    inside = index(100)
    for pitch, factor in sorted(cost.MISALIGNED.items(), reverse=True):
        is_even = apply("eq", mod(extents[1], index(round(2 * pitch / size))), ZERO)
        inside = apply("max", inside, select(is_even, ZERO, index(round(100 * factor))))
    saved = index(round(100 * cost.OUTSIDE)) - inside
    for extent, length in zip(extents, window):
        saved = floordiv(saved * extent, apply("max", _over(extent, length) * length, ONE))
    return index(round(100 * cost.OUTSIDE)) - saved


def _step(
    problem: MatmulProblem, choice: MatmulConfig, extents: Extents, busy: Node, target: Architecture
) -> Node:
    """The time of a step along K, while `busy` hundredths of the multiprocessors work."""
    (rows, columns, k), rates, requested = choice.tile, cost.rates_of(target), ZERO
    sides = zip(extents, (rows, columns), (problem.left_k_major, problem.right_k_major), problem[4:6])
    for (extent, length, k_major, size), share in zip(sides, cost.requested_bytes(problem, choice)):
        order = slice(None, None, 1 if k_major else -1)
        pair, window = (extent, extents.k)[order], (length, k)[order]
        share *= cost.LINE_BYTES / gcd(int(window[1] * size), cost.LINE_BYTES)
        requested += _misalignment(pair, window, size) * round(share / rates.requests * _NANOSECONDS)

    def throttled(time: Node, power: float) -> Node:
        """Times the power of `busy`, taken to be a straight line. The time is in hundredths."""
        slope = round((1 - _TYPICALLY_BUSY**power) / (1 - _TYPICALLY_BUSY) * 100)
        return floordiv(time * ((busy - 100) * slope + 100**2), index(100**3))

    multiplying, taking, waiting = (x * _NANOSECONDS for x in cost.step_limits(problem, choice.tile, target))
    requests = throttled(requested, cost.CONTENTION)
    working = throttled(index(round(100 * multiplying)), cost.POWER) + _scaled(requests, cost.ENERGY)
    return _overlapped(_overlapped(working, index(round(cost.overlapped([taking, waiting])))), requests)


def _time(problem: MatmulProblem, choice: MatmulConfig, extents: Extents, target: Architecture) -> Node:
    """`cost.seconds` as a formula, in nanoseconds."""
    rates, (rows, columns) = cost.rates_of(target), cost.footprint(problem, choice)
    # With no batch there are no partial results, whose cost depends on the extents.
    terms = cost.cost_terms(problem._replace(batch=0), choice, target)
    leaving, fixed = terms.epilogue * _NANOSECONDS, terms.fixed * _NANOSECONDS
    clusters = extents.batch * _over(extents.rows, rows) * _over(extents.columns, columns)
    blocks = clusters * (choice.cluster * choice.split)
    waves = apply("max", _over(blocks, target.resident_blocks(choice.cluster)), ONE)
    step = _step(problem, choice, extents, floordiv(blocks * 100, waves * target.processors), target)
    first = round(cost.step_limits(problem, choice.tile, target)[1] * _NANOSECONDS)
    height, width = (apply("min", x, index(most)) for x, most in zip(extents, choice.tile[:2]))
    leaving = floordiv(height * width * round(leaving), index(prod(map(min, problem[:2], choice.tile))))
    busy = waves * (_over(extents.k, choice.tile.k * choice.split) * step + leaving) + first
    if choice.tile.rows < wgmma.ROWS:  # The model is fitted on such tiles only where one holds all the rows.
        busy = select(at_least_zero(extents.rows - choice.tile.rows - 1), _scaled(busy, _UNFITTED), busy)

    results = extents.batch * extents.rows * extents.columns
    operands = extents.rows * ceil(problem.left_bytes)
    operands += extents.columns * ceil(problem.matmuls * problem.right_bytes)
    traffic = extents.batch * extents.k * operands + results * ceil(problem.result_bytes)
    parts = (choice.split > 1) * choice.split * problem.matmuls * cost.ACCUMULATOR_BYTES
    partials = _over(results * parts, rates.read_back / _NANOSECONDS)
    return _overlapped(busy, _over(traffic, rates.memory / _NANOSECONDS)) + partials + round(fixed)


@lru_cache(256)
def _shortlist(
    likeliest: MatmulProblem,
    unknown: tuple[int, ...],
    target: Architecture,
    options: Options,
    may_split: bool,
) -> list[MatmulConfig]:
    """The configurations for these `?` extents, the default first."""
    winners: dict[MatmulProblem, MatmulConfig] = {}
    most = _MOST_VARIANTS[len(unknown)]
    for n in range(_COMBINATIONS[len(unknown)]):
        values = {Extents._fields[x]: _SAMPLES[x][int(n * _STEPS[x] % 1 * len(_SAMPLES[x]))] for x in unknown}
        if (problem := likeliest._replace(**values) if n else likeliest) not in winners:
            among = tile_selection.tiles(problem, target, options.warps, options.stages, tailored=False)
            winners[problem] = tile_selection.best(problem, target, among, may_split or not n)
    return tile_selection.shortlist(winners, target, [winners[likeliest]], lambda x: len(x) <= most)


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
    may_split &= not options.split
    is_free = unknown[:3] == (0, 1, 2) and light and may_split and not (options.warps or options.stages)
    listed = tile_selection.for_any_shape(likeliest, target) if is_free else []
    choices = (listed or _shortlist(likeliest, unknown, target, options, may_split))[::-1]
    times = [_time(likeliest, choice, extents, target) for choice in choices]
    later = [reduce(partial(apply, "min"), times[:at:-1]) for at in range(len(times) - 1)]
    wins = [*(apply("lt", time, least) for time, least in zip(times, later)), TRUE]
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
