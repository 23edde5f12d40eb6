"""How many blocks an `ordered` grid gets. They take its work tiles by ticket, so any number is correct."""

from xdsl.ir import Operation

from ...dialects import tile
from ...dialects.definition import number_or
from ...dialects.levels import architecture_of

# Without a producer role a block has few loads in flight, so a multiprocessor needs several blocks.
PLAIN_BLOCKS = 4


def blocks_per_processor(op: Operation) -> int:
    return 1 if "TMA" in architecture_of(op).features else PLAIN_BLOCKS


def resident_blocks(grid: tile.GridOp) -> int:
    """The number of blocks on the target's typical GPU."""
    most = architecture_of(grid).processors * blocks_per_processor(grid)
    return min(most, number_or(grid.blocks, most))
