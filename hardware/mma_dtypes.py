"""The operand dtypes of the tensor cores, which are common to all their MMA instructions."""

from typing import NamedTuple

from .architectures import Architecture
from .dtypes import DType

TF32_MASK = 0xFFFFE000  # tf32 is an f32 without its low 13 bits, which the tensor cores ignore.
TF32_HALF_ULP = 0x1000


class MmaDType(NamedTuple):
    ptx: str
    accumulators: tuple[str, ...]
    """The accumulator dtypes that go with it. The first is the default."""
    feature: str | None = None
    """The feature that a target must have to multiply it."""

    @property
    def ptx_accumulator(self) -> str:
        return "f32" if self.accumulators == ("f32",) else "s32"


MMA_DTYPES = {
    "f16": MmaDType("f16", ("f32",)),
    "bf16": MmaDType("bf16", ("f32",)),
    "f32": MmaDType("tf32", ("f32",), "tf32 MMA"),
    "f8E4M3FN": MmaDType("e4m3", ("f32",), "fp8 MMA"),
    "f8E5M2": MmaDType("e5m2", ("f32",), "fp8 MMA"),
    "i8": MmaDType("s8", ("i32", "ui32"), "int8 MMA"),
    "ui8": MmaDType("u8", ("i32", "ui32"), "int8 MMA"),
}
PACKED_INT4 = {"i8": "s4", "ui8": "u4"}
"""The dtypes whose elements `mma.sync` can also read as two 4-bit integers, with PTX's names for those."""


def is_fp8(dtype: DType) -> bool:
    return dtype.is_float and dtype.bytes == 1


def can_pair(left: DType, right: DType) -> bool:
    """Whether two dtypes can be the operands of one MMA. Only the 8-bit floats may differ."""
    return left == right or (is_fp8(left) and is_fp8(right))


def is_transposable(dtype: DType) -> bool:
    """Whether an MMA operand of this dtype may be MN-major. All other dtypes must be K-major."""
    return dtype.bytes == 2


def multiplies(target: Architecture, operand: DType, result: DType, tf32: bool) -> bool:
    """Whether the target's tensor cores support this matmul. They take f32 only if `tf32` allows it."""
    row = MMA_DTYPES.get(operand.name)
    if row is None or result.name not in row.accumulators or (row.ptx == "tf32" and not tf32):
        return False
    return row.feature is None or row.feature in target.features
