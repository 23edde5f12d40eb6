"""A product for tensor cores that take both operands from registers: one `mma.sync` for each step along K.

    read step 0;  read step 1;  multiply step 0;  read step 2;  multiply step 1;  ...

So two steps' fragments are held at once, and each read has a whole step to arrive. The copies that refill a
ring just before the product are spread among the steps, where they delay no read that the tensor cores await.

The first read after a loop's barrier would have nothing to hide behind. So a product that is all its loop
does leaves its last step to the next iteration, which runs it under that read:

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
from ..analysis.flow import accumulates_in_place, carried_position, definer, is_tile
from ..rewriting import all_of, erase, is_pure, move, replace, replace_later_uses, result_of, retype, thread


def _copies_before(op: Operation) -> list[list[Operation]]:
    """The fetches that only pure ops separate from `op`, each with the commits that follow it."""
    copies: list[list[Operation]] = []
    commits: list[Operation] = []
    earlier = op.prev_op
    while earlier and (is_pure(earlier) or isinstance(earlier, async_copy.FetchOp | async_copy.CommitOp)):
        if isinstance(earlier, async_copy.FetchOp):
            copies.insert(0, [earlier, *commits])
            commits = []
        elif isinstance(earlier, async_copy.CommitOp):
            commits.insert(0, earlier)
        earlier = earlier.prev_op
    return copies


def _fragment(builder: Builder, operand: SSAValue, axis: int, steps: range, layout: Layout) -> SSAValue:
    """The part of an operand that lies in `steps` along an axis."""
    at, shape = [0, 0], list(tile.shape_of(operand.type))
    at[axis], shape[axis] = steps.start, len(steps)
    type = tile.RegType(shape, tile.element_of(operand.type), layout)
    if is_tile(operand):
        return retype(builder.value(tile.SliceOp(operand, at, shape)), type)
    return builder.value(tile.ReadOp(operand, builder.indices(at), type))


def _left_fragment(builder: Builder, op: tile.MatmulOp, split: mma_sync.Split, steps: range) -> SSAValue:
    size = tile.format_of(op.left.type).bytes
    layout = split.left_operand(len(steps), size)
    if (sparse := result_of(op.left, tile.DecompressOp)) is None:
        return _fragment(builder, op.left, 1, steps, layout)
    columns = GROUP // KEPT, WORD_COLUMNS  # That one value, and one word of positions, stand for.
    parts = [
        _fragment(builder, part, 1, range(steps.start // each, steps.stop // each), own)
        for part, each, own in zip(sparse.operands, columns, split.sparse_parts(len(steps), size))
    ]
    whole = builder.value(tile.DecompressOp(*parts))
    return retype(whole, tile.RegType(tile.shape_of(whole.type), tile.element_of(whole.type), layout))


def _can_straddle(op: tile.MatmulOp) -> bool:
    """Whether there are registers for a step to wait in. Only floats cross a loop's edge packed."""
    loop = op.parent_op()
    if loop is None or not accumulates_in_place(op) or not tile.format_of(op.left.type).is_float:
        return False
    others = (x for other in loop.walk() if other not in (loop, op) for x in other.results)
    return not (is_tile(op.left) or any(map(is_tile, others)) or all_of(tile.FetchOp, loop))


def _straddle(last: mma.SyncOp, before: Operation) -> None:
    """Move a loop's last step to just before an op of the next iteration. The first gets zeros."""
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

    waiting = thread(loop, zeros, steady)
    loop = definer(waiting[0])
    finish(Builder.after(loop), waiting, loop.results[position])


def multiply_fragments(op: tile.MatmulOp, crowded: bool) -> None:
    """`crowded` says that the kernel's sums leave few registers."""
    (m, depth), n = tile.shape_of(op.left.type), tile.shape_of(op.right.type)[1]
    split, size = mma_sync.split_with(tile.layout_of(op.result), m, n), tile.format_of(op.left.type).bytes
    assert split is not None
    sparse, builder = result_of(op.left, tile.DecompressOp), Builder.before(op)
    # Then a sum that starts here leaves room for the copies' addresses only until it does.
    copies = [] if crowded and not op.accumulator else _copies_before(op)
    step = mma_sync.POSITIONS_DEPTH if sparse else mma_sync.DEPTH_BYTES // size

    def fragments(start: int) -> list[SSAValue]:
        if not (steps := range(start, min(start + step, depth))):
            return []
        right = split.right_operand(len(steps), size)
        return [_left_fragment(builder, op, split, steps), _fragment(builder, op.right, 0, steps, right)]

    straddles = copies and depth > step and _can_straddle(op)
    total, following = op.accumulator, [] if sparse else fragments(0)
    first_read = op.prev_op
    for k in range(0, depth, step):
        # A sparse step is several times as deep, and has reads enough of its own to overlap.
        (a, b), following = following or fragments(k), [] if sparse else fragments(k + step)
        if copies and not sparse:
            move(copies.pop(0), builder)
        total = builder.value(mma.SyncOp(a, b, total, op.result.type, op.int4 is not None))
    move([copy for group in copies for copy in group], builder)
    assert total is not None
    replace(op, total)
    if sparse:
        erase(sparse)
    elif straddles:
        assert first_read and first_read.next_op and isinstance(total.owner, mma.SyncOp)
        _straddle(total.owner, first_read.next_op)
