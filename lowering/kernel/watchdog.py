"""The timeout on a wait for another block, after which the kernel stops with an error instead of hanging."""

from collections.abc import Callable

from xdsl.ir import Operation

from ...dialects import warp
from ..printer import WATCHDOG_CYCLES
from .walk import KernelWalk

# The longer timeout that applies when the user has not asked for a watchdog.
_DEFAULT_TIMEOUT_CYCLES = 5 * WATCHDOG_CYCLES


def lower_watchdog(walk: KernelWalk, op: warp.WatchdogOp) -> None:
    walk.oversubscribed = walk.predicate(op.armed)


def deadline_for(walk: KernelWalk, op: Operation) -> Callable[[], None]:
    """Start timing a wait. The returned function checks the deadline; call it once in each iteration."""
    emit, armed = walk.emit, 1 if walk.watchdog else walk.oversubscribed
    if armed == 0:
        return lambda: None
    text = (
        "the watchdog stopped a wait for another block; interpret the kernel to see why"
        if walk.watchdog
        else "a wait for another block did not end, and this grid has more work tiles than are sure to run "
        "at once; wait only for earlier work tiles, or use a grid that fits the GPU"
    )
    cycles = WATCHDOG_CYCLES if walk.watchdog else _DEFAULT_TIMEOUT_CYCLES
    deadline = emit("add.s64", emit("mov.u64", "%clock64"), cycles)

    def stop() -> None:
        walk.report(op, text, 1)
        emit.do("fence.sc.sys")
        # It traps even with `trap=False`, because warps that left the loop one by one would miss barriers.
        emit.do("trap")

    def check() -> None:
        emit.branch(emit.both(armed, emit("setp.gt.u64", emit("mov.u64", "%clock64"), deadline)), stop)

    return check
