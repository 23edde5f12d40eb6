"""Where a window starts relative to the grid of whole tiles. Arithmetic is assumed not to overflow."""

from typing import NamedTuple

from xdsl.dialects import func, scf
from xdsl.ir import Block, SSAValue

from ...dialects import tile, warp
from ...dialects.builder import integer_of
from ...hardware.architectures import VECTOR_BYTES
from .alignment import access_bytes, alignment_of, divisor
from .flow import dependencies, is_inside

_DEPTH = 8  # How far definitions are followed, since shared ones make the walk exponential.


class Residue(NamedTuple):
    """A coordinate modulo a tile's extent, as a value that is known only at run time plus a constant."""

    base: SSAValue | None = None
    offset: int = 0


def residue(value: SSAValue, extent: int, depth: int = _DEPTH) -> Residue:
    if (known := integer_of(value)) is not None:
        return Residue(None, known % extent)
    if divisor(value) % extent == 0:
        return Residue()
    if not depth:
        return Residue(value)
    if isinstance(op := value.owner, Block):
        counts = isinstance(loop := op.parent_op(), scf.ForOp) and value is op.args[0]
        if counts and isinstance(loop, scf.ForOp) and residue(loop.step, extent, depth - 1) == Residue():
            return residue(loop.lb, extent, depth - 1)
        return Residue(value)
    if (function := tile.function_of(op)) in ("add", "mul"):
        a, b = (residue(x, extent, depth - 1) for x in op.operands)
        if function == "mul" and Residue() in (a, b):
            return Residue()
        if function == "add" and None in (a.base, b.base):
            return Residue(a.base or b.base, (a.offset + b.offset) % extent)
    return Residue(value)


def residues(op: tile.WindowOp) -> list[Residue]:
    """For each axis of the view, where the window starts within a tile."""
    extents = dict(zip(op.axes.data, op.extents))
    return [residue(x, extents.get(axis, 1)) for axis, x in enumerate(op.at)]


def lacks_a_hint(op: tile.WindowOp) -> bool:
    """Whether an aligned array's access is narrow because its start depends on an argument or on memory."""
    (axis, size), view, inputs = access_bytes(op), op.view, list[SSAValue]()
    if (
        axis is None
        or size == VECTOR_BYTES
        or op.extents[axis] * tile.dtype_of(view.type).bytes % VECTOR_BYTES
    ):
        return False
    while is_inside(view, warp.launch_of(op)) and isinstance(view.owner, tile.ViewOp | tile.AssumeOp):
        view, *numbers = view.owner.operands
        inputs += numbers if alignment_of(op.view).align < VECTOR_BYTES else []

    def is_opaque(value: SSAValue) -> bool:
        is_argument = isinstance(value.owner, Block) and isinstance(value.owner.parent_op(), func.FuncOp)
        return tile.is_scalar(value.type) and (
            is_argument or isinstance(value.owner, tile.LoadOp | tile.GatherOp)
        )

    needed = dependencies([op.at[op.axes.data[axis]], *inputs], lambda x: is_opaque(x) or divisor(x) > 1)
    return alignment_of(view).align == VECTOR_BYTES and any(map(is_opaque, needed))
