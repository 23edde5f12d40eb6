"""Keep long sums of fp8 products accurate on tensor cores that add them with only about 14 bits.

Such a product never takes an accumulator, and never more than `PROMOTION_DEPTH` of K. Ordinary f32 additions
join its result to the sum:

    sum = matmul(a, b, sum)      becomes      sum = sum + matmul(a, b)

The sum and the product are then in registers together. Where both would not fit, the product and the
arithmetic after it are cut into pieces, and each piece is added before the next one starts. While one
warpgroup adds, the tensor cores work for the other.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, f16, f32
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.transforms.common_subexpression_elimination import cse

from ...dialects import tile
from ...dialects.builder import Builder
from ...dialects.definition import number_or
from ...dialects.levels import architecture_of, is_exact
from ...hardware import wgmma
from ...hardware.architectures import WARPGROUP
from ...hardware.multiplicands import is_fp8
from ..analysis.flow import carried_position, definer, elementwise_chain, is_tile
from ..analysis.products import WORKING_REGISTERS, computing_registers, registers_of, tensor_products
from ..rewriting import all_of, remove_dead_code, replace, result_of

PROMOTION_DEPTH = (
    128  # The error of so many terms is about 1e-4 of their size, well below that of fp8 itself.
)


def _part(
    builder: Builder, value: SSAValue, axis: int, part: range, repeated: Sequence[Operation] = ()
) -> SSAValue:
    """Some rows or columns of a value. Loads, broadcasts and the `repeated` ops are made anew."""
    shape, op = list(tile.shape_of(value.type)), definer(value)
    if not shape or shape[axis] in (1, len(part)):
        return value
    shape[axis] = len(part)
    if load := result_of(value, tile.LoadOp):
        early, at = Builder.before(load), list(load.at)
        at[load.axes.data[axis]] = early.add(at[load.axes.data[axis]], part.start)
        return early.value(tile.LoadOp(load.view, at, load.axes.data, shape, load.fill))
    if isinstance(op, tile.BroadcastOp | tile.SplatOp):
        return builder.broadcast(_part(builder, op.source, axis, part), shape)
    if isinstance(op, tile.DecompressOp):
        shares = [tile.shape_of(value.type)[axis] // tile.shape_of(x.type)[axis] for x in op.operands]
        ranges = [range(part.start // share, part.stop // share) for share in shares]
        return builder.value(
            tile.DecompressOp(*(_part(builder, x, axis, own) for x, own in zip(op.operands, ranges)))
        )
    type = tile.RegType(shape, tile.element_of(value.type))
    if isinstance(op, tile.MatmulOp) and op in repeated:
        sides = [op.left, op.right]
        sides[axis] = _part(builder, sides[axis], axis, part)
        return builder.value(tile.MatmulOp(sides[0], sides[1], type.element))
    if op in repeated or (tile.function_of(op) and value.has_one_use() and op.parent is builder.point.block):
        operands = [_part(builder, x, axis, part, repeated) for x in op.operands]
        return builder.value(
            op.create(operands=operands, result_types=[type], properties=dict(op.properties))
        )
    return builder.value(tile.SliceOp(value, [part.start * (i == axis) for i in range(2)], shape))


def _promote(op: tile.MatmulOp) -> None:
    builder, depth = Builder.before(op), tile.shape_of(op.left.type)[1]
    total = op.accumulator
    for start in range(0, depth, PROMOTION_DEPTH):
        part = range(start, min(start + PROMOTION_DEPTH, depth))
        product = builder.value(
            tile.MatmulOp(_part(builder, op.left, 1, part), _part(builder, op.right, 0, part), f32)
        )
        total = product if total is None else builder.add(total, product)
    assert total is not None
    replace(op, total)


def _pieces(sum: SSAValue, warps: int) -> tuple[int, int] | None:
    """The axis and the extent of the largest pieces that fit beside the sum, in the threads that hold it."""
    shape, held = tile.shape_of(sum.type), registers_of(sum, warps)
    room = computing_registers(architecture_of(definer(sum)), warps) - WORKING_REGISTERS - held
    split = wgmma.split(shape[0], shape[1], warps)
    if held <= room or split is None or split.column_groups > 1:
        return None
    for count in range(2, split.slabs * split.columns):
        if held <= room * count and split.slabs % count == 0:
            return 0, shape[0] // count
        if held <= room * count and split.columns % (count * wgmma.COLUMN_STEP) == 0:
            return 1, shape[1] // count
    return None


def _cut(chains: list[list[Operation]], grid: tile.GridOp) -> None:
    """Compute the common end of these chains piece by piece, if it is a loop's variable and room is short."""
    last = chains[0][-1]
    (total,), builder = last.results, Builder.before(last)
    slabs = tile.shape_of(total.type)[0] // wgmma.ROWS
    warps = number_or(grid.warps, WARPGROUP * next(groups for groups in (2, 3, 1) if slabs % groups == 0))
    if carried_position(last) is None or not (pieces := _pieces(total, warps)):
        return
    (axis, extent), repeated = pieces, [op for chain in chains for op in chain]
    starts = range(0, tile.shape_of(total.type)[axis], extent)
    parts = [_part(builder, total, axis, range(start, start + extent), repeated) for start in starts]
    replace(last, builder.value(tile.ConcatOp(parts, axis)))


def _fp8_products(grid: tile.GridOp) -> list[tile.MatmulOp]:
    products = (op for op in tensor_products(grid) if is_tile(op.left) and is_tile(op.right))
    return [op for op in products if is_fp8(tile.format_of(op.left.type))]


@dataclass(frozen=True)
class PromoteSums(ModulePass):
    """Add fp8 products to their sums in f32, 128 of K at a time. With `exact`, multiply them as f16."""

    name = "tile-promote-sums"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        features = architecture_of(op).features
        if features.isdisjoint({"coarse fp8 sums", "tcgen05"}):
            return
        for grid in filter(_fp8_products, all_of(tile.GridOp, op)):
            # Blackwell sums exactly enough, but a product that its author scales still needs cutting.
            for product in _fp8_products(grid) if "coarse fp8 sums" in features else ():
                if is_exact(op):
                    for side in (0, 1):
                        product.operands[side] = Builder.before(product).convert(product.operands[side], f16)
                else:
                    _promote(product)
            remove_dead_code(grid)
            ends: dict[Operation, list[list[Operation]]] = {}
            for chain in map(elementwise_chain, _fp8_products(grid)):
                ends.setdefault(chain[-1], []).append(chain)
            for chains in ends.values():
                _cut(chains, grid)
            remove_dead_code(grid)
            cse(grid.body)
