"""`tcgen05`: tensor memory, and MMAs whose shapes, dtypes and operands all come from real descriptors.

It shares no table with the code generator, so that each checks the other. An MMA accumulates in f64 and
rounds once per instruction; how the hardware rounds within an instruction is not documented.
"""

from __future__ import annotations

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from ...hardware.architectures import LANES
from ..checker import CheckedBlock, Event, Site
from ..tensor_map import CHUNK_BYTES, swizzled
from .decoding import F32, PRED, S32, TYPES, U16, U32, U64, Operands, semantics
from .floats import canonical
from .memory import cluster_place
from .state import LANE_NUMBERS, SHARED_BASE, Action, Lanes, WarpState
from .wgmma import K_BYTES, values_of

LANE_GROUP = 16  # The checker tracks the lanes of tensor memory in groups of this size.
_SWIZZLES = {0: 0, 2: 128, 4: 64, 6: 32}  # The swizzle width for each value of a descriptor's top three bits.
_DTYPES = {
    "f16": {0: "f16", 1: "bf16"},
    "tf32": {2: "tf32"},
    "i8": {0: "u8", 1: "s8"},
    "f8f6f4": {0: "e4m3", 1: "e5m2"},
}
GROUP = r"cta_group::([12])"


class MmaDescriptor(NamedTuple):
    """A decoded instruction descriptor."""

    m: int
    n: int
    a: str
    b: str
    accumulator: str
    a_mn_major: bool
    b_mn_major: bool


@cache
def decode_mma(kind: str, bits: int, blocks: int) -> MmaDescriptor | None:
    """Decode a descriptor. None if it is invalid, sparse, negated, saturating or accumulates in f16."""
    a, b = (_DTYPES[kind].get(bits >> shift & 7) for shift in (7, 10))
    m, n = (bits >> 24 & 31) << 4, (bits >> 17 & 63) << 3
    shaped = m in ((64, 128) if blocks == 1 else (256,)) and 0 < n <= 256 and n % (8 * blocks) == 0
    if not (a and b and shaped) or bits & 0xE080604F or bits >> 4 & 3 != (2 if kind == "i8" else 1):
        return None
    return MmaDescriptor(
        m, n, a, b, "s32" if kind == "i8" else "f32", bool(bits >> 15 & 1), bool(bits >> 16 & 1)
    )


@lru_cache(maxsize=1024)
def operand_chunks(descriptor: int, rows: int, size: int, mn_major: bool) -> np.ndarray | None:
    """The addresses of an operand's 16-byte chunks: `[row, 2]`, or `[k, chunks]` if it is MN-major."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * CHUNK_BYTES for shift in (0, 16, 32))
    swizzle = _SWIZZLES.get(descriptor >> 61)
    if swizzle is None or descriptor >> 46 & 0x7FFF != 1 or (mn_major and size == 4):
        return None
    lines, length = (K_BYTES // size, rows * size) if mn_major else (rows, K_BYTES)
    line, byte = np.arange(lines)[:, None], np.arange(0, length, CHUNK_BYTES)
    if swizzle:
        along = byte // swizzle * leading + byte % swizzle if mn_major else byte
        offsets = line // 8 * stride + line % 8 * swizzle + along
    elif mn_major:
        offsets = byte // CHUNK_BYTES * stride + line // 8 * leading + line % 8 * CHUNK_BYTES
    else:
        offsets = line // 8 * stride + line % 8 * CHUNK_BYTES + byte // CHUNK_BYTES * leading
    return swizzled(start + offsets, swizzle)


def accumulator_lanes(rows: int) -> np.ndarray:
    """The lane of each of one block's accumulator rows, relative to the lane of its address."""
    row = np.arange(rows)
    return row if rows == 128 else 32 * (row // 16) + row % 16


@cache
def transfer_cells(shape: str, repeats: int) -> tuple[np.ndarray, np.ndarray]:
    """The lane and column of each `[register, thread]` of a load or a store, relative to its address."""
    each = {"32x32b": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4}[shape]
    i, t = np.indices((each * repeats, LANES))
    return {
        "32x32b": (t, i),
        "16x64b": (t // 4 + 8 * (t % 2), 2 * i + t // 2 % 2),
        "16x128b": (t // 4 + 8 * (i % 2), 4 * (i // 2) + t % 4),
        "16x256b": (t // 4 + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * (t % 4) + i % 2),
    }[shape]


def _place(address: int) -> tuple[int, int]:
    return address >> 16, address & 0xFFFF


def one_thread(state: WarpState, lanes: Lanes, site: Site) -> int:
    """The one lane that issues MMAs. A commit covers only the MMAs of its own thread."""
    issuers = state.issuers.setdefault(state.warp.mma, np.zeros(LANES, bool))
    issuers[lanes] = True
    if np.count_nonzero(issuers) > 1:
        headline = f"lanes {LANE_NUMBERS[issuers].tolist()} of one warp start or commit MMAs"
        raise state.error(site, headline, "leave both to one thread, chosen by elect.sync")
    return int(issuers.argmax())


@semantics(rf"tcgen05\.alloc\.{GROUP}\.sync\.aligned\.shared::cta\.b32")
def _allocate(operands: Operands, blocks: str) -> Action:
    mailbox, columns, site = operands.address(0, U32), operands.integer(1), operands.site

    def run(state: WarpState, lanes: Lanes) -> None:
        state.require_whole_warp(lanes, site)
        offset = int(mailbox(state, lanes)[0]) - state.shared_base
        state.block.tensor_memory.reserve(state.warp, site, columns, int(blocks), offset)

    return run


@semantics(rf"tcgen05\.relinquish_alloc_permit\.{GROUP}\.sync\.aligned")
def _relinquish(operands: Operands, blocks: str) -> Action:
    def run(state: WarpState, lanes: Lanes) -> None:
        state.require_whole_warp(lanes, operands.site)
        state.block.tensor_memory.use_group(state.warp, operands.site, int(blocks))
        state.block.tensor_memory.relinquish()

    return run


@semantics(rf"tcgen05\.dealloc\.{GROUP}\.sync\.aligned\.b32")
def _free(operands: Operands, blocks: str) -> Action:
    base, columns, site = operands.reader(0, U32), operands.integer(1), operands.site

    def run(state: WarpState, lanes: Lanes) -> None:
        state.require_whole_warp(lanes, site)
        address = state.uniform(base(state), lanes, site)
        state.block.tensor_memory.free(state.warp, site, address, columns, int(blocks))

    return run


@semantics(r"tcgen05\.(ld|st)\.sync\.aligned\.(32x32b|16x64b|16x128b|16x256b)\.x(\d+)\.b32")
def _transfer(operands: Operands, verb: str, shape: str, repeats: str) -> Action:
    (rows, cells), write, site = transfer_cells(shape, int(repeats)), verb == "st", operands.site
    address = operands.address(0 if write else 1, U32)
    slots = operands.vector(1 if write else 0, U32, len(rows), write=not write)
    height, width = int(rows.max()) + 1, int(cells.max()) + 1

    def run(state: WarpState, lanes: Lanes) -> None:
        state.require_whole_warp(lanes, site)
        lane, column = _place(state.uniform(address(state, lanes), slice(None), site))
        if lane % LANE_GROUP:
            raise state.error(
                site, f"an access starts at lane {lane}", f"start at a multiple of {LANE_GROUP}"
            )
        memory, lane_groups = (
            state.block.tensor_memory,
            slice(lane // LANE_GROUP, (lane + height) // LANE_GROUP),
        )
        memory.transfer(state.warp, site, lane_groups, range(column, column + width), write)
        if write:
            memory.data[lane + rows, column + cells] = state.joined(slots, U32).reshape(rows.shape)
        else:
            for slot, value in zip(slots, memory.data[lane + rows, column + cells]):
                state.registers[slot] = value

    return run


@semantics(r"tcgen05\.wait::(ld|st)\.sync\.aligned")
def _wait(operands: Operands, verb: str) -> Action:
    def run(state: WarpState, lanes: Lanes) -> None:
        state.require_whole_warp(lanes, operands.site)
        queues = state.block.tensor_memory.accessors[state.warp.index].queues
        queues["loads" if verb == "ld" else "stores"].wait_all()

    return run


@semantics(r"tcgen05\.fence::(before|after)_thread_sync")
def _fence(operands: Operands, side: str) -> Action:
    return lambda state, lanes: state.block.tensor_memory.accessors[state.warp.index].fence(side)


@semantics(rf"tcgen05\.commit\.{GROUP}\.mbarrier::arrive::one\.shared::cluster(\.multicast::cluster)?\.b64")
def _commit(operands: Operands, blocks: str, multicast: str) -> Action:
    address, site = operands.address(0, U32), operands.site
    masks = operands.reader(1, U16) if multicast else None

    def run(state: WarpState, lanes: Lanes) -> None:
        warp, lane = state.warp, one_thread(state, lanes, site)
        state.block.tensor_memory.use_group(warp, site, int(blocks))
        block, offset = cluster_place(state, int(address(state, lanes)[0]), site)
        mask = int(masks(state)[lane]) if masks else 1 << block.rank
        for rank in (rank for rank in range(mask.bit_length()) if mask >> rank & 1):
            block.cluster.peer(warp, site, rank).mbarrier(warp, site, offset).arrive_after_mmas(warp, site)

    return run


class IssuedMma(NamedTuple):
    """One MMA in flight, through which its operands are read."""

    state: WarpState
    site: Site
    event: Event

    def read(self, block: CheckedBlock, descriptor: int, chunks: np.ndarray | None) -> np.ndarray:
        """The bytes of each line of `chunks`."""
        if chunks is None:
            fix = "set bit 46, leave the base offset 0, and use a swizzle code of 0, 2, 4 or 6"
            raise self.state.error(
                self.site, f"the simulator cannot follow the descriptor {descriptor:#x}", fix
            )
        data = block.shared.read(self.state.warp, chunks - SHARED_BASE, CHUNK_BYTES, self.site, self.event)
        return data.reshape(len(chunks), -1)

    def shared(
        self, block: CheckedBlock, descriptor: int, rows: int, kind: str, mn_major: bool
    ) -> np.ndarray:
        """An operand in shared memory, as `[row, k]`."""
        chunks = operand_chunks(descriptor, rows, TYPES[kind].itemsize, mn_major)
        values = values_of(self.read(block, descriptor, chunks), kind)
        return values.T if mn_major else values

    def cells(
        self,
        block: CheckedBlock,
        address: int,
        rows: int,
        columns: int,
        read: bool = True,
        write: bool = False,
    ) -> tuple[np.ndarray, slice]:
        """Check an access to `rows` rows of tensor memory, and give their index."""
        lane, column = _place(address)
        if lane not in ((0,) if rows == 128 else (0, LANE_GROUP)):
            fix = "start at lane 0, or at lane 16 for 64 rows"
            raise self.state.error(self.site, f"an MMA of {rows} rows starts at lane {lane}", fix)
        lane_groups, span = slice(lane // LANE_GROUP, None, 128 // rows), range(column, column + columns)
        block.tensor_memory.access(
            self.state.warp, self.site, self.event, lane_groups, span, read=read, write=write
        )
        return lane + accumulator_lanes(rows), slice(span.start, span.stop)


@semantics(rf"tcgen05\.mma\.{GROUP}\.kind::(f16|tf32|i8|f8f6f4)")
def _multiply(operands: Operands, group: str, kind: str) -> Action:
    site, target = operands.site, operands.address(0, U32)
    a_address = None if isinstance(operands.words[1], str) else operands.address(1, U32)
    a_descriptor = None if a_address else operands.reader(1, U64)
    b_descriptor, bits, adds = operands.reader(2, U64), operands.reader(3, U32), operands.reader(4, PRED)

    def run(state: WarpState, lanes: Lanes) -> None:
        lane, blocks = one_thread(state, lanes, site), state.block.pair(state.warp, site, int(group))
        descriptor = decode_mma(kind, word := int(bits(state)[lane]), len(blocks))
        if descriptor is None or (a_address and (descriptor.a_mn_major or descriptor.m < 128)):
            fix = "describe a dense MMA, with a shape and dtypes that this kind and group support"
            raise state.error(site, f"the simulator cannot follow the instruction descriptor {word:#x}", fix)
        issue, add = IssuedMma(state, site, state.warp.mma.issue()), bool(adds(state)[lane])
        rows, columns = descriptor.m // len(blocks), descriptor.n // len(blocks)
        right = int(b_descriptor(state)[lane])
        b = np.concatenate(
            [issue.shared(x, right, columns, descriptor.b, descriptor.b_mn_major) for x in blocks]
        )
        for block in blocks:
            data = block.tensor_memory.data
            if a_descriptor:
                a = issue.shared(
                    block, int(a_descriptor(state)[lane]), rows, descriptor.a, descriptor.a_mn_major
                )
            else:
                assert a_address is not None
                cells = issue.cells(block, int(a_address(state, lanes)[0]), rows, K_BYTES // 4)
                a = values_of(data[cells].view(np.uint8), descriptor.a)
            cells = issue.cells(block, int(target(state, lanes)[0]), rows, descriptor.n, read=add, write=True)
            total = a @ b.T + (data[cells].view(TYPES[descriptor.accumulator]) if add else 0)
            result = total.astype(np.int64).astype(S32) if kind == "i8" else canonical(total.astype(F32))
            data[cells] = result.view(U32)

    return run
