"""Order the accesses that the threads of a role make to the same memory.

It runs last, on addresses, because buffers that share memory conflict like one. Going through a role, it
keeps the accesses since the last `warp.sync`, and puts a new one before an access that conflicts with any of
them. A write that the tensor cores then read gets a proxy fence too. It minds the compiler's own buffers and,
in a kernel that came from a grid, global memory; the rest is the author's, and is only checked.
"""

from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import async_copy, host, mma, tile, warp
from ...dialects.builder import Builder
from ...dialects.definition import number_or
from ..analysis.flow import LOOPS, is_tile
from ..analysis.memory import GLOBAL_WRITES, buffer_of, roots
from ..marks import INDEPENDENT, MANAGED
from ..rewriting import LaunchPass, all_of


class Access(NamedTuple):
    op: Operation
    place: range | frozenset[SSAValue]
    """Bytes of shared memory, or the arrays in global memory that it may fall in."""
    writes: bool


class Pending(NamedTuple):
    unsynced: frozenset[Access] = frozenset()
    unfenced: frozenset[Access] = frozenset()
    """The writes to shared memory that the asynchronous proxy may not see yet."""

    def __or__(self, other: "Pending") -> "Pending":
        return Pending(self.unsynced | other.unsynced, self.unfenced | other.unfenced)


def _overlap(a: Access, b: Access) -> bool:
    if isinstance(a.place, range) and isinstance(b.place, range):
        return a.place.start < b.place.stop and b.place.start < a.place.stop
    return isinstance(a.place, frozenset) and not a.place.isdisjoint(
        b.place if isinstance(b.place, frozenset) else ()
    )


def _same_threads(a: Operation, b: Operation) -> bool:
    """Whether two accesses to one window have each element in the same single thread."""
    if not (isinstance(a, tile.LoadOp | tile.StoreOp) and isinstance(b, tile.LoadOp | tile.StoreOp)):
        return False
    if (a.view, tuple(a.at), a.axes, a.tile.type) != (
        b.view,
        tuple(b.at),
        b.axes,
        b.tile.type,
    ) or not is_tile(a.tile):
        return False
    layout = tile.layout_of(a.tile)
    return all(digit.axis is not None for digit in (*layout.lane, *layout.warp))


def _conflict(earlier: Access, later: Access, repeated: bool) -> bool:
    """`repeated` says that a loop may lie between them, so that equal coordinates need not be one place."""
    if not ((earlier.writes or later.writes) and _overlap(earlier, later)):
        return False
    atomic = isinstance(earlier.op, tile.AtomicOp) and isinstance(later.op, tile.AtomicOp)
    return not (atomic or (not repeated and _same_threads(earlier.op, later.op)))


class _Fences:
    """Finds the barriers of one launch: `before[op]` says whether the one before `op` needs a proxy fence."""

    def __init__(self, launch: host.LaunchOp) -> None:
        self.minds_global = MANAGED in launch.attributes
        self.order = {op: position for position, op in enumerate(launch.walk())}
        self.operands = [access for op in all_of(mma.WgmmaOp, launch) for access in self.accesses(op)]
        self.before: dict[Operation, bool] = {}

    def accesses(self, op: Operation) -> list[Access]:
        found: list[Access] = []
        if isinstance(op, tile.SharedAccess | tile.CopyOp | mma.WgmmaOp):
            for buffer in (buffer_of(x) for x in op.operands if not is_tile(x)):
                if buffer and buffer.managed:
                    start = number_or(buffer.offset, 0)
                    writes = isinstance(op, tile.WriteOp | tile.FetchOp | async_copy.FetchOp)
                    found.append(Access(op, range(start, start + buffer.bytes), writes))
        if self.minds_global and isinstance(op, tile.WindowOp | tile.IndexedOp):
            found.append(Access(op, roots(op.view), isinstance(op, GLOBAL_WRITES)))
        return found

    def protect(self, op: Operation, accesses: list[Access], pending: Pending) -> Pending:
        """Put before `op` whatever these accesses need."""
        products = [access for access in accesses if isinstance(access.op, mma.WgmmaOp)]
        fence = any(_overlap(write, read) for write in pending.unfenced for read in products)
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
        for op in block.ops:
            if isinstance(op, warp.SyncOp) and op.scope.data == "role":
                pending = pending._replace(unsynced=frozenset())
            elif isinstance(op, mma.WaitOp):  # A product goes on reading until here.
                pending |= Pending(
                    frozenset(x for x in self.operands if warp.role_of(x.op) is warp.role_of(op))
                )
            elif isinstance(op, warp.TakeTurnOp | mma.FenceOp):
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

    def _issued_from(self, start: Operation) -> list[Access]:
        """The accesses of the products that follow. Their barrier goes first: in a turn it would hang."""
        last = warp.PassTurnOp if isinstance(start, warp.TakeTurnOp) else mma.CommitOp
        accesses: list[Access] = []
        op = start.next_op
        while op is not None and not isinstance(op, last):
            accesses += self.accesses(op) if isinstance(op, mma.WgmmaOp) else []
            op = op.next_op
        return accesses

    def loop(self, loop: Operation, pending: Pending) -> Pending:
        # A conflict with what came before the loop needs a barrier once, not in every iteration.
        pending = self.protect(loop, [access for op in loop.walk() for access in self.accesses(op)], pending)
        while True:
            after = seen = pending
            for region in loop.regions:
                after = self.block(region.block, after)
                seen |= after
            if INDEPENDENT in loop.attributes:
                after = after._replace(
                    unsynced=frozenset(x for x in after.unsynced if isinstance(x.place, range))
                )
            if pending | after == pending:
                return seen if INDEPENDENT not in loop.attributes else pending
            pending |= after


@dataclass(frozen=True)
class InsertFences(LaunchPass):
    """Add the barriers and proxy fences that the compiler's own uses of memory need."""

    name = "async-insert-fences"

    def rewrite(self, launch: host.LaunchOp) -> None:
        fences = _Fences(launch)
        fences.block(launch.body.block, Pending())
        for op, proxy in fences.before.items():
            builder = Builder.before(op)
            if proxy:
                builder.insert(async_copy.FenceOp())
            builder.insert(warp.SyncOp())
        for op in launch.walk():
            if isinstance(op, tile.AllocOp):
                op.managed = None
            op.attributes.pop(INDEPENDENT, None)
        launch.attributes.pop(MANAGED, None)
