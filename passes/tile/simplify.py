"""Canonicalise kernels into the forms that later passes look for.

The pass moves to the host plan the branches between matmuls that it can decide (see `unswitch`). It folds
additions into matmuls, transposes, reshapes and bitcasts into loads, and splats into scalars. It then moves
views that are the same for all work tiles to the host plan, and removes dead and repeated ops. Folding an
addition changes the order in which its terms are added. The other rewrites keep every value.
"""

from dataclasses import dataclass
from math import nan

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, f32, f64, i8
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from ...dialects import tile
from ...dialects.builder import Builder, constant_of
from ...dialects.internals import walk
from ...dialects.tile.functions import COMBINERS, can_overflow_fp8
from ...hardware.dtypes import FP8_OVERFLOWS
from ...hardware.mma_dtypes import is_fp8
from ..analysis.effects import is_pure
from ..analysis.flow import is_inside, is_tile, result_of, terminator, users
from ..cse import cse
from ..rewriting import (
    all_of,
    apply_patterns,
    backward_slice,
    move,
    remove_dead_code,
    replace,
    replace_matched,
)
from .unswitch import unswitch


class UseScalarOperands(RewritePattern):
    """An elementwise op broadcasts its scalar operands, so it can take the scalar in place of a splat."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tile.ElementwiseOp, rewriter: PatternRewriter) -> None:
        operands = [splat.source if (splat := result_of(x, tile.SplatOp)) else x for x in op.operands]
        if operands == list(op.operands):
            return
        builder, shape = Builder.before(op), tile.shape_of(op.result.type)
        replace_matched(rewriter, op, builder.broadcast(builder.apply(op.function.data, *operands), shape))


class FoldAddIntoMatmul(RewritePattern):
    """`x + a @ b` is a matmul whose accumulator starts at `x`."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tile.ElementwiseOp, rewriter: PatternRewriter) -> None:
        if op.function.data != "add":
            return
        for term, other in (op.operands[::-1], op.operands):
            matmul = result_of(term, tile.MatmulOp)
            if not (matmul and matmul.accumulator is None and term.has_one_use() and is_tile(other)):
                continue
            if matmul.parent is op.parent and is_tile(matmul.left) and is_tile(matmul.right):
                builder = Builder(Builder.before(op).point, matmul.location)
                replace_matched(rewriter, op, builder.value(matmul.on(matmul.left, matmul.right, other)))
                return


class DropZeroAccumulator(RewritePattern):
    """A matmul without an accumulator starts at zero."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tile.MatmulOp, rewriter: PatternRewriter) -> None:
        if op.accumulator is not None and constant_of(op.accumulator) == 0:
            replace_matched(rewriter, op, Builder.before(op).value(op.on(op.left, op.right)))


def _reload(load: tile.LoadOp, axes: list[int], shape: tuple[int, ...]) -> SSAValue:
    """Load the same window at the same place in the program, along other axes."""
    return Builder.before(load).value(tile.LoadOp(load.view, load.at, axes, shape, load.fill))


class FoldTranspose(RewritePattern):
    """An identity transpose does nothing, and a load can read its window along the transposed axes."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tile.TransposeOp, rewriter: PatternRewriter) -> None:
        order, load = op.order.data, result_of(op.source, tile.LoadOp)
        if list(order) == sorted(order):
            replace_matched(rewriter, op, op.source)
        elif load and op.source.has_one_use():
            axes = [load.axes.data[axis] for axis in order]
            replace_matched(rewriter, op, _reload(load, axes, tile.shape_of(op.result.type)))


class FoldReshape(RewritePattern):
    """Two reshapes are one, and a load can absorb a reshape that only drops axes of extent 1."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tile.ReshapeOp, rewriter: PatternRewriter) -> None:
        if not is_tile(op.result):
            return
        old, new = tile.shape_of(op.source.type), tile.shape_of(op.result.type)
        load = result_of(op.source, tile.LoadOp)
        if inner := result_of(op.source, tile.ReshapeOp):
            replace_matched(rewriter, op, Builder.before(op).reshape(inner.source, new))
        elif load and op.source.has_one_use() and tuple(extent for extent in old if extent > 1) == new:
            axes = [axis for axis, extent in zip(load.axes.data, old) if extent > 1]
            replace_matched(rewriter, op, _reload(load, axes, new))


class FoldBitcast(RewritePattern):
    """A load of bytes can read them as another dtype, so that a matmul's operand is still a plain load."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tile.BitcastOp, rewriter: PatternRewriter) -> None:
        load, shape = result_of(op.source, tile.LoadOp), tile.shape_of(op.result.type)
        if not (load and load.fill is None and is_fp8(tile.dtype_of(op.result.type)) and len(shape) > 1):
            return
        builder, type = Builder.before(load), tile.ViewType.of(load.view)
        sizes = [builder.dim(load.view, axis) for axis in range(type.rank)]
        strides = [builder.stride(load.view, axis) for axis in range(type.rank)]
        view = tile.ViewOp(
            load.view, builder.constant(0), sizes, strides, type.shape, tile.element_of(op.result.type)
        )
        reload = tile.LoadOp(builder.value(view, load.view.name_hint), load.at, load.axes.data, shape)
        replace_matched(rewriter, op, builder.value(reload))


class FoldSplat(RewritePattern):
    """A broadcast or a conversion of a splat is another splat."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tile.BroadcastOp | tile.ConvertOp, rewriter: PatternRewriter) -> None:
        if splat := result_of(op.source, tile.SplatOp):
            builder = Builder.before(op)
            scalar = builder.convert(splat.source, tile.element_of(op.result.type))
            replace_matched(rewriter, op, builder.broadcast(scalar, tile.shape_of(op.result.type)))


class ConvertBeforeReshape(RewritePattern):
    """A store can absorb the reshape of a matrix into more axes, but only if the reshape comes last."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tile.ConvertOp, rewriter: PatternRewriter) -> None:
        reshape, shape = result_of(op.source, tile.ReshapeOp), tile.shape_of(op.result.type)
        if not (reshape and op.source.has_one_use()):
            return
        only_stored = all(isinstance(user, tile.StoreOp) for user in users(op.result))
        if only_stored and len(tile.shape_of(reshape.source.type)) == 2 < len(shape):
            builder = Builder.before(op)
            converted = builder.convert(reshape.source, tile.element_of(op.result.type))
            replace_matched(rewriter, op, builder.reshape(converted, shape))


class NameCombiner(RewritePattern):
    """A body that only applies one of COMBINERS to its arguments is the reduction or scan of that name."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: tile.ReduceWithOp | tile.ScanWithOp, rewriter: PatternRewriter) -> None:
        block, reverse = op.body.block, isinstance(op, tile.ScanWithOp) and op.reverse
        result = terminator(block).operands[0].owner
        if len(op.sources) > 1 or reverse or not isinstance(result, Operation):
            return
        function = tile.function_of(result)
        if function in COMBINERS and set(result.operands) == set(block.args[:2]):
            kind = tile.ScanOp if isinstance(op, tile.ScanWithOp) else tile.ReduceOp
            replace_matched(
                rewriter, op, Builder.before(op).value(kind(function, op.sources[0], op.axis.data))
            )


PATTERNS = (
    FoldAddIntoMatmul(),
    UseScalarOperands(),
    DropZeroAccumulator(),
    FoldTranspose(),
    FoldReshape(),
    FoldBitcast(),
    FoldSplat(),
    ConvertBeforeReshape(),
    NameCombiner(),
)


def _overflow_fp8(op: Operation, function: str) -> SSAValue:
    """Rebuild an upstream op that may overflow when it rounds to fp8, given that `tile.convert` saturates."""
    builder, type = Builder.before(op), op.results[0].type
    wide, *others = (x if x.type == f64 else builder.convert(x, f32) for x in op.operands)
    wide = wide if function == "convert" else builder.apply(function, wide, *others)
    size, limit = builder.apply("abs", wide), FP8_OVERFLOWS[str(type)]
    if str(type) == "f8E4M3FN":
        return builder.convert(builder.apply("select", builder.apply("gt", size, limit), nan, wide), type)
    code = builder.value(tile.BitcastOp(builder.convert(wide, type), i8))
    # Infinity is encoded as the largest finite value plus one.
    step = builder.convert(builder.apply("ge", size, limit), i8)
    return builder.value(tile.BitcastOp(builder.add(code, step), type))


def _hoist_views(grid: tile.GridOp) -> None:
    """Move each view that is the same for all work tiles to the host plan, where it can have a tensor map."""
    for view in all_of(tile.ViewOp, grid):
        ops = backward_slice(view.results, lambda op: is_pure(op) and op.parent is grid.body.block)
        made = {result for op in ops for result in op.results}
        invariant = all(x in made or not is_inside(x, grid) for op in ops for x in op.operands)
        if invariant and not any(is_tile(x) or isinstance(x.owner, tile.PickOp) for x in made):
            move(ops, Builder.before(grid))


@dataclass(frozen=True)
class Simplify(ModulePass):
    """Fold additions into matmuls, transposes and reshapes into loads, and splats into scalars."""

    name = "tile-simplify"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for inner in walk(op):
            if can_overflow_fp8(inner) and (function := tile.function_of(inner)):
                replace(inner, _overflow_fp8(inner, function))
        for grid in all_of(tile.GridOp, op):
            unswitch(grid)
        for grid in all_of(tile.GridOp, op):
            apply_patterns(grid, *PATTERNS)
            _hoist_views(grid)
            remove_dead_code(grid)
            cse(grid.body)
