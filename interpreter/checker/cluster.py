"""A launch, its clusters and their blocks: what owns the checker's state, and for how long."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from ...errors import CheckError, RaceError
from .barriers import NAMED_BARRIERS, ClusterBarrier, NamedBarrier
from .clocks import Event, Timelines, Warp
from .global_memory import GlobalMemory
from .launch_control import Unstarted
from .mbarrier import MBarrier, Step
from .registers import RegisterPool, register_share
from .reports import Site, describe, report
from .scheduler import Task, run_tasks
from .shadow import Stamps
from .shared_memory import Buffer, SharedMemory
from .tensor_memory import TensorMemory


class Launch:
    """What all the blocks of one kernel launch have in common. `arrays` are all that they may reach.

    A thread starts with `registers` registers; by default, the most that lets `resident` blocks fit.
    A launch that `starts_early` overlaps the one before it, until a warp awaits that.
    """

    def __init__(
        self,
        *,
        warps: int,
        cluster_size: int = 1,
        fallback: int | None = None,
        shared_bytes: int = 0,
        buffers: Sequence[Buffer] = (),
        arrays: Iterable[np.ndarray] = (),
        registers: int | None = None,
        resident: int = 1,
        starts_early: bool = False,
    ) -> None:
        self.warps = warps
        self.cluster_size = cluster_size
        self.fallback = fallback
        self.shared_bytes = shared_bytes
        self.buffers = buffers
        self.registers = registers or register_share(warps * resident)
        self.stamps = Stamps()
        self.memory = GlobalMemory(arrays, self.stamps, starts_early)
        self.unstarted = Unstarted((), claimable=False)

    def clusters(
        self, blocks: int, only_blocks: Iterable[int] | None, progress: Callable[[int, int], None] | None
    ) -> Iterator[Cluster]:
        """The clusters to run: all, or just those that hold one of `only_blocks`.

        With a fallback, the second half of the launch has that size, so that both are checked.
        """
        size = self.cluster_size
        if blocks % size:
            raise CheckError(
                f"a grid of {blocks} blocks does not divide into clusters of {size}; round it up"
            )
        halfway = blocks - blocks // size // 2 * size if self.fallback else blocks
        parts = [range(0, halfway, size), range(halfway, blocks, self.fallback or size)]
        wanted = None if only_blocks is None else list(only_blocks)
        queues, done = [(_unstarted(part, wanted), part.step) for part in parts], 0
        for queue, size in queues:
            self.unstarted = queue
            for first in queue:
                yield Cluster(self, first, size)
                done += size
                if progress:
                    progress(done, sum(len(firsts) * each for firsts, each in queues))


def _unstarted(firsts: range, only_blocks: list[int] | None) -> Unstarted:
    if only_blocks is None:
        return Unstarted(firsts, claimable=True)
    holders = {block - block % firsts.step for block in only_blocks if firsts.start <= block < firsts.stop}
    return Unstarted(sorted(holders), claimable=False)


class Cluster:
    """The blocks that run together. Clusters run one after another, since they share only global memory."""

    def __init__(self, launch: Launch, first_block: int, size: int | None = None) -> None:
        size = size or launch.cluster_size
        self.launch = launch
        self.first_block = first_block
        self.timelines = Timelines(size, launch.warps)
        self.blocks = [Block(self, rank) for rank in range(size)]
        self.barrier = ClusterBarrier([warp for block in self.blocks for warp in block.warps], self.timelines)
        self._suspicion: str | None = None

    def run(self, tasks: Iterable[Task]) -> None:
        """Run `tasks` to their end. Between them they must call `Block.exit` for every warp."""
        try:
            run_tasks(tasks)
        except CheckError as error:
            if isinstance(error, RaceError) or not self._suspicion:
                raise
        if self._suspicion:
            raise CheckError(self._suspicion)
        self.launch.memory.end_cluster()
        for block in self.blocks:
            del block.shared  # Megabytes of shadow, in a cycle of references that is collected too rarely.

    def suspect(self, text: str) -> None:
        """Hold a report back. A read of unwritten memory is often half of a race, which says more."""
        self._suspicion = self._suspicion or text

    def describe(self, stamp: int) -> str:
        return self.launch.stamps.origin(stamp).describe(self.first_block)

    def peer(self, warp: Warp, site: Site, rank: int) -> Block:
        if not 0 <= rank < len(self.blocks):
            headline = f"there is no block of rank {rank} in a cluster of {len(self.blocks)}"
            raise CheckError(
                report(headline, describe(warp, site), fix="correct the rank or the multicast mask")
            )
        return self.blocks[rank]


class Block:
    def __init__(self, cluster: Cluster, rank: int) -> None:
        launch = cluster.launch
        self.cluster = cluster
        self.rank = rank
        self.number = cluster.first_block + rank
        self.warps = [Warp(self, n, rank * launch.warps + n, cluster.timelines) for n in range(launch.warps)]
        self.shared = SharedMemory(self, launch.shared_bytes)
        self.registers = RegisterPool(launch.warps, launch.registers)
        self._named: dict[int, NamedBarrier] = {}
        self._mbarriers: dict[int, MBarrier] = {}
        self._guests: dict[int, Step] = {}  # The last use on each timeline that could outlive the block.
        self._running = launch.warps

    @cached_property
    def tensor_memory(self) -> TensorMemory:
        return TensorMemory(self)

    def named_barrier(self, warp: Warp, site: Site, number: int) -> NamedBarrier:
        if number not in self._named:
            if not 0 <= number < NAMED_BARRIERS:
                fix = f"use a barrier from 0 to {NAMED_BARRIERS - 1}"
                raise CheckError(report(f"there is no named barrier {number}", describe(warp, site), fix=fix))
            self._named[number] = NamedBarrier(f"named barrier {number}", self.warps, self.cluster.timelines)
        return self._named[number]

    def init_mbarrier(self, warp: Warp, site: Site, address: int, count: int) -> None:
        init = Step(warp, site, warp.now())
        self._mbarriers[address] = MBarrier(self, address, count, init, self._mbarriers.get(address))

    def mbarrier(self, warp: Warp, site: Site, address: int) -> MBarrier:
        if barrier := self._mbarriers.get(address):
            return barrier
        raise RaceError(
            report(
                f"{self.shared.name(address)} is used as an mbarrier before it is initialised",
                describe(warp, site),
                fix="check the barrier's index, initialise it, then pass a barrier of the block or cluster",
            )
        )

    def keep_alive(self, warp: Warp, site: Site, event: Event) -> None:
        """Note that a peer or an engine uses this block's shared memory until `event`."""
        step = self._guests[event.timeline] = Step(warp, site, event)
        if not self._running:
            raise self._early_exit(step)
        if not warp.clock[self.cluster.timelines.started + self.rank]:
            headline = (
                f"the shared memory of block {self.number} is used before that block is known to have started"
            )
            raise RaceError(report(headline, str(step), fix="pass a cluster barrier first"))

    def exit(self, warps: Sequence[Warp]) -> None:
        """Retire `warps`. When the last one goes, so does the block's shared memory."""
        for warp in warps:
            warp.exited = True
        self._running -= len(warps)
        if not self._running:
            for step in self._guests.values():
                if not any(warp.knows(step.event) for warp in self.warps):
                    raise self._early_exit(step)
            if "tensor_memory" in vars(self):
                self.tensor_memory.require_freed()

    def _early_exit(self, step: Step) -> RaceError:
        if step.warp.block is self:
            user, fix = "an asynchronous operation", "wait for the operation before the kernel ends"
        else:
            user, fix = (
                "a peer",
                "end with a cluster barrier, or wait for the peers' last arrivals and copies",
            )
        headline = f"block {self.number} may exit while {user} still needs its shared memory"
        return RaceError(report(headline, str(step), fix=fix))
