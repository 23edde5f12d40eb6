"""The resources of an `ordered` kernel: its blocks, and the room for tensor maps among its parameters.

The blocks take its work tiles by ticket, so any number of them is correct.
"""

from collections.abc import Sequence
from math import prod

from xdsl.ir import Operation

from ...dialects import host, tile
from ...dialects.definition import number_or
from ...dialects.levels import architecture_of
from ...dialects.ptx.ops import ADDRESS_BYTES, TENSOR_MAP_BYTES
from ...hardware.architectures import MAX_LARGE_PARAMETERS
from ..analysis.flow import users
from ..rewriting import all_of

# Without a producer role a block has few loads in flight, so a multiprocessor needs several blocks.
PLAIN_BLOCKS = 4
OTHER_PARAMETERS = 1024  # The bytes that are kept for the arrays and scalars that no pick chooses.
MOST_MAPS = 228  # About so many tensor maps fit beside the addresses of a decoder's other arrays.


def blocks_per_processor(op: Operation) -> int:
    return 1 if "TMA" in architecture_of(op).features else PLAIN_BLOCKS


def resident_blocks(grid: tile.GridOp) -> int:
    """The number of blocks on the target's typical GPU."""
    most = architecture_of(grid).processors * blocks_per_processor(grid)
    return min(most, number_or(grid.blocks, most))


def _table_bytes(pick: tile.PickOp, by_tma: bool) -> int:
    """A choice takes a tensor map, or else an address and a stride for each axis but the contiguous one.

    In the variant for aligned arrays, all the choices have the same strides.
    """
    if by_tma:
        return TENSOR_MAP_BYTES * len(set(pick.choices))
    is_aligned = all(isinstance(x.owner, tile.AssumeOp | host.AllocOp) for x in pick.choices)
    return (
        ADDRESS_BYTES * len(pick.choices) * (1 if is_aligned else max(tile.ViewType.of(pick.result).rank, 1))
    )


def with_room_for_maps(loads: Sequence[tile.LoadOp], launch: host.LaunchOp) -> list[tile.LoadOp]:
    """Those of `loads` whose tensor maps fit among the kernel's parameters. The largest arrays come first."""
    room, kept = MAX_LARGE_PARAMETERS - OTHER_PARAMETERS, list[tile.LoadOp]()
    tables = {}  # Picks among the same choices share one.
    for op in all_of(tile.PickOp, launch):
        by_tma = any(isinstance(user, tile.CopyToSharedOp) for user in users(op.result))
        tables[tuple(op.choices), by_tma] = _table_bytes(op, by_tma)
    room -= sum(tables.values())
    for load in sorted(loads, key=lambda op: -prod(x or 1 for x in tile.ViewType.of(op.view).shape)):
        op = load.view.owner
        size = _table_bytes(op, True) - _table_bytes(op, False) if isinstance(op, tile.PickOp) else 0
        if size <= room:
            room -= size
            kept.append(load)
    return kept
