"""The values of block-scaled codes, at the `tile` and `async` levels."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from ..hardware.block_formats import ATOM_BLOCKS, ATOM_ROWS, ATOM_SHAPE, GROUP, BlockFormat


def scales_of(atoms: Sequence[np.ndarray]) -> np.ndarray:
    """The scales as a `[row, block]` array, given a tile of scale atoms for each 128 rows."""
    lines = ATOM_SHAPE[0]
    cells = np.stack(atoms).reshape(len(atoms), -1, lines, ATOM_ROWS // lines, ATOM_BLOCKS)
    return cells.transpose(0, 3, 2, 1, 4).reshape(len(atoms) * ATOM_ROWS, -1)


def dequantize(format: BlockFormat, codes: np.ndarray, atoms: Sequence[np.ndarray]) -> np.ndarray:
    """The values of the codes, in f32."""
    rows = len(codes)
    bits = np.unpackbits(codes.reshape(rows, -1, GROUP // format.per_byte), axis=-1, bitorder="little")
    fields = bits[..., : GROUP * format.bits].reshape(rows, -1, format.bits)
    elements = np.packbits(fields, axis=-1, bitorder="little").view(getattr(ml_dtypes, format.element))
    scales = scales_of(atoms).view(getattr(ml_dtypes, format.scale)).astype(np.float32)
    return elements[..., 0].astype(np.float32) * scales.repeat(format.block, axis=1)
