"""Alignment analysis: find what divides an integer, and how a view is aligned, from their definitions.

The results decide how wide an access can be, and whether the Tensor Memory Accelerator (TMA) can make it. A
result is either proven or only likely. Likely results come from `tile.assume likely`, and from the guess that
arguments are dense unless they say otherwise. `tile-specialise` proves a likely result with a run-time test
in the host plan.
"""

from functools import cache
from itertools import starmap
from math import gcd
from operator import eq
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from ...dialects import host, tile, warp
from ...dialects.builder import integer_of
from ...dialects.internals import operands_of
from ...hardware.architectures import VECTOR_BYTES
from .flow import evaluate, flows, is_inside

ANYTHING = 2**30  # Every power of two divides zero, and this one stands for them all.
# How far definitions are followed. Without a limit, shared subexpressions would make the walk exponential.
_DEPTH = 24


class ViewAlignment(NamedTuple):
    """The axis with stride 1, if there is one, and the alignment in bytes, as `tile.assume` defines them."""

    unit: int | None
    align: int


def divisor(value: SSAValue, likely: bool = False, depth: int = _DEPTH) -> int:
    """A power of two that is known to divide an integer scalar."""
    if (known := integer_of(value)) is not None:
        return gcd(known, ANYTHING)
    if depth <= 0:
        return 1
    op = value.owner
    if isinstance(op, Block):
        assert isinstance(value, BlockArgument)
        match op.parent_op():
            case scf.ForOp() as loop if value.index == 0:
                return min(divisor(loop.lb, likely, depth - 2), divisor(loop.step, likely, depth - 2))
            case tile.GridOp() as grid:
                return divisor(grid.steps[value.index], likely, depth - 1)
        return min((divisor(x, likely, depth - 2) for x in start_and_step(value)), default=1)
    if isinstance(op, tile.DimOp | tile.StrideOp):
        return _axis_divisor(op.view, op.axis.data, isinstance(op, tile.StrideOp), likely, depth - 1)
    function = tile.function_of(op)
    if function == "convert" and tile.dtype_of(op.operands[0].type).kind in ("signed", "unsigned"):
        return divisor(op.operands[0], likely, depth - 1) if tile.dtype_of(value.type).bytes >= 4 else 1
    if function in ("neg", "abs", "shl"):
        shift = (integer_of(op.operands[1]) or 0) if function == "shl" else 0
        return min(divisor(op.operands[0], likely, depth - 1) << shift % 64, ANYTHING)
    if function in ("add", "sub", "min", "max", "select", "rem", "mod", "or", "xor", "mul", "and"):
        left, right = (divisor(operand, likely, depth - 2) for operand in op.operands[-2:])
        return min({"mul": left * right, "and": max(left, right)}.get(function, min(left, right)), ANYTHING)
    return 1


def start_and_step(value: BlockArgument) -> tuple[SSAValue, ...]:
    """The first value and the increment of a loop's variable, if each iteration adds the same to it."""
    if (loop := value.block.parent_op()) is None:  # The front end asks before it attaches a block.
        return ()
    carried = flows(loop)
    sources = next((flow.sources for flow in carried if value in flow.targets), ())
    if len(sources) == 1:  # A `while` loop passes it from its test to its body.
        sources = next((flow.sources for flow in carried if sources[0] in flow.targets), ())
    if len(sources) == 2 and isinstance(op := sources[1].owner, Operation) and tile.function_of(op) == "add":
        old, step = op.operands
        if old is value and (integer_of(step) is not None or not is_inside(step, loop)):
            return sources[0], step
    return ()


def _axis_divisor(view: SSAValue, axis: int, stride: bool, likely: bool, depth: int) -> int:
    """A power of two that is known to divide the extent of an axis or, with `stride`, its stride."""
    type = tile.ViewType.of(view)
    if not stride and (extent := type.shape[axis]) is not None:
        return gcd(extent, ANYTHING)
    if isinstance(op := view.owner, tile.ViewOp):
        return divisor((op.strides if stride else op.sizes)[axis], likely, depth)
    if isinstance(op, host.AllocOp) and not stride:
        own = divisor(op.size_along(axis), likely, depth)
        if not likely:
            return own
    unit, align = alignment_of(view, likely)
    # An axis of extent 1 may have any stride, but that is harmless, because it is only multiplied by zero.
    return align // tile.dtype_of(type).bytes if unit is not None and (axis == unit) != stride else 1


def _is_one(stride: SSAValue, likely: bool) -> bool:
    if isinstance(op := stride.owner, tile.StrideOp):
        return alignment_of(op.view, likely).unit == op.axis.data
    return integer_of(stride) == 1


def _strided_alignment(op: tile.ViewOp, likely: bool) -> tuple[int | None, int]:
    """The unit-stride axis of the view that `op` makes, and the view's alignment in elements."""
    type = tile.ViewType.of(op.result)
    units = [axis for axis, stride in enumerate(op.strides) if _is_one(stride, likely)]
    unit = max(units, key=lambda axis: (type.shape[axis] != 1, axis), default=None)
    if unit is None:
        return None, 1
    strides = [x for axis, x in enumerate(op.strides) if axis != unit and type.shape[axis] != 1]
    # In the host plan, it takes a run-time test to show that a view is not empty and has positive strides.
    provable = likely or _in_kernel(op) or (None not in type.shape and all(map(_is_positive, strides)))
    if not provable or any(known is not None and known <= 0 for known in map(integer_of, strides)):
        return unit, 1
    divisors = (divisor(x, likely) for x in (op.offset, op.sizes[unit], *strides))
    # A whole array probably starts at an aligned address, even if its rows do not.
    is_whole = likely and not isinstance(op.base.owner, tile.ViewOp | tile.AssumeOp | tile.PickOp)
    start = VECTOR_BYTES if is_whole else alignment_of(op.base, likely).align
    return unit, min(start // tile.dtype_of(type).bytes, *divisors)


def alignment_of(view: SSAValue, likely: bool = False) -> ViewAlignment:
    """The alignment that is proven for a view or, with `likely`, the one that it probably has."""
    type = tile.ViewType.of(view)
    size, op = tile.dtype_of(type).bytes, view.owner
    if isinstance(op, tile.AssumeOp):
        if op.likely and not likely:
            return alignment_of(op.view)
        return ViewAlignment(op.unit.data if op.unit else None, op.align.data)
    if isinstance(op, tile.PickOp):
        units, aligns = zip(*(alignment_of(x, likely) for x in op.choices))
        return ViewAlignment(units[0], min(aligns)) if len(set(units)) == 1 else ViewAlignment(None, size)
    unit, elements = None, 1
    if isinstance(op, tile.ViewOp):
        unit, elements = _strided_alignment(op, likely)
    elif type.rank and (likely or isinstance(op, host.AllocOp | host.ConstantOp)):
        unit = max((axis for axis, extent in enumerate(type.shape) if extent != 1), default=type.rank - 1)
        if likely or None not in type.shape:
            elements = gcd(type.shape[unit] or 0, ANYTHING)
    return ViewAlignment(unit, size if 0 in type.shape else max(size, min(elements * size, VECTOR_BYTES)))


def _is_positive(stride: SSAValue) -> bool:
    if isinstance(op := stride.owner, tile.StrideOp):
        type = tile.ViewType.of(op.view)
        return alignment_of(op.view).align > tile.dtype_of(type).bytes and (type.shape[op.axis.data] or 0) > 1
    return (integer_of(stride) or 0) > 0


def _in_kernel(op: tile.ViewOp) -> bool:
    parent = op.parent_op()
    while parent is not None and not isinstance(parent, tile.GridOp | host.LaunchOp):
        parent = parent.parent_op()
    return parent is not None


def access_bytes(op: tile.WindowOp) -> tuple[int | None, int]:
    """The tile's axis that is contiguous in memory, if any, and the widest vector access along it, in bytes.

    Every such vector is aligned, and lies either wholly inside the view or wholly outside it.
    """
    unit, align = alignment_of(op.view)
    size = tile.dtype_of(op.view.type).bytes
    axes = op.axes.data
    if (
        isinstance(op, tile.CopyOp) and op.rows
    ):  # The matrix's rows are adjacent only within a row of the box.
        axes, align = axes[-2:], min(align, op.stack[-1] * size) if unit == axes[-2] else align
    if unit is None or unit not in axes:
        return None, size
    return axes.index(unit), min(align, divisor(op.at[unit]) * size)


def axis_before_reshape(op: tile.ReshapeOp, axis: int) -> int | None:
    """The source's axis that becomes `axis`, if the reshape only adds or drops axes of extent 1."""
    old, new = (
        {i: extent for i, extent in enumerate(tile.shape_of(x.type)) if extent > 1}
        for x in (op.source, op.result)
    )
    return dict(zip(new, old)).get(axis) if list(old.values()) == list(new.values()) else None


def _step(index: SSAValue, axis: int, depth: int = _DEPTH) -> int | None:
    """The difference between neighbours of an integer tile along `axis`, if it is always 0 or always 1."""
    shape, op = tile.shape_of(index.type), index.owner
    if not shape or shape[axis] == 1 or isinstance(op, tile.SplatOp):
        return 0
    if isinstance(op, tile.IotaOp):
        return int(op.axis.data == axis)
    if isinstance(op, Block) or depth <= 0:
        return None
    if isinstance(op, tile.ReshapeOp):
        source_axis = axis_before_reshape(op, axis)
        return None if source_axis is None else _step(op.source, source_axis, depth - 1)
    if not (tile.function_of(op) or isinstance(op, tile.BroadcastOp | tile.IndexedOp)):
        return None
    steps = [_step(operand, axis, depth - 3) for operand in operands_of(op)]
    passes = isinstance(op, tile.BroadcastOp) or tile.function_of(op) in ("add", "convert")
    return 0 if set(steps) == {0} else 1 if passes and steps in ([1], [0, 1], [1, 0]) else None


def run_axis(op: tile.IndexedOp) -> int | None:
    """The tile's axis along which the indexed elements are probably adjacent in memory. It is only a hint."""
    unit = alignment_of(op.view, likely=True).unit
    if unit is None:
        return None
    indices = op.indices
    wanted = [int(axis == unit) for axis in range(len(indices))]
    axes = range(len(tile.shape_of(indices[unit].type)))
    if isinstance(op, tile.GatherOp) and op.padded:  # Its vectors serve any step. Patches have lanes last.
        axes = axes[::-1]
        moves = (zip((_step(x, axis) != 0 for x in indices), wanted) for axis in axes)
        return next((axis for axis, pairs in zip(axes, moves) if all(starmap(eq, pairs))), None)
    return next((axis for axis in axes if all(_step(x, axis) == n for x, n in zip(indices, wanted))), None)


def root_of(view: SSAValue) -> SSAValue:
    """The argument or allocation that a view looks into. The search stops at a result of control flow."""
    while isinstance(op := view.owner, tile.ViewOp | tile.AssumeOp):
        view = op.operands[0]
    return view


def never_negative(value: SSAValue) -> bool:
    """Whether an integer is at least 0, assuming that arithmetic on coordinates does not overflow."""

    @cache
    def holds(value: SSAValue) -> bool:
        if (known := integer_of(value)) is not None:
            return known >= 0
        op = value.owner
        if isinstance(op, Block):
            parent = op.parent_op()
            if isinstance(parent, scf.ForOp) and value is op.args[0]:
                return holds(parent.lb)
            terms = start_and_step(value) if isinstance(value, BlockArgument) else ()
            return all(map(holds, terms)) if terms else isinstance(parent, tile.GridOp)
        if isinstance(op, tile.ReshapeOp | tile.BroadcastOp):
            return holds(op.source)
        match tile.function_of(op):
            case "add" | "mul" | "div" | "floordiv" | "mod" | "min" | "select" | "or" | "xor":
                return all(map(holds, op.operands[-2:]))
            case "max" | "and":
                return any(map(holds, op.operands))
            case "rem" | "shr" | "shl":
                return holds(op.operands[0])
            case "convert":
                return tile.dtype_of(value.type).bytes >= 4 and holds(op.operands[0])
        return isinstance(op, tile.DimOp | tile.IotaOp | warp.PlaceOp)

    return evaluate(holds, value, lambda op: tile.function_of(op) is not None)
