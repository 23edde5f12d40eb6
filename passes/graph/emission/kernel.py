"""One kernel as a `tile.grid`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod

from xdsl.dialects import scf
from xdsl.ir import Block, Region, SSAValue

from ....dialects import tile
from ....dialects.builder import Builder
from ....hardware.architectures import MAX_EXTENT
from ..algebra.build import constant, neutral
from ..algebra.integers import bounds, estimate, floordiv
from ..algebra.nodes import Axis, Node, Read, Scan, index, is_call, known
from ..algebra.rewrite import can_fail, find, has_loop
from ..naming import label_of
from ..plan import Kernel, Launch, Part, Store, Tiling
from .look_back import WORD, LookBack, group_size
from .loops import anywhere
from .memory import Surroundings
from .reductions import Reductions
from .stacks import row_axes, tile_count
from .values import Binding, Bindings, Scope, combine, is_tile


def grid_of(launch: Launch, host: Surroundings, outside: Builder) -> tile.GridOp:
    """The op, not yet in any block. The scalars and views that it needs are added to the plan.

    The parts of a launch lie one after another along the grid's last axis. Matmuls share the other axes.
    """
    (kernel, tiling), *others = launch.parts
    label = label_of(part.kernel for part in launch.parts)
    shared = [[axis] for axis in _shared_axes(launch.parts[0])] if others else _grid_axes(tiling)
    extents: list[Node | int] = [tile_count(x, tiling) if x[1:] else x[0].extent for x in shared]
    steps = [1 if x[1:] else tiling.size(x[0]) for x in shared]
    if others or not shared:
        extents.append(sum(prod(_counts(part)) for part in launch.parts))
        steps.append(1)
    limits, strides = (list(map(host.scalar, x)) for x in (extents, steps))
    grid = tile.GridOp(label, limits, strides, None, **tiling.overrides)
    grid.location = kernel.op.location
    builder = Builder(outside.at_end(grid.body.block).point, kernel.op.location)
    if others:
        _choose_part(launch.parts, host, grid.body.block.args, builder)
    else:
        _emit(launch.parts[0], host, grid.body.block.args, builder)
    return grid


def _grid_axes(tiling: Tiling) -> list[list[Axis]]:
    """What each axis of the `tile.grid` runs over. One axis numbers all the tiles of a matmul's rows."""
    rows = row_axes(tiling)
    return [rows if axis in rows else [axis] for axis in tiling.grid if axis not in rows[1:]]


def _shared_axes(part: Part) -> list[Axis]:
    return part.tiling.grid[:-1] if part.tiling.matmuls else []


def _counts(part: Part) -> list[int]:
    """The tiles along each of the grid's axes that a part has to itself."""
    extents = {axis.name: estimate(axis.extent) for axis in part.kernel.axes}
    own = part.tiling.grid[len(_shared_axes(part)) :]
    return [-(-extents[axis.name] // part.tiling.size(axis)) for axis in own]


def _choose_part(
    parts: Sequence[Part], host: Surroundings, point: Sequence[SSAValue], builder: Builder
) -> Sequence[SSAValue]:
    """Run the part in which a work tile lies."""
    *shared, number = point
    if len(parts) > 1:
        first, second = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        count = sum(prod(_counts(part)) for part in first)
        return builder.branch(
            builder.apply("lt", number, count),
            lambda builder: _choose_part(first, host, point, builder),
            lambda builder: _choose_part(second, host, [*shared, builder.sub(number, count)], builder),
        )
    (part,), own = parts, list[SSAValue]()
    for position, (axis, count) in enumerate(zip(part.tiling.grid[::-1], _counts(part)[::-1]), 1):
        outermost = position == len(_counts(part))
        own.insert(
            0,
            builder.mul(number if outermost else builder.apply("rem", number, count), part.tiling.size(axis)),
        )
        number = builder.apply("div", number, count)
    _emit(part, host, [*shared, *own], Builder(builder.point, part.kernel.op.location))
    return ()


def _begin(
    part: Part, host: Surroundings, point: Sequence[SSAValue], builder: Builder
) -> tuple[Reductions, Bindings]:
    (kernel, tiling), root = part, Scope(builder)
    emitter = Reductions(host, root, part)
    emitter.origin = kernel.origin
    if not (tiling.matmuls or kernel.writes_in_place or kernel.inputs & kernel.outputs):
        emitter.share_vectors(kernel.values)
    bindings = {
        axis.name: emitter.binding(axis, origin, root)
        for axes, at in zip(_grid_axes(tiling), point)
        for axis, origin in zip(axes, emitter.origins(axes, at, builder) if axes[1:] else [at])
    }
    return emitter, bindings


def _condition(kernel: Kernel) -> Node | None:
    """The condition under which the kernel changes an element, if it otherwise stores the old value."""
    tests = {
        value.operands[0]
        if is_call(value, "select") and value.operands[2] is place and not combiner
        else None
        for place, value, combiner in kernel.stores
    }
    return tests.pop() if len(tests) == 1 and not any(map(can_fail, kernel.values)) else None


def _emit(part: Part, host: Surroundings, point: Sequence[SSAValue], builder: Builder) -> None:
    """A work tile skips its loops if it has nothing to change."""
    (kernel, tiling), condition = part, _condition(part.kernel)
    is_simple = condition and not (
        has_loop(condition) or tiling.serial or tiling.matmuls or tiling.looks_back
    )
    if not (condition and is_simple and any(map(has_loop, kernel.values))):
        return _emit_work(part, host, point, builder)
    emitter, bindings = _begin(part, host, point, builder)
    changes = anywhere(builder, emitter.value(condition, bindings))
    builder.branch(changes, lambda inside: _emit_work(part, host, point, inside) or ())


def _emit_work(part: Part, host: Surroundings, point: Sequence[SSAValue], builder: Builder) -> None:
    (kernel, tiling), (emitter, bindings) = part, _begin(part, host, point, builder)
    for axis, piece, length in kernel.splits:
        start = builder.mul(bindings[piece.name].origin, length)
        end = builder.add(start, length)
        uneven = (known(axis.extent) or 1) % length != 0
        emitter.pieces[axis] = start, builder.apply("min", end, host.scalar(axis.extent)) if uneven else end
    if not tiling.matmuls:
        _load_early(emitter, kernel, bindings)
    if tiling.looks_back:
        _scan_across_blocks(emitter, kernel, bindings, builder)
    looped = tuple(axis for axis in tiling.serial if not tiling.is_whole(axis))
    if (sums := kernel.column_sums) and looped == sums[0].bound:
        return _store_with_column_sums(emitter, kernel, bindings)
    _loop_and_store(emitter, kernel, tiling.serial, bindings, emitter.root)


def _store_with_column_sums(emitter: Reductions, kernel: Kernel, bindings: Bindings) -> None:
    """One loop over a piece's rows stores their results and adds up their columns, so each is loaded once."""
    sums, whole = kernel.column_sums, filter(emitter.tiling.is_whole, emitter.tiling.serial)
    bindings = {**bindings, **{axis.name: emitter.binding(axis, None, emitter.root) for axis in whole}}
    rows, columns = (
        replace(kernel, stores=tuple(x for x in kernel.stores if (x.value in sums) == wanted))
        for wanted in (False, True)
    )
    emitter.prepare_beside(sums, bindings, partial(_loop_and_store, emitter, rows, ()))
    _loop_and_store(emitter, columns, (), bindings, emitter.root)


def _load_early(emitter: Reductions, kernel: Kernel, bindings: Bindings) -> None:
    """Start the largest loads outside loops ahead of every reduction: ptxas moves none past a barrier."""
    tiling, loads = emitter.tiling, find(Read, kernel.values)
    largest = max((tiling.elements(access.axes) for access in loads), default=0)
    for access in loads if any(map(has_loop, kernel.values)) else ():
        inner = [axis for axis in access.axes if axis not in tiling.grid]
        ready = all(map(tiling.is_whole, inner)) and access.kinds.isdisjoint(
            ("Reduce", "State", "Fold", "Scan")
        )
        if ready and tiling.elements(access.axes) == largest > 1:
            emitter.value(
                access, {**bindings, **{x.name: emitter.binding(x, None, emitter.root) for x in inner}}
            )


def _loop_and_store(
    emitter: Reductions, kernel: Kernel, axes: Sequence[Axis], bindings: Bindings, scope: Scope
) -> None:
    """Run through the axes that a block covers itself. A reduction comes before the loops that it serves."""
    emitter.prepare(kernel.values, bindings)
    if not axes:
        for value in (
            kernel.values if kernel.writes_in_place or len(kernel.outputs) < len(kernel.stores) else ()
        ):
            emitter.value(value, bindings)  # Every load comes before the first store.
        for store in kernel.stores:
            _store(emitter, kernel, store, bindings, scope.builder)
        return
    scans = [x for x in find(Scan, kernel.values) if x.axis is axes[0]]
    scans = [x for x in scans if not (x.detail and emitter.tiling.is_whole(x.axis))]
    firsts = [
        emitter.spread(
            neutral(scan.detail, scan.dtype) if scan.detail else constant(0, scan.dtype),
            {},
            emitter.shape([axis for axis in kernel.axes if axis is not scan.axis], bindings),
            scope.builder,
        )
        for scan in scans
    ]

    def step(bindings: Bindings, scope: Scope, before: Sequence[SSAValue]) -> list[SSAValue]:
        lasts = [_scan(emitter, kernel, scan, last, bindings, scope) for scan, last in zip(scans, before)]
        _loop_and_store(emitter, kernel, axes[1:], bindings, scope)
        return lasts

    emitter.nest(axes[:1], bindings, scope, firsts, step)


def _store(emitter: Reductions, kernel: Kernel, store: Store, bindings: Bindings, builder: Builder) -> None:
    """What stays the same along an axis of the grid is stored by the first block along it."""
    maker = store.place.tensor.op if store.place.tensor in kernel.fused else kernel.op
    builder, tiling = Builder(builder.point, maker.location), emitter.tiling
    axes = frozenset(kernel.axes) if store.combiner else store.place.axes | store.value.axes
    names = {axis.name for axis in (*axes, *(split.piece for split in kernel.splits if split.axis in axes))}
    repeats = [x for x in tiling.grid if x.name not in names and not tiling.is_whole(x)]
    if not repeats:
        emitter.store(store, axes, bindings, builder)
        return
    tests = (builder.apply("eq", bindings[axis.name].origin, 0) for axis in repeats)
    first, block = reduce(partial(builder.apply, "and"), tests), Block([scf.YieldOp()])
    emitter.store(
        store, axes, bindings, builder.at_start(block)
    )  # What it needs is emitted ahead of the branch.
    builder.insert(scf.IfOp(first, [], Region(block), Region()))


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


def _scan_across_blocks(emitter: Reductions, kernel: Kernel, bindings: Bindings, builder: Builder) -> None:
    (scan,), (*rows, axis) = find(Scan, kernel.values), emitter.tiling.grid
    size = emitter.tiling.size(axis)
    own = builder.value(tile.ScanOp(scan.detail, emitter.spread(scan.body, bindings, [size], builder), 0))
    total = builder.value(
        tile.ExtractOp(builder.value(tile.SliceOp(own, [size - 1], [1])), tile.element_of(own.type))
    )
    tiles = floordiv(axis.extent + (size - 1), index(size))
    table = emitter.host.zeros([*(x.extent for x in rows), index(2), index(2), tiles], WORD)
    group = group_size(-(-int(min(bounds(axis.extent)[1], MAX_EXTENT)) // size))
    look_back = LookBack(table, [bindings[x.name].origin for x in rows], scan.detail, group)
    before = look_back.before(builder, builder.apply("div", bindings[axis.name].origin, size), total)
    emitter.done[emitter.key(scan, bindings)] = builder.apply(scan.detail, before, own)
