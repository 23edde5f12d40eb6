"""Recognise the views that a kernel makes by slicing rows from a view of the host plan, as in `x[start:end]`.

Only the host plan can make the tensor maps that the Tensor Memory Accelerator (TMA) needs. However, a single
`cut` map of the whole array serves every such slice.
"""

from collections.abc import Hashable
from itertools import permutations
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from ...dialects import host, tile
from ...dialects.builder import integer_of
from .alignment import alignment_of, never_negative
from .flow import is_inside


class RowSlice(NamedTuple):
    base: SSAValue
    axes: tuple[int, ...]
    """For each axis of the slice, the corresponding axis of the base."""
    cut: int
    """The only axis along which the slice is shorter than the base."""
    start: SSAValue
    length: SSAValue


def _canonical_measure(view: SSAValue, axis: int, stride: bool) -> Hashable:
    """An extent or a stride, in a form that compares equal however the IR computed it."""
    op, shape = view.owner, tile.ViewType.of(view).shape
    if isinstance(op, tile.AssumeOp):
        return _canonical_measure(op.view, axis, stride)
    if not stride and shape[axis] is not None:
        return shape[axis]
    if isinstance(op, tile.ViewOp):
        return _canonical((op.strides if stride else op.sizes)[axis])
    if isinstance(op, host.AllocOp) and not stride:
        return _canonical(op.size_along(axis))
    return view, axis, stride


def _canonical(value: SSAValue) -> Hashable:
    if isinstance(op := value.owner, tile.DimOp | tile.StrideOp):
        return _canonical_measure(op.view, op.axis.data, isinstance(op, tile.StrideOp))
    return value if (known := integer_of(value)) is None else known


def _start(offset: SSAValue, stride: SSAValue) -> SSAValue | None:
    """The quotient `offset / stride`, if `offset` is zero or is written as a multiple of `stride`."""
    if integer_of(offset) == 0:
        return offset
    if not (isinstance(op := offset.owner, Operation) and tile.function_of(op) == "mul"):
        return None
    factors = (op.operands, op.operands[::-1])
    return next((count for count, step in factors if _canonical(step) == _canonical(stride)), None)


def slice_of(window: tile.WindowOp, launch: host.LaunchOp) -> RowSlice | None:
    """The window's view as a row slice, if it is one.

    The window must not be able to start before the slice, because a tensor map clips only the slice's end.
    """
    op = window.view.owner
    if not isinstance(op, tile.ViewOp) or not launch.is_ancestor(op) or is_inside(op.base, launch):
        return None

    def differing(axes: tuple[int, ...], stride: bool) -> list[int]:
        pairs = enumerate(zip(op.strides if stride else op.sizes, axes))
        return [own for own, (x, axis) in pairs if _canonical(x) != _canonical_measure(op.base, axis, stride)]

    rank = tile.ViewType.of(op.base).rank
    for axes in permutations(range(rank)) if rank == len(op.sizes) else ():
        if differing(axes, stride=True) or len(cuts := differing(axes, stride=False)) != 1:
            continue
        (cut,), unit = cuts, alignment_of(op.base).unit
        start = _start(op.offset, op.strides[cut])
        if start is not None and axes[cut] != unit and never_negative(window.at[cut]):
            return RowSlice(op.base, axes, cut, start, op.sizes[cut])
    return None
