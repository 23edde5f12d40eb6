"""What a kernel does after a failed check, once `KernelWalk.report` has stored its code in the error word.

By default the thread traps, which ends the launch and the CUDA context. A `call` to `__assertfail` would
print a message too, but makes ptxas serialise every wgmma of the kernel.

With `trap=False`, the thread cannot simply exit, since other warps and its cluster wait for it. So the kernel
runs to its end, and a flag in shared memory turns off the block's writes to global memory.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from ...dialects import host, tile, warp
from ...dialects.ptx import InstructionOp
from ...dialects.ptx.instruction_op import Source
from ...dialects.ptx.instructions import forms
from ...hardware.architectures import LANES
from .access import shared_address
from .threads import ALL_LANES
from .walk import KernelWalk

FLAG_BYTES = 4

CHECKED = (tile.AssertOp, tile.IndexedOp, tile.DecompressOp)
"""The ops that can fail a check. They put their source location into the kernel's error messages."""

writes_global_memory = re.compile(r"(st|red|atom)\.(.*\.)?global|cp\..*\.global\.shared").match
"""Whether an opcode writes global memory. If so, its first operand is the address or the tensor map."""


def _instruction(
    opcode: str, *sources: Source, guard: SSAValue | None = None, at: Operation
) -> InstructionOp:
    return InstructionOp.of(forms(opcode)[0], sources, guard, location=at.location)


def _guard_of(op: InstructionOp) -> SSAValue | None:
    guard = op.parts()[2]
    assert not isinstance(guard, int | str)
    return guard


def trap_after_reports(walk: KernelWalk) -> None:
    """Add a fence and a trap after each report, behind a branch. The fence lets the host see the code."""
    for store in [use.operation for use in walk.error_word.uses]:
        if not isinstance(store, InstructionOp):
            continue
        steps: list[Operation] = [
            _instruction(store.opcode, *store.parts()[1], at=store),
            _instruction("fence.sc.sys", at=store),
            _instruction("trap", at=store),
        ]
        if failed := _guard_of(store):
            steps = [scf.IfOp(failed, [], Region(Block([*steps, scf.YieldOp()])))]
            steps[0].location = store.location
        Rewriter.replace_op(store, steps)


def can_fail(launch: host.LaunchOp) -> bool:
    return any(isinstance(op, CHECKED) for op in launch.walk())


class WriteSuppression:
    """Wraps a walk's rules, so that the block writes nothing once a check has set the flag at `offset`."""

    def __init__(self, walk: KernelWalk, launch: host.LaunchOp, offset: int) -> None:
        self.flag = shared_address(walk.shared + offset)
        self.may_wait = any(isinstance(op, tile.WaitOp | scf.WhileOp) for op in launch.walk())
        self.in_turn = False
        walk.rules = {kind: partial(self._lower, rule) for kind, rule in walk.rules.items()}
        walk.emit.do("st.shared.b32", *self.flag, 0, guard=walk.threads.first())
        self._synchronise(walk)

    def _lower(self, rule: Callable[[KernelWalk, Any], None], walk: KernelWalk, op: Operation) -> None:
        if isinstance(op, warp.PingPongWaitOp | warp.PingPongArriveOp | warp.RoleOp):
            self.in_turn = isinstance(op, warp.PingPongWaitOp)
        if isinstance(op, scf.ForOp | scf.WhileOp | scf.IfOp | warp.RoleOp):
            return rule(walk, op)
        emit = walk.emit
        # This is dead code unless the op writes.
        no_failure = emit("setp.eq.s32", emit("ld.shared.b32", *self.flag), 0)
        start = emit.block.last_op
        assert start is not None
        rule(walk, op)
        writes = [x for x in _instructions_after(start) if writes_global_memory(x.opcode)]
        reports = [x for x in writes if x.operands[0] is walk.error_word]
        for write in reports if self._releases_others(op) else writes:
            _restrict(write, no_failure)
        for report in reports:
            code = report.parts()[1][-1]
            raise_flag = _instruction("st.shared.b32", *self.flag, code, guard=_guard_of(report), at=report)
            Rewriter.insert_op(raise_flag, InsertPoint.after(report))
        if reports and (barrier := self._synchronise(walk)):
            # The first barrier lets every warp finish its earlier writes. The second makes the flag visible.
            Rewriter.insert_op(barrier.clone(), InsertPoint.after(start))

    def _releases_others(self, op: Operation) -> bool:
        """Whether the op may be a signal, a ticket or a lock, without which other blocks would hang."""
        return (
            self.may_wait and isinstance(op, tile.AtomicAccess) and not tile.dtype_of(op.view.type).is_float
        )

    def _synchronise(self, walk: KernelWalk) -> Operation | None:
        """Emit a barrier for the role, or only for the warp during a ping-pong turn, when the role cannot
        sync.
        """
        if walk.threads.count == 1:
            return None
        if self.in_turn or walk.threads.count == LANES:
            walk.emit.do("bar.warp.sync", ALL_LANES)
        else:
            walk.emit.do("bar.sync", walk.threads.barrier, walk.threads.count)
        return walk.emit.block.last_op


def _instructions_after(op: Operation) -> Iterator[InstructionOp]:
    while later := op.next_op:
        yield from (x for x in later.walk() if isinstance(x, InstructionOp))
        op = later


def _restrict(op: InstructionOp, condition: SSAValue) -> None:
    """Add a condition to an instruction's guard. It changes in place, because the walk holds its results."""
    instruction, sources, _, into = op.parts()
    if guard := _guard_of(op):
        Rewriter.insert_op(both := _instruction("and.pred", guard, condition, at=op), InsertPoint.before(op))
        condition = both.results[0]
    guarded = InstructionOp.of(instruction, sources, condition, into or [0] * len(op.results))
    op.operands, op.properties = guarded.operands, guarded.properties
    guarded.erase()
