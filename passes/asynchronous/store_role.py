"""Give a kernel's stores a role of their own, if it adds a tile to global memory in every step of a loop.

The computing warps write each tile to a channel, and go on at once:

    %slot = channel.acquire %results as producer;  write the tile;  channel.release
    %slot = channel.acquire %results as consumer;  TMA stores;  wait until they have read it;  channel.release

`async-split-roles` later moves the second line to the store role. The computing warps then need no barrier
among themselves, however they share the tile. The stores after the loop use the same channel, because staging
buffers of their own would cost the loads a stage.
"""

from itertools import product

from xdsl.ir import SSAValue

from ...dialects import async_copy, channel, host, tile
from ...dialects.builder import Builder
from ...dialects.levels import architecture_of
from ...dialects.schedule import LaunchSchedule
from ...hardware.shared_layout import widest_swizzle_atom
from ..analysis.flow import ancestors, control_dependences, is_own_loop, tile_bytes
from ..analysis.matmuls import split_of, tensor_core_matmuls
from ..analysis.ordering import ordering_ops
from ..rewriting import erase
from .boxes import Boxes
from .chunks import Chunks
from .rings import SLOT_BARRIERS, address_obstacle, goes_by_tma, staged_copies
from .staging import slots_that_fit, split_by_rows

_ORDERS = (0, 1), (1, 0)


def holds_accumulator(store: tile.StoreOp) -> bool:
    """Whether a store's tile is laid out as a matmul's result or its transpose, however that is divided."""
    if len(shape := tile.shape_of(store.value.type)) != 2 or "wgmma" not in architecture_of(store).features:
        return False
    layout = tile.layout_of(store.value)
    splits = {x: split_of(architecture_of(store), shape[x[0]], shape[x[1]], layout.warps) for x in _ORDERS}
    return any(split and split.layout.transposed(order) == layout for order, split in splits.items())


def _combines_in_a_loop(store: tile.StoreOp, launch: host.LaunchOp) -> bool:
    return bool(store.combine) and any(
        map(tensor_core_matmuls, filter(is_own_loop, ancestors(store, launch)))
    )


def _chunk_type(store: tile.StoreOp, most: int) -> tile.SharedType | None:
    """The widest equal share of a tile's columns that fits in `most` bytes, if its layout lets it be cut."""
    (rows, columns), size = tile.shape_of(store.value.type), tile.dtype_of(store.value.type).bytes
    if (atom := widest_swizzle_atom((rows, columns), size, 1)) is None:
        return None
    widths = range(columns, 0, -atom.width // size) if split_by_rows(store) else [columns]
    width = next((x for x in widths if columns % x == 0 and rows * x * size <= most), None)
    return None if width is None else tile.SharedType((rows, width), tile.element_of(store.value.type), atom)


def _send(store: tile.StoreOp, type: tile.SharedType, ring: channel.CreateOp, launch: host.LaunchOp) -> None:
    assert type.swizzle_atom is not None
    builder, (rows, width) = Builder.before(store), type.shape
    origins = [(0, left) for left in range(0, store.extents[1], width)]
    chunks = Chunks(store, launch, origins, type.shape, eager=False)
    boxes = Boxes(builder, store, launch, type.swizzle_atom, rows)
    for number, (_, left) in enumerate(origins):
        chunk = chunks.chunk(builder, number)
        for side in channel.SIDES:
            index = builder.value(channel.AcquireOp(ring.result, side), "slot")
            slot = builder.value(tile.SlotOp(ring.buffers[0], index, type))
            if side == "producer":
                builder.insert(tile.WriteOp(chunk, slot, builder.indices([0, 0])))
            else:
                _copy_out(builder, store, slot, boxes, left)
            builder.insert(channel.ReleaseOp(ring.result, index, side))
    erase(store)


def _copy_out(builder: Builder, store: tile.StoreOp, slot: SSAValue, boxes: Boxes, left: int) -> None:
    (rows, width), combine = tile.shape_of(slot.type), store.combine and store.combine.data
    for column, row in product(range(0, width, boxes.width), range(0, rows, boxes.height)):
        origin, place = boxes.origin(row, column), boxes.coordinates((row, left + column))
        builder.insert(async_copy.StoreOp(slot, origin, boxes.map, place, combine=combine))
    builder.insert(async_copy.CommitOp("stores"))
    builder.insert(async_copy.WaitOp("stores", 0))


def _has_a_spare_warp(launch: host.LaunchOp) -> bool:
    """Whether one thread will issue all the loads, and the roles will need no other synchronisation."""
    scheduled = LaunchSchedule.ping_pong.is_set(launch) or LaunchSchedule.dynamic_tiles.is_set(launch)
    return not (scheduled or ordering_ops(launch)) and all(map(goes_by_tma, staged_copies(launch)))


def send_to_store_role(launch: host.LaunchOp, stores: list[tile.StoreOp]) -> bool:
    """Rewrite all the stores that TMA can do, and return True, or else leave them all alone."""
    repeated = [op for op in stores if _combines_in_a_loop(op, launch)]
    if not (repeated and all(map(holds_accumulator, stores)) and _has_a_spare_warp(launch)):
        return False
    inputs = [x for op in stores for x in (op.view, *op.at, *control_dependences(op, launch))]
    size = max(tile_bytes(op.value) for op in repeated)
    types = {op: type for op in stores if (type := _chunk_type(op, size))}
    if len(types) < len(stores) or address_obstacle(inputs, launch):
        return False
    stage = max(types.values(), key=lambda type: (type.bytes, type.alignment))
    if not all(type.fits_in(stage) for type in types.values()):
        return False
    if slots_that_fit(launch, stage.bytes + SLOT_BARRIERS) < 1:
        return False
    top = Builder.before(stores[0]).at_start(launch.body.block)
    ring = top.insert(channel.CreateOp("results", 1, [top.value(tile.AllocOp("results", stage), "results")]))
    for store, type in types.items():
        _send(store, type, ring, launch)
    return True
