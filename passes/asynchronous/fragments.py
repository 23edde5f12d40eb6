"""A product for tensor cores that take both operands from registers: one `mma.sync` for each step along K.

    read step 0;  read step 1;  multiply step 0;  read step 2;  multiply step 1;  ...

So two steps' fragments are held at once, and each read has a whole step to arrive. The copies that refill a
ring just before the product are spread among the steps, where they delay no read that the tensor cores await.
"""

from xdsl.ir import Operation, SSAValue

from ...dialects import async_copy, mma, tile
from ...dialects.builder import Builder
from ...hardware import mma_sync
from ..analysis.flow import is_tile
from ..rewriting import is_pure, move, replace, retype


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


def multiply_fragments(op: tile.MatmulOp) -> None:
    (m, depth), n = tile.shape_of(op.left.type), tile.shape_of(op.right.type)[1]
    split, size = mma_sync.split_with(tile.layout_of(op.result), m, n), tile.format_of(op.left.type).bytes
    assert split is not None
    step, copies, builder = mma_sync.DEPTH_BYTES // size, _copies_before(op), Builder.before(op)
    left = tile.RegType((m, step), tile.element_of(op.left.type), split.left_operand(step, size))
    right = tile.RegType((step, n), tile.element_of(op.right.type), split.right_operand(step, size))

    def fragment(operand: SSAValue, at: tuple[int, int], type: tile.RegType) -> SSAValue:
        if is_tile(operand):
            return retype(builder.value(tile.SliceOp(operand, at, type.shape)), type)
        return builder.value(tile.ReadOp(operand, builder.indices(at), type))

    def fragments(k: int) -> list[SSAValue]:
        return [fragment(op.left, (0, k), left), fragment(op.right, (k, 0), right)] if k < depth else []

    total, following = op.accumulator, fragments(0)
    for k in range(0, depth, step):
        (a, b), following = following, fragments(k + step)
        if copies:
            move(copies.pop(0), builder)
        total = builder.value(mma.SyncOp(a, b, total, op.result.type))
    move([copy for group in copies for copy in group], builder)
    assert total is not None
    replace(op, total)
