"""Block-scaled formats: narrow floats in which each block of 16 or 32 along K shares an 8-bit scale.

The narrow floats, called codes, are packed into bytes with the first in the low bits. Sixteen 6-bit codes
take 12 bytes followed by 4 unused bytes, which is how the tensor cores read them.

Scales are stored in *atoms* of 32 lines of 16 bytes. One atom covers 128 rows and 4 blocks, and the scale of
row r and block j is byte `4 * (r // 32) + j` of line `r % 32`.
"""

from typing import NamedTuple

GROUP = 16  # How many codes are packed together.
ATOM_ROWS, ATOM_BLOCKS = 128, 4
ATOM_SHAPE = 32, 16


class BlockFormat(NamedTuple):
    exponent: int
    mantissa: int
    largest: float
    element: str
    """The dtype of the codes, as ml_dtypes names it."""
    kind: str
    """The `kind` of the tcgen05 MMA that takes it. Two formats of one kind can be multiplied together."""
    code: int
    """The number that selects this format in an instruction descriptor of that kind."""
    block: int = 32
    scale: str = "float8_e8m0fnu"

    @property
    def bits(self) -> int:
        return 1 + self.exponent + self.mantissa

    @property
    def per_byte(self) -> int:
        """How many elements one byte of memory holds."""
        return 8 // self.bits

    @property
    def atom_bytes(self) -> int:
        """The bytes of each row that one atom of scales covers."""
        return ATOM_BLOCKS * self.block // self.per_byte

    @property
    def scales_by_powers(self) -> bool:
        return self.scale == "float8_e8m0fnu"


BLOCK_FORMATS = {
    "mxfp8": BlockFormat(4, 3, 448.0, "float8_e4m3fn", "mxf8f6f4", 0),
    "mxfp8_e5m2": BlockFormat(5, 2, 57344.0, "float8_e5m2", "mxf8f6f4", 1),
    "mxfp6": BlockFormat(2, 3, 7.5, "float6_e2m3fn", "mxf8f6f4", 3),
    "mxfp6_e3m2": BlockFormat(3, 2, 28.0, "float6_e3m2fn", "mxf8f6f4", 4),
    "mxfp4": BlockFormat(2, 1, 6.0, "float4_e2m1fn", "mxf4", 1),
    "nvfp4": BlockFormat(2, 1, 6.0, "float4_e2m1fn", "mxf4nvf4", 1, block=16, scale="float8_e4m3fn"),
}
