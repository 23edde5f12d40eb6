"""Decide which copies to shared memory can run ahead in a kernel that writes their array or orders memory.

A copy must start after every acquire that precedes it, and must complete before every release or write that
follows it. The producer role cannot see the consumer's atomics, but it can repeat a wait on a counter that
only grows. With `mma.sync` there is only one role, and its copies run ahead only within their own loop.

In an `ordered` launch the producer may also read scalars that other work tiles write, such as a cache's
length. The consumer then signals only once the producer has finished the work tile (`async-claim-points`).
"""

from xdsl.ir import Operation

from ...dialects import host, tile
from ...dialects.levels import architecture_of
from ...dialects.schedule import LaunchSchedule
from ..analysis.alignment import never_negative
from ..analysis.flow import control_dependences, definer, dependencies, is_inside, is_own_loop
from ..analysis.memory import (
    accessed_view,
    accesses_of,
    may_alias,
    roots,
    written_roots,
    written_views,
)
from ..analysis.ordering import comes_before, may_precede, ordering_ops
from ..rewriting import all_of


def _needs_no_acquire(op: Operation, top: Operation) -> bool:
    """Whether `op` copies an array that neither the kernel nor anything that it synchronises with writes.

    Only the kernel's own blocks can signal a counter that the host plan has allocated.
    """
    if not isinstance(op, tile.CopyToSharedOp):
        return False
    needed = dependencies([*op.operands, *control_dependences(op, top)], lambda x: not is_inside(x, top))
    views = [op.view, *(view for x in needed if (view := accessed_view(definer(x))))]
    if any(roots(view) & written_roots(top) for view in views):
        return False
    watched = (root for x in ordering_ops(top) if x.acquires for root in roots(x.view))
    return all(isinstance(root.owner, host.AllocOp) for root in watched)


def waits_before(op: Operation, top: Operation) -> list[tile.WaitOp]:
    """The waits that the role of `op` must repeat."""
    waits = [wait for wait in all_of(tile.WaitOp, top) if may_precede(wait, op)]
    return [] if waits and _needs_no_acquire(op, top) else waits


def _writers(op: tile.WindowOp | tile.IndexedOp, launch: host.LaunchOp) -> list[Operation]:
    return [x for x, view in written_views(launch).items() if may_alias(view, op.view)]


def is_settled(load: Operation, launch: host.LaunchOp) -> bool:
    """Whether a load's work tile cannot write its array, and signals nothing until it has made its copies."""
    if not (LaunchSchedule.ordered.is_set(launch) and isinstance(load, tile.LoadOp | tile.GatherOp)):
        return False
    if "tcgen05" in architecture_of(launch).features:  # The signal would not follow the MMA role's load.
        return False
    if any(may_precede(x, load) or may_precede(load, x) for x in _writers(load, launch)):
        return False
    awaited = [*all_of(tile.CopyToSharedOp, launch), *all_of(tile.WaitOp, launch)]
    return not any(may_precede(op, x) for op in ordering_ops(launch) if op.releases for x in awaited)


def _can_repeat(op: Operation, copy: tile.CopyToSharedOp, launch: host.LaunchOp) -> bool:
    """Whether the producer role can repeat the acquire `op`.

    The copies in one block of ops start together, at the first of them, so the wait must not lie between two.
    """
    if not isinstance(op, tile.WaitOp):
        return False
    neighbours = (x for x in all_of(tile.CopyToSharedOp, launch) if x.parent is copy.parent)
    if comes_before(op, copy) and any(comes_before(x, op) for x in neighbours):
        return False
    return all(
        isinstance(x, tile.AtomicOp) and x.function.data == "add" and never_negative(x.value)
        for x in _writers(op, launch)
    )


def _may_overtake(op: Operation, copy: tile.CopyToSharedOp) -> bool:
    """Whether an op can run after a copy has started, but before the copy is known to be complete."""
    home = copy.parent_op()
    if home and is_own_loop(home) and home.is_ancestor(op):
        return True
    return comes_before(copy, op) and any(comes_before(op, x) for x in accesses_of(copy.shared))


def ordering_obstacle(copy: tile.CopyToSharedOp, launch: host.LaunchOp) -> str | None:
    """The reason why memory ordering keeps a copy from running ahead, or None if it does not."""
    ordering, writers = ordering_ops(launch), _writers(copy, launch)
    acquires = [op for op in ordering if op.acquires and may_precede(op, copy)]
    if writers and (not acquires or any(may_precede(op, copy) or _may_overtake(op, copy) for op in writers)):
        return "the kernel also writes that array"
    if any(op.releases and _may_overtake(op, copy) for op in ordering):
        return "an atomic or a signal must follow it"
    if architecture_of(launch).multiplies_by_warp:
        guarded = any(_may_overtake(op, copy) for op in acquires)
    else:
        guarded = not all(_can_repeat(op, copy, launch) for op in acquires)
    return "it must follow an atomic, or a wait that the producer cannot repeat" if guarded else None
