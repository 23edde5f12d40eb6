"""Insert the barriers and fences that order accesses by the threads of one role to the same memory.

The pass runs after allocation and compares addresses, because two buffers that share memory conflict like
one. It walks each role, keeps the set of accesses since the last `warp.sync`, and inserts a new barrier
before any access that conflicts with one of them. A write that the tensor cores then read also gets a proxy
fence.

The pass protects the compiler's own buffers and, in a kernel that came from a grid, global memory. All other
memory is the author's to synchronise, and the interpreter only checks it.

A release conflicts with every earlier access to global memory, and an acquire with every later one. Only a
few threads run an atomic, and the resulting barriers extend its ordering to their whole block.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import async_copy, host, mma, tile, warp
from ...dialects.builder import Builder, integer_of
from ...dialects.definition import number_or
from ...dialects.internals import ops_in
from ...dialects.schedule import LaunchSchedule, LoopSchedule
from ..analysis.alignment import alignment_of
from ..analysis.coordinates import residues
from ..analysis.effects import is_pure
from ..analysis.flow import LOOPS, ancestors, is_inside, is_own_loop, is_tile, ops_of, result_of
from ..analysis.memory import GLOBAL_WRITES, buffer_of, overlap, roots
from ..analysis.ordering import commute, may_precede, ordering_ops
from ..rewriting import LaunchPass, all_of
from ..windows.polynomials import Polynomials

_SHARED_WRITES = (tile.WriteOp, tile.CopyToSharedOp, async_copy.CpAsyncOp, tile.CountOp)


class MemoryAccess(NamedTuple):
    op: Operation
    place: range | frozenset[SSAValue]
    """The byte range in shared memory, or the arrays in global memory that the access may touch."""
    writes: bool


class Pending(NamedTuple):
    unsynced: frozenset[MemoryAccess] = frozenset()
    unfenced: frozenset[MemoryAccess] = frozenset()
    """The writes to shared memory that the asynchronous proxy may not see yet."""

    def __or__(self, other: "Pending") -> "Pending":
        return Pending(self.unsynced | other.unsynced, self.unfenced | other.unfenced)


def _overlap(a: MemoryAccess, b: MemoryAccess) -> bool:
    if isinstance(a.place, range) and isinstance(b.place, range):
        return overlap(a.place, b.place)
    return isinstance(a.place, frozenset) and not a.place.isdisjoint(
        b.place if isinstance(b.place, frozenset) else ()
    )


def _varies(value: SSAValue, op: Operation) -> bool:
    """Whether a value may differ between two runs of `op` in one work tile."""
    return any(is_inside(value, loop) for loop in filter(is_own_loop, ancestors(op, warp.launch_of(op))))


def _whole_tiles_apart(a: tile.WindowOp, b: tile.WindowOp, repeated: bool) -> bool:
    """Whether two windows of one shape and layout start a whole number of tiles from each other."""
    repeated |= a.parent is not b.parent
    if a.view is b.view and (starts := residues(a)) == residues(b):
        unknowns = [a.view, *(start.base for start in starts if start.base)]
        if not (repeated and any(_varies(x, a) for x in unknowns)):
            return True
    # Pointer code makes a new view of a run of elements for each access.
    views = [
        op for x in (a, b) if (op := result_of(x.view, tile.ViewOp)) and len(x.at) == len(x.extents) == 1
    ]
    if len(views) < 2 or views[0].base is not views[1].base or _varies(views[0].base, a):
        return False
    polynomials = Polynomials()
    x, y = (polynomials.scalar(view.offset) + polynomials.scalar(op.at[0]) for view, op in zip(views, (a, b)))
    rest = [atom for atoms, factor in x.terms.items() if factor % a.extents[0] for atom in atoms]
    return (
        alignment_of(a.view).unit == alignment_of(b.view).unit == 0
        and all(factor % a.extents[0] == 0 for factor in (x - y).terms.values())
        and not (repeated and any(_varies(polynomials.values[atom], a) for atom in rest))
    )


def _same_threads(a: Operation, b: Operation, repeated: bool) -> bool:
    """Whether one and the same thread makes both accesses, for each element that they have in common.

    That is so for windows of one layout which lie a whole number of tiles apart. Only the first replica of an
    element stores it, while all of them load it.
    """
    if all(isinstance(op, tile.StoreOp | tile.ScatterOp) and not is_tile(op.value) for op in (a, b)):
        return True
    if not (isinstance(a, tile.LoadOp | tile.StoreOp) and isinstance(b, tile.LoadOp | tile.StoreOp)):
        return False
    if (a.axes, a.tile.type) != (b.axes, b.tile.type) or not is_tile(a.tile):
        return False
    if not _whole_tiles_apart(a, b, repeated):
        return False
    layout = tile.layout_of(a.tile)
    both_store = isinstance(a, tile.StoreOp) and isinstance(b, tile.StoreOp)
    return both_store or all(digit.axis is not None for digit in (*layout.lane, *layout.warp))


def _write_apart(a: Operation, b: Operation) -> bool:
    """Whether two ops write separate, constant windows of one buffer."""
    if not (isinstance(a, tile.WriteOp) and isinstance(b, tile.WriteOp) and a.shared is b.shared):
        return False
    windows = (zip(map(integer_of, op.at), op.extents(op.value.type)) for op in (a, b))
    return any(
        x is not None and y is not None and (x + n <= y or y + m <= x) for (x, n), (y, m) in zip(*windows)
    )


def _conflict(earlier: MemoryAccess, later: MemoryAccess, repeated: bool) -> bool:
    """Whether two accesses need a barrier between them.

    `repeated` says that they may be in different iterations, where equal coordinates can be different
    addresses.
    """
    acquires = isinstance(earlier.op, tile.AtomicAccess) and earlier.op.acquires
    releases = isinstance(later.op, tile.AtomicAccess) and later.op.releases
    if isinstance(earlier.place, range) or isinstance(later.place, range):
        meet = _overlap(earlier, later) and not _write_apart(earlier.op, later.op)
        return (earlier.writes or later.writes) and meet
    if acquires or releases:
        return True
    if not ((earlier.writes or later.writes) and _overlap(earlier, later)):
        return False
    return not (commute(earlier.op, later.op) or _same_threads(earlier.op, later.op, repeated))


def _order_tma(op: tile.AtomicAccess) -> None:
    """Extend an acquire or a release to its role's TMA copies, which go through the asynchronous proxy."""
    role = warp.role_of(op)
    copies, alone = all_of(async_copy.BoxOp, role), isinstance(role, warp.RoleOp) and role.single
    if op.releases and any(isinstance(x, async_copy.StoreOp) and may_precede(x, op) for x in copies):
        before = Builder.before(op)
        before.insert(async_copy.WaitOp("stores", 0, complete=True))
        before.insert(async_copy.FenceOp(global_memory=True))
        before.insert(warp.SyncOp())
    if op.acquires and any(may_precede(op, x) for x in copies):
        after = Builder.after(op)
        if not (alone or isinstance(op, tile.WaitOp)):
            after.insert(warp.SyncOp())
        after.insert(async_copy.FenceOp(global_memory=True))


class _Fences:
    """Finds a launch's barriers. `before` maps each op that needs one to whether it needs a fence too."""

    def __init__(self, launch: host.LaunchOp) -> None:
        self.protects_global = LaunchSchedule.managed.is_set(launch)
        self.order = {op: position for position, op in enumerate(ops_of(launch))}
        self.accesses = cache(self._accesses)
        self.operands = [access for op in all_of(mma.WgmmaOp, launch) for access in self.accesses(op)]
        self.before: dict[Operation, bool] = {}

    def _accesses(self, op: Operation) -> list[MemoryAccess]:
        found: list[MemoryAccess] = []
        if isinstance(op, tile.SharedAccessOp | tile.CopyOp | mma.WgmmaOp | tile.TakeOp | tile.CountOp):
            for buffer in (buffer_of(x) for x in op.operands if not is_tile(x)):
                if buffer and buffer.managed:
                    start = number_or(buffer.offset, 0)
                    writes = isinstance(op, _SHARED_WRITES)
                    found.append(MemoryAccess(op, range(start, start + buffer.bytes), writes))
        if self.protects_global and isinstance(op, tile.WindowOp | tile.IndexedOp):
            found.append(MemoryAccess(op, roots(op.view), isinstance(op, GLOBAL_WRITES)))
        return found

    def protect(self, op: Operation, accesses: list[MemoryAccess], pending: Pending) -> Pending:
        """Record any barrier and fence that these accesses need before `op`. Return what stays pending."""
        matmuls = [access for access in accesses if isinstance(access.op, mma.WgmmaOp)]
        fence = any(_overlap(write, read) for write in pending.unfenced for read in matmuls)
        race = any(
            _conflict(earlier, later, self.order[earlier.op] >= self.order[later.op])
            for earlier in pending.unsynced
            for later in accesses
        )
        if fence or race:
            self.before[op] = fence or self.before.get(op, False)
        if op not in self.before:
            return pending
        return Pending(frozenset(), frozenset() if self.before[op] else pending.unfenced)

    def block(self, block: Block, pending: Pending) -> Pending:
        for op in ops_in(block):
            if is_pure(op):
                continue
            if isinstance(op, warp.SyncOp) and op.scope.data == "role":
                pending = pending._replace(unsynced=frozenset())
            elif isinstance(op, tile.WaitOp):  # This op ends with a barrier of its own.
                pending = self.protect(op, self.accesses(op), pending)._replace(unsynced=frozenset())
            elif isinstance(op, mma.WaitOp):  # An MMA goes on reading its operands until here.
                pending |= Pending(
                    frozenset(x for x in self.operands if warp.role_of(x.op) is warp.role_of(op))
                )
            elif isinstance(op, warp.PingPongWaitOp | mma.FenceOp):
                pending = self.protect(op, self._issued_from(op), pending)
            elif isinstance(op, LOOPS):
                pending = self.loop(op, pending)
            elif isinstance(op, scf.IfOp):
                sides = [
                    self.block(region.block, pending) if region.blocks else pending for region in op.regions
                ]
                pending = sides[0] | sides[1]
            elif isinstance(op, warp.RoleOp):
                if not op.single:
                    self.block(op.body.block, Pending())
            elif accesses := self.accesses(op):
                written = frozenset(x for x in accesses if x.writes and isinstance(x.place, range))
                pending = self.protect(op, accesses, pending) | Pending(frozenset(accesses), written)
        return pending

    def _issued_from(self, start: Operation) -> list[MemoryAccess]:
        """The accesses of the next MMAs. Their barrier must precede `start`: in a turn it would hang."""
        last = warp.PingPongArriveOp if isinstance(start, warp.PingPongWaitOp) else mma.CommitOp
        accesses: list[MemoryAccess] = []
        op = start.next_op
        while op is not None and not isinstance(op, last):
            accesses += self.accesses(op) if isinstance(op, mma.WgmmaOp) else []
            op = op.next_op
        return accesses

    def loop(self, loop: Operation, pending: Pending) -> Pending:
        # A conflict with an access before the loop needs one barrier there, not one in every iteration.
        pending = self.protect(
            loop, [access for op in ops_of(loop) if not is_pure(op) for access in self.accesses(op)], pending
        )
        while True:
            after = seen = pending
            for region in loop.regions:
                after = self.block(region.block, after)
                seen |= after
            if LoopSchedule.work_tiles.is_set(loop):
                after = after._replace(
                    unsynced=frozenset(x for x in after.unsynced if isinstance(x.place, range))
                )
            if pending | after == pending:
                return seen if not LoopSchedule.work_tiles.is_set(loop) else pending
            pending |= after


@dataclass(frozen=True)
class InsertFences(LaunchPass):
    """Add the barriers and proxy fences that the compiler's own memory accesses need."""

    name = "async-insert-fences"

    def rewrite(self, launch: host.LaunchOp) -> None:
        for op in ordering_ops(launch) if LaunchSchedule.managed.is_set(launch) else ():
            _order_tma(op)
        fences = _Fences(launch)
        fences.block(launch.body.block, Pending())
        for op, proxy in fences.before.items():
            builder = Builder.before(op)
            if proxy:
                builder.insert(async_copy.FenceOp())
            builder.insert(warp.SyncOp())
        for op in ops_of(launch):
            if isinstance(op, tile.AllocOp):
                op.managed = None
            LoopSchedule.work_tiles.pop(op)
        LaunchSchedule.managed.pop(launch)
