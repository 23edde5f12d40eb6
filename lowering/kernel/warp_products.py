"""The rule for `mma.sync`: one instruction for each 16 x 8 block of a warp's sums and 32 bytes of K."""

from xdsl.ir import SSAValue

from ...dialects import mma, tile
from ...hardware.mma_sync import COLUMNS, DEPTH_BYTES, LEFT_REGISTERS, RIGHT_REGISTERS, SUM_REGISTERS
from ...hardware.multiplicands import MULTIPLICANDS
from ..emitter import Word
from ..numbers.elements import pack, unpack, word_of
from .walk import Rules, Walk


def _groups(words: list[Word], size: int) -> list[list[Word]]:
    return [words[start : start + size] for start in range(0, len(words), size)]


def _fragments(walk: Walk, operand: SSAValue, size: int) -> list[list[Word]]:
    held = walk.tile(operand)
    return _groups(list(pack(walk.emit, held.elements(), held.format)), size)


def lower_sync(walk: Walk, op: mma.SyncOp) -> None:
    emit, split, result = walk.emit, op.split, tile.format_of(op.result.type)
    first, second = (MULTIPLICANDS[tile.format_of(x.type).name] for x in (op.left, op.right))
    step, sum_type = DEPTH_BYTES // tile.format_of(op.left.type).bytes, first.ptx_sum
    opcode = f"mma.sync.aligned.m16n8k{step}.row.col.{sum_type}.{first.ptx}.{second.ptx}.{sum_type}"
    steps, across = tile.shape_of(op.left.type)[1] // step, split.columns // COLUMNS

    left, right = _fragments(walk, op.left, LEFT_REGISTERS), _fragments(walk, op.right, RIGHT_REGISTERS)
    start: list[Word] = [0] * split.layout.elements
    if op.accumulator:
        start = [word_of(emit, x, result, 32) for x in walk.tile(op.accumulator).elements()]
    sums = _groups(start, SUM_REGISTERS)
    for k in range(steps):
        for column in range(across):
            # To and fro, so that each instruction shares an operand with the one before it.
            for slab in range(split.slabs)[:: -1 if column % 2 else 1]:
                sources = (*left[slab * steps + k], *right[column * steps + k], *sums[slab * across + column])
                sums[slab * across + column] = list(emit.many(opcode, SUM_REGISTERS, *sources))
    walk.define(op.result, [unpack(emit, [x], 0, result) for block in sums for x in block])


RULES: Rules = {mma.SyncOp: lower_sync}
