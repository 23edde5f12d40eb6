"""Which matmuls run on the tensor cores, and how many registers their accumulators take."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import tile, warp
from ...dialects.levels import allows_tf32, architecture_of
from ...hardware import mma_sync, tcgen05, wgmma
from ...hardware.architectures import LANES, WARPGROUP, Architecture
from ...hardware.mma_dtypes import multiplies
from ...hardware.wgmma import REGISTER_BYTES
from .flow import carried_position, elementwise_chain, is_tile, ops_of, terminator, tile_bytes, uses_within

# The fewest registers that a role can keep. They are enough for one thread that issues TMA loads.
LOADER_REGISTERS = 24
WORKING_REGISTERS = 24  # What a thread needs besides its tiles, for addresses, counters and temporaries.
# Registers for the fragments of two K steps, and for the addresses of a warp that loads its own operands.
FRAGMENT_ROOM = 120


def on_tensor_cores(op: Operation) -> bool:
    if not isinstance(op, tile.MatmulOp):
        return False
    operand, result = tile.dtype_of(op.left.type), tile.dtype_of(op.result.type)
    return multiplies(architecture_of(op), operand, result, allows_tf32(op))


def tensor_core_matmuls(kernel: Operation) -> list[tile.MatmulOp]:
    return [op for op in ops_of(kernel) if isinstance(op, tile.MatmulOp) and on_tensor_cores(op)]


def scaled_sides(op: tile.MatmulOp) -> list[tile.DequantizeOp]:
    """The ops that dequantise the two operands of a block-scaled matmul. Any other matmul has none."""
    flip = op.right.owner
    sides = [op.left.owner, flip.source.owner if isinstance(flip, tile.TransposeOp) else None]
    found = [side for side in sides if isinstance(side, tile.DequantizeOp)]
    return found if len(found) == 2 else []


def stored_operands(op: tile.MatmulOp) -> list[SSAValue]:
    """The left and right operands as the tensor cores read them, followed by any scales."""
    sides = scaled_sides(op)
    return [*(side.codes for side in sides), *(x for side in sides for x in side.scales)] or [
        op.left,
        op.right,
    ]


def split_of(target: Architecture, m: int, n: int, warps: int) -> wgmma.WgmmaSplit | None:
    """How `warps` warps share an m x n accumulator, if they can, on a target with asynchronous MMAs."""
    return (tcgen05 if "tcgen05" in target.features else wgmma).split(m, n, warps)


def warp_split(op: tile.MatmulOp) -> mma_sync.MmaSyncSplit | None:
    """How the warps of a role share a matmul for `mma.sync`.

    If a left operand is computed in registers, the warps should divide the rows. Warps that shared the same
    rows would each have to compute that operand.
    """
    role = warp.role_of(op)
    by_rows = any(is_tile(matmul.left) for matmul in tensor_core_matmuls(role))
    m, n = tile.shape_of(op.result.type)
    return mma_sync.split(m, n, role.warps.data, by_rows)


def takes_left_from_registers(op: tile.MatmulOp, warps: int) -> bool:
    """Whether a matmul's left operand can bypass shared memory. On Blackwell it uses tensor memory."""
    if "tcgen05" not in architecture_of(op).features:
        return True
    (m, k), n = tile.shape_of(op.left.type), tile.shape_of(op.right.type)[1]
    splits = [tcgen05.split(m, extent, warps) for extent in (k, n)]
    by_rows = all(isinstance(split, tcgen05.Tcgen05Split) and split.column_groups == 1 for split in splits)
    return by_rows and tile.dtype_of(op.left.type).bytes == 2 and n % tcgen05.COLUMN_STEP == 0


def registers_of(value: SSAValue, warps: int) -> int:
    """The registers that a tile takes in each thread, when `warps` warps share it evenly."""
    return -(-tile_bytes(value) // (REGISTER_BYTES * LANES * warps))


def promoted_accumulator(op: tile.MatmulOp) -> SSAValue | None:
    """The loop-carried value to which elementwise ops add the result of a matmul, whole or in pieces."""
    if op.accumulator:
        return None
    last = elementwise_chain(op)[-1]
    if (use := last.results[0].get_unique_use()) and isinstance(use.operation, tile.ConcatOp):
        last = use.operation
    return None if last is op or carried_position(last) is None else last.results[0]


def matmul_tiles(block: Block) -> set[SSAValue]:
    """The tiles that a block computes from the results of matmuls, and the variables that it sets to those.

    Other tiles are loaded or computed from coordinates, which can happen just where they are needed.
    """
    found = set[SSAValue]()
    for op in block.ops:
        if (tensor_core_matmuls(op) if op.regions else on_tensor_cores(op)) or not found.isdisjoint(
            uses_within(op)
        ):
            found.update(x for x in op.results if is_tile(x) and not isinstance(op, tile.BroadcastOp))
        if isinstance(op, tile.MatmulOp) and op.accumulator:
            found.add(op.accumulator)
    if isinstance(block.parent_op(), scf.ForOp):
        found.update(old for old, new in zip(block.args[1:], terminator(block).operands) if new in found)
    return found


def _computed_from_loads(block: Block) -> set[SSAValue]:
    """The 32-bit tiles that a block computes from loaded ones. Narrower ones are mostly matmuls' operands."""
    loaded, found = set[SSAValue](), set[SSAValue]()
    for op in block.ops:
        if isinstance(op, tile.LoadOp | tile.GatherOp) or not loaded.isdisjoint(op.operands):
            loaded.update(x for x in op.results if is_tile(x) and not isinstance(op, tile.BroadcastOp))
            if not isinstance(op, (tile.LoadOp, *tile.REARRANGEMENTS)):
                found.update(x for x in op.results if x in loaded)
    return {x for x in found if tile.dtype_of(x.type).bytes >= REGISTER_BYTES}


def _live_registers(block: Block, counted: set[SSAValue], warps: int) -> int:
    """The most registers that the `counted` tiles take while any one matmul of a block runs.

    The elementwise ops between matmuls do not raise the count, because they are fused and work in place.
    """
    live, peak = set[SSAValue](), 0
    for op in reversed(block.ops):
        if isinstance(op, tile.MatmulOp):
            held = {*live, op.result, op.left} & counted
            peak = max(peak, sum(registers_of(x, warps) for x in held))
        live = (live - set(op.results)) | uses_within(op)
    return peak


def accumulator_registers(kernel: Operation, warps: int) -> int:
    """The most registers that the accumulators of any one block of ops take in each thread.

    A chain of matmuls counts once. The results of promoted matmuls also count once, because each is added
    to its accumulator before the next matmul starts. Results that are never live together share registers.
    """
    totals, promoted = Counter[Block | None](), defaultdict[Block | None, dict[SSAValue, int]](dict)
    for op in tensor_core_matmuls(kernel):
        if total := promoted_accumulator(op):
            promoted[op.parent_block()][total] = registers_of(op.result, warps)
        elif not (op.accumulator and on_tensor_cores(op.accumulator.owner)):  # pyright: ignore[reportArgumentType]
            totals[op.parent_block()] += registers_of(op.result, warps)
    for block, accumulators in promoted.items():
        totals[block] += max(accumulators.values()) + sum(
            registers_of(total, warps) for total in accumulators
        )
    live = {block: _live_registers(block, matmul_tiles(block), warps) for block in totals if block}
    return max((min(totals[block], registers) for block, registers in live.items()), default=0)


def update_of(matmul: tile.MatmulOp) -> list[Operation]:
    """A matmul, and the ops that only cut its result to size and combine it with other values."""
    use = matmul.result.get_unique_use()
    is_cut = use and isinstance(use.operation, tile.SliceOp) and use.operation.parent is matmul.parent
    return [matmul, *elementwise_chain(use.operation)] if use and is_cut else elementwise_chain(matmul)


def pipelined_registers(kernel: Operation, pipelined: Sequence[tile.MatmulOp], warps: int) -> int:
    """The registers that the accumulators take in each thread, with what these matmuls need to run late."""
    operands = sum(registers_of(x, warps) for x in {op.left for op in pipelined if is_tile(op.left)})
    held = set[SSAValue]()
    for op in (op for op in pipelined if not op.accumulator):  # All its loop's results are live at once.
        beside = (x.result for x in tensor_core_matmuls(kernel) if x.parent is op.parent)
        held.update([*beside, update_of(op)[-1].results[0]])
    return operands + max(accumulator_registers(kernel, warps), sum(registers_of(x, warps) for x in held))


def tile_registers(kernel: Operation, warps: int) -> int:
    """The registers that the accumulators take in each thread, with the other tiles that outlive a matmul."""
    others = 0
    for block in {op.parent for op in tensor_core_matmuls(kernel) if op.parent}:
        tiles = matmul_tiles(block)
        everything = _live_registers(block, tiles | _computed_from_loads(block), warps)
        others = max(others, everything - _live_registers(block, tiles, warps))
    return accumulator_registers(kernel, warps) + others


def computing_registers(
    target: Architecture, warps: int, loader: int = LOADER_REGISTERS, resident: int = 1
) -> int:
    """The registers for each thread of `warps` consumer warps, when each producer thread keeps `loader`."""
    if target.multiplies_by_warp:  # There is no producer, because the warps load their own operands.
        return target.registers_per_thread(warps)
    pool = target.registers_per_thread((warps + WARPGROUP) * resident) * (warps + WARPGROUP)
    return min((pool - loader * WARPGROUP) // warps // 8 * 8, target.thread_registers)


def gathers_its_operand(kernel: Operation) -> bool:
    """Whether its matmul waits for a padded gather into registers, which only other blocks can hide."""
    operands = (x.owner for op in tensor_core_matmuls(kernel) for x in (op.left, op.right))
    return any(isinstance(op, tile.GatherOp) and op.padded for op in operands)
