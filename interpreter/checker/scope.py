"""What the memories and barriers of one cluster have in common."""

from .clocks import Timelines
from .shadow import Stamps


class ClusterScope:
    def __init__(self, first_block: int, blocks: int, warps_per_block: int, stamps: Stamps) -> None:
        self.first_block = first_block
        self.blocks = blocks
        self.timelines = Timelines(blocks, warps_per_block)
        self.stamps = stamps
        self.suspicion: str | None = None

    def suspect(self, text: str) -> None:
        """Defer a report. A read of unwritten memory is often half of a race, whose report is more useful."""
        self.suspicion = self.suspicion or text

    def describe(self, stamp: int) -> str:
        return self.stamps.origin(stamp).describe(self.first_block)
