"""Finds the arguments that a program may write, by tracing each store's address back to its origin.

The analysis runs on the `tile` level or on `ptx`, since every program has that level, wherever it started.
"""

from collections.abc import Callable, Iterable, Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, OpResult, Region, SSAValue

from ..dialects.ptx import InstructionOp, KernelOp, LaunchOp
from ..dialects.tile import is_scalar
from ..lowering.kernel.failures import writes_global_memory
from ..passes.analysis.flow import ops_of
from ..passes.analysis.memory import GLOBAL_WRITES

_LOADS = ("ld.", "atom.")


def written_arguments(entry: FuncOp) -> set[int]:
    ops = ops_of(entry)
    launches = [op for op in ops if isinstance(op, LaunchOp)]
    stored = {kernel: _written_parameters(kernel) for kernel in {launch.kernel for launch in launches}}
    targets = [x for op in launches for i, x in enumerate(op.arguments) if i in stored[op.kernel]]
    targets += [op.view for op in ops if isinstance(op, GLOBAL_WRITES)]
    origins = _origins(targets, lambda value: not is_scalar(value.type))
    return {argument.index for argument in entry.args if argument in origins}


def _written_parameters(kernel: KernelOp) -> set[int]:
    instructions = [op for op in ops_of(kernel) if isinstance(op, InstructionOp)]
    stores = [op for op in instructions if writes_global_memory(op.opcode)]
    origins = _origins([op.operands[0] for op in stores], lambda value: value.type != i1)
    reads = {op.parameter for op in instructions if op.results and op.results[0] in origins}
    return {number for own in kernel.declared_parameters if own.start in reads for number in own}


def _origins(values: Iterable[SSAValue], may_be_address: Callable[[SSAValue], bool]) -> set[SSAValue]:
    """Return the backward slice of the values, following only those that may be addresses."""
    found: set[SSAValue] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in found and may_be_address(value):
            found.add(value)
            pending += _inputs(value)
    return found


def _inputs(value: SSAValue) -> Sequence[SSAValue]:
    if isinstance(value, BlockArgument):
        return _block_inputs(value)
    assert isinstance(value, OpResult)
    match op := value.op:
        case scf.IfOp():
            return [_yielded(region)[value.index] for region in op.regions]
        case scf.ForOp():
            return [op.body.block.args[value.index + 1]]
        case scf.WhileOp():
            return [op.after_region.block.args[value.index]]
        case InstructionOp() if op.opcode.startswith(_LOADS) and ".param." not in op.opcode:
            return []  # A loaded value is data, and is not derived from its address.
    return op.operands


def _block_inputs(value: BlockArgument) -> Sequence[SSAValue]:
    index = value.index
    match op := value.block.parent_op():
        case scf.ForOp():
            return [op.iter_args[index - 1], _yielded(op.body)[index - 1]] if index else [op.lb]
        case scf.WhileOp() if value.block is op.before_region.block:
            return [op.arguments[index], _yielded(op.after_region)[index]]
        case scf.WhileOp():
            return [_yielded(op.before_region)[index + 1]]
    return []


def _yielded(region: Region) -> Sequence[SSAValue]:
    terminator = region.block.last_op
    assert isinstance(terminator, Operation)
    return terminator.operands
