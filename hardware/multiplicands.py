"""The number formats that tensor cores multiply, whichever instruction a target has for it."""

from typing import NamedTuple

from .architectures import Architecture
from .formats import Format

TF32_MASK = 0xFFFFE000  # tf32 is an f32 without its low 13 bits, which the tensor cores ignore.


class Multiplicand(NamedTuple):
    ptx: str
    sums: tuple[str, ...]
    """The formats in which its products are summed. The first is the usual one."""
    feature: str | None = None
    """What a target must have to multiply it."""

    @property
    def ptx_sum(self) -> str:
        return "f32" if self.sums == ("f32",) else "s32"


MULTIPLICANDS = {
    "f16": Multiplicand("f16", ("f32",)),
    "bf16": Multiplicand("bf16", ("f32",)),
    "f32": Multiplicand("tf32", ("f32",), "tf32 products"),
    "f8E4M3FN": Multiplicand("e4m3", ("f32",), "fp8 products"),
    "f8E5M2": Multiplicand("e5m2", ("f32",), "fp8 products"),
    "i8": Multiplicand("s8", ("i32", "ui32"), "int8 products"),
    "ui8": Multiplicand("u8", ("i32", "ui32"), "int8 products"),
}
PACKED_INT4 = {"i8": "s4", "ui8": "u4"}
"""The formats whose elements `mma.sync` can also read as two 4-bit integers, with PTX's names for those."""


def is_fp8(format: Format) -> bool:
    return format.is_float and format.bytes == 1


def can_pair(left: Format, right: Format) -> bool:
    """Whether two formats can be the sides of one product. Only the 8-bit floats mix."""
    return left == right or (is_fp8(left) and is_fp8(right))


def is_transposable(format: Format) -> bool:
    """Whether the tensor cores read it along either axis. Other formats must have K as their minor axis."""
    return format.bytes == 2


def multiplies(target: Architecture, operand: Format, result: Format, tf32: bool) -> bool:
    """Whether the target's tensor cores take such a product. f32 is theirs only if `tf32` allows it."""
    row = MULTIPLICANDS.get(operand.name)
    if row is None or result.name not in row.sums or (row.ptx == "tf32" and not tf32):
        return False
    return row.feature is None or row.feature in target.features
