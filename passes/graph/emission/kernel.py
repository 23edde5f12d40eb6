"""One kernel as a `tile.grid`."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ....dialects import tile
from ....dialects.builder import Builder
from ..algebra.build import constant, neutral
from ..algebra.integers import estimate
from ..algebra.nodes import Axis, Node, Scan
from ..algebra.rewrite import find
from ..plan import Kernel
from ..tiling import Tiling
from .memory import Surroundings
from .reductions import Reductions
from .values import Binding, Bindings, Scope, combine, is_tile

_LABELS = {"Times": "matmul", "Scan": "scan", "Reduce": "reduce", "Fold": "fold"}


def grid_of(kernel: Kernel, tiling: Tiling, host: Surroundings, outside: Builder) -> tile.GridOp:
    """The op, not yet in any block. The scalars and views that it needs are added to the plan."""
    label = next(
        (name for kind, name in _LABELS.items() if any(kind in x.kinds for x in kernel.values)), "map"
    )
    extents: list[Node | int] = [axis.extent for axis in tiling.grid] or [1]
    if tiling.parts:
        extents[-1] = sum(_width(part, tiling) for part in tiling.parts)
    steps = [tiling.size(axis) for axis in tiling.grid] or [1]
    limits, strides = (list(map(host.scalar, x)) for x in (extents, steps))
    grid = tile.GridOp(label, limits, strides, None, **tiling.overrides)
    grid.location = kernel.op.location
    builder = Builder(outside.at_end(grid.body.block).point, kernel.op.location)
    _emit(tiling.parts or [kernel], tiling, host, grid.body.block.args, builder)
    return grid


def _width(part: Kernel, tiling: Tiling) -> int:
    """How much of the grid's last axis a part takes: whole tiles."""
    last = tiling.grid[-1]
    (extent,) = (estimate(axis.extent) for axis in part.axes if axis.name == last.name)
    return extent + -extent % tiling.size(last)


def _emit(
    parts: Sequence[Kernel], tiling: Tiling, host: Surroundings, point: Sequence[SSAValue], builder: Builder
) -> Sequence[SSAValue]:
    """Run the part in which a point of the grid lies."""
    kernel, *others = parts
    if others:
        *outer, last = point
        width = _width(kernel, tiling)
        return builder.branch(
            builder.apply("lt", last, width),
            lambda builder: _emit([kernel], tiling, host, point, builder),
            lambda builder: _emit(others, tiling, host, [*outer, builder.sub(last, width)], builder),
        )
    root = Scope(builder)
    emitter = Reductions(host, root, tiling)
    emitter.origin = kernel.origin
    bindings = {axis.name: emitter.binding(axis, at, root) for axis, at in zip(tiling.grid, point)}
    _sweep(emitter, kernel, tiling.swept, bindings, root)
    return ()


def _sweep(
    emitter: Reductions, kernel: Kernel, axes: Sequence[Axis], bindings: Bindings, scope: Scope
) -> None:
    """Run through the axes that a block covers itself. A reduction comes before the loops that it serves."""
    emitter.prepare(kernel.values, bindings)
    if not axes:
        for store in kernel.stores:
            maker = store.place.tensor.op if store.place.tensor in kernel.fused else kernel.op
            emitter.store(store, bindings, Builder(scope.builder.point, maker.location))
        return
    scans = [scan for scan in find(Scan, kernel.values) if scan.axis is axes[0]]
    firsts = [
        emitter.spread(
            neutral(scan.detail, scan.format) if scan.detail else constant(0, scan.format),
            {},
            emitter.shape([axis for axis in kernel.axes if axis is not scan.axis], bindings),
            scope.builder,
        )
        for scan in scans
    ]

    def step(bindings: Bindings, scope: Scope, before: Sequence[SSAValue]) -> list[SSAValue]:
        lasts = [_scan(emitter, kernel, scan, last, bindings, scope) for scan, last in zip(scans, before)]
        _sweep(emitter, kernel, axes[1:], bindings, scope)
        return lasts

    emitter.nest(axes[:1], bindings, scope, firsts, step)


def _scan(
    emitter: Reductions, kernel: Kernel, scan: Scan, before: SSAValue, bindings: Bindings, scope: Scope
) -> SSAValue:
    """Emit a tile of a scan, given the element before the tile. Gives the tile's last element."""
    builder, position = scope.builder, bindings[scan.axis.name].position
    shape = emitter.shape(kernel.axes, bindings)
    result = emitter.spread(scan.body, {**bindings, "scanned": Binding(before, scope)}, shape, builder)
    if position is not None:
        result = builder.value(tile.ScanOp(scan.detail, result, position))
    if scan.detail:
        result = combine(builder, scan.detail, before, result)
    emitter.done[emitter.key(scan, bindings)] = result
    if position is None:
        return result
    corner = [(extent - 1) * (axis == position) for axis, extent in enumerate(shape)]
    last = builder.value(tile.SliceOp(result, corner, [extent - at for extent, at in zip(shape, corner)]))
    return last if is_tile(before) else builder.value(tile.ExtractOp(last, before.type))
