"""The op that dequantises block-scaled codes."""

from collections.abc import Sequence

from xdsl.dialects.builtin import bf16
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import operand_def, prop_def, result_def, traits_def, var_operand_def
from xdsl.traits import MemoryReadEffect

from ...hardware.block_formats import ATOM_ROWS, ATOM_SHAPE, BLOCK_FORMATS, BlockFormat
from ..definition import Op, Word, define, require, require_choice
from .types import RegType, SharedType, dtype_of, shape_of


def verify_scaled(format: BlockFormat, codes: Attribute, scales: Sequence[Attribute]) -> None:
    require(all(dtype_of(x).name == "ui8" for x in (codes, *scales)), "needs its codes and scales as ui8")
    shape = shape_of(codes)
    require(
        len(shape) == 2 and shape[0] % ATOM_ROWS == shape[1] % format.atom_bytes == 0,
        f"needs codes in a multiple of {ATOM_ROWS} rows, each of a multiple of {format.atom_bytes} bytes",
    )
    count, atoms = shape[0] // ATOM_ROWS, (shape[1] // format.atom_bytes * ATOM_SHAPE[0], ATOM_SHAPE[1])
    require(
        [shape_of(x) for x in scales] == [atoms] * count,
        f"needs a tile of scales of shape {atoms} for each {ATOM_ROWS} rows, {count} in all",
    )


@define
class DequantizeOp(Op):
    """Dequantise block-scaled codes. The blocks that share a scale lie along the rows.

    There is one tile of scales for every 128 rows, which holds their scale atoms one below the other. The op
    compiles only in the pattern `dequantize @ transposed dequantize` on loaded tiles. A target with
    block-scaled MMAs multiplies those tiles directly.

        %values = tile.dequantize nvfp4 %codes by (%atoms) : !tile.reg<128x64xbf16>
    """

    name = "tile.dequantize"
    word = prop_def(Word)
    codes = operand_def(RegType | SharedType)
    scales = var_operand_def(RegType | SharedType)
    result = result_def(RegType)
    traits = traits_def(MemoryReadEffect())
    assembly_format = "$word $codes `by` ` ` `(` $scales `)` `:` type($result)"

    def __init__(self, format: str, codes: SSAValue, scales: Sequence[SSAValue]) -> None:
        rows, size = shape_of(codes.type)
        type = RegType((rows, size * BLOCK_FORMATS[format].per_byte), bf16)
        super().__init__(operands=[codes, scales], result_types=[type], properties={"word": Word(format)})

    @property
    def format(self) -> BlockFormat:
        return BLOCK_FORMATS[self.word.data]

    def verify_(self) -> None:
        require_choice(self.word, BLOCK_FORMATS)
        verify_scaled(self.format, self.codes.type, [x.type for x in self.scales])
        (rows, size), result = shape_of(self.codes.type), RegType.of(self.result)
        shape = rows, size * self.format.per_byte
        require((result.shape, result.element) == (shape, bf16), f"gives a bf16 tile of shape {shape}")
