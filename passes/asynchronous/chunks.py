"""Compute a stored tile one chunk at a time, each from the same chunk of the tiles that it depends on."""

from collections.abc import Sequence
from functools import lru_cache

from xdsl.ir import Operation, SSAValue

from ...dialects import host, internals, tile
from ...dialects.builder import Builder
from ...dialects.levels import architecture_of
from ...hardware.stacking import box_of
from ..analysis.alignment import access_bytes
from ..analysis.effects import is_pure
from ..analysis.flow import definer, dependencies, evaluate, is_tile, loop_depth, ops_of
from ..analysis.matmuls import (
    REGISTER_BYTES,
    WORKING_REGISTERS,
    accumulator_registers,
    computing_registers,
    tensor_core_matmuls,
)
from ..analysis.memory import GLOBAL_WRITES, roots, same_window
from ..analysis.ordering import comes_before, ordering_ops
from ..rewriting import backward_slice, hoist, needed_between, retype
from ..stacked import load_part, stacked_load, stored_tile
from .rings import consumer_groups_of

Origin = tuple[int, ...]
_FOLDS = (*tile.REDUCTIONS, *tile.SCANS)


def _adds_leading_axis(op: Operation) -> bool:
    return isinstance(op, tile.ReshapeOp) and tile.shape_of(op.result.type) == (
        1,
        *tile.shape_of(op.source.type),
    )


def _registers(load: tile.LoadOp) -> int:
    """The registers that a loaded tile takes. Narrow elements share a register only if loaded together."""
    size = tile.dtype_of(load.result.type).bytes
    held = size if access_bytes(load)[1] >= REGISTER_BYTES else max(size, REGISTER_BYTES)
    return tile.layout_of(load.result).elements * held // REGISTER_BYTES


@lru_cache(1024)
def _window(whole: Origin, origin: Origin, chunk: Origin) -> tuple[Origin, Origin]:
    """The start and the shape of the part of a tile that a chunk needs. The tile may be broadcast later."""
    skipped = len(origin) - len(whole)  # This is 1 for a row that is about to gain a leading axis.
    at = tuple(x if extent > 1 else 0 for x, extent in zip(origin[skipped:], whole))
    return at, tuple(min(most, extent - x) for most, extent, x in zip(chunk[skipped:], whole, at))


class Chunks:
    """Repeats the elementwise ops and loads that feed a store for each chunk, and slices all other values."""

    def __init__(
        self,
        store: tile.StoreOp,
        launch: host.LaunchOp,
        origins: Sequence[Origin],
        shape: Origin,
        eager: bool,
    ) -> None:
        self.value, self.origins, self.shape = stored_tile(store), origins, shape
        self.made: dict[tuple[SSAValue, Origin], SSAValue] = {}
        everything = ops_of(launch)
        others = [op for op in everything if isinstance(op, GLOBAL_WRITES) and op is not store]
        fences = [op for op in ordering_ops(launch) if comes_before(op, store)]
        folds = (op for op in everything if isinstance(op, _FOLDS))
        whole = dependencies(x for op in folds for x in op.operands)  # These are computed in any case.

        def is_repeatable(op: Operation) -> bool:
            if (
                not op.results
                or op.results[0] in whole
                or not is_tile(op.results[0])
                or loop_depth(op, launch) != loop_depth(store, launch)
            ):
                return False
            if isinstance(op, tile.LoadOp):
                writers = others if same_window(op, store) else [store, *others]
                overwritten = any(roots(op.view) & roots(writer.view) for writer in writers)
                return not overwritten and not any(comes_before(op, fence) for fence in fences)
            if load := stacked_load(op):
                return box_of(load.extents[:-1], shape[0]) is not None and is_repeatable(load)
            return bool(tile.function_of(op)) or isinstance(op, tile.BroadcastOp) or _adds_leading_axis(op)

        ops = backward_slice([self.value], is_repeatable)
        boxes = {load: op for op in ops if (load := stacked_load(op))}
        loads = [op for op in ops if isinstance(op, tile.LoadOp)]
        self.repeated, self.loads = set(ops), [boxes.get(op, op) for op in loads]
        """For a box, its reshape to a matrix stands in for the load."""
        # Start the loads of as many chunks early as fit in the registers that the accumulators leave free.
        warps = launch.warps.data
        spare = computing_registers(
            architecture_of(launch), warps * consumer_groups_of(launch), resident=launch.resident_blocks
        ) - accumulator_registers(launch, warps)
        each = sum(map(_registers, loads)) // len(origins)
        self.ahead = max(spare - 3 * WORKING_REGISTERS, 0) // max(each, 1) if eager else 0
        for load in self.loads:
            self._start_early(load)

    def _start_early(self, load: Operation) -> None:
        """Move the loads of the first chunks above the matmuls, which then hide their latency."""
        matmuls = load.prev_op
        while matmuls is not None and not tensor_core_matmuls(matmuls):
            matmuls = None if ordering_ops(matmuls) else matmuls.prev_op
        for at in self.origins[: self.ahead]:
            part = definer(self._part(Builder.before(load), load.results[0], at))
            if (
                matmuls is not None
                and not ordering_ops(matmuls)
                and all(is_pure(x) or x is stacked_load(part) for x in needed_between(part, matmuls))
            ):
                hoist(part, matmuls)

    def chunk(self, builder: Builder, number: int) -> SSAValue:
        for at in self.origins[number : number + self.ahead + 1]:
            for load in self.loads:
                self._part(builder, load.results[0], at)
        origin = self.origins[number]

        def is_missing(op: Operation) -> bool:
            if op not in self.repeated or not tile.function_of(op):
                return False
            at, shape = _window(whole := tile.shape_of(op.results[0].type), origin, self.shape)
            return shape != whole and (op.results[0], at) not in self.made

        return evaluate(lambda value: self._part(builder, value, origin), self.value, is_missing)

    def _part(self, builder: Builder, value: SSAValue, origin: Origin) -> SSAValue:
        at, shape = _window(tile.shape_of(value.type), origin, self.shape)
        if shape == tile.shape_of(value.type):
            return value
        if (value, at) not in self.made:
            op, layout = definer(value), tile.layout_of(value).resized(shape)
            if op not in self.repeated:
                new = tile.SliceOp(value, at, shape)
            elif isinstance(op, tile.LoadOp):
                new = load_part(builder, op, at, shape)
            elif load := stacked_load(op):
                box = builder.insert(load_part(builder, load, at, shape))
                held = tile.RegType(
                    box.extents, tile.element_of(value.type), layout.reshaped(shape, box.extents)
                )
                new = tile.ReshapeOp(retype(box.result, held), value.type)
            else:
                new = internals.clone(op, {x: self._part(builder, x, origin) for x in op.operands})
            type = tile.RegType(shape, tile.element_of(value.type), layout)
            self.made[value, at] = retype(builder.value(new), type)
        return self.made[value, at]
