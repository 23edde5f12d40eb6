"""`mma.sync`: one warp's synchronous MMA on fragments in registers."""

from __future__ import annotations

import numpy as np

from ...hardware.mma_sync import ACCUMULATOR_REGISTERS, COLUMNS, LEFT_REGISTERS, RIGHT_REGISTERS
from .decoding import TYPES, U32, Operands, semantics
from .state import Action, Lanes, WarpState
from .wgmma import accumulate, decompressed, register_operand, values_of

_SPARSE = r"mma\.sp::ordered_metadata\.sync\.aligned"


def _right_operand(state: WarpState, slots: list[int], kind: str) -> np.ndarray:
    """B as `[column, k]`. Register r of lane 4g + q holds word 4r + q of column g."""
    words = state.joined(slots, U32).reshape(len(slots), COLUMNS, 4)
    return values_of(words.transpose(1, 0, 2).reshape(COLUMNS, -1), kind)


@semantics(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.(f32)\.(f16|bf16)\.(\2)\.f32")
@semantics(r"mma\.sync\.aligned\.m16n8k8\.row\.col\.(f32)\.(tf32)\.(tf32)\.f32")
@semantics(r"mma\.sync\.aligned\.m16n8k32\.row\.col\.(f32)\.(e4m3|e5m2)\.(e4m3|e5m2)\.f32")
@semantics(r"mma\.sync\.aligned\.m16n8k32\.row\.col\.(s32)\.(s8|u8)\.(s8|u8)\.s32")
@semantics(r"mma\.sync\.aligned\.m16n8k64\.row\.col\.(s32)\.(s4|u4)\.(s4|u4)\.s32")
@semantics(rf"{_SPARSE}\.m16n8k32\.row\.col\.(f32)\.(f16|bf16)\.(\2)\.f32")
@semantics(rf"{_SPARSE}\.m16n8k64\.row\.col\.(f32)\.(e4m3|e5m2)\.(e4m3|e5m2)\.f32")
@semantics(rf"{_SPARSE}\.m16n8k64\.row\.col\.(s32)\.(s8|u8)\.(s8|u8)\.s32")
def _multiply(operands: Operands, accumulator_kind: str, a_kind: str, b_kind: str) -> Action:
    sparse = operands.site.what.startswith("mma.sp")
    metadata, selector = (operands.reader(4, U32), operands.integer(5)) if sparse else (None, 0)
    results, site = operands.vector(0, U32, ACCUMULATOR_REGISTERS, write=True), operands.site
    left, right, accumulators = (
        operands.vector(position, U32, count)
        for position, count in enumerate(
            (LEFT_REGISTERS, RIGHT_REGISTERS * (1 + sparse), ACCUMULATOR_REGISTERS), 1
        )
    )

    def run(state: WarpState, lanes: Lanes) -> None:
        state.require_whole_warp(lanes, site)
        a, b = register_operand(state, left, a_kind), _right_operand(state, right, b_kind)
        if metadata:
            a = decompressed(state, site, a, metadata(state), selector)
        accumulate(state, results, a @ b.T, TYPES[accumulator_kind], accumulators)

    return run
