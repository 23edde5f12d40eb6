"""Rules for the synchronisation ops, which are the same in finished and unfinished launches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from ...dialects import async_copy, mbarrier, mma, tile, warp
from ...dialects.definition import number_or
from ...errors import CheckError
from ...hardware.architectures import WARPGROUP
from ..checker import Queue, Site, Task, Wait, WarpClock, describe, report
from ..routine import Function, Rules, site_of
from ..tile import GLOBAL
from ..tile.shared import slot_offset
from .role import Role

SYNCHRONISATION = Rules()


@SYNCHRONISATION.of(warp.BlockOp)
def _block(_: warp.BlockOp) -> Function:
    return lambda role: np.int32(role.block.number)


@SYNCHRONISATION.of(warp.BlocksOp)
def _blocks(_: warp.BlocksOp) -> Function:
    return lambda role: np.int32(role.blocks)


@SYNCHRONISATION.of(warp.RankOp)
def _rank(_: warp.RankOp) -> Function:
    return lambda role: np.int32(role.block.rank)


@SYNCHRONISATION.of(warp.RanksOp)
def _ranks(_: warp.RanksOp) -> Function:
    return lambda role: np.int32(len(role.block.cluster.blocks))


@SYNCHRONISATION.of(warp.SyncOp)
def _sync(op: warp.SyncOp) -> Function:
    if op.scope.data == "warp":
        return lambda role: role.gather(role.warps)
    site = site_of(op)

    def sync(role: Role) -> Task:
        yield from require_no_ping_pong(role, site)
        role.synchronise()

    return sync


@SYNCHRONISATION.of(tile.WaitOp)
def _wait_for_blocks(op: tile.WaitOp) -> Function:
    site, wait_in_leader = site_of(op), GLOBAL(op)

    def wait(role: Role, *operands: Any) -> Task:
        yield from require_no_ping_pong(role, site)
        yield from wait_in_leader(role, *operands)
        role.synchronise()

    return wait


@SYNCHRONISATION.of(warp.WatchdogOp)
def _watchdog(_: warp.WatchdogOp) -> Function:
    """Time is not modelled, and a wait that would not end is reported as a deadlock."""
    return lambda role, armed: None


@SYNCHRONISATION.of(warp.ClusterArriveOp)
def _cluster_arrive(op: warp.ClusterArriveOp) -> Function:
    site = site_of(op)
    return lambda role: role.block.cluster.barrier.arrive(role.warps, site, bool(op.relaxed))


@SYNCHRONISATION.of(warp.ClusterWaitOp)
def _cluster_wait(op: warp.ClusterWaitOp) -> Function:
    site = site_of(op)

    def wait(role: Role) -> Task:
        yield from require_no_ping_pong(role, site)
        yield from role.block.cluster.barrier.wait(role.warps, site)
        role.gather(role.warps)

    return wait


def _stuck(warps: Sequence[WarpClock], site: Site, reason: str) -> Wait:
    fix = "start the turns once, then take and pass each, with no wait for the whole role in between"
    return Wait(warps, site, lambda: False, lambda: reason, fix)


def require_no_ping_pong(role: Role, site: Site) -> Task:
    """Report a deadlock if all the role's warpgroups must reach `site` while one holds the ping-pong turn."""
    if role.ping_pong_site and len(role.warps) > WARPGROUP:
        reason = f"waits for a turn that the first warpgroup has not passed on by {site.what} at {site.where}"
        yield _stuck(role.warps[WARPGROUP:], role.ping_pong_site, reason)


@SYNCHRONISATION.of(warp.PingPongWaitOp)
def _ping_pong_wait(op: warp.PingPongWaitOp) -> Function:
    site = site_of(op)

    def take(role: Role) -> Task:
        if not role.ping_pong_arrived:
            yield _stuck(role.warps, site, "waits for a turn that nothing starts or passes")
        role.ping_pong_site, role.ping_pong_arrived = site, False

    return take


@SYNCHRONISATION.of(warp.PingPongStartOp, warp.PingPongArriveOp)
def _ping_pong_arrive(op: warp.PingPongStartOp | warp.PingPongArriveOp) -> Function:
    site, passing = site_of(op), isinstance(op, warp.PingPongArriveOp)

    def offer(role: Role) -> None:
        if role.ping_pong_arrived or passing != bool(role.ping_pong_site):
            fix = "start the turns once, and then alternate warp.take_turn and warp.pass_turn"
            raise CheckError(
                report(
                    "a turn is passed by a role that does not hold it", describe(role.leader, site), fix=fix
                )
            )
        role.ping_pong_site, role.ping_pong_arrived = None, True

    return offer


def _queues(op: Operation, member: WarpClock) -> list[Queue]:
    if not isinstance(op, async_copy.GroupOp):
        return [member.mma]
    if op.kind.data != "stores":
        return [member.cp_async]
    only_read = isinstance(op, async_copy.WaitOp) and not op.complete
    return [member.bulk] if only_read else [member.bulk, member.bulk_writes]


def _in_each_warp(action: Function) -> Function:
    def perform(role: Role) -> None:
        for member in role.warps:
            action(member)

    return perform


@SYNCHRONISATION.of(async_copy.CommitOp, mma.CommitOp)
def _commit(op: async_copy.CommitOp | mma.CommitOp) -> Function:
    return _in_each_warp(lambda member: [queue.commit() for queue in _queues(op, member)])


@SYNCHRONISATION.of(async_copy.WaitOp, mma.WaitOp)
def _wait_for_groups(op: async_copy.WaitOp | mma.WaitOp) -> Function:
    return _in_each_warp(lambda member: [queue.wait(op.pending.data) for queue in _queues(op, member)])


@SYNCHRONISATION.of(async_copy.FenceOp)
def _proxy_fence(op: async_copy.FenceOp) -> Function:
    return _in_each_warp(lambda member: member.proxy_fence(["global" if op.global_memory else "shared"]))


@SYNCHRONISATION.of(mbarrier.FenceOp)
def _init_fence(_: mbarrier.FenceOp) -> Function:
    return _in_each_warp(WarpClock.init_fence)


@SYNCHRONISATION.of(mbarrier.AllocOp)
def _alloc(op: mbarrier.AllocOp) -> Function:
    return lambda role: role.plan.offsets[op]


def _slots(barriers: SSAValue) -> int:
    assert isinstance(barriers.owner, mbarrier.AllocOp)
    return barriers.owner.slots.data


def barrier_address(
    op: mbarrier.BarrierOp | async_copy.LoadOp | async_copy.SendOp, row: int, slot: int
) -> int:
    return row + slot_offset(op, slot, _slots(op.barriers), mbarrier.BARRIER_BYTES)


def barrier_rules(initialise: Function, find: Function) -> Rules:
    """Rules for mbarriers, given functions like `CheckedBlock.init_mbarrier` and `CheckedBlock.mbarrier`."""
    rules = Rules()

    @rules.of(mbarrier.InitOp)
    def _init(op: mbarrier.InitOp) -> Function:
        site = site_of(op)

        def init(role: Role, row: int) -> None:
            cluster = role.block.cluster
            fell_back = len(cluster.blocks) == cluster.launch.fallback
            arrivals = op.fallback if fell_back and op.fallback else op.arrivals
            for slot in range(_slots(op.barriers)):
                initialise(role.block, role.leader, site, barrier_address(op, row, slot), arrivals.data)

        return init

    @rules.of(mbarrier.ExpectOp)
    def _expect(op: mbarrier.ExpectOp) -> Function:
        site = site_of(op)

        def expect(role: Role, row: int, slot: int) -> None:
            barrier = find(role.block, role.leader, site, barrier_address(op, row, slot))
            barrier.expect(role.leader, site, op.bytes.data)

        return expect

    @rules.of(mbarrier.ArriveOp)
    def _arrive(op: mbarrier.ArriveOp) -> Function:
        site, per, expected = site_of(op), op.per.data, number_or(op.expect, 0)

        def arrive(role: Role, row: int, slot: int, peer: int | None) -> None:
            address, count = barrier_address(op, row, slot), role.lanes if per == "thread" else 1
            members = [role.leader] if per == "role" else role.warps
            if per != "thread":
                role.gather(members)
            for block in role.block.cluster.blocks if op.everywhere else [role.block_of(op, peer)]:
                for member in members:
                    find(block, member, site, address).arrive(member, site, count, count * expected)

        return arrive

    @rules.of(async_copy.ArriveOp)
    def _arrive_after_copies(op: async_copy.ArriveOp) -> Function:
        site = site_of(op)

        def arrive(role: Role, row: int, slot: int) -> None:
            barrier = find(role.block, role.leader, site, barrier_address(op, row, slot))
            for member in role.warps:
                barrier.arrive_after_cp_async(member, site, role.lanes)

        return arrive

    @rules.of(mbarrier.WaitOp)
    def _wait(op: mbarrier.WaitOp) -> Function:
        site = site_of(op)

        def wait(role: Role, row: int, slot: int, parity: Any) -> Task:
            if parity not in (0, 1):
                fix = "keep the parity at 0 or 1, by flipping it with xor"
                raise CheckError(
                    report(f"a wait has the parity {parity}", describe(role.leader, site), fix=fix)
                )
            barrier = find(role.block, role.leader, site, barrier_address(op, row, slot))
            yield from barrier.wait(role.warps, site, int(parity))
            role.gather(role.warps)

        return wait

    return rules
