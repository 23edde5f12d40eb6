"""Loop unswitching: move to the host plan a branch that chooses between matmuls in the same way throughout.

    grid { for k { if c { A } else { B } } }    becomes    if c { grid { for k { A } } } else { likewise B }

A matmul under a branch can be neither pipelined nor fed straight from a copy. This is how one kernel takes
the format of its 8-bit floats as an argument at no cost.
"""

from xdsl.dialects import scf
from xdsl.ir import Operation

from ...dialects import tile
from ...dialects.builder import Builder
from ..analysis.flow import LOOPS, ancestors, is_inside
from ..rewriting import all_of, backward_slice, move, replace, take_arm

_MAX_BRANCHES = 2  # Each doubles the code. Two serve the formats of both operands.


def _condition_ops(branch: scf.IfOp, grid: tile.GridOp) -> list[Operation] | None:
    """The kernel's ops that compute a branch's condition, if the host plan can run them all."""
    ops = backward_slice([branch.cond], lambda op: grid.is_ancestor(op) and tile.is_arithmetic(op))
    inputs = (branch.cond, *(x for op in ops for x in op.operands))
    return ops if all(x.owner in ops or not is_inside(x, grid) for x in inputs) else None


def _is_worth_it(branch: scf.IfOp, grid: tile.GridOp) -> bool:
    multiplies = (any(isinstance(op, tile.MatmulOp) for op in arm.walk()) for arm in branch.regions)
    return any(isinstance(op, LOOPS) for op in ancestors(branch, grid)) and all(multiplies)


def unswitch(grid: tile.GridOp, budget: int = _MAX_BRANCHES) -> None:
    candidates = (op for op in all_of(scf.IfOp, grid) if budget and _is_worth_it(op, grid))
    if (branch := next((op for op in candidates if _condition_ops(op, grid) is not None), None)) is None:
        return
    builder, condition = Builder.before(grid), branch.cond
    move(_condition_ops(branch, grid) or (), builder)
    choice = builder.insert(scf.IfOp(condition, [], [scf.YieldOp()], [scf.YieldOp()]))
    for side, arm in enumerate(choice.regions):
        copy = builder.at_start(arm.block).insert(grid.clone())
        for inner in reversed(all_of(scf.IfOp, copy)):
            if inner.cond is condition:
                take_arm(inner, side)
        unswitch(copy, budget - 1)
    replace(grid)
