"""One kernel as a `tile.grid`."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ....dialects import tile
from ....dialects.builder import Builder
from ..algebra.build import constant, neutral
from ..algebra.nodes import Axis, Scan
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
    extents = [host.scalar(axis.extent) for axis in tiling.grid] or [host.scalar(1)]
    steps = [host.scalar(tiling.size(axis)) for axis in tiling.grid] or [host.scalar(1)]
    grid = tile.GridOp(label, extents, steps, None, **tiling.overrides)
    grid.location = kernel.op.location
    root = Scope(Builder(outside.at_end(grid.body.block).point, kernel.op.location))
    emitter = Reductions(host, root, tiling)
    emitter.origin = kernel.origin
    bindings = {
        axis.name: emitter.binding(axis, at, root) for axis, at in zip(tiling.grid, grid.body.block.args)
    }
    _sweep(emitter, kernel, tiling.swept, bindings, root)
    return grid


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
