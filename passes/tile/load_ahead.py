"""Prefetch into registers, one iteration early, the matmul inputs that do not go through a ring buffer.

These are the operands of matmuls without tensor cores, and the scales of fp8 matmuls:

    for k { x = load(k); matmul(x) }    becomes    x = load(0); for k { y = load(k + 1); matmul(x); x = y }

The next iteration's tiles are then in flight while this iteration's are multiplied. The kernel must not write
their arrays. The extra load in the last iteration is harmless, because a window may lie out of bounds and
nothing reads the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ...dialects import host, tile
from ...dialects.builder import Builder
from ...dialects.schedule import LaunchSchedule, LoopSchedule
from ...hardware.mma_dtypes import is_fp8
from ..analysis.effects import is_pure
from ..analysis.flow import elementwise_chain, is_inside, is_tile
from ..analysis.matmuls import on_tensor_cores
from ..analysis.memory import roots, written_roots
from ..analysis.ordering import ordering_ops
from ..rewriting import LaunchPass, add_carried_values, all_of, backward_slice, clone, remove_dead_code


def _loads_to_prefetch(matmul: tile.MatmulOp) -> list[tile.LoadOp]:
    """The loads of a matmul's operands if it has no tensor cores, or of its scales if it multiplies fp8.

    Only scalars and columns count as scales.
    """

    def loads_behind(values: Sequence[SSAValue]) -> list[tile.LoadOp]:
        ops = backward_slice(
            values, lambda op: op.parent is matmul.parent and not isinstance(op, tile.MatmulOp)
        )
        return [op for op in ops if isinstance(op, tile.LoadOp)]

    if not on_tensor_cores(matmul):
        return [op for op in loads_behind(matmul.operands[:2]) if is_tile(op.result)]
    if not is_fp8(tile.dtype_of(matmul.left.type)):
        return []
    return [op for op in loads_behind(elementwise_chain(matmul)[-1].results) if op.extents[1:] in ((), (1,))]


def _address_slice(load: tile.LoadOp, loop: scf.ForOp) -> list[Operation] | None:
    """The load and the ops that compute its address, if they need nothing from the loop but its counter."""
    ops = [*backward_slice(load.operands, lambda op: is_pure(op) and op.parent is load.parent), load]
    known = {loop.body.block.args[0], *(result for op in ops for result in op.results)}
    free = all(x in known or not is_inside(x, loop) for op in ops for x in op.operands)
    return ops if free and not is_inside(load.view, loop) else None


def _rotate(loop: scf.ForOp, address_slices: list[list[Operation]], matmul: tile.MatmulOp) -> None:
    counter, loads = (
        loop.body.block.args[0],
        [address_slice[-1].results[0] for address_slice in address_slices],
    )

    def load_at(builder: Builder, place: SSAValue) -> list[SSAValue]:
        values: dict[SSAValue, SSAValue] = {counter: place}
        clone(dict.fromkeys(op for address_slice in address_slices for op in address_slice), builder, values)
        return [values[load] for load in loads]

    builder = Builder.before(matmul)
    following = load_at(builder, builder.add(counter, loop.step))

    def use_carried(_: object, carried: Sequence[SSAValue]) -> list[SSAValue]:
        for load, value in zip(loads, carried):
            load.replace_all_uses_with(value)
        return following

    add_carried_values(loop, load_at(Builder.before(loop), loop.lb), use_carried)


@dataclass(frozen=True)
class LoadAhead(LaunchPass):
    """Load operands an iteration early for matmuls without tensor cores, and likewise scales for fp8."""

    name = "tile-load-ahead"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if not LaunchSchedule.managed.is_set(launch):
            return
        written, rotated = written_roots(launch), False
        for loop in all_of(scf.ForOp, launch):
            matmuls = [op for op in loop.body.ops if isinstance(op, tile.MatmulOp)]
            loads = dict.fromkeys(
                load for op in matmuls for load in _loads_to_prefetch(op) if not roots(load.view) & written
            )
            address_slices = [
                address_slice for load in loads if (address_slice := _address_slice(load, loop))
            ]
            if address_slices and not LoopSchedule.work_tiles.is_set(loop) and not ordering_ops(loop):
                _rotate(loop, address_slices, matmuls[0])
                rotated = True
        if rotated:
            remove_dead_code(launch)
