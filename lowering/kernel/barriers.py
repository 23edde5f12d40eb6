"""Rules for mbarriers, and for the hardware's named barriers and cluster barrier."""

from xdsl.ir import Operation, SSAValue

from ...dialects import mbarrier, mma, tile, warp
from ...dialects.definition import number_or
from ...dialects.location import refuse
from ...hardware.architectures import LANES, WARPGROUP
from ..emitter import Word
from ..numbers.division import divide
from ..numbers.integers import Int
from ..statements import WAIT
from .access import shared_address
from .clusters import by_size
from .shared import peer_address
from .threads import ALL_LANES
from .walk import KernelWalk, Rules

# A ping-pong barrier joins two warpgroups: one waits for its turn, and the other passes the turn on.
_PING_PONG_THREADS = 2 * WARPGROUP * LANES


def _row(barriers: SSAValue) -> mbarrier.AllocOp:
    assert isinstance(barriers.owner, mbarrier.AllocOp)
    return barriers.owner


def barrier_address(walk: KernelWalk, barriers: SSAValue, slot: SSAValue, peer: Int | None = None) -> Int:
    """A barrier's address. For a peer, `mapa` maps only the base, so that ptxas can hoist it out of loops."""
    index = walk.integer(slot).knowing(0, _row(barriers).slots.data - 1)
    start = walk.shared if peer is None else peer_address(walk.shared, peer)
    return start + walk.place(barriers) + index * mbarrier.BARRIER_BYTES


def lower_init(walk: KernelWalk, op: mbarrier.InitOp) -> None:
    start = walk.shared + walk.place(op.barriers)

    def initialise() -> None:
        arrivals = by_size(walk, op, op.arrivals.data, number_or(op.fallback, op.arrivals.data)).word(32)
        for offset in range(0, _row(op.barriers).bytes, mbarrier.BARRIER_BYTES):
            walk.emit.do("mbarrier.init.shared::cta.b64", *shared_address(start + offset), arrivals)

    walk.emit.branch(walk.threads.first(), initialise)


def lower_expect(walk: KernelWalk, op: mbarrier.ExpectOp) -> None:
    address = shared_address(barrier_address(walk, op.barriers, op.slot))
    walk.emit.do("mbarrier.expect_tx.shared::cta.b64", *address, op.bytes.data, guard=walk.threads.one())


def _lanes_are_together(op: mbarrier.ArriveOp) -> bool:
    """Whether the warp's lanes are already synchronised before this arrival, so that it needs no barrier.

    An `mma.wait` shows that the warp's MMAs are complete, but does not order its lanes' own shared accesses.
    """
    earlier = op.prev_op
    if not isinstance(earlier, mma.WaitOp):
        return isinstance(earlier, warp.SyncOp)
    accesses = (tile.SharedAccessOp, tile.CopyOp, tile.TakeOp, tile.CountOp)
    while earlier and not any(isinstance(x, accesses) for x in earlier.walk()):
        if isinstance(earlier, mbarrier.WaitOp | warp.SyncOp):
            return True
        earlier = earlier.prev_op
    return False


def lower_arrive(walk: KernelWalk, op: mbarrier.ArriveOp) -> None:
    """Remote arrivals keep the default semantics: `.release.cluster` would add a GPU-wide memory barrier."""
    emit, threads, cluster = walk.emit, walk.threads, warp.launch_of(op).cluster_size
    by_warp = op.per.data != "thread" and threads.count > 1
    warps: Word = threads.warp.compare("eq", 0) if op.per.data == "role" else 1
    if by_warp and not _lanes_are_together(op):
        emit.do("bar.warp.sync", ALL_LANES)  # One lane arrives on behalf of the whole warp.

    def arrive(peer: Int | None, guard: Word) -> None:
        address = shared_address(barrier_address(walk, op.barriers, op.slot, peer))
        name, expected = ("arrive.expect_tx", [op.expect.data]) if op.expect else ("arrive", [])
        space = "cta" if peer is None else "cluster"
        emit.do(f"mbarrier.{name}.shared::{space}.b64", *address, *expected, guard=emit.both(warps, guard))

    if not op.everywhere or cluster == 1:
        # The elected lane issues the TMA load that follows, so the same lane must expect its bytes.
        lane = 1 if not by_warp else threads.one_per_warp() if op.expect else threads.lane.compare("eq", 0)
        arrive(walk.integer(op.peer) if op.peer else None, lane)
    elif by_warp:
        arrive(divide(threads.lane, cluster)[1], threads.lane.compare("lt", cluster))
    else:
        for rank in range(cluster):
            arrive(walk.number(rank), 1)


def lower_wait(walk: KernelWalk, op: mbarrier.WaitOp) -> None:
    walk.settle()
    emit, watchdog = walk.emit, ()
    # A block that waits for its peers should keep its tiles packed, so that more blocks can be resident.
    emit.widens_with_prmt |= not isinstance(warp.role_of(op), warp.RoleOp)
    if walk.watchdog:
        name = _row(op.barriers).label.data
        text = f"the watchdog stopped a wait on {name!r}; interpret the kernel to see why"
        watchdog = walk.error_word, walk.error_code(op, text)
    words = (x.word(32) for x in (barrier_address(walk, op.barriers, op.slot), walk.integer(op.parity)))
    emit.append(WAIT, [*(emit.register(word, 32) for word in words), *watchdog])


def lower_sync(walk: KernelWalk, op: warp.SyncOp) -> None:
    if op.scope.data == "warp":
        walk.emit.do("bar.warp.sync", ALL_LANES)
    else:
        walk.threads.sync()


def lower_cluster_arrive(walk: KernelWalk, op: warp.ClusterArriveOp) -> None:
    walk.emit.do("barrier.cluster.arrive.relaxed" if op.relaxed else "barrier.cluster.arrive")


def lower_ping_pong(walk: KernelWalk, op: Operation) -> None:
    """Each warpgroup waits at its own named barrier, at which the previous warpgroup arrives."""
    walk.settle()
    groups, spare = divmod(walk.threads.count, WARPGROUP * LANES)
    if spare:
        raise refuse(
            op, f"{op.name} needs a role of whole warpgroups; give it a multiple of {WARPGROUP} warps"
        )
    if groups == 1:
        return
    if (role := warp.role_of(op)) not in walk.ping_pong_barriers:
        walk.ping_pong_barriers[role] = walk.new_barriers(op, groups)
    first, own = walk.ping_pong_barriers[role], divide(walk.threads.warp, WARPGROUP)[0]
    is_last = own.compare("eq", groups - 1)
    if isinstance(op, warp.PingPongStartOp):
        walk.emit.do("bar.arrive", first, _PING_PONG_THREADS, guard=is_last)
    elif isinstance(op, warp.PingPongWaitOp):
        walk.emit.do("bar.sync", (own + first).word(32), _PING_PONG_THREADS)
    else:
        walk.emit.do(
            "bar.arrive", walk.number(first).select(is_last, own + first + 1).word(32), _PING_PONG_THREADS
        )


RULES: Rules = {
    mbarrier.InitOp: lower_init,
    mbarrier.FenceOp: lambda walk, _: walk.emit.do("fence.mbarrier_init.release.cluster"),
    mbarrier.ExpectOp: lower_expect,
    mbarrier.ArriveOp: lower_arrive,
    mbarrier.WaitOp: lower_wait,
    warp.SyncOp: lower_sync,
    warp.ClusterArriveOp: lower_cluster_arrive,
    warp.ClusterWaitOp: lambda walk, _: walk.emit.do("barrier.cluster.wait"),
    **dict.fromkeys((warp.PingPongStartOp, warp.PingPongWaitOp, warp.PingPongArriveOp), lower_ping_pong),
}
