"""The rule for `mma.sync`: one instruction for each 16 x 8 block of a warp's sums and each step along K."""

from collections.abc import Sequence

from ...dialects import mma, tile
from ...hardware.mma_sync import COLUMNS, DEPTH_BYTES, LEFT_REGISTERS, RIGHT_REGISTERS, SUM_REGISTERS
from ...hardware.multiplicands import MULTIPLICANDS, PACKED_INT4
from ..emitter import Word
from ..numbers.elements import unpack, word_of
from .tensor_cores import packed
from .walk import Rules, Walk


def _groups(words: Sequence[Word], size: int) -> list[Sequence[Word]]:
    return [words[start : start + size] for start in range(0, len(words), size)]


def _opcode(op: mma.SyncOp, step: int) -> str:
    """Of an instruction that takes `step` elements along K. Pairs of 4-bit integers lie as 8-bit ones do."""
    formats = [tile.format_of(x.type).name for x in (op.left, op.right)]
    left, right = (PACKED_INT4[x] if op.int4 else MULTIPLICANDS[x].ptx for x in formats)
    sums, shape = MULTIPLICANDS[formats[0]].ptx_sum, f"m16n8k{2 * step if op.int4 else step}"
    name = "mma.sp::ordered_metadata" if op.sparse else "mma"
    return f"{name}.sync.aligned.{shape}.row.col.{sums}.{left}.{right}.{sums}"


def lower_sync(walk: Walk, op: mma.SyncOp) -> None:
    emit, split, result = walk.emit, op.split, tile.format_of(op.result.type)
    size, reach = tile.format_of(op.left.type).bytes, 2 if op.sparse else 1
    step = reach * DEPTH_BYTES // size
    opcode = _opcode(op, step)
    steps, across = tile.shape_of(op.left.type)[1] // step, split.columns // COLUMNS

    left = _groups(packed(walk, op.sparse.values if op.sparse else op.left), LEFT_REGISTERS)
    right = _groups(packed(walk, op.right), reach * RIGHT_REGISTERS)
    positions = packed(walk, op.sparse.positions) if op.sparse else []
    start: list[Word] = [0] * split.layout.elements
    if op.accumulator:
        start = [word_of(emit, x, result, 32) for x in walk.tile(op.accumulator).elements()]
    sums = _groups(start, SUM_REGISTERS)
    for k in range(steps):
        word, selector = divmod(k, size)  # A register of positions, and the lanes that hold this step's.
        for column in range(across):
            # To and fro, so that each instruction shares an operand with the one before it.
            for slab in range(split.slabs)[:: -1 if column % 2 else 1]:
                block = slab * across + column
                sources = [*left[slab * steps + k], *right[column * steps + k], *sums[block]]
                if positions:
                    sources += [positions[slab * len(positions) // split.slabs + word], selector]
                sums[block] = emit.many(opcode, SUM_REGISTERS, *sources)
    walk.define(op.result, [unpack(emit, [x], 0, result) for block in sums for x in block])


RULES: Rules = {mma.SyncOp: lower_sync}
