"""Which of a kernel's own views are a run of rows from a view of the host plan, as `x[start:end]` is.

Only the plan can make tensor maps. But one `cut` map of the whole array serves every such run.
"""

from collections.abc import Hashable
from itertools import permutations
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from ...dialects import host, tile
from ...dialects.builder import integer_of
from .facts import facts, never_negative
from .flow import is_inside


class Slice(NamedTuple):
    base: SSAValue
    axes: tuple[int, ...]
    """The axis of the base that each of the slice's is."""
    cut: int
    """The slice's one axis that is not whole."""
    start: SSAValue
    length: SSAValue


def _measure(view: SSAValue, axis: int, stride: bool) -> Hashable:
    """An extent or a stride, in a form that is equal however the IR came by it."""
    op, shape = view.owner, tile.ViewType.of(view).shape
    if isinstance(op, tile.AssumeOp):
        return _measure(op.view, axis, stride)
    if not stride and shape[axis] is not None:
        return shape[axis]
    if isinstance(op, tile.ViewOp):
        return _meaning((op.strides if stride else op.sizes)[axis])
    if isinstance(op, host.AllocOp) and not stride:
        return _meaning(op.size_along(axis))
    return view, axis, stride


def _meaning(value: SSAValue) -> Hashable:
    if isinstance(op := value.owner, tile.DimOp | tile.StrideOp):
        return _measure(op.view, op.axis.data, isinstance(op, tile.StrideOp))
    return value if (known := integer_of(value)) is None else known


def _start(offset: SSAValue, stride: SSAValue) -> SSAValue | None:
    """How many times `offset` holds `stride`, if that can be seen."""
    if integer_of(offset) == 0:
        return offset
    if not (isinstance(op := offset.owner, Operation) and tile.function_of(op) == "mul"):
        return None
    factors = (op.operands, op.operands[::-1])
    return next((count for count, step in factors if _meaning(step) == _meaning(stride)), None)


def slice_of(window: tile.WindowOp, launch: host.LaunchOp) -> Slice | None:
    """The view of a window as such a run, if the window cannot begin before it: a map cuts only the end."""
    op = window.view.owner
    if not isinstance(op, tile.ViewOp) or not launch.is_ancestor(op) or is_inside(op.base, launch):
        return None

    def differing(axes: tuple[int, ...], stride: bool) -> list[int]:
        pairs = enumerate(zip(op.strides if stride else op.sizes, axes))
        return [own for own, (x, axis) in pairs if _meaning(x) != _measure(op.base, axis, stride)]

    rank = tile.ViewType.of(op.base).rank
    for axes in permutations(range(rank)) if rank == len(op.sizes) else ():
        if differing(axes, stride=True) or len(cuts := differing(axes, stride=False)) != 1:
            continue
        (cut,), unit = cuts, facts(op.base).unit
        start = _start(op.offset, op.strides[cut])
        if start is not None and axes[cut] != unit and never_negative(window.at[cut]):
            return Slice(op.base, axes, cut, start, op.sizes[cut])
    return None
