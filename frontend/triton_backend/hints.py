"""What a launch's `num_warps` says about the shape of its blocks.

Many values of `num_warps` give the same hint, and so share one compiled kernel. The few hints that remain are
different enough to be worth an autotuner's time.
"""

from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp, UnitAttr

from ...dialects import tile
from ...dialects.definition import number
from ...dialects.levels import BY_WARP, architecture_of
from ...hardware import mma_sync, wgmma
from ...hardware.architectures import LANES, MAX_WARPS, WARPGROUP
from ...passes.analysis.matmuls import registers_of, tensor_core_matmuls, tile_registers
from ...passes.analysis.ordering import waiting_ops
from ...passes.rewriting import all_of
from ...passes.tile.block_shape import MAX_ELEMENTS_PER_THREAD, SMALL_ACCUMULATOR, largest_tile

# With `mma.sync`, this many warps share a multiprocessor, or twice as many if each thread has few elements.
RESIDENT_WARPS, FEW_ELEMENTS = 8, 16
MOST_TILE_REGISTERS = 160  # A thread needs the rest for operands and addresses.


class BlockHint(NamedTuple):
    """The default leaves everything to the compiler."""

    warps: int | None = None
    resident: int | None = None
    by_warp: bool = False

    def weaker(self) -> "BlockHint":
        """What to try if a block needs more than its share of a multiprocessor."""
        halved = (self.resident or 0) // 2
        return self._replace(resident=halved) if self.by_warp and halved else BlockHint()

    def applied_to(self, source: ModuleOp) -> ModuleOp:
        module = source.clone()
        if self.by_warp:
            module.attributes[BY_WARP] = UnitAttr()
        for grid in all_of(tile.GridOp, module) if self.warps else ():
            grid.warps, grid.resident, grid.cluster = number(self.warps), number(self.resident), number(1)
        return module


def _matrix_reads(grid: tile.GridOp) -> list[tile.LoadOp | tile.GatherOp]:
    reads = [*all_of(tile.LoadOp, grid), *all_of(tile.GatherOp, grid)]
    return [op for op in reads if len(tile.shape_of(op.result.type)) > 1]


def hint_for(grid: tile.GridOp, warps: int | None) -> BlockHint:
    """`warps` is None if the author left `num_warps` at its default, which is one warpgroup."""
    if not all_of(tile.MatmulOp, grid):  # The author's choice allows for the values that are live.
        if warps is None:
            return BlockHint()
        suits = 1 <= largest_tile(grid) / (warps * LANES) <= MAX_ELEMENTS_PER_THREAD and warps <= MAX_WARPS
        return BlockHint(warps if suits else None)
    matmuls, warps = tensor_core_matmuls(grid), warps or WARPGROUP
    if not matmuls or "wgmma" not in architecture_of(grid).features or waiting_ops(grid):
        return BlockHint()
    shapes = [tile.shape_of(op.result.type) for op in matmuls]
    # A `wgmma` would be mostly padding, and blocks of a few warps hide one another's latencies.
    if (any if warps < WARPGROUP else all)(rows < wgmma.ROWS for rows, _ in shapes):
        for count in sorted((1, 2, WARPGROUP), key=lambda count: abs(count - warps)):
            if (
                all(mma_sync.split(m, n, count) for m, n in shapes)
                and tile_registers(grid, count) <= MOST_TILE_REGISTERS
            ):
                is_light = largest_tile(grid) <= FEW_ELEMENTS * count * LANES
                return BlockHint(count, RESIDENT_WARPS * (1 + is_light) // count, by_warp=True)
    # One warpgroup with small tiles mostly waits, so a second block should run beside it.
    # An epilogue that loads or has several stores needs more registers than the accumulators show.
    loops = {op.parent for op in matmuls}
    is_plain = (
        len(loops) == len(matmuls) and len(all_of(tile.ScatterOp, grid) + all_of(tile.StoreOp, grid)) == 1
    )
    is_plain &= all(op.parent in loops for op in _matrix_reads(grid))
    most = SMALL_ACCUMULATOR * (1 + is_plain)
    is_small = all(registers_of(op.result, WARPGROUP) <= most for op in matmuls)
    if warps <= WARPGROUP and is_small and tile_registers(grid, WARPGROUP) <= MOST_TILE_REGISTERS:
        return BlockHint(WARPGROUP, 2)
    return BlockHint()
