"""The rule for `mma.sync`: one instruction for each 16 x 8 block of the accumulator and each step along K."""

from collections.abc import Sequence

from ...dialects import mma, tile
from ...hardware.mma_dtypes import MMA_DTYPES, PACKED_INT4
from ...hardware.mma_sync import ACCUMULATOR_REGISTERS, COLUMNS, K_BYTES, LEFT_REGISTERS, RIGHT_REGISTERS
from ..emitter import Word
from ..numbers.elements import unpack, word_of
from .tensor_cores import packed
from .walk import KernelWalk, Rules


def _groups(words: Sequence[Word], size: int) -> list[Sequence[Word]]:
    return [words[start : start + size] for start in range(0, len(words), size)]


def _opcode(op: mma.SyncOp, step: int) -> str:
    """The opcode that takes `step` elements along K. A pair of 4-bit integers counts as one element."""
    dtypes = [tile.dtype_of(x.type).name for x in (op.left, op.right)]
    left, right = (PACKED_INT4[x] if op.int4 else MMA_DTYPES[x].ptx for x in dtypes)
    accumulators, shape = MMA_DTYPES[dtypes[0]].ptx_accumulator, f"m16n8k{2 * step if op.int4 else step}"
    name = "mma.sp::ordered_metadata" if op.sparse else "mma"
    return f"{name}.sync.aligned.{shape}.row.col.{accumulators}.{left}.{right}.{accumulators}"


def lower_sync(walk: KernelWalk, op: mma.SyncOp) -> None:
    emit, split, result = walk.emit, op.split, tile.dtype_of(op.result.type)
    size, reach = tile.dtype_of(op.left.type).bytes, 2 if op.sparse else 1
    step = reach * K_BYTES // size
    opcode = _opcode(op, step)
    steps, across = tile.shape_of(op.left.type)[1] // step, split.columns // COLUMNS

    left = _groups(packed(walk, op.sparse.values if op.sparse else op.left), LEFT_REGISTERS)
    right = _groups(packed(walk, op.right), reach * RIGHT_REGISTERS)
    positions = packed(walk, op.sparse.positions) if op.sparse else []
    start: list[Word] = [0] * split.layout.elements
    if op.accumulator:
        start = [word_of(emit, x, result, 32) for x in walk.tile(op.accumulator).elements()]
    accumulators = _groups(start, ACCUMULATOR_REGISTERS)
    for k in range(steps):
        # The metadata register, and the lanes that hold this step's metadata.
        word, selector = divmod(k, size)
        for column in range(across):
            # Serpentine order, so that each instruction shares an operand with the one before it.
            for slab in range(split.slabs)[:: -1 if column % 2 else 1]:
                block = slab * across + column
                sources = [*left[slab * steps + k], *right[column * steps + k], *accumulators[block]]
                if positions:
                    sources += [positions[slab * len(positions) // split.slabs + word], selector]
                accumulators[block] = emit.many(opcode, ACCUMULATOR_REGISTERS, *sources)
    walk.define(op.result, [unpack(emit, [x], 0, result) for block in accumulators for x in block])


RULES: Rules = {mma.SyncOp: lower_sync}
