"""`wgmma`: operands read through real descriptors, and the rules for the registers that it uses.

Each warp computes its own 16 of the 64 rows, so the warps need not synchronise here. An MMA accumulates in
f64 and rounds once per instruction. That is exact wherever the hardware is, and otherwise a little more
accurate.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from ...errors import CheckError, RaceError
from ...hardware.architectures import LANES, WARPGROUP
from ...hardware.mma_dtypes import TF32_MASK
from ...hardware.sparsity import ORDER_FIX
from ..checker import Event, Site, Task, describe, report, touched_in_flight
from ..elements import as_int4, decompress
from ..tensor_map import CHUNK_BYTES, swizzled
from .decoding import PRED, TYPES, U32, U64, Operands, Slots, semantics
from .floats import F64, canonical
from .state import SHARED_BASE, Action, Lanes, MmaUse, WarpState

WARP_ROWS = 16
K_BYTES = 32  # The bytes along K that one instruction reads.
A_REGISTERS = 4
_SWIZZLES = (0, 128, 64, 32)  # The swizzle width for each value of a descriptor's top two bits.


@lru_cache(maxsize=1024)
def _chunks(descriptor: int, first_row: int, rows: int, mn_major: bool, steps: int) -> np.ndarray:
    """The offsets of an operand's 16-byte chunks: `[row, 2 * steps]`, or if MN-major `[k, rows / 8]`."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * CHUNK_BYTES for shift in (0, 16, 32))
    swizzle, base_offset = _SWIZZLES[descriptor >> 62], descriptor >> 49 & 7
    if mn_major:  # Only 16-bit types can be MN-major, so each step has K = 16.
        line, byte = np.arange(16 * steps), np.arange(2 * first_row, 2 * (first_row + rows), CHUNK_BYTES)
        if not swizzle:
            leading, stride = stride, leading
    else:
        line, byte = np.arange(first_row, first_row + rows), np.arange(0, K_BYTES * steps, CHUNK_BYTES)
    # A swizzle atom has eight lines. A line that is wider than the atom continues in the next atom.
    pitch = swizzle or CHUNK_BYTES
    offsets = (line // 8 * stride + line % 8 * pitch)[:, None] + byte // pitch * leading + byte % pitch
    return swizzled(start + offsets, swizzle, base_offset) - SHARED_BASE


@cache
def _value_table(kind: str) -> np.ndarray:
    """The value of every bit pattern of a narrow type: looking up is faster than NumPy's conversions."""
    size = TYPES[kind].itemsize
    return np.arange(2 ** (8 * size), dtype=f"u{size}").view(TYPES[kind]).astype(F64)


def values_of(data: np.ndarray, kind: str) -> np.ndarray:
    if kind == "tf32":
        return (data.view(U32) & U32.type(TF32_MASK)).view(TYPES[kind]).astype(F64)
    if kind in ("s4", "u4"):
        return as_int4(data.view(np.int8 if kind == "s4" else np.uint8), data.ndim - 1).astype(F64)
    return _value_table(kind).take(data.view(f"u{TYPES[kind].itemsize}"))


def _shared_operand(
    state: WarpState,
    site: Site,
    event: Event,
    descriptor: int,
    rows: range,
    kind: str,
    mn_major: bool,
    steps: int = 1,
) -> np.ndarray:
    """An operand in shared memory as `[row, k]`, for `steps` steps of 32 bytes along K."""
    chunks = _chunks(descriptor, rows.start, len(rows), mn_major, steps)
    data = state.block.shared.read(state.warp, chunks, CHUNK_BYTES, site, event)
    values = values_of(data.reshape(len(chunks), -1), kind)
    return values.T if mn_major else values


def register_operand(state: WarpState, slots: list[int], kind: str) -> np.ndarray:
    """Register 2h + l of lane 4g + q holds word 4h + q of row 8l + g."""
    words = state.joined(slots, U32).reshape(2, 2, 8, 4)
    return values_of(words.transpose(1, 2, 0, 3).reshape(WARP_ROWS, -1), kind)


def decompressed(
    state: WarpState, site: Site, values: np.ndarray, metadata: np.ndarray, selector: int
) -> np.ndarray:
    """A warp's rows of a sparse A. Lane 4g + q has the metadata of rows g and g + 8 (of one, for 8 bits)."""
    words = metadata.view(np.uint16).reshape(8, 2, 2, 2)  # Indexed by g, the two bits of q, and the half.
    rows = words[:, selector].transpose(2, 0, 1) if values.shape[1] == 16 else words.transpose(2, 0, 1, 3)
    try:
        return decompress(values, rows.reshape(WARP_ROWS, -1))
    except CheckError as error:
        raise state.error(site, str(error), ORDER_FIX) from None


def accumulate(
    state: WarpState, slots: list[int], product: np.ndarray, dtype: np.dtype, start: list[int]
) -> None:
    """Element 4c + 2l + e of lane 4g + q is row 8l + g, column 8c + 2q + e."""
    pairs = product.reshape(2, 8, -1, 4, 2)
    order = (2, 0, 1, 3, 4) if dtype.itemsize == 2 else (2, 0, 4, 1, 3)  # Two f16 share a register.
    total = pairs.transpose(order).reshape(len(slots), -1)
    registers = state.registers
    if start:
        total = total + state.joined(start, dtype).reshape(total.shape)
    result = total.astype(np.int64).astype(dtype) if dtype.kind == "i" else canonical(total.astype(dtype))
    for slot, value in zip(slots, result.view(U32).reshape(-1, LANES)):
        registers[slot] = value


def _hold_registers(state: WarpState, slots: Slots, registers: list[int], use: MmaUse) -> None:
    """Give registers to a wgmma. Two in flight may share only A operands, or accumulators of one shape."""
    uses, unfenced = state.mma_uses, state.unfenced or {}
    for slot in unfenced.keys() & registers:
        site, written = unfenced[slot]
        if written or use.shape:
            raise _missing_fence(
                state, use.site, f"{slots.names[slot]} is touched by: {describe(state.warp, site)}"
            )
    for earlier in set(map(uses.get, registers)):
        if earlier and earlier.shape != use.shape and not state.warp.knows(earlier.event):
            name = next(slots.names[slot] for slot in registers if uses.get(slot) is earlier)
            raise touched_in_flight(state.warp, use.site, f"register {name}", earlier.site)
    uses.update(dict.fromkeys(registers, use))


def _missing_fence(state: WarpState, site: Site, fact: str) -> RaceError:
    fix = "put wgmma.fence after the last ordinary use of its registers, and before the wgmma"
    return RaceError(report("missing wgmma.fence", fact, f"MMA: {describe(state.warp, site)}", fix=fix))


def guard_mma_registers(action: Action, members: Sequence[Operands]) -> Action:
    """Make ordinary instructions check the registers that they share with any wgmma of the kernel."""
    names, mma_registers = members[0].slots.names, members[0].slots.mma_registers
    watched = [
        (slot, slot in member.writes, member.site)
        for member in members
        for slot in sorted(mma_registers.intersection(member.reads + member.writes))
    ]
    if not watched or members[0].site.what.startswith("wgmma"):
        return action

    def run(state: WarpState, lanes: Lanes) -> Task | None:
        for slot, written, site in watched:
            use = state.mma_uses.get(slot)
            if use and (written or use.shape) and not state.warp.knows(use.event):
                what = f"{'accumulator' if use.shape else 'operand'} register {names[slot]}"
                raise touched_in_flight(state.warp, site, what, use.site)
            if state.unfenced is not None and (written or slot not in state.unfenced):
                state.unfenced[slot] = (site, written)
        return action(state, lanes)

    return run


@semantics(r"wgmma\.mma_async\.sync\.aligned\.(m64n(\d+)k16)\.(f32|f16)\.(f16|bf16)\.(\4)")
@semantics(r"wgmma\.mma_async\.sync\.aligned\.(m64n(\d+)k8)\.(f32)\.(tf32)\.(tf32)")
@semantics(r"wgmma\.mma_async\.sync\.aligned\.(m64n(\d+)k32)\.(f32|f16)\.(e4m3|e5m2)\.(e4m3|e5m2)")
@semantics(r"wgmma\.mma_async\.sync\.aligned\.(m64n(\d+)k32)\.(s32)\.(s8|u8)\.(s8|u8)")
@semantics(r"wgmma\.mma_async\.sp\.sync\.aligned\.(m64n(\d+)k32)\.(f32|f16)\.(f16|bf16)\.(\4)")
@semantics(r"wgmma\.mma_async\.sp\.sync\.aligned\.(m64n(\d+)k64)\.(f32|f16)\.(e4m3|e5m2)\.(e4m3|e5m2)")
@semantics(r"wgmma\.mma_async\.sp\.sync\.aligned\.(m64n(\d+)k64)\.(s32)\.(s8|u8)\.(s8|u8)")
def _multiply(
    operands: Operands, shape: str, n: str, accumulator_kind: str, a_kind: str, b_kind: str
) -> Action:
    steps = int(shape.partition("k")[2]) * TYPES[b_kind].itemsize // K_BYTES  # A sparse wgmma has two.
    metadata, selector = (operands.vector(3, U32, 1), operands.integer(4)) if steps > 1 else ([], 0)
    flags = 5 if metadata else 3
    columns, dtype, site = int(n), TYPES[accumulator_kind], operands.site
    accumulators = operands.vector(0, U32, columns * dtype.itemsize // 8, write=True)
    a_registers = operands.vector(1, U32, A_REGISTERS) if len(operands.names(1)) > 1 else []
    a_descriptor = None if a_registers else operands.reader(1, U64)
    b_descriptor, add = operands.reader(2, U64), operands.reader(flags, PRED)
    operands.slots.mma_registers.update(accumulators, a_registers, metadata)
    sign = 1 if dtype.kind == "i" else operands.integer(flags + 1) * operands.integer(flags + 2)
    may_transpose = TYPES[a_kind].itemsize == 2
    a_mn_major = may_transpose and not a_registers and bool(operands.integer(flags + 3))
    b_mn_major = may_transpose and bool(operands.integer(flags + (3 if a_registers else 4)))

    def run(state: WarpState, lanes: Lanes) -> None:
        state.require_whole_warp(lanes, site)
        state.follow_warpgroup(site)
        if state.unfenced is None:
            raise _missing_fence(state, site, "a warp's first wgmma needs one, whatever its registers")
        event = state.warp.mma.issue()
        _hold_registers(state, operands.slots, accumulators, MmaUse(event, site, shape))
        if a_descriptor:
            first = state.warp.index % WARPGROUP * WARP_ROWS
            descriptor = state.uniform(a_descriptor(state), lanes, site)
            a = _shared_operand(
                state, site, event, descriptor, range(first, first + WARP_ROWS), a_kind, a_mn_major
            )
        else:
            _hold_registers(state, operands.slots, a_registers, MmaUse(event, site, None))
            a = register_operand(state, a_registers, a_kind)
        if metadata:
            _hold_registers(state, operands.slots, metadata, MmaUse(event, site, None))
            a = decompressed(state, site, a, state.joined(metadata, U32), selector)
        descriptor = state.uniform(b_descriptor(state), lanes, site)
        b = _shared_operand(state, site, event, descriptor, range(columns), b_kind, b_mn_major, steps)
        accumulate(
            state,
            accumulators,
            (sign * a) @ b.T,
            dtype,
            accumulators if state.uniform(add(state), lanes, site) else [],
        )

    return run


@semantics(r"wgmma\.(fence|commit_group|wait_group)\.sync\.aligned")
def _control(operands: Operands, verb: str) -> Action:
    pending, site = operands.integer(0) if verb == "wait_group" else 0, operands.site

    def run(state: WarpState, lanes: Lanes) -> None:
        state.require_whole_warp(lanes, site)
        state.follow_warpgroup(site)
        if verb == "fence":
            state.unfenced = {}
        elif verb == "commit_group":
            state.warp.mma.commit()
        else:
            state.warp.mma.wait(pending)

    return run


def check_warpgroups(states: list[WarpState]) -> None:
    """Check, once a block has ended, that each warpgroup's warps ran the same warpgroup instructions."""
    for first in range(0, len(states), WARPGROUP):
        group = states[first : first + WARPGROUP]
        for state in group:
            for site, times in state.warpgroup_steps.items():
                if [other.warpgroup_steps[site] for other in group] != [times] * WARPGROUP:
                    headline = "only some warps of a warpgroup run an instruction that needs all four"
                    raise state.error(
                        site, headline, "give the role whole warpgroups, from a warp that is a multiple of 4"
                    )
