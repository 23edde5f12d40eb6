"""Tilings of a convolution as an implicit GEMM, and the time that each takes.

The rows of a tile are a box of pixels, and its columns are filters. Each step along K loads that box again,
shifted by one tap, with some of its channels. A weight's gradient sums over the pixels, so there the box is
K. Every operand must be a window whose channels are contiguous and aligned; `repacking` makes it so.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import ceil, gcd, prod
from typing import Any, NamedTuple, TypeVar

from ....hardware import cost, tile_selection
from ....hardware.architectures import MAX_MAP_RANK, VECTOR_BYTES, Architecture
from ....hardware.cost import MatmulConfig, MatmulProblem, TileShape
from ....hardware.latencies import CLOCK, FLOAT_LANES
from ....hardware.mma_dtypes import is_transposable, multiplies
from ....hardware.wgmma import K_BYTES
from ...options import Options
from ..algebra.boxes import box, ends_with, zero_padded, zero_padded_read
from ..algebra.convolutions import Convolution, as_convolution
from ..algebra.matmuls import matmuls_in, rounds
from ..algebra.memo import remembered
from ..algebra.nodes import F32, TRUE, Axis, Node, Read, Reduce, dense_strides, known
from ..algebra.rewrite import find
from ..algebra.rewrite import replace as replace_nodes
from ..algebra.windows import innermost_first, window
from ..fusion.axes import merge_axes, share_rows
from ..fusion.rules import matmul_nest_of, slots_of
from ..plan import Kernel, Launch, Part, Store, Tiling
from .matmul import column_seconds, loads_its_operands
from .steps import Timed
from .workload import Sample, traffic

BOX_PIXELS = (64, 128, 256)
# Few filters leave registers for more pixels.
_NARROW_TILES = ((256, 96), (256, 64), (256, 32), (256, 16), (128, 96))
_MAX_ACCUMULATORS = 128 * 256  # The elements of all a block's accumulators together.
_LIKELY_EXTENT = 32  # What a `?` axis of pixels is taken to be, when the box is chosen.
_LONG_ROWS = 128  # With this many rows along one axis, an ordinary matmul wastes little of its tiles.
_COALESCED = 16  # The pixels along a row that fill a memory sector, if the result is channels-first.
_KEPT = 4  # The quickest tilings are kept, for `explain` and for autotuning.

_Candidate = TypeVar("_Candidate", bound=tuple[Any, ...])


def convolutions_in(kernel: Kernel, target: Architecture, options: Options) -> list[Convolution]:
    """The kernel's matmuls, if all are convolutions on tensor cores that one tiling suits.

    Any other reduction must run over their filters, as a softmax over the channels does.
    """
    matmuls = matmuls_in(kernel.values)
    if kernel.splits or not (nest := matmul_nest_of(kernel)) or nest.inner:
        return []
    if any(node.bound != (nest.columns,) for node in nest.others):
        return []
    found = [x for matmul in matmuls if (x := as_convolution(matmul))]
    if len(found) < len(matmuls) or len({(frozenset(x.pixels), x.filters) for x in found}) > 1:
        return []
    for x in found:
        if not multiplies(target, x.image.dtype, x.node.dtype, options.tf32 or rounds(x.node.body)) or (
            x.sums_pixels and nest.whole
        ):
            return []
        if x.filters is not nest.columns if nest.whole else x.filters not in kernel.axes:
            return []
        if x.sums_pixels and (len(found) > 1 or not (is_transposable(x.image.dtype) or x.image.dtype == F32)):
            return []
        if any(x.channels in other.node.bound and x.channels is not other.channels for other in found):
            return []
    return found if any(x.slides for x in found) or not _is_one_matrix(kernel) else []


def _is_one_matrix(kernel: Kernel) -> bool:
    """Whether pixels that nothing slides over do well enough as the axis of an ordinary matmul."""
    merged = merge_axes(kernel)
    if not (nest := matmul_nest_of(merged)):
        return False
    sides = [side for x in nest.outer for side in (x.rows, x.columns, x.node.bound) if len(side) > 1]
    is_long = all(Sample()(side[-1].extent) >= _LONG_ROWS for side in sides)
    scatters = any(window(x.place, {nest.rows, nest.columns}) is None for x in merged.stores)
    return is_long and not scatters and (loads_its_operands(nest) or not any(map(_divides, merged.values)))


def _divides(node: Node) -> bool:
    return any(not x.kinds.isdisjoint(("floordiv", "mod")) for x in find(Read, [node]))


def _contiguous_axis(operand: Node, tiled: set[Axis], inner: Sequence[Axis], sample: Sample) -> Axis | None:
    """The one of `inner` along which an operand has aligned rows, if it is a window of a row-major tensor."""
    found, own = zero_padded_read(operand), box(operand, tiled & operand.axes)
    if not (found and own and own.offset) or len(own.dimensions) > MAX_MAP_RANK:
        return None
    tensor, run = found[0].tensor, VECTOR_BYTES // operand.dtype.bytes
    dense = dict(zip(tensor.strides or (), dense_strides(tensor.shape)))
    strides = list(map(sample, replace_nodes([x.stride for x in own.dimensions], dense)))
    offset = gcd(*map(sample, replace_nodes([x.offset for x in own.views if x.offset], dense)))
    for number, dimension in enumerate(own.dimensions):
        if strides[number] == 1 and dimension.at in inner:
            others = (offset, sample(dimension.size), *strides[:number], *strides[number + 1 :])
            return next(x for x in inner if x is dimension.at) if all(x % run == 0 for x in others) else None
    return None


def contiguous_axes(convolution: Convolution, sample: Sample) -> tuple[Axis | None, Axis | None]:
    """For the image and for the other operand, the axis along which it can be loaded; None if it cannot."""
    _, image, other, pixels, _, channels, filters = convolution
    tiled = {*pixels[-3:], channels, filters}
    inner = [filters] * is_transposable(other.dtype) + [channels] * (not convolution.sums_pixels)
    return _contiguous_axis(image, tiled, [channels], sample), _contiguous_axis(other, tiled, inner, sample)


def _likely(axis: Axis) -> int:
    return max(known(axis.extent) or _LIKELY_EXTENT, 1)


@remembered
def _boxes(pixels: tuple[Axis, ...], count: int, least_width: int = 1) -> list[dict[Axis, int]]:
    """The boxes of `count` pixels, with those that overhang least first. The widest wins a tie."""
    powers = [count >> halvings for halvings in range(count.bit_length())]
    shapes = [
        (count // prod(x), *x[::-1]) for x in product(powers, repeat=len(pixels) - 1) if prod(x) <= count
    ]
    shapes.sort(key=lambda x: (x[-1] < least_width, prod(ceil(_likely(p) / n) for p, n in zip(pixels, x))))
    return [dict(zip(pixels, shape)) for shape in shapes]


def _loads_by_tma(convolution: Convolution, pixels: dict[Axis, int]) -> bool:
    """Whether each operand is one box, with zeros wherever it overhangs the end of the sum."""
    tiled = {convolution.channels, convolution.filters, *(x for x, size in pixels.items() if size > 1)}
    uneven = [x for x, size in pixels.items() if (known(x.extent) or 1) % size]
    for operand in convolution.image, convolution.other:
        own = box(operand, tiled & operand.axes)
        if not own or len(own.dimensions) > MAX_MAP_RANK:
            return False
        if convolution.sums_pixels and not all(ends_with(own, x, False) for x in uneven):
            return False
    return True


class _Loop(NamedTuple):
    """One convolution's K loop, as the cost model sees it."""

    problem: MatmulProblem
    tile: TileShape
    steps: int
    least: float = 0
    """The time that TMA takes over the loop's awkward rows."""


class _Tiler:
    def __init__(
        self, kernel: Kernel, found: list[Convolution], target: Architecture, sample: Sample
    ) -> None:
        self.kernel, self.found, self.target, self.sample = kernel, found, target, sample
        first = self.first = found[0]
        self.rows = [first.filters] if first.sums_pixels else list(first.pixels)
        self.columns = first.channels if first.sums_pixels else first.filters
        self.batch = [x for x in kernel.axes if x not in (*self.rows, self.columns)]
        self.is_whole = len(find(Reduce, kernel.values)) > len(found)
        """Whether one tile must hold all the filters, because a reduction runs over them."""
        self.stores = [x for x in kernel.stores if x.place.guard is TRUE] or kernel.stores
        """All but the few marks for a repair."""
        self.across = any(innermost_first(x.place)[:1] != [self.columns] for x in self.stores)
        """Whether a result is not contiguous along the columns, so that wide boxes suit it."""
        self.k_major = [contiguous_axes(x, sample)[1] is x.channels for x in found]
        self.memory_seconds = traffic(kernel, sample) / cost.rates_of(target).memory
        self.slots = sum(
            slots_of(node) for node in kernel.epilogue if node.axes >= {self.rows[-1], self.columns}
        )
        self.stored = sum(map(self._store_cost, self.stores))
        self._boxes: dict[int, dict[Axis, int] | None] = {}

    def box(self, count: int) -> dict[Axis, int] | None:
        if count not in self._boxes:
            width = _COALESCED if self.across and not self.first.sums_pixels else 1
            boxes = _boxes(self.first.pixels, count, min(width, _likely(self.first.pixels[-1])))
            usable = (x for x in boxes if all(_loads_by_tma(own, x) for own in self.found))
            self._boxes[count] = next(usable, None)
        return self._boxes[count]

    def _store_cost(self, store: Store) -> float:
        """The bytes of an element, times what it costs beyond one that TMA stores."""
        size, tiled = store.value.dtype.bytes, {*self.rows[-3:], self.columns}
        axis = _contiguous_axis(store.place, tiled, [self.columns, self.rows[-1]], self.sample)
        slowdown = cost.STAGED if axis is self.columns else cost.TRANSPOSED if axis else cost.SCATTERED
        return size * slowdown / cost.STAGED

    def problem(self, convolution: Convolution, rows: int, k: int) -> MatmulProblem:
        size, k_major = convolution.image.dtype.bytes, self.k_major[self.found.index(convolution)]
        return MatmulProblem(
            *(rows, self.sample(self.columns.extent), k, self.sample.points(self.batch), size, size),
            result_bytes=self.stored,
            left_k_major=not convolution.sums_pixels,
            right_k_major=k_major,
        )

    def tiles(self, options: Options) -> list[tuple[int, int]]:
        if self.is_whole:
            step = tile_selection.COLUMN_STEP
            columns = ceil(self.sample(self.columns.extent) / step) * step
            fitting = (
                rows for rows in BOX_PIXELS[:2] if rows * columns * len(self.found) <= _MAX_ACCUMULATORS
            )
            return [(rows, columns) for rows in fitting]
        if options.tile:
            return [(options.tile[0], options.tile[1])]
        problem = self.problem(self.first, self.sample.points(self.rows), cost.LINE_BYTES)
        tiles = [
            x[:2] for x in tile_selection.tiles(problem, self.target, options.warps, options.stages, False)
        ]
        if "wgmma" in self.target.features and problem.rate <= 1 and not options.warps:
            tiles += _NARROW_TILES
        return [x for x in tiles if x[0] in BOX_PIXELS and prod(x) * len(self.found) <= _MAX_ACCUMULATORS]

    def loops(
        self, convolution: Convolution, rows: int, columns: int, pixels: dict[Axis, int]
    ) -> list[_Loop]:
        """With each length of step along K that suits it."""
        boxes = prod(ceil(self.sample(x.extent) / size) for x, size in pixels.items())
        if convolution.sums_pixels:
            k = prod(pixels.values())
            problem = self.problem(convolution, self.sample.points(self.rows), boxes * k)
            return [_Loop(problem, TileShape(rows, columns, k), boxes)]
        channels, size = self.sample(convolution.channels.extent), convolution.image.dtype.bytes
        taps = self.sample.points(x for x in convolution.node.bound if x is not convolution.channels)
        problem = self.problem(convolution, boxes * rows, channels)
        lengths = [x // size for x in (K_BYTES, 2 * K_BYTES, cost.LINE_BYTES, 2 * cost.LINE_BYTES)]
        lasts = (at for x in find(Read, [convolution.image]) for at in x.indices[-1:])
        overlapping = any(at.axes >= {convolution.channels, convolution.pixels[-1]} for at in lasts)

        is_padded = any(convolution.channels in x.axes for x in zero_padded(convolution.image)[1])
        share = min(boxes * self.sample.points(self.batch) / self.target.processors, 1) ** cost.CONTENTION

        def loop(k: int) -> _Loop:
            whole, rest = divmod(channels, width := min(k, cost.LINE_BYTES // size))
            row = cost.IMAGE_LINE * share if width * size == cost.LINE_BYTES else 0
            row = cost.OVERLAPPING_ROW if overlapping else max(row, cost.WHOLE_ROW)
            cut = (rows + columns) * cost.CUT_ROW if rest else rows * is_padded * (cost.CUT_ROW - row)
            least = taps * (whole * (rows * row + columns * cost.WHOLE_ROW) + cut)
            steps = taps * ceil(channels / k)
            return _Loop(problem, TileShape(rows, columns, k), steps, least * ("TMA" in self.target.features))

        return list(map(loop, lengths))

    def seconds(self, loops: Sequence[_Loop], split: int, cluster: int) -> float:
        terms = [cost.cost_terms(x.problem, MatmulConfig(x.tile, split, cluster), self.target) for x in loops]
        steps = sum([ceil(loop.steps / split) * own.step for loop, own in zip(loops, terms)])
        arithmetic = self.slots * prod(loops[0].tile[:2]) / (FLOAT_LANES * CLOCK) * (split == 1)
        arithmetic += column_seconds(self.kernel, self.columns, loops[0].tile) / split
        least = sum([loop.least for loop in loops]) / split
        busy = terms[0].waves * max(steps + terms[0].epilogue + arithmetic, least)
        return terms[0].fixed + cost.overlapped([busy, self.memory_seconds])

    def has_room(self, loops: Sequence[_Loop], options: Options) -> bool:
        """Whether each loop's ring buffer can have enough stages."""
        share = sum(1 / max(cost.stages_of(x.problem, x.tile, self.target), 0.1) for x in loops)
        least = (
            tile_selection.LEAST_WARP_STAGES
            if self.target.multiplies_by_warp
            else tile_selection.LEAST_STAGES
        )
        return share * (options.stages or least) <= 1

    def candidates(
        self, options: Options, box: Callable[[int], dict[Axis, int] | None]
    ) -> Iterator[tuple[float, dict[Axis, int], MatmulConfig]]:
        first = self.first
        for rows, columns in self.tiles(options):
            for count in BOX_PIXELS[:2] if first.sums_pixels else [rows]:
                if count not in BOX_PIXELS or not (pixels := box(count)):
                    continue
                each = [self.loops(x, rows, columns, pixels) for x in self.found]
                for loops in zip(*each):
                    asked = options.tile and loops[0].tile.k == options.tile[2]
                    if not (asked if options.tile else self.has_room(loops, options)):
                        continue
                    sizes = {first.filters: rows} | pixels if first.sums_pixels else dict(pixels)
                    sizes |= {x.channels: loops[0].tile.k for x in self.found} | {self.columns: columns}
                    for choice in self.configurations(loops, options):
                        yield self.seconds(loops, choice.split, choice.cluster), sizes, choice

    def configurations(self, loops: Sequence[_Loop], options: Options) -> Iterator[MatmulConfig]:
        """Each size of cluster, with no split of K and with the largest that fits a wave."""
        (problem, tile, steps, _), *others = loops
        for cluster in (1, 2) if "wgmma" in self.target.features else (1,):
            yield (whole := MatmulConfig(tile, 1, cluster))
            most = self.target.resident_blocks(cluster) // max(cost.blocks_of(problem, whole), 1)
            split = min(most, steps, tile_selection.MAX_SPLIT)
            if split > 1 and not (others or options.split or self.is_whole):
                yield MatmulConfig(tile, split, cluster)

    def launch(self, sizes: dict[Axis, int], choice: MatmulConfig, options: Options) -> Launch:
        positions = dict.fromkeys((axis.name for axis in self.rows), 0) | {self.columns.name: 1}
        grid = [*self.batch, *self.rows, *([self.columns] if self.columns in self.kernel.axes else [])]
        tiling = Tiling(2, grid, [], sizes, positions, matmuls=True)
        tiling.overrides = tile_selection.overrides(choice, self.target, options.blocks)
        return Launch((Part(replace(self.kernel, axes=tuple(tiling.grid)), tiling),))


def quickest(candidates: Iterable[_Candidate], count: int) -> list[_Candidate]:
    """So many, and the quickest that needs no memory for a split. Times come first, and choices last."""
    ranked = sorted(candidates, key=lambda candidate: candidate[0])
    whole = next((k for k, candidate in enumerate(ranked) if candidate[-1].split == 1), 0)
    return ranked[:count] + ranked[whole : whole + 1] * (whole >= count)


def _tiler(kernel: Kernel, target: Architecture, options: Options, sample: Sample) -> _Tiler | None:
    found = convolutions_in(kernel := kernel if kernel.splits else share_rows(kernel), target, options)
    if not found or any(None in contiguous_axes(x, sample) for x in found):
        return None
    return _Tiler(kernel, found, target, sample)


def tilings(kernel: Kernel, target: Architecture, options: Options, sample: Sample) -> list[Timed]:
    """The quickest first. There are none unless the kernel is a convolution whose operands are windows."""
    if not (tiler := _tiler(kernel, target, options, sample)):
        return []
    best = quickest(tiler.candidates(options, tiler.box), _KEPT)
    return [Timed(tiler.launch(sizes, choice, options), seconds) for seconds, sizes, choice in best]


def without_overhang(
    kernel: Kernel, rows: Axis, apart: Sequence[Axis], target: Architecture, options: Options, sample: Sample
) -> Iterator[tuple[float, MatmulConfig]]:
    """The times, if one axis ran over all the pixels but those along the axes that stay `apart`."""
    if (tiler := _tiler(kernel, target, options, sample)) and not tiler.first.sums_pixels:
        others = {x: 1 for x in apart if x in tiler.first.pixels}
        yield from ((x[0], x[2]) for x in tiler.candidates(options, lambda count: others | {rows: count}))
