"""What a kernel that does not trap does after a failed check, once its code is in the error word.

The thread cannot simply exit, since other warps and its cluster wait for it. So the kernel runs to its end,
and a flag in shared memory turns off the block's writes to global memory.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from xdsl.dialects import scf
from xdsl.ir import Operation

from ...dialects import host, tile, warp
from ...dialects.ptx.instructions import forms
from ...hardware.architectures import LANES
from ..statements import Register, Statement, within
from .access import shared_address
from .threads import ALL_LANES
from .walk import KernelWalk

FLAG_BYTES = 4

CHECKED = (tile.AssertOp, tile.IndexedOp, tile.DecompressOp)
"""The ops that can fail a check. They put their source location into the kernel's error messages."""

writes_global_memory = re.compile(r"(st|red|atom)\.(.*\.)?global|cp\..*\.global\.shared").match
"""Whether an opcode writes global memory. If so, its first operand is the address or the tensor map."""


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
        start = len(emit.statements)
        rule(walk, op)
        own = emit.statements[start:]
        reports = [x for x in within(own) if _writes(x) and x.sources[0] is walk.error_word]
        emit.statements[start:] = self._guarded(own, no_failure, reports, self._releases_others(op))
        if reports and self._synchronise(walk):
            # The first barrier lets every warp finish its earlier writes. The second makes the flag visible.
            emit.statements.insert(start, emit.statements[-1])

    def _guarded(
        self, statements: Sequence[Statement], condition: Register, reports: list[Statement], releases: bool
    ) -> Iterator[Statement]:
        """Add a condition to the guards of the writes, and set the flag after each report."""
        for statement in statements:
            for body in statement.bodies:
                body.statements = list(self._guarded(body.statements, condition, reports, releases))
            guard, location = condition, statement.location
            if statement in reports or (_writes(statement) and not releases):
                if statement.guard:
                    guard = Register(1)
                    yield Statement(forms("and.pred")[0], [guard], [statement.guard, condition], location)
                statement.guard, statement.into = guard, statement.into or [0] * len(statement.results)
            yield statement
            if statement in reports:
                yield Statement(
                    forms("st.shared.b32")[0], (), [*self.flag, statement.sources[-1]], location, guard
                )

    def _releases_others(self, op: Operation) -> bool:
        """Whether the op may be a signal, a ticket or a lock, without which other blocks would hang."""
        return (
            self.may_wait and isinstance(op, tile.AtomicAccess) and not tile.dtype_of(op.view.type).is_float
        )

    def _synchronise(self, walk: KernelWalk) -> bool:
        """Emit a barrier, unless the role is one thread. In a ping-pong turn, only a warp can synchronise."""
        if walk.threads.count == 1:
            return False
        if self.in_turn or walk.threads.count == LANES:
            walk.emit.do("bar.warp.sync", ALL_LANES)
        else:
            walk.emit.do("bar.sync", walk.threads.barrier, walk.threads.count)
        return True


def _writes(statement: Statement) -> bool:
    return writes_global_memory(statement.form.opcode) is not None
