"""The op that makes a 2:4 sparse tile from its two parts, which `hardware/sparsity.py` describes."""

from xdsl.ir import SSAValue
from xdsl.irdl import operand_def, result_def, traits_def
from xdsl.traits import Pure

from ...hardware.sparsity import GROUP, KEPT, WORD_VALUES
from ..definition import Op, define, require
from .types import RegType, dtype_of


@define
class DecompressOp(Op):
    """Expand a 2:4 sparse tile: put each value at its position in a group of four along axis 1, among zeros.

    Each `ui16` holds the 2-bit positions of eight values, lowest bits first. The two positions of a group
    must increase, unless both its values are zero. As the left operand of a matmul, the result is never
    materialised. The sparse tensor cores read the values and positions, and skip the zeros even where a zero
    would be multiplied by an infinity.

        %spread = tile.decompress %narrow at %positions : !tile.reg<64x128xbf16>
    """

    name = "tile.decompress"
    values = operand_def(RegType)
    positions = operand_def(RegType)
    result = result_def(RegType)
    traits = traits_def(Pure())
    assembly_format = "$values `at` $positions `:` type($result)"

    def __init__(self, values: SSAValue, positions: SSAValue) -> None:
        type = RegType.of(values)
        shape = (*type.shape[:-1], type.shape[-1] * GROUP // KEPT)
        super().__init__(operands=[values, positions], result_types=[RegType(shape, type.element)])

    def verify_(self) -> None:
        values, positions, result = (RegType.of(x) for x in (self.values, self.positions, self.result))
        whole = values.rank == 2 and values.shape[1] % WORD_VALUES == 0
        require(whole, f"needs values with two axes, and a multiple of {WORD_VALUES} columns")
        rows, columns = values.shape
        fits = (positions.shape, dtype_of(positions).name) == ((rows, columns // WORD_VALUES), "ui16")
        require(fits, f"needs positions of {rows}x{columns // WORD_VALUES}xui16")
        dense = RegType((rows, columns * GROUP // KEPT), values.element)
        require((result.shape, result.element) == (dense.shape, dense.element), f"gives {dense}")
