"""The rule for a 2:4 sparse tile that an MMA reads in its compressed form.

Sparse tensor cores give an undefined result for positions that do not increase, so the kernel checks them.
A few instructions test all the positions in a register. Only a warp that finds a suspect goes on to ask
whether that group's values are zero, as they are beyond the edge of a matrix.
"""

from collections.abc import Sequence

from ...dialects import mma, tile
from ...dialects.location import refuse
from ...hardware.layout import offsets
from ...hardware.sparsity import KEPT, ORDER_FIX, ORDER_RULE, POSITION_BITS, WORD_VALUES
from ...passes.analysis.flow import users
from ..emitter import Emitter
from ..statements import Register
from .tensor_cores import packed
from .threads import ALL_LANES
from .walk import KernelWalk, Rules

_FIRST_POSITIONS = 0x33333333  # The bits of the first position in each of a register's eight groups.
_CARRIES = 0x44444444
_QUAD = 4  # The lanes that share a row of an MMA's left operand.
_WITHIN_QUAD = 0x1C03  # The operand with which `shfl` counts lanes within each quad.


def _increases(emit: Emitter, positions: Register) -> Register:
    """Compute second - first + 3 for each group. That has the group's bit of `_CARRIES` if second > first."""
    second = emit("and.b32", emit("shr.u32", positions, POSITION_BITS), _FIRST_POSITIONS)
    return emit("add.s32", second, emit("and.b32", emit("not.b32", positions), _FIRST_POSITIONS))


def _report_misplaced_values(walk: KernelWalk, op: tile.DecompressOp, increases: Sequence[Register]) -> None:
    """Each lane tests its own values, and gets their groups' bits from the lane that has the positions."""
    emit, dtype, places = walk.emit, tile.dtype_of(op.values.type), tile.layout_of(op.positions)
    holders = {
        (row + down, word + across): (lane, *divmod(index, 2))
        for index, (row, word) in enumerate(offsets(places.reg, 2))
        for lane, (down, across) in enumerate(offsets(places.lane, 2)[:_QUAD])
    }
    bits, per_register = 8 * dtype.bytes, 4 // dtype.bytes
    magnitudes = ((1 << bits - dtype.is_float) - 1) * (1 + (1 << bits))  # Of a group's two values.
    own_groups = ((walk.threads.thread & _QUAD - 1) * (per_register * POSITION_BITS)).word(32)
    firsts, misplaced = offsets(tile.layout_of(op.values).reg, 2)[::per_register], 0
    for values, (row, column) in zip(packed(walk, op.values), firsts):
        lane, register, half = holders[row, column // WORD_VALUES]
        flags = emit("shfl.sync.idx.b32", increases[register], lane, _WITHIN_QUAD, ALL_LANES)
        flags = emit("shr.u32", flags, own_groups)
        for first in range(0, per_register, KEPT):
            is_used = emit("setp.ne.s32", emit("and.b32", values, magnitudes << first * bits), 0)
            carry = emit("and.b32", flags, 4 << 16 * half + first * POSITION_BITS)
            misplaced = emit.either(misplaced, emit.both(is_used, emit("setp.eq.s32", carry, 0)))
    walk.report(op, f"{ORDER_RULE}; {ORDER_FIX}", misplaced)


def lower_decompress(walk: KernelWalk, op: tile.DecompressOp) -> None:
    """The MMA reads the values and positions directly. They are packed here, ahead of its fence."""
    if not all(isinstance(user, mma.WgmmaOp | mma.SyncOp) and user.sparse is op for user in users(op.result)):
        raise refuse(
            op, "only an MMA can take a sparse tile in its compressed form; run tile-expand-sparse first"
        )
    emit, common = walk.emit, _CARRIES
    packed(walk, op.values)
    increases = [_increases(emit, positions) for positions in packed(walk, op.positions)]
    for flags in increases:
        common = emit("and.b32", flags, common)
    is_suspect = emit("vote.sync.any.pred", emit("setp.ne.s32", common, _CARRIES), ALL_LANES)
    emit.branch(is_suspect, lambda: _report_misplaced_values(walk, op, increases))


RULES: Rules = {tile.DecompressOp: lower_decompress}
