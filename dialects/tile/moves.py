"""Recognises the rearrangements that need more than renaming registers, but no shared memory."""

from xdsl.ir import Operation

from .compute import SplatOp
from .lookups import ButterflyOp
from .rearrange import ConcatOp, SliceOp
from .types import layout_of, shape_of


def is_padding(op: Operation) -> bool:
    """Whether a concatenation only writes a scalar into the padding of its first operand's layout."""
    return (
        isinstance(op, ConcatOp)
        and len(op.parts) == 2
        and isinstance(op.parts[1].owner, SplatOp)
        and layout_of(op.parts[0]) == layout_of(op.result)
    )


def picked_axis(op: Operation) -> int | None:
    """If the op slices one position along an axis that is not spread over warps, that axis; else None."""
    if not isinstance(op, SliceOp):
        return None
    old, new, layout = shape_of(op.source.type), shape_of(op.result.type), layout_of(op.source)
    for axis in range(len(old)):
        if new == (*old[:axis], 1, *old[axis + 1 :]) and layout.reduced(axis) == layout_of(op.result):
            return None if layout.warp_stride(axis) else axis
    return None


def butterfly_masks(op: ButterflyOp) -> tuple[int, int] | None:
    """The bits of the mask that lie within a thread, and the bits of the lane number that the rest flip.

    None means that some pairs are not within a warp, or not a fixed distance apart in it.
    """
    layout, axis, mask = layout_of(op.source), op.axis.data, op.mask.data
    lanes = {bit.stride: 1 << number for number, bit in enumerate(layout.lane_bits()) if bit.axis == axis}
    own = others = 0
    for bit in (1 << number for number in range(mask.bit_length()) if mask >> number & 1):
        if bit in lanes:
            others |= lanes[bit]
        elif any(
            d.axis == axis and bit % d.stride == d.stride * d.extent % (2 * bit) == 0 for d in layout.reg
        ):
            own |= bit
        else:
            return None
    return own, others
