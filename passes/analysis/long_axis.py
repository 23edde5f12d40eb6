"""Decide whether the blocks of a cluster can divide a kernel's tiles along their longest axis.

The long axis is identified by its extent. Every tile that has an axis of that extent is divided along it, and
every block computes all other values in full. This is legal if no op moves an element along the axis, except
to reduce it, and if no block depends on what another writes to global memory.
"""

from collections import defaultdict
from math import prod

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ...dialects import tile
from ...dialects.builder import integer_of
from .flow import CONTROL, LOOPS, ancestors, is_inside, is_tile, ops_of
from .memory import roots, written_roots
from .ordering import commute, ordering_ops

_PASS_THROUGH_OPS = (
    *CONTROL,
    scf.YieldOp,
    scf.ConditionOp,
    tile.SplatOp,
    tile.IotaOp,
    tile.BroadcastOp,
    tile.TransposeOp,
    tile.ReduceOp,
    tile.LoadOp,
    tile.StoreOp,
    tile.IndexedOp,
    tile.AssertOp,
)


def axis_of(value: SSAValue, length: int) -> int | None:
    """The index of the value's long axis, if it has one."""
    shape = tile.shape_of(value.type)
    return shape.index(length) if length in shape else None


def is_long(op: Operation, length: int) -> bool:
    return any(axis_of(value, length) is not None for value in (*op.operands, *op.results))


def _keeps_the_axis(op: Operation, length: int) -> bool:
    if isinstance(op, tile.ReshapeOp):
        sides = [(tile.shape_of(x.type), axis_of(x, length)) for x in (op.source, op.result)]
        return len({None if axis is None else prod(shape[:axis]) for shape, axis in sides}) == 1
    if isinstance(op, tile.ScanOp):
        return op.axis.data != axis_of(op.source, length)
    return isinstance(op, _PASS_THROUGH_OPS) or tile.function_of(op) is not None


def _stays_with_its_block(op: Operation, kernel: Operation, length: int) -> bool:
    """Whether each element of an access on the long axis goes to the same block in every iteration."""
    loops = [loop for loop in ancestors(op, kernel) if isinstance(loop, LOOPS)]
    if not isinstance(op, tile.WindowOp):
        return not loops
    axis = axis_of(op.tile, length)
    assert axis is not None
    start = op.at[op.axes.data[axis]]
    if not loops:
        return True
    outer = loops[-1]
    if is_inside(op.view, outer):
        return False
    if len(loops) == 1 and isinstance(outer, scf.ForOp) and start is outer.body.block.args[0]:
        return (integer_of(outer.step) or 0) >= length
    return integer_of(start) is not None or not is_inside(start, outer)


def _writes_are_private(kernel: Operation, length: int) -> bool:
    """Whether no block would access global memory that another block of its cluster writes."""
    written, accesses = written_roots(kernel), defaultdict(list)
    for op in ops_of(kernel):
        if isinstance(op, tile.WindowOp | tile.IndexedOp):
            for root in roots(op.view) & written:
                accesses[root].append(op)
    for ops in accesses.values():
        if all(commute(op, ops[0]) for op in ops):
            continue
        if not any(is_long(op, length) for op in ops):  # Only the first block will write these.
            if all(isinstance(op, tile.StoreOp | tile.ScatterOp) for op in ops):
                continue
            return False
        windows = {
            (op.view, tuple(op.at), op.axes, tile.shape_of(op.tile.type))
            if isinstance(op, tile.WindowOp)
            else op
            for op in ops
        }
        if len(windows) > 1 or not all(_stays_with_its_block(op, kernel, length) for op in ops):
            return False
    return True


def long_axis(kernel: Operation) -> int | None:
    """The extent of the axis along which a cluster can divide this kernel's tiles, if there is one."""
    ops = list(kernel.regions[0].walk())
    shapes = {tile.shape_of(x.type) for op in ops for x in op.results if is_tile(x)}
    length = max(max(shapes, key=lambda shape: (prod(shape), shape), default=(1,)))
    if length == 1 or any(shape.count(length) > 1 for shape in shapes):
        return None
    if any(isinstance(op, tile.MatmulOp | tile.AllocOp | tile.AtomicCasOp) for op in ops) or ordering_ops(
        kernel
    ):
        return None
    divisible = all(_keeps_the_axis(op, length) for op in ops if is_long(op, length))
    return length if divisible and _writes_are_private(kernel, length) else None
