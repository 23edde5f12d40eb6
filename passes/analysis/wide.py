"""Which 64-bit integers may really need more than 32 bits."""

from xdsl.dialects import func, scf
from xdsl.ir import Block, SSAValue

from ...dialects import tile
from ...dialects.builder import integer_of
from ...hardware.architectures import MAX_EXTENT


def may_be_wide(value: SSAValue) -> bool:
    """Whether an integer is computed from a 64-bit argument, a 64-bit element or a large constant.

    The compiler takes any other coordinate to fit 32 bits, as extents do. A counter depends on its start.
    """
    seen, pending = set[SSAValue](), [value]
    while pending:
        if (x := pending.pop()) in seen or tile.dtype_of(x.type).bytes <= 4:
            continue
        seen.add(x)
        op = x.owner.parent_op() if isinstance(x.owner, Block) else x.owner
        if (
            isinstance(op, func.FuncOp | tile.WindowOp | tile.IndexedOp)
            or abs(integer_of(x) or 0) > MAX_EXTENT
        ):
            return True
        if isinstance(op, scf.ForOp) and isinstance(x.owner, Block) and x is x.owner.args[0]:
            pending.append(op.lb)
        elif op and tile.is_arithmetic(op):
            pending += op.operands
    return False
