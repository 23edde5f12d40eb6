"""A launch, its clusters and their blocks, which own the checker's state and determine its lifetime."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np

from ...errors import CheckError, RaceError
from .actors import Party, Warps
from .addressed import AddressedMemory, Unsettled
from .barriers import NAMED_BARRIERS, ClusterBarrier, NamedBarrier
from .clocks import WarpClock
from .global_memory import GlobalMemory
from .launch_control import RESPONSE_BYTES, Unstarted
from .mbarrier import MBarrier
from .registers import RegisterPool, register_share
from .reports import Site, Step, describe, report
from .scheduler import PartyRun, Task, run_tasks
from .scope import ClusterScope
from .shadow import Stamps
from .shared_memory import SharedBuffer, SharedMemory
from .tensor_memory import TensorMemory


class CheckedLaunch:
    """What all the blocks of one kernel launch have in common.

    A thread starts with `registers` registers, by default the most that lets `resident` blocks fit. A launch
    that `starts_early` overlaps the previous kernel until a warp runs `griddepcontrol.wait`.
    """

    def __init__(
        self,
        *,
        warps: int,
        cluster_size: int = 1,
        fallback: int | None = None,
        shared_bytes: int = 0,
        buffers: Sequence[SharedBuffer] = (),
        memory: GlobalMemory | None = None,
        registers: int | None = None,
        resident: int = 1,
        starts_early: bool = False,
        unsettled: Unsettled = None,
    ) -> None:
        self.warps = warps
        self.cluster_size = cluster_size
        self.fallback = fallback
        self.shared_bytes = shared_bytes
        self.buffers = buffers
        self.registers = registers or register_share(warps * resident)
        self.stamps = Stamps()
        self.memory = memory or GlobalMemory()
        self.addressed = AddressedMemory(self.memory, starts_early, unsettled)

    def run(
        self,
        start: Callable[[CheckedCluster], PartyRun],
        blocks: int,
        only_blocks: Iterable[int] | None,
        progress: Callable[[int, int], None] | None,
        backwards: bool = False,
    ) -> None:
        """Run all clusters, or just those that hold one of `only_blocks`.

        With a fallback, the second half of the launch uses that cluster size, so that both are checked.
        """
        size = self.cluster_size
        if blocks % size:
            raise CheckError(
                f"a grid of {blocks} blocks does not divide into clusters of {size}; round it up"
            )
        halfway = blocks - blocks // size // 2 * size if self.fallback else blocks
        parts = [range(0, halfway, size), range(halfway, blocks, self.fallback or size)]
        wanted = None if only_blocks is None else list(only_blocks)
        queues, done = [(_unstarted(part, wanted, backwards), part.step) for part in parts], 0

        def total() -> int:
            return sum(len(firsts) * size for firsts, size in queues)

        def run(cluster: CheckedCluster) -> PartyRun:
            nonlocal done
            yield from start(cluster)
            done += cluster.scope.blocks
            if progress and not backwards:
                progress(done, total())

        clusters = (CheckedCluster(self, first, size, queue) for queue, size in queues for first in queue)
        self.memory.run_parties(map(run, clusters), total() < blocks)


def _unstarted(firsts: range, only_blocks: list[int] | None, backwards: bool) -> Unstarted:
    if only_blocks is None:
        return Unstarted(firsts[::-1] if backwards else firsts, cancellable=True)
    holders = {block - block % firsts.step for block in only_blocks if firsts.start <= block < firsts.stop}
    return Unstarted(sorted(holders, reverse=backwards), cancellable=False)


class CheckedCluster:
    """The blocks that run together. They share only global memory with the others."""

    def __init__(
        self,
        launch: CheckedLaunch,
        first_block: int,
        size: int | None = None,
        unstarted: Unstarted | None = None,
    ) -> None:
        size = size or launch.cluster_size
        self.unstarted = Unstarted((), cancellable=False) if unstarted is None else unstarted
        self.launch = launch
        self.scope = ClusterScope(first_block, size, launch.warps, launch.stamps)
        self.timelines = self.scope.timelines
        self.blocks = [CheckedBlock(self, rank) for rank in range(size)]
        self.barrier = ClusterBarrier([warp for block in self.blocks for warp in block.warps], self.timelines)
        self._party = Party(launch.memory.numbers, self.timelines.fenced_global.start)
        self._actors: dict[tuple[str, bool, *tuple[WarpClock, ...]], Warps] = {}

    def actor(self, *warps: WarpClock, as_one: bool = False) -> Warps:
        """The actor through which these warps access global memory."""
        if (key := (warps[0].role, as_one, *warps)) not in self._actors:
            self._actors[key] = Warps(self._party, warps, as_one)
        return self._actors[key]

    def run(self, tasks: Iterable[Task]) -> PartyRun:
        """Run `tasks` to their end. Between them they must call `CheckedBlock.exit` for every warp."""
        try:
            yield from run_tasks(tasks)
        except CheckError as error:
            if isinstance(error, RaceError) or not self.scope.suspicion:
                raise
        if self.scope.suspicion:
            raise CheckError(self.scope.suspicion)
        self.blocks.clear()  # Free megabytes of shadow memory without waiting for the cycle collector.

    def peer(self, warp: WarpClock, site: Site, rank: int) -> CheckedBlock:
        if not 0 <= rank < len(self.blocks):
            headline = f"there is no block of rank {rank} in a cluster of {len(self.blocks)}"
            raise CheckError(
                report(headline, describe(warp, site), fix="correct the rank or the multicast mask")
            )
        return self.blocks[rank]


class CheckedBlock:
    def __init__(self, cluster: CheckedCluster, rank: int) -> None:
        launch = cluster.launch
        self.cluster = cluster
        self.rank = rank
        self.number = cluster.scope.first_block + rank
        self.warps = [
            WarpClock(self.number, rank, n, rank * launch.warps + n, cluster.timelines)
            for n in range(launch.warps)
        ]
        self.shared = SharedMemory(cluster.scope, self.warps, launch.shared_bytes, launch.buffers)
        self.registers = RegisterPool(launch.warps, launch.registers)
        self._named: dict[int, NamedBarrier] = {}
        self._mbarriers: dict[int, MBarrier] = {}
        self._running = launch.warps

    @cached_property
    def tensor_memory(self) -> TensorMemory:
        blocks = self.cluster.blocks
        return TensorMemory(self.shared, self.warps, lambda rank: blocks[rank].tensor_memory)

    def named_barrier(self, warp: WarpClock, site: Site, number: int) -> NamedBarrier:
        if number not in self._named:
            if not 0 <= number < NAMED_BARRIERS:
                fix = f"use a barrier from 0 to {NAMED_BARRIERS - 1}"
                raise CheckError(report(f"there is no named barrier {number}", describe(warp, site), fix=fix))
            self._named[number] = NamedBarrier(f"named barrier {number}", self.warps, self.cluster.timelines)
        return self._named[number]

    def init_mbarrier(self, warp: WarpClock, site: Site, address: int, count: int) -> None:
        init = Step(warp, site, warp.now())
        self._mbarriers[address] = MBarrier(self.shared, address, count, init, self._mbarriers.get(address))

    def mbarrier(self, warp: WarpClock, site: Site, address: int) -> MBarrier:
        if barrier := self._mbarriers.get(address):
            return barrier
        raise RaceError(
            report(
                f"{self.shared.name(address)} is used as an mbarrier before it is initialised",
                describe(warp, site),
                fix="check the barrier's index, initialise it, then pass a barrier of the block or cluster",
            )
        )

    def pair(self, warp: WarpClock, site: Site, blocks: int) -> list[CheckedBlock]:
        """The blocks that take part in a `tcgen05` instruction of `warp` whose `cta_group` is `blocks`."""
        self.tensor_memory.use_group(warp, site, blocks)
        if self.rank % blocks:
            headline = "the odd block of a pair starts an MMA"
            raise CheckError(report(headline, describe(warp, site), fix="leave that to the even block"))
        return self.cluster.blocks[self.rank : self.rank + blocks]

    def try_cancel_cluster(
        self, warp: WarpClock, site: Site, address: int, barrier: int, everywhere: bool
    ) -> None:
        """Write a `try_cancel` response to shared memory and signal an mbarrier, here or in every block."""
        response = self.cluster.unstarted.try_cancel(warp, site)
        for block in self.cluster.blocks if everywhere else [self]:
            mbarrier = block.mbarrier(warp, site, barrier)
            block.shared.write(warp, np.array([address]), response, site, mbarrier.completion())
            block.shared.require_fenced_reads(warp, np.array([address]), RESPONSE_BYTES, site)
            mbarrier.complete_bytes(warp, site, RESPONSE_BYTES)

    def exit(self, warps: Sequence[WarpClock]) -> None:
        """Retire `warps`. The block's shared memory is retired with the last of its warps."""
        for warp in warps:
            warp.exited = True
        self._running -= len(warps)
        if not self._running:
            self.shared.retire()
            if "tensor_memory" in vars(self):
                self.tensor_memory.require_freed()
