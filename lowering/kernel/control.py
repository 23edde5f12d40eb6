"""Rules for loops and branches, and for a block's position in its launch."""

from collections.abc import Sequence
from itertools import islice

from xdsl.dialects import scf
from xdsl.ir import Block, SSAValue

from ...dialects import async_copy, tile, warp
from ...dialects.builder import integer_of
from ...dialects.location import refuse
from ...dialects.schedule import LoopSchedule
from ...hardware.architectures import MAX_BLOCKS, MAX_EXTENT
from ..emitter import Word
from ..numbers.elements import from_registers, is_narrow, to_registers
from ..numbers.integers import S32, S64, Int
from ..statements import Register
from .clusters import rank_of, ranks_of
from .values import LoweredView, ThreadTile
from .walk import KernelWalk, Rules
from .watchdog import deadline_for, lower_watchdog

_MAX_PLACE = 2**18  # Shared memory is smaller than this.


def _flatten(walk: KernelWalk, values: Sequence[SSAValue]) -> list[Register]:
    """The registers that carry some values into or out of a region."""
    emit, registers = walk.emit, list[Register]()
    for value in values:
        match lowered := walk.values[value]:
            case ThreadTile():
                registers += to_registers(emit, lowered.elements(), lowered.dtype)
            case LoweredView(address, extents, strides):
                words = (address, *(x.word(64) for x in (*extents, *strides)))
                registers += [emit.register(word, 64) for word in words]
            case Int():
                bits = 64 if isinstance(value.type, async_copy.MapType) else 32
                registers.append(emit.register(lowered.word(bits), bits))
    return registers


def _bind(walk: KernelWalk, values: Sequence[SSAValue], registers: Sequence[Register]) -> None:
    """The inverse of `_flatten`."""
    emit, rest = walk.emit, iter(registers)
    for value in values:
        type = value.type
        if isinstance(type, tile.RegType) or tile.is_scalar(type):
            dtype, count = tile.dtype_of(type), tile.layout_of(value).elements if tile.shape_of(type) else 1
            taken = list(islice(rest, -(-count * dtype.bytes // 4) if is_narrow(dtype) else count))
            walk.define(value, from_registers(emit, taken, count, dtype))
        elif isinstance(type, tile.ViewType):
            address = next(rest)
            extents = tuple(Int.within(emit, next(rest), 0, MAX_EXTENT) for _ in type.shape)
            walk.values[value] = LoweredView(
                address, extents, tuple(Int.of(emit, next(rest), S64) for _ in type.shape)
            )
        elif isinstance(type, async_copy.MapType):
            walk.values[value] = Int.of(emit, next(rest), S64)
        else:
            walk.values[value] = Int.within(emit, next(rest), 0, _MAX_PLACE)


def _lower_region(walk: KernelWalk, block: Block, arguments: Sequence[Register] = ()) -> list[Register]:
    """Lower a block whose last arguments are in these registers, and return the registers that it yields."""
    _bind(walk, block.args[isinstance(block.parent_op(), scf.ForOp) :], arguments)
    return _flatten(walk, walk.lower_block(block))


def lower_for(walk: KernelWalk, op: scf.ForOp) -> None:
    walk.settle()
    start, stop, step = (walk.integer(x) for x in (op.lb, op.ub, op.step))
    if step.most <= 0:
        raise refuse(
            op, "scf.for needs a positive step; count upwards, and subtract the counter from the end"
        )
    bits = 32 if all(S32.holds(x.least, x.most) for x in (start, stop, step)) else 64
    # A step that is not positive at run time would loop forever, so the loop then runs no iteration.
    stop = stop.select(step.compare("gt", 0), start)

    def body(counter: Register, *carried: Register) -> list[Register]:
        multiple = min(start.alignment, step.alignment)
        walk.define(
            op.body.block.args[0], [Int.within(walk.emit, counter, start.least, stop.most - 1, multiple)]
        )
        return _lower_region(walk, op.body.block, carried)

    bounds = (x.word(bits) for x in (start, stop, step))
    _bind(
        walk, op.results, walk.emit.loop(*bounds, bits=bits, body=body, carried=_flatten(walk, op.iter_args))
    )


def lower_while(walk: KernelWalk, op: scf.WhileOp) -> None:
    walk.settle()
    before, after = op.before_region.block, op.after_region.block
    check = deadline_for(walk, op) if LoopSchedule.spins.is_set(op) else lambda: None

    def test(*carried: Register) -> tuple[Word, list[Register]]:
        condition, *forwarded = _lower_region(walk, before, carried)
        return condition, forwarded

    def body(*carried: Register) -> list[Register]:
        check()
        return _lower_region(walk, after, carried)

    _bind(walk, op.results, walk.emit.loop_while(test, body, _flatten(walk, op.arguments)))


def lower_if(walk: KernelWalk, op: scf.IfOp) -> None:
    walk.settle()
    condition, sides = walk.predicate(op.cond), [region.first_block for region in op.regions]
    if isinstance(condition, int):  # Use the taken branch's values directly, which keeps their ranges.
        if (block := sides[1 - condition]) is not None:
            walk.values.update(zip(op.results, [walk.values[x] for x in walk.lower_block(block)]))
        return
    then, otherwise = op.true_region.block, sides[1]
    results = walk.emit.branch(
        condition, lambda: _lower_region(walk, then), otherwise and (lambda: _lower_region(walk, otherwise))
    )
    _bind(walk, op.results, results)


_FEW_BLOCKS = 2**16  # All smaller grids get the same code, so that they can share a kernel.


def lower_place(walk: KernelWalk, op: warp.PlaceOp) -> None:
    """A known number of blocks shows that their coordinates do not overflow, which shortens divisions."""
    blocks = integer_of(warp.launch_of(op).blocks) or MAX_BLOCKS
    name, low, high = {
        warp.BlockOp: ("%ctaid.x", 0, max(blocks, _FEW_BLOCKS) - 1),
        warp.BlocksOp: ("%nctaid.x", warp.launch_of(op).cluster_size, MAX_BLOCKS),
    }[type(op)]
    walk.define(op.result, [Int.within(walk.emit, walk.emit("mov.u32", name), low, high)])


RULES: Rules = {
    scf.ForOp: lower_for,
    scf.WhileOp: lower_while,
    scf.IfOp: lower_if,
    warp.WatchdogOp: lower_watchdog,
    **dict.fromkeys((warp.BlockOp, warp.BlocksOp), lower_place),
    warp.RankOp: lambda walk, op: walk.define(op.result, [rank_of(walk, op)]),
    warp.RanksOp: lambda walk, op: walk.define(op.result, [ranks_of(walk, op)]),
}
