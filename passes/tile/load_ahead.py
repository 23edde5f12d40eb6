"""Load one step early what no ring brings to a product: operands for plain multiply-adds, and fp8's scales.

    for k { x = load(k); product(x) }    becomes    x = load(0); for k { y = load(k + 1); product(x); x = y }

The next step's tiles are then on their way while this step's are multiplied. The load after the last is
harmless: a window may lie anywhere, and nothing reads its result.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ...dialects import host, tile
from ...dialects.builder import Builder
from ...hardware.multiplicands import is_fp8
from ..analysis.flow import elementwise_chain, is_inside, is_tile
from ..analysis.memory import roots, written_roots
from ..analysis.products import on_tensor_cores
from ..marks import INDEPENDENT, MANAGED
from ..rewriting import LaunchPass, all_of, clone, cone, is_pure, remove_dead_code, thread


def _awaited(product: tile.MatmulOp) -> list[tile.LoadOp]:
    """The loads of a plain product's operands; or the scalars and columns that scale one of fp8."""

    def loads_behind(values: Sequence[SSAValue]) -> list[tile.LoadOp]:
        ops = cone(values, lambda op: op.parent is product.parent and not isinstance(op, tile.MatmulOp))
        return [op for op in ops if isinstance(op, tile.LoadOp)]

    if not on_tensor_cores(product):
        return [op for op in loads_behind(product.operands[:2]) if is_tile(op.result)]
    if not is_fp8(tile.format_of(product.left.type)):
        return []
    return [op for op in loads_behind(elementwise_chain(product)[-1].results) if op.extents[1:] in ((), (1,))]


def _recipe(load: tile.LoadOp, loop: scf.ForOp) -> list[Operation] | None:
    """The load and the ops that find its place, if those need nothing of the loop but its counter."""
    ops = [*cone(load.operands, lambda op: is_pure(op) and op.parent is load.parent), load]
    known = {loop.body.block.args[0], *(result for op in ops for result in op.results)}
    free = all(x in known or not is_inside(x, loop) for op in ops for x in op.operands)
    return ops if free and not is_inside(load.view, loop) else None


def _rotate(loop: scf.ForOp, recipes: list[list[Operation]], product: tile.MatmulOp) -> None:
    counter, loads = loop.body.block.args[0], [recipe[-1].results[0] for recipe in recipes]

    def load_at(builder: Builder, place: SSAValue) -> list[SSAValue]:
        values: dict[SSAValue, SSAValue] = {counter: place}
        clone(dict.fromkeys(op for recipe in recipes for op in recipe), builder, values)
        return [values[load] for load in loads]

    builder = Builder.before(product)
    following = load_at(builder, builder.add(counter, loop.step))

    def use_carried(_: object, carried: Sequence[SSAValue]) -> list[SSAValue]:
        for load, value in zip(loads, carried):
            load.replace_all_uses_with(value)
        return following

    thread(loop, load_at(Builder.before(loop), loop.lb), use_carried)


@dataclass(frozen=True)
class LoadAhead(LaunchPass):
    """Carry from the step before the operands of plain products, and the scales of fp8 ones."""

    name = "tile-load-ahead"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if MANAGED not in launch.attributes:
            return
        written, rotated = written_roots(launch), False
        for loop in all_of(scf.ForOp, launch):
            products = [op for op in loop.body.ops if isinstance(op, tile.MatmulOp)]
            loads = dict.fromkeys(
                load for op in products for load in _awaited(op) if not roots(load.view) & written
            )
            recipes = [recipe for load in loads if (recipe := _recipe(load, loop))]
            if recipes and INDEPENDENT not in loop.attributes:
                _rotate(loop, recipes, products[0])
                rotated = True
        if rotated:
            remove_dead_code(launch)
