"""Calls, loops, branches and assertions."""

from typing import Any

import numpy as np
from xdsl.dialects import cf, func, scf
from xdsl.ir import Region
from xdsl.traits import SymbolTable

from ...dialects.location import refuse
from .machine import Machine, failure, means


@means("func.call")
def _call(machine: Machine, op: func.CallOp, *arguments: Any) -> list[Any]:
    callee = SymbolTable.lookup_symbol(op, op.callee)
    if not isinstance(callee, func.FuncOp) or callee.is_declaration:
        raise refuse(op, f"func.call: {op.callee} has no body; define it in the same module")
    return machine.run(callee.body.block, arguments)


@means("scf.for")
def _for(machine: Machine, op: scf.ForOp, lower: Any, upper: Any, step: Any, *initial: Any) -> list[Any]:
    if step <= 0:
        raise failure(op, f"scf.for has the step {step}, but a step must be positive")
    carried = list(initial)
    for index in range(int(lower), int(upper), int(step)):
        carried = machine.run(op.body.block, [np.asarray(index, lower.dtype), *carried])
    return carried


@means("scf.while")
def _while(machine: Machine, op: scf.WhileOp, *initial: Any) -> list[Any]:
    going, *carried = machine.run(op.before_region.block, initial)
    while going:
        going, *carried = machine.run(op.before_region.block, machine.run(op.after_region.block, carried))
    return carried


@means("scf.if")
def _if(machine: Machine, op: scf.IfOp, condition: Any) -> list[Any]:
    if condition.ndim == 0:
        return _run_region(machine, op.true_region if condition else op.false_region)
    # The iterations of a linalg op may diverge, so run both branches, each masked to the iterations that take
    # it.
    outer = machine.active
    machine.active = outer & condition
    taken = _run_region(machine, op.true_region)
    machine.active = outer & ~condition
    not_taken = _run_region(machine, op.false_region)
    machine.active = outer
    return [np.where(condition, a, b) for a, b in zip(taken, not_taken)]


@means("scf.execute_region")
def _execute_region(machine: Machine, op: scf.ExecuteRegionOp) -> list[Any]:
    return _run_region(machine, op.region)


def _run_region(machine: Machine, region: Region) -> list[Any]:
    return machine.run(region.block) if region.blocks else []


@means("cf.assert")
def _assert(machine: Machine, op: cf.AssertOp, condition: Any) -> list[Any]:
    if np.any(machine.active & ~condition):
        raise failure(op, f"assertion failed: {op.msg.data}")
    return []
