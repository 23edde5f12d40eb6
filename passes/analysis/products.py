"""Which products the tensor cores take, and what their accumulators cost in registers."""

from collections import Counter, defaultdict
from math import prod

from xdsl.ir import Operation, SSAValue

from ...dialects import tile, warp
from ...dialects.levels import allows_tf32, architecture_of
from ...hardware import mma_sync, tcgen05, wgmma
from ...hardware.architectures import LANES, WARPGROUP, Architecture
from ...hardware.multiplicands import is_fp8, multiplies
from ...hardware.wgmma import REGISTER_BYTES
from .flow import carried_position, elementwise_chain, is_tile, ops_of

LOADER_REGISTERS = 24  # The least that a role can keep, and enough for one thread that issues TMA loads.
WORKING_REGISTERS = 24  # What a thread needs beside its tiles: addresses, counters and values in passing.
FRAGMENT_ROOM = 120  # Registers for two steps' fragments, and for the addresses of a warp that loads its own.


def on_tensor_cores(op: Operation) -> bool:
    if not isinstance(op, tile.MatmulOp):
        return False
    operand, result = tile.format_of(op.left.type), tile.format_of(op.result.type)
    return multiplies(architecture_of(op), operand, result, allows_tf32(op))


def tensor_products(kernel: Operation) -> list[tile.MatmulOp]:
    return [op for op in ops_of(kernel) if isinstance(op, tile.MatmulOp) and on_tensor_cores(op)]


def scaled_sides(op: tile.MatmulOp) -> list[tile.DequantizeOp]:
    """What gives a block-scaled product its two operands. Any other product has none."""
    flip = op.right.owner
    sides = [op.left.owner, flip.source.owner if isinstance(flip, tile.TransposeOp) else None]
    found = [side for side in sides if isinstance(side, tile.DequantizeOp)]
    return found if len(found) == 2 else []


def stored_operands(op: tile.MatmulOp) -> list[SSAValue]:
    """The left and right operands as the tensor cores read them, and then any scales."""
    sides = scaled_sides(op)
    return [*(side.codes for side in sides), *(x for side in sides for x in side.scales)] or [
        op.left,
        op.right,
    ]


def split_of(target: Architecture, m: int, n: int, warps: int) -> wgmma.Split | None:
    """How so many warps share an m x n sum, if they can, on a target whose products are asynchronous."""
    return (tcgen05 if "tcgen05" in target.features else wgmma).split(m, n, warps)


def warp_split(op: tile.MatmulOp) -> mma_sync.Split | None:
    """How a role shares a product for `mma.sync`. Warps sharing rows would each compute a held operand."""
    role = warp.role_of(op)
    by_rows = any(is_tile(product.left) for product in tensor_products(role))
    m, n = tile.shape_of(op.result.type)
    return mma_sync.split(m, n, role.warps.data, by_rows)


def takes_held_left(op: tile.MatmulOp, warps: int) -> bool:
    """Whether a product's left operand can skip shared memory. Blackwell's goes through tensor memory."""
    if "tcgen05" not in architecture_of(op).features:
        return True
    (m, k), n = tile.shape_of(op.left.type), tile.shape_of(op.right.type)[1]
    splits = [tcgen05.split(m, extent, warps) for extent in (k, n)]
    by_rows = all(isinstance(split, tcgen05.Split) and split.column_groups == 1 for split in splits)
    return by_rows and tile.format_of(op.left.type).bytes == 2 and n % tcgen05.COLUMN_STEP == 0


def registers_of(value: SSAValue, warps: int) -> int:
    """What a tile takes of each thread when `warps` warps share it evenly."""
    size = prod(tile.shape_of(value.type)) * tile.format_of(value.type).bytes
    return -(-size // (REGISTER_BYTES * LANES * warps))


def _promoted_sum(op: tile.MatmulOp) -> SSAValue | None:
    """The loop's variable to which ordinary arithmetic adds an fp8 product, whole or as one of its pieces."""
    if op.accumulator or not is_fp8(tile.format_of(op.left.type)):
        return None
    last = elementwise_chain(op)[-1]
    if (use := last.results[0].get_unique_use()) and isinstance(use.operation, tile.ConcatOp):
        last = use.operation
    return None if last is op or carried_position(last) is None else last.results[0]


def accumulator_registers(kernel: Operation, warps: int) -> int:
    """The most that the accumulators of one block of code take. A chain of products counts once.

    So do the products that are promoted: each is added to its sum before the next one starts.
    """
    totals, promoted = Counter[object](), defaultdict[object, dict[SSAValue, int]](dict)
    for op in tensor_products(kernel):
        if total := _promoted_sum(op):
            promoted[op.parent_block()][total] = registers_of(op.result, warps)
        elif not (op.accumulator and on_tensor_cores(op.accumulator.owner)):  # pyright: ignore[reportArgumentType]
            totals[op.parent_block()] += registers_of(op.result, warps)
    for block, sums in promoted.items():
        totals[block] += max(sums.values()) + sum(registers_of(total, warps) for total in sums)
    return max(totals.values(), default=0)


def computing_registers(target: Architecture, warps: int, loader: int = LOADER_REGISTERS) -> int:
    """What each of `warps` computing warps can have beside a loading warpgroup that keeps `loader`."""
    if target.multiplies_by_warp:  # They load for themselves.
        return target.registers_per_thread(warps)
    pool = target.registers_per_thread(warps + WARPGROUP) * (warps + WARPGROUP)
    return min((pool - loader * WARPGROUP) // warps // 8 * 8, target.thread_registers)
