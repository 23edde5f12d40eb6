"""Which products the tensor cores take, and what their accumulators cost in registers."""

from collections import Counter
from math import prod

from xdsl.ir import Operation, SSAValue

from ...dialects import tile
from ...hardware import wgmma
from ...hardware.architectures import LANES, WARPGROUP, Architecture

REGISTER_BYTES = 4
LOADER_REGISTERS = 24  # The least that a role can keep, and enough for one thread that issues TMA loads.
WORKING_REGISTERS = 24  # What a thread needs beside its tiles: addresses, counters and values in passing.


def on_tensor_cores(op: Operation) -> bool:
    return (
        isinstance(op, tile.MatmulOp)
        and tile.format_of(op.left.type).name in wgmma.OPERAND_FORMATS
        and tile.format_of(op.result.type).name == wgmma.ACCUMULATOR_FORMAT
    )


def tensor_products(kernel: Operation) -> list[tile.MatmulOp]:
    return [op for op in kernel.walk() if isinstance(op, tile.MatmulOp) and on_tensor_cores(op)]


def registers_of(value: SSAValue, warps: int) -> int:
    """What a tile takes of each thread when `warps` warps share it evenly."""
    size = prod(tile.shape_of(value.type)) * tile.format_of(value.type).bytes
    return -(-size // (REGISTER_BYTES * LANES * warps))


def accumulator_registers(kernel: Operation, warps: int) -> int:
    """The most that the accumulators of one block of code take. A chain of products counts once."""
    totals = Counter[object]()
    for op in tensor_products(kernel):
        if not (op.accumulator and on_tensor_cores(op.accumulator.owner)):  # pyright: ignore[reportArgumentType]
            totals[op.parent_block()] += registers_of(op.result, warps)
    return max(totals.values(), default=0)


def computing_registers(target: Architecture, warps: int, loader: int = LOADER_REGISTERS) -> int:
    """What each of `warps` computing warps can have beside a loading warpgroup that keeps `loader`."""
    pool = target.registers_per_thread(warps + WARPGROUP) * (warps + WARPGROUP)
    return min((pool - loader * WARPGROUP) // warps // 8 * 8, target.thread_registers)
