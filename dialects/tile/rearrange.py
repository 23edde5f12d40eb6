"""Ops that move the elements of a tile without changing them.

At the `async` level each of them only renames registers (see `register_sources`). By then, any data that has
to move between threads goes through explicit shared memory.
"""

from collections.abc import Sequence
from math import prod

from xdsl.ir import Operation, SSAValue
from xdsl.irdl import operand_def, prop_def, result_def, traits_def, var_operand_def
from xdsl.traits import Pure

from ...hardware.layout import renaming, replicated
from ..definition import Number, Numbers, Op, define, require
from .compute import UnaryOp
from .types import RegType, SharedType, element_of, layout_of, shape_of


def _shapes(source: SSAValue, result: SSAValue) -> tuple[tuple[int, ...], tuple[int, ...]]:
    before, after = RegType.of(source), RegType.of(result)
    require(before.element == after.element, "cannot change the dtype; use tile.convert")
    return before.shape, after.shape


@define
class BroadcastOp(UnaryOp):
    """Repeat a tile along its axes of extent 1.

    %wide = tile.broadcast %sums : !tile.reg<64x64xf32>
    """

    name = "tile.broadcast"

    def verify_(self) -> None:
        old, new = _shapes(self.source, self.result)
        fits = len(old) == len(new) and all(a in (1, b) for a, b in zip(old, new))
        require(fits, f"cannot stretch {old} to {new}: the rank stays, and only extents of 1 grow")


@define
class ReshapeOp(UnaryOp):
    """The same elements, in row-major order, with another shape.

    On an unswizzled shared tile, the result is a view of the same memory.

    %flat = tile.reshape %sums : !tile.reg<64xf32>
    """

    name = "tile.reshape"

    def verify_(self) -> None:
        source = self.source.type
        if isinstance(source, SharedType):
            old, new = source.shape, shape_of(self.result.type)
            plain = not source.swizzle_atom and self.result.type == SharedType(new, source.element)
            require(plain, "turns a shared tile without panels into another of the same dtype")
        else:
            old, new = _shapes(self.source, self.result)
        require(prod(old) == prod(new), f"cannot turn {prod(old)} elements into {prod(new)}")


@define
class RelayoutOp(UnaryOp):
    """The same tile in another layout.

    %same = tile.relayout %wide : !tile.reg<64x64xf32>
    """

    name = "tile.relayout"

    def verify_(self) -> None:
        old, new = _shapes(self.source, self.result)
        require(old == new, "changes only the layout")


@define
class ExtractOp(UnaryOp):
    """The only element of a tile, as a scalar.

    %total = tile.extract %single : f32
    """

    name = "tile.extract"

    def verify_(self) -> None:
        source = RegType.of(self.source)
        require(prod(source.shape) == 1, "needs a tile of one element; reduce or slice it first")
        require(self.result.type == source.element, f"gives a scalar {source.element}")


@define
class TransposeOp(Op):
    """Axis i of the result is axis `order[i]` of the source.

    On a swizzled shared tile, the result is a view of the same memory.

    %flipped = tile.transpose %sums order [1, 0] : !tile.reg<1x64xf32>
    """

    name = "tile.transpose"
    source = operand_def(RegType | SharedType)
    order = prop_def(Numbers)
    result = result_def(RegType | SharedType)
    traits = traits_def(Pure())
    assembly_format = "$source `order` $order `:` type($result)"

    def __init__(self, source: SSAValue, order: Sequence[int]) -> None:
        type = self._type(source, order)
        super().__init__(operands=[source], result_types=[type], properties={"order": Numbers(tuple(order))})

    @staticmethod
    def _type(source: SSAValue, order: Sequence[int]) -> RegType | SharedType:
        shape = [shape_of(source.type)[axis] for axis in order]
        if isinstance(source.type, SharedType) and (swizzle_atom := source.type.swizzle_atom):
            return SharedType(
                shape, source.type.element, swizzle_atom._replace(minor=order.index(swizzle_atom.minor))
            )
        layout = RegType.of(source).layout
        return RegType(shape, element_of(source.type), layout and layout.transposed(order))

    def verify_(self) -> None:
        rank = len(shape_of(self.source.type))
        require(
            sorted(self.order.data) == list(range(rank)), f"needs each axis below {rank} once in its order"
        )
        type = self._type(self.source, self.order.data)
        require(self.result.type == type, f"gives {type}")


@define
class SliceOp(Op):
    """The part of a tile that starts at fixed coordinates.

    %half = tile.slice %wide at [0, 32] : !tile.reg<64x32xf32>
    """

    name = "tile.slice"
    source = operand_def(RegType)
    at = prop_def(Numbers)
    result = result_def(RegType)
    traits = traits_def(Pure())
    assembly_format = "$source `at` $at `:` type($result)"

    def __init__(self, source: SSAValue, at: Sequence[int], shape: Sequence[int]) -> None:
        type = RegType(shape, element_of(source.type))
        super().__init__(operands=[source], result_types=[type], properties={"at": Numbers(tuple(at))})

    def verify_(self) -> None:
        (old, new), at = _shapes(self.source, self.result), self.at.data
        inside = len(old) == len(new) == len(at) and all(
            x + part <= whole for x, part, whole in zip(at, new, old)
        )
        require(inside, f"cannot take {new} at {at} out of {old}")


@define
class ConcatOp(Op):
    """Concatenate tiles along one axis.

    %both = tile.concat %half, %wide axis 1 : !tile.reg<64x96xf32>
    """

    name = "tile.concat"
    parts = var_operand_def(RegType)
    axis = prop_def(Number)
    result = result_def(RegType)
    traits = traits_def(Pure())
    assembly_format = "$parts `axis` $axis `:` type($result)"

    def __init__(self, parts: Sequence[SSAValue], axis: int) -> None:
        shape = list(shape_of(parts[0].type))
        shape[axis] = sum(shape_of(part.type)[axis] for part in parts)
        type = RegType(shape, element_of(parts[0].type))
        super().__init__(operands=[parts], result_types=[type], properties={"axis": Number(axis)})

    def origins(self) -> list[tuple[int, ...]]:
        """Where each part starts in the result."""
        axis, rank = self.axis.data, RegType.of(self.result).rank
        extents = [shape_of(part.type)[axis] for part in self.parts]
        return [tuple(sum(extents[:i]) * (a == axis) for a in range(rank)) for i in range(len(extents))]

    def verify_(self) -> None:
        axis, whole = self.axis.data, RegType.of(self.result).shape
        require(axis < len(whole), f"needs an axis below {len(whole)}")
        shapes = [_shapes(part, self.result)[0] for part in self.parts]
        alike = all(
            len(s) == len(whole) and (*s[:axis], whole[axis], *s[axis + 1 :]) == whole for s in shapes
        )
        require(alike and sum(s[axis] for s in shapes) == whole[axis], f"cannot make {whole} out of {shapes}")


REARRANGEMENTS = (BroadcastOp, ReshapeOp, RelayoutOp, ExtractOp, TransposeOp, SliceOp, ConcatOp)


def register_sources(op: Operation) -> list[tuple[int, int] | None] | None:
    """For each of a thread's result elements, its source as (operand number, element number in the thread).

    Padding maps to None. The function returns None when the rearrangement moves data between threads.
    """
    source, result = op.operands[0], op.results[0]
    old, new = shape_of(source.type), shape_of(result.type)
    if isinstance(op, ExtractOp):
        layout = layout_of(source)
        return [(0, 0)] if layout == replicated(old, layout.warps) else None
    layout = layout_of(result)
    if isinstance(op, TransposeOp | ReshapeOp):
        unmoved = isinstance(op, TransposeOp) or layout_of(source).reshaped(old, new) == layout
        return [(0, element) for element in range(layout.elements)] if unmoved else None
    shifts: list[tuple[int, ...] | None] = [op.at.data if isinstance(op, SliceOp) else None]
    if isinstance(op, ConcatOp):
        shifts = [tuple(-x for x in origin) for origin in op.origins()]
    sources: list[tuple[int, int] | None] = [None] * layout.elements
    for position, (part, shift) in enumerate(zip(op.operands, shifts)):
        elements = renaming(layout_of(part), layout, shape_of(part.type), new, shift)
        if elements is None:
            return None
        for target, element in enumerate(elements):
            if element is not None:
                if sources[target] is not None:  # Threads disagree on which part this register comes from.
                    return None
                sources[target] = position, element
    return sources
