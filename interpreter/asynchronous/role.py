"""The frame of a role: some warps of one block, running together."""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation

from ...hardware.architectures import LANES
from .. import checker
from ..checker import Site, WarpClock
from ..routine import site_of
from ..tile import BlockFrame, SharedPlan


class Role(BlockFrame):
    """`blocks` is the size of the launch. Only one thread of the first warp runs a `single` role."""

    def __init__(
        self,
        plan: SharedPlan,
        blocks: int,
        block: checker.CheckedBlock,
        warps: Sequence[WarpClock],
        single: bool = False,
    ) -> None:
        self.block = block
        cluster = self.block.cluster
        super().__init__(plan, self.block.shared.data, cluster.launch.memory, cluster.actor(warps[0]))
        self.blocks = blocks
        self.warps = warps
        self.leader = warps[0]
        """The warp whose thread runs the ops that only one thread of the role performs."""
        self.lanes = 1 if single else LANES
        self.ping_pong_site: Site | None = None
        """Where the role took the ping-pong turn that it still holds, if it holds one."""
        self.ping_pong_arrived = False

    @property
    def who(self) -> Sequence[WarpClock]:
        return self.warps

    def synchronise(self) -> None:
        """Run a barrier among the role's warps."""
        clock = self.block.cluster.timelines.new_clock()
        for member in self.warps:
            member.release(clock)
        for member in self.warps:
            member.acquire(clock)
        self.gather(self.warps)

    def gather(self, warps: Sequence[WarpClock]) -> None:
        """Called when the lanes of each of `warps` have synchronised with each other."""

    def block_of(self, op: Operation, peer: int | None) -> checker.CheckedBlock:
        return self.block if peer is None else self.block.cluster.peer(self.leader, site_of(op), int(peer))

    def shared_of(self, op: Operation, peer: int | None) -> np.ndarray:
        return self.block_of(op, peer).shared.data
