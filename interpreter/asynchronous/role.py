"""The frame of a role: some warps of one block, running together."""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import Operation

from ...dialects.location import where
from ...hardware.architectures import LANES
from .. import checker
from ..checker import Site, Warp
from ..tile import Block, SharedPlan


def site_of(op: Operation) -> Site:
    return Site(op.name, where(op))


class Role(Block):
    """`blocks` is the size of the launch. Only one thread of the first warp runs a `single` role."""

    def __init__(self, plan: SharedPlan, blocks: int, warps: Sequence[Warp], single: bool = False) -> None:
        self.block = warps[0].block
        super().__init__(plan, self.block.shared.data)
        self.blocks = blocks
        self.warps = warps
        self.leader = warps[0]
        """The warp of the one thread that acts for the role."""
        self.lanes = 1 if single else LANES
        self.turn: Site | None = None
        """Where the role last took a turn that it has not passed on."""
        self.turn_offered = False

    def gather(self, warps: Sequence[Warp]) -> None:
        """Told when the lanes of each of `warps` have waited for each other."""

    def block_of(self, op: Operation, peer: int | None) -> checker.Block:
        return self.block if peer is None else self.block.cluster.peer(self.leader, site_of(op), int(peer))

    def shared_of(self, op: Operation, peer: int | None) -> np.ndarray:
        return self.block_of(op, peer).shared.data
