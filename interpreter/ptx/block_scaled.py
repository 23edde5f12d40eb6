"""The block-scaled kinds of `tcgen05.mma`, and the `tcgen05.cp` that brings their scales to tensor memory."""

from __future__ import annotations

from typing import NamedTuple

import ml_dtypes
import numpy as np

from ..checker import CheckedBlock
from .decoding import F32, PRED, U32, U64, Operands, semantics
from .floats import F64, canonical
from .state import Action, Lanes, WarpState
from .tcgen05 import GROUP, IssuedMma, one_thread, operand_chunks

_NARROW = {0: "float8_e4m3fn", 1: "float8_e5m2", 3: "float6_e2m3fn", 4: "float6_e3m2fn", 5: "float4_e2m1fn"}
_PACKED = {1: "float4_e2m1fn"}
_SCALES = ("float8_e4m3fn", "float8_e8m0fnu")


class ScaledMmaDescriptor(NamedTuple):
    """A decoded instruction descriptor. A scale's id is the first byte that is used in each cell."""

    m: int
    n: int
    a: str
    b: str
    scale: str
    a_id: int
    b_id: int


def decode_scaled(kind: str, block: int, bits: int, blocks: int) -> ScaledMmaDescriptor | None:
    """Decode a descriptor. None if it is invalid, or is sparse, negated, MN-major or 64 rows per block."""
    a, b = ((_NARROW if kind == "mxf8f6f4" else _PACKED).get(bits >> shift & 7) for shift in (7, 10))
    m, n, powers = (bits >> 24 & 31) << 4, (bits >> 17 & 63) << 3, bits >> 23 & 1
    ids, count = (bits >> 29 & 3, bits >> 4 & 3), (32 if kind == "mxf8f6f4" else 64) // block
    shaped = m == 128 * blocks and 0 < n <= 256 and n % (8 * blocks) == 0
    if (
        not (a and b and shaped and (powers or block == 16))
        or bits & 0x8001E04F
        or any(x % count for x in ids)
    ):
        return None
    return ScaledMmaDescriptor(m, n, a, b, _SCALES[powers], *ids)


def _elements(data: np.ndarray, name: str, padded: bool) -> np.ndarray:
    """Unpack codes to `[row, k]`. If `padded`, each 16 bytes hold 16 elements followed by unused bits."""
    dtype, rows = getattr(ml_dtypes, name), len(data)
    width = ml_dtypes.finfo(dtype).bits
    bits = np.unpackbits(data.reshape(rows, -1, 16), axis=-1, bitorder="little")
    fields = (bits[..., : 16 * width] if padded else bits).reshape(rows, -1, width)
    return np.packbits(fields, axis=-1, bitorder="little")[..., 0].view(dtype).astype(F64)


def _scales(
    issue: IssuedMma, block: CheckedBlock, address: int, rows: int, first: int, count: int, name: str
) -> np.ndarray:
    """The scales as `[row, block]`. Row r is in lane r % 32 and column r / 32 of each lane quarter."""
    cells = block.tensor_memory.data[issue.cells(block, address, 128, -(-rows // 32))]
    quarters = cells.view(np.uint8).reshape(4, 32, -1, 4)
    if (quarters != quarters[0]).any():
        fix = "copy them with .warpx4"
        raise issue.state.error(issue.site, "scales differ between the quarters of tensor memory", fix)
    codes = quarters[0].transpose(1, 0, 2).reshape(-1, 4)[:rows, first : first + count]
    return codes.view(getattr(ml_dtypes, name)).astype(F64)


@semantics(rf"tcgen05\.cp\.{GROUP}\.32x128b\.warpx4")
def _copy(operands: Operands, group: str) -> Action:
    target, source, site = operands.address(0, U32), operands.reader(1, U64), operands.site

    def run(state: WarpState, lanes: Lanes) -> None:
        descriptor = int(source(state)[one_thread(state, lanes, site)])
        chunks, issue = (
            operand_chunks(descriptor, 32, 1, False),
            IssuedMma(state, site, state.warp.mma.issue()),
        )
        for block in state.block.pair(state.warp, site, int(group)):
            lines = issue.read(block, descriptor, None if chunks is None else chunks[:, :1]).view(U32)
            cells = issue.cells(block, int(target(state, lanes)[0]), 128, 4, read=False, write=True)
            block.tensor_memory.data[cells] = np.tile(lines, (4, 1))

    return run


@semantics(rf"tcgen05\.mma\.{GROUP}\.kind::(mxf8f6f4|mxf4|mxf4nvf4)\.block_scale\.block(32)")
@semantics(rf"tcgen05\.mma\.{GROUP}\.kind::(mxf4nvf4)\.block_scale\.block(16)")
def _multiply(operands: Operands, group: str, kind: str, length: str) -> Action:
    site, size, padded = operands.site, int(length), kind == "mxf8f6f4"
    addresses = [operands.address(position, U32) for position in (0, 4, 5)]
    words = [
        operands.reader(1, U64),
        operands.reader(2, U64),
        operands.reader(3, U32),
        operands.reader(6, PRED),
    ]

    def run(state: WarpState, lanes: Lanes) -> None:
        lane, blocks = one_thread(state, lanes, site), state.block.pair(state.warp, site, int(group))
        left, right, bits, add = (int(word(state)[lane]) for word in words)
        accumulators, a_scales, b_scales = (int(address(state, lanes)[0]) for address in addresses)
        if (descriptor := decode_scaled(kind, size, bits, len(blocks))) is None:
            fix = "describe a dense MMA, with a shape, dtypes and scales that this kind and group support"
            raise state.error(site, f"the simulator cannot follow the instruction descriptor {bits:#x}", fix)
        issue = IssuedMma(state, site, state.warp.mma.issue())

        def elements(block: CheckedBlock, descriptor: int, rows: int, name: str) -> np.ndarray:
            return _elements(
                issue.read(block, descriptor, operand_chunks(descriptor, rows, 1, False)), name, padded
            )

        b = np.concatenate([elements(x, right, descriptor.n // len(blocks), descriptor.b) for x in blocks])
        for block in blocks:
            a, data = elements(block, left, 128, descriptor.a), block.tensor_memory.data
            rows, columns = (
                x
                * _scales(issue, block, at, len(x), first, x.shape[1] // size, descriptor.scale).repeat(
                    size, 1
                )
                for x, at, first in ((a, a_scales, descriptor.a_id), (b, b_scales, descriptor.b_id))
            )
            cells = issue.cells(block, accumulators, 128, descriptor.n, read=bool(add), write=True)
            total = rows @ columns.T + (data[cells].view(F32) if add else 0)
            data[cells] = canonical(total.astype(F32)).view(U32)

    return run
