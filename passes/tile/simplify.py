"""Bring kernels to the form that later passes look for."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.transforms.common_subexpression_elimination import cse

from ...dialects import tile
from ...dialects.builder import Builder, constant_of
from ..analysis.flow import is_inside, is_tile, users
from ..rewriting import all_of, cone, is_pure, move, remove_dead_code, replace, result_of


def _use_scalars(op: tile.ElementwiseOp) -> SSAValue | None:
    """A splat operand becomes its scalar."""
    operands = [splat.source if (splat := result_of(x, tile.SplatOp)) else x for x in op.operands]
    if operands == list(op.operands):
        return None
    builder = Builder.before(op)
    return builder.broadcast(builder.apply(op.function.data, *operands), tile.shape_of(op.result.type))


def _accumulate(op: tile.ElementwiseOp) -> SSAValue | None:
    """`x + a @ b` starts the product from `x`."""
    if op.function.data != "add":
        return None
    for term, other in (op.operands[::-1], op.operands):
        product = result_of(term, tile.MatmulOp)
        if not (product and product.accumulator is None and term.has_one_use() and is_tile(other)):
            continue
        if product.parent is op.parent and is_tile(product.left) and is_tile(product.right):
            builder = Builder(Builder.before(op).point, product.location)
            return builder.value(product.on(product.left, product.right, other))
    return None


def _drop_zeros(op: tile.MatmulOp) -> SSAValue | None:
    if op.accumulator is None or constant_of(op.accumulator) != 0:
        return None
    return Builder.before(op).value(op.on(op.left, op.right))


def _fold_transpose(op: tile.TransposeOp) -> SSAValue | None:
    """A load can read its window along any axes, so it absorbs a transpose."""
    order, load = op.order.data, result_of(op.source, tile.LoadOp)
    if list(order) == sorted(order):
        return op.source
    if not (load and op.source.has_one_use()):
        return None
    axes = [load.axes.data[axis] for axis in order]
    shape = tile.shape_of(op.result.type)
    return Builder.before(load).value(tile.LoadOp(load.view, load.at, axes, shape, load.fill))


def _fold_reshape(op: tile.ReshapeOp) -> SSAValue | None:
    """A load absorbs a reshape that only drops axes of extent 1, and two reshapes are one."""
    old, new = tile.shape_of(op.source.type), tile.shape_of(op.result.type)
    if inner := result_of(op.source, tile.ReshapeOp):
        return Builder.before(op).reshape(inner.source, new)
    load = result_of(op.source, tile.LoadOp)
    if not (load and op.source.has_one_use() and tuple(extent for extent in old if extent > 1) == new):
        return None
    axes = [axis for axis, extent in zip(load.axes.data, old) if extent > 1]
    return Builder.before(load).value(tile.LoadOp(load.view, load.at, axes, new, load.fill))


def _fold_splat(op: tile.BroadcastOp | tile.ConvertOp) -> SSAValue | None:
    if not (splat := result_of(op.source, tile.SplatOp)):
        return None
    builder, element = Builder.before(op), tile.element_of(op.result.type)
    return builder.broadcast(builder.convert(splat.source, element), tile.shape_of(op.result.type))


def _convert_first(op: tile.ConvertOp) -> SSAValue | None:
    """A store can absorb the reshape of a matrix into more axes, if that comes last."""
    reshape, shape = result_of(op.source, tile.ReshapeOp), tile.shape_of(op.result.type)
    if not (
        reshape and op.source.has_one_use() and len(tile.shape_of(reshape.source.type)) == 2 < len(shape)
    ):
        return None
    if not all(isinstance(user, tile.StoreOp) for user in users(op.result)):
        return None
    builder = Builder.before(op)
    return builder.reshape(builder.convert(reshape.source, tile.element_of(op.result.type)), shape)


def _simplified(op: Operation) -> SSAValue | None:
    match op:
        case tile.ElementwiseOp() if is_tile(op.result):
            return _accumulate(op) or _use_scalars(op)
        case tile.MatmulOp():
            return _drop_zeros(op)
        case tile.TransposeOp():
            return _fold_transpose(op)
        case tile.ReshapeOp() if is_tile(op.result):
            return _fold_reshape(op)
        case tile.BroadcastOp():
            return _fold_splat(op)
        case tile.ConvertOp():
            return _fold_splat(op) or _convert_first(op)
    return None


def _hoist_views(grid: tile.GridOp) -> None:
    """A view that is the same at every point belongs in the host plan, where it can have a tensor map."""
    for view in all_of(tile.ViewOp, grid):
        ops = cone(view.results, lambda op: is_pure(op) and op.parent is grid.body.block)
        made = {result for op in ops for result in op.results}
        invariant = all(x in made or not is_inside(x, grid) for op in ops for x in op.operands)
        if invariant and not any(map(is_tile, made)):
            move(ops, Builder.before(grid))


@dataclass(frozen=True)
class Simplify(ModulePass):
    """Fold sums into products, transposes and reshapes into loads, and splats into scalars; merge repeats."""

    name = "tile-simplify"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for grid in all_of(tile.GridOp, op):
            for inner in list(grid.body.walk()):
                while (value := _simplified(inner)) is not None:
                    replace(inner, value)
                    if not isinstance(value.owner, Operation):
                        break
                    inner = value.owner
            _hoist_views(grid)
            remove_dead_code(grid)
            cse(grid.body)
