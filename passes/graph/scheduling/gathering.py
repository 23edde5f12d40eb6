"""A convolution that gathers the windows of its image where they lie, with no copy and no filler taps.

The taps and the channels are one axis, K, in the order in which the image holds them. If the channels fill
whole tiles, TMA loads those in its im2col mode, in which no tile overhangs the image. If they fill whole
vectors, a producer copies those with `cp.async`. Otherwise each thread loads its own part of the
matmul's operand element by element, and several blocks share a multiprocessor to hide the latency. That is
the quickest way to run a first layer, whose rows are too short for TMA.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace as with_fields
from math import ceil

from ....hardware import cost
from ....hardware.architectures import Architecture
from ....hardware.cost import MatmulConfig, MatmulProblem, TileShape
from ....hardware.latencies import CLOCK, FLOAT_LANES
from ....hardware.mma_dtypes import multiplies
from ....hardware.tile_selection import COLUMN_STEP, overrides
from ....hardware.wgmma import K_BYTES
from ...options import Options
from ..algebra.boxes import as_pixels, as_unfolded, has_whole_vectors, zero_padded_read
from ..algebra.convolutions import as_convolution
from ..algebra.integers import unflatten
from ..algebra.matmuls import rounds
from ..algebra.nodes import INT, Axis, Node, Read, Reduce, Times, known, product
from ..algebra.rewrite import has_loop, reduce, replace, substitute
from ..algebra.windows import innermost_first, window
from ..fusion.axes import merge_axes, split_axes
from ..fusion.rules import matmul_nest_of, slots_of
from ..plan import Kernel, Launch, Part, Tiling
from . import convolution
from .matmul import column_seconds
from .staging import Staged, Temporaries, overlaps, padded_copy
from .steps import Timed
from .workload import Sample, suits_tma, traffic

_ROWS = (64, 128, 256)
_MAX_K = 160  # The elements of a row that are gathered at once, each into a register.
_ROOMY_K = 120  # More than this take the registers of other blocks, and the gather slows in proportion.
_MAX_COLUMNS = {False: 128, True: 256}  # By whether vectors are gathered, which takes no registers.
_MAX_REGISTERS = 128 * 256  # For a block's accumulator and its gathered operand together.
_OVERHEAD = 128  # A producer takes as long to find the vectors' columns as to copy so many more rows.
_ALONE = 1.5  # The slowdown of a block that no other shares a multiprocessor with.
_IM2COL_DOUBT = 1.05  # Rows load at the same rate in either mode, but only boxes can be multicast.

_Setting = tuple[Architecture, Options, Sample]
_Choices = Iterable[tuple[float, MatmulConfig]]


def _with_one_k_axis(kernel: Kernel, target: Architecture, options: Options) -> tuple[Kernel, Reduce] | None:
    """A kernel with one convolution, as a matmul whose first side is the unfolded image; and that matmul."""
    nest = None if kernel.splits or options.tile or options.split else matmul_nest_of(kernel)
    if not nest or nest.inner or nest.others or len(nest.outer) > 1:
        return None
    node, own = nest.outer[0].node, as_convolution(nest.outer[0])
    if own and own.sums_pixels:  # A weight's gradient has too few tiles to do without a split of K.
        return None
    if not isinstance(term := node.body, Times) or term.scale or has_loop(term):
        return None
    if not multiplies(target, term.sides[0].dtype, node.dtype, options.tf32 or rounds(term)):
        return None
    for image, other in (term.sides, term.sides[::-1]):
        found = zero_padded_read(image)
        if not found or not (overlaps(found[0]) or as_unfolded(image)) or not image.axes >= set(node.bound):
            continue
        parts = [x for x in reversed(innermost_first(found[0])) if x in node.bound]
        extents = [x.extent for x in parts]
        if None in map(known, extents) or len(parts) < len(node.bound):
            return None
        k = Axis(INT, parts[-1].name, product(extents))
        sides = substitute([image, other], dict(zip(parts, unflatten(k, extents))))
        total = reduce("add", [k], Times(node.dtype, term.detail, *sides))
        merged = merge_axes(kernel.with_values(replace(kernel.values, {node: total})))
        matmul = (nest := matmul_nest_of(merged)) and nest.outer[0]
        return (merged, matmul.node) if matmul and as_unfolded(matmul.term.sides[0]) else None
    return None


def _sides(kernel: Kernel, node: Reduce, sample: Sample) -> tuple[Axis, Axis]:
    """The longest axis that only the image has, and that of the weight."""
    image, weight = (x.axes for x in node.body.operands)
    rows, columns = ([x for x in kernel.axes[::-1] if x in own] for own in (image - weight, weight - image))
    return max(rows, key=lambda x: sample(x.extent)), max(columns, key=lambda x: sample(x.extent))


def _weight_seconds(weight: Node, batch: set[Axis], sample: Sample) -> float:
    """For each element, beyond what TMA would take."""
    if not isinstance(weight, Read) or window(weight, weight.axes - batch) is None:
        return cost.GATHERED_SINGLY
    return 0 if suits_tma(weight, batch, sample) else cost.UNALIGNED


def _even_part(extent: int, most: int, step: int) -> int:
    """The least multiple of `step` that covers an extent in as few parts as `most` does."""
    return ceil(extent / ceil(extent / most) / step) * step


def _launch(kernel: Kernel, node: Reduce, choice: MatmulConfig, setting: _Setting) -> Launch:
    (target, options, _), (rows, columns) = setting, _sides(kernel, node, setting[2])
    sizes = {rows: choice.tile.rows, node.bound[0]: choice.tile.k, columns: choice.tile.columns}
    grid = [*(x for x in kernel.axes if x not in sizes), rows, columns]
    tiling = Tiling(2, grid, [], sizes, {rows.name: 0, columns.name: 1}, matmuls=True)
    tiling.overrides = overrides(choice, target, options.blocks)
    return Launch((Part(with_fields(kernel, axes=tuple(grid)), tiling),))


def tilings(kernel: Kernel, target: Architecture, options: Options, sample: Sample) -> Iterator[Timed]:
    if found := _with_one_k_axis(kernel, target, options):
        setting = target, options, sample
        for seconds, choice in (*_by_im2col(kernel, *found, setting), *_by_threads(*found, setting)):
            yield Timed(_launch(*found, choice, setting), seconds)


def _by_im2col(original: Kernel, kernel: Kernel, node: Reduce, setting: _Setting) -> _Choices:
    """There are none unless the weight and all that the epilogue touches are still windows."""
    (target, options, sample), (image, weight) = setting, node.body.operands
    rows, columns = _sides(kernel, node, sample)
    batch = [x for x in kernel.axes if x not in (rows, columns)]
    if "wgmma" not in target.features or options.merge or not (pixels := as_pixels(image, rows)):
        return []
    others = (x for x in kernel.accesses if x.axes.isdisjoint(node.bound))
    if _weight_seconds(weight, set(batch), sample) or not all(window(x, {rows, columns}) for x in others):
        return []
    # Only the weight can be multicast, and the model takes the larger operand to be.
    found = [
        (seconds * _IM2COL_DOUBT, x)
        for seconds, x in convolution.without_overhang(original, rows, batch, *setting)
        if pixels.channels % x.tile.k == 0 and (x.cluster == 1 or x.tile.columns >= x.tile.rows)
    ]
    return convolution.quickest(found, 1)


def _by_threads(kernel: Kernel, node: Reduce, setting: _Setting) -> _Choices:
    (target, _, sample), rates = setting, cost.rates_of(setting[0])
    (image, weight), (k,), (rows, columns) = node.body.operands, node.bound, _sides(kernel, node, sample)
    batch, size = [x for x in kernel.axes if x not in (rows, columns)], image.dtype.bytes
    in_vectors, (m, n, length) = (
        has_whole_vectors(image),
        (max(sample(x.extent), 1) for x in (rows, columns, k)),
    )
    width = _even_part(n, _MAX_COLUMNS[in_vectors], COLUMN_STEP)
    depth = cost.LINE_BYTES // size if in_vectors else _even_part(length, _MAX_K, K_BYTES // size)
    across = any(innermost_first(x.place)[:1] != [columns] for x in kernel.stores)
    stored = sum(x.value.dtype.bytes for x in kernel.stores) * (cost.TRANSPOSED / cost.STAGED) ** across
    problem = MatmulProblem(m, n, length, sample.points(batch), size, size, stored, right_k_major=True)
    slots = sum(slots_of(x) for x in kernel.epilogue if x.axes >= {rows, columns})
    held = width + depth // 2 * (not in_vectors)  # The registers of a row.
    for height in (
        x for x in _ROWS if x * held <= _MAX_REGISTERS and (x < 256 or "wgmma" in target.features)
    ):
        choice, steps = MatmulConfig(tile := TileShape(height, width, depth)), ceil(length / depth)
        gathering = (
            (height + _OVERHEAD) * cost.GATHERED_IN_VECTORS
            if in_vectors
            else height * cost.GATHERED_SINGLY * max(depth / _ROOMY_K, 1)
        )
        loading = depth * (gathering + width * _weight_seconds(weight, set(batch), sample))
        step = cost.overlapped([loading, cost.step_limits(problem, tile, target)[0]])
        step += (steps > 1 and not in_vectors) * cost.GATHER_STALL
        _, _, leaving, fixed, _ = cost.cost_terms(problem, choice, target)
        leaving += slots * height * width / (FLOAT_LANES * CLOCK) + column_seconds(kernel, columns, tile)
        busy = ceil(cost.blocks_of(problem, choice) / target.processors) * (steps * step + leaving)
        busy = max(busy, steps * (rates.latency + _ALONE * step) * (not in_vectors))
        yield fixed + cost.overlapped([busy, traffic(kernel, sample) / rates.memory]), choice


def with_the_weight_packed(
    kernel: Kernel, temporaries: Temporaries, target: Architecture, options: Options, sample: Sample
) -> Iterator[Staged]:
    if not (found := _with_one_k_axis(kernel, target, options)):
        return
    (kernel, node), (_, columns) = found, _sides(*found, sample)
    weight, batch = node.body.operands[1], [x for x in kernel.axes if x is not columns]
    if weight.tensors and _weight_seconds(weight, set(batch), sample):
        axes = [x for x in (*batch, columns, *node.bound) if x in weight.axes]
        copy = padded_copy(weight, axes, kernel, temporaries)
        copying = split_axes(kernel.helper(copy.tensor))
        yield Staged([copying], kernel.with_values(replace(kernel.values, {weight: copy})))
