"""Ops that address the elements of a tile by other tiles, or by the bits of their coordinates."""

from xdsl.dialects.builtin import i32
from xdsl.ir import SSAValue
from xdsl.irdl import operand_def, prop_def, result_def, traits_def
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect, Pure

from ..definition import Number, Op, define, require
from .types import RegType, SharedType, element_of, shape_of, with_element


@define
class TakeOp(Op):
    """Gather within a tile: each element comes from the position along one axis that its index names.

    The indices are i32, and are clamped to the axis. On the other axes they have the source's extents. At the
    `async` level the source is a shared tile.

        %coordinates = tile.iota 0 : !tile.reg<8x64xi32>
        %taken = tile.take %shifted[%coordinates] axis 0 : !tile.reg<8x64xf32>
    """

    name = "tile.take"
    source = operand_def(RegType | SharedType)
    indices = operand_def(RegType)
    axis = prop_def(Number)
    result = result_def(RegType)
    traits = traits_def(MemoryReadEffect())
    assembly_format = "$source `[` $indices `]` `axis` $axis `:` type($result)"

    def __init__(self, source: SSAValue, indices: SSAValue, axis: int) -> None:
        type = with_element(indices.type, element_of(source.type))
        super().__init__(operands=[source, indices], result_types=[type], properties={"axis": Number(axis)})

    def verify_(self) -> None:
        old, new, axis = shape_of(self.source.type), shape_of(self.indices.type), self.axis.data
        require(axis < len(old), f"needs an axis below {len(old)}")
        require(element_of(self.indices.type) == i32, "needs indices of i32")
        alike = len(old) == len(new) and old[:axis] + old[axis + 1 :] == new[:axis] + new[axis + 1 :]
        require(alike, f"needs indices whose other extents are those of {old}; broadcast them")
        type = with_element(self.indices.type, element_of(self.source.type))
        require(self.result.type == type, f"gives {type}")


@define
class ButterflyOp(Op):
    """Exchange elements in pairs along one axis: element j of the result is element `j ^ mask`.

    This is a step of a sorting network. At the `async` level, no pair is divided between warps.

        %partners = tile.butterfly %shifted axis 1 mask 4 : !tile.reg<64x64xf32>
    """

    name = "tile.butterfly"
    source = operand_def(RegType)
    axis = prop_def(Number)
    mask = prop_def(Number)
    result = result_def(RegType)
    traits = traits_def(Pure())
    assembly_format = "$source `axis` $axis `mask` $mask `:` type($result)"

    def __init__(self, source: SSAValue, axis: int, mask: int) -> None:
        properties = {"axis": Number(axis), "mask": Number(mask)}
        super().__init__(operands=[source], result_types=[source.type], properties=properties)

    def verify_(self) -> None:
        shape, span = shape_of(self.source.type), 1 << self.mask.data.bit_length()
        require(self.axis.data < len(shape), f"needs an axis below {len(shape)}")
        require(shape[self.axis.data] % span == 0, f"needs an extent that is a multiple of {span}")
        require(self.result.type == self.source.type, f"gives {self.source.type}")


@define
class HistogramOp(Op):
    """Count how often each of 0, 1, 2 and so on occurs in a tile of i32. Other values are not counted.

    %counts = tile.histogram %coordinates : !tile.reg<256xi32>
    """

    name = "tile.histogram"
    values = operand_def(RegType)
    result = result_def(RegType)
    traits = traits_def(Pure())
    assembly_format = "$values `:` type($result)"

    def __init__(self, values: SSAValue, bins: int) -> None:
        super().__init__(operands=[values], result_types=[RegType([bins], i32)])

    def verify_(self) -> None:
        _verify_counting(self.values, self.result)


@define
class CountOp(Op):
    """Add the histogram of a tile to a shared tile, by relaxed atomics.

    %bins = tile.alloc "bins" : !tile.shared<256xi32>
    tile.count %coordinates into %bins
    """

    name = "tile.count"
    values = operand_def(RegType)
    shared = operand_def(SharedType)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())
    assembly_format = "$values `into` $shared"

    def __init__(self, values: SSAValue, shared: SSAValue) -> None:
        super().__init__(operands=[values, shared])

    def verify_(self) -> None:
        _verify_counting(self.values, self.shared)


def _verify_counting(values: SSAValue, counts: SSAValue) -> None:
    require(element_of(values.type) == i32, "needs values of i32; use tile.convert")
    require(element_of(counts.type) == i32 and len(shape_of(counts.type)) == 1, "counts in one axis of i32")
