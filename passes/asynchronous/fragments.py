"""Lower a matmul for tensor cores that take both operands from registers: one `mma.sync` for each K step.

    read step 0;  read step 1;  multiply step 0;  read step 2;  multiply step 1;  ...

The fragments of two steps are live at once, so each read has a whole step in which to arrive. The copies that
refill a ring buffer just before the matmul are spread among the steps, where they delay no read that the
tensor cores are waiting for.

Nothing would hide the latency of the first read after a loop's barrier. So if a loop contains only one
matmul, the last step moves into the next iteration, where it overlaps that read:

    barrier;  read step 0;  multiply the previous iteration's last step;  read step 1;  multiply step 0;  ...
"""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import async_copy, mma, tile
from ...dialects.builder import Builder
from ...hardware import mma_sync
from ...hardware.layout import Layout
from ...hardware.sparsity import GROUP, KEPT, WORD_COLUMNS
from ..analysis.effects import is_pure
from ..analysis.flow import accumulates_in_place, carried_position, definer, is_tile, ops_of, result_of
from ..rewriting import add_carried_values, all_of, erase, move, replace, replace_later_uses, retype
from ..tile.stage_operands import rounded_to_tf32


def _copies_before(op: Operation) -> list[list[Operation]]:
    """The `cp.async` copies that only pure ops separate from `op`, each with the commits that follow it."""
    copies: list[list[Operation]] = []
    commits: list[Operation] = []
    earlier = op.prev_op
    while earlier and (is_pure(earlier) or isinstance(earlier, async_copy.CpAsyncOp | async_copy.CommitOp)):
        if isinstance(earlier, async_copy.CpAsyncOp):
            copies.insert(0, [earlier, *commits])
            commits = []
        elif isinstance(earlier, async_copy.CommitOp):
            commits.insert(0, earlier)
        earlier = earlier.prev_op
    return copies


def _fragment(builder: Builder, operand: SSAValue, axis: int, steps: range, layout: Layout) -> SSAValue:
    """The part of an operand that lies in the range `steps` along an axis."""
    at, shape = [0, 0], list(tile.shape_of(operand.type))
    at[axis], shape[axis] = steps.start, len(steps)
    type = tile.RegType(shape, tile.element_of(operand.type), layout)
    if is_tile(operand):
        return retype(builder.value(tile.SliceOp(operand, at, shape)), type)
    return builder.value(tile.ReadOp(operand, builder.indices(at), type))


def _left_fragment(
    builder: Builder, op: tile.MatmulOp, split: mma_sync.MmaSyncSplit, steps: range
) -> SSAValue:
    size = tile.dtype_of(op.left.type).bytes
    layout = split.left_operand(len(steps), size)
    if (sparse := result_of(op.left, tile.DecompressOp)) is None:
        return _fragment(builder, op.left, 1, steps, layout)
    columns = GROUP // KEPT, WORD_COLUMNS  # The dense columns that one value and one word of positions cover.
    parts = [
        _fragment(builder, part, 1, range(steps.start // each, steps.stop // each), own)
        for part, each, own in zip(sparse.operands, columns, split.sparse_parts(len(steps), size))
    ]
    whole = builder.value(tile.DecompressOp(*parts))
    return retype(whole, tile.RegType(tile.shape_of(whole.type), tile.element_of(whole.type), layout))


def _can_rotate_last_step(op: tile.MatmulOp) -> bool:
    """Whether registers can carry one step's fragments. Only floats stay packed across iterations."""
    loop = op.parent_op()
    if loop is None or not accumulates_in_place(op) or not tile.dtype_of(op.left.type).is_float:
        return False
    others = (x for other in ops_of(loop) if other not in (loop, op) for x in other.results)
    return not (is_tile(op.left) or any(map(is_tile, others)) or all_of(tile.CopyToSharedOp, loop))


def _rotate_last_step(last: mma.SyncOp, before: Operation) -> None:
    """Move a loop's last K step to before an op of the next iteration. The first iteration gets zeros."""
    loop, position, fragments = last.parent_op(), carried_position(last), [last.left, last.right]
    assert isinstance(loop, scf.ForOp) and position is not None and last.accumulator
    zeros, type = [Builder.before(loop).constant(0, x.type) for x in fragments], last.result.type
    replace(last, last.accumulator)

    def finish(builder: Builder, waiting: Sequence[SSAValue], total: SSAValue) -> None:
        step = builder.insert(mma.SyncOp(waiting[0], waiting[1], total, type))
        replace_later_uses(total, step.result, [step])

    def steady(block: Block, waiting: Sequence[SSAValue]) -> list[SSAValue]:
        finish(Builder.before(before), waiting, block.args[1 + position])
        return fragments

    waiting = add_carried_values(loop, zeros, steady)
    loop = definer(waiting[0])
    finish(Builder.after(loop), waiting, loop.results[position])


def multiply_fragments(op: tile.MatmulOp, registers_short: bool) -> None:
    """Lower a matmul to fragment reads and MMAs.

    `registers_short` says that the kernel's accumulators leave few registers free.
    """
    (m, k_size), n = tile.shape_of(op.left.type), tile.shape_of(op.right.type)[1]
    split, size = mma_sync.split_with(tile.layout_of(op.result), m, n), tile.dtype_of(op.left.type).bytes
    assert split is not None
    sparse, builder = result_of(op.left, tile.DecompressOp), Builder.before(op)
    # If registers are short, the addresses of the copies fit only until a new accumulator becomes live.
    copies = [] if registers_short and not op.accumulator else _copies_before(op)
    step = mma_sync.POSITIONS_K if sparse else mma_sync.K_BYTES // size

    def fragments(start: int) -> list[SSAValue]:
        if not (steps := range(start, min(start + step, k_size))):
            return []
        right = split.right_operand(len(steps), size)
        return [_left_fragment(builder, op, split, steps), _fragment(builder, op.right, 0, steps, right)]

    rotates = copies and k_size > step and _can_rotate_last_step(op)
    total, following = op.accumulator, [] if sparse else fragments(0)
    first_read = op.prev_op
    for k in range(0, k_size, step):
        # A sparse step covers several times as much of K, and has enough reads of its own to overlap.
        (a, b), following = following or fragments(k), [] if sparse else fragments(k + step)
        if copies and not sparse:
            move(copies.pop(0), builder)
        if op.rounds:
            a, b = rounded_to_tf32(builder, a), rounded_to_tf32(builder, b)
        total = builder.value(mma.SyncOp(a, b, total, op.result.type, op.int4 is not None))
    move([copy for group in copies for copy in group], builder)
    assert total is not None
    replace(op, total)
    if sparse:
        erase(sparse)
    elif rotates:
        assert first_read and first_read.next_op and isinstance(total.owner, mma.SyncOp)
        _rotate_last_step(total.owner, first_read.next_op)
