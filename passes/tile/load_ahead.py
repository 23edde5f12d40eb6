"""Load the operands of a product that runs on plain multiply-adds one step before it needs them.

    for k { x = load(k); product(x) }     becomes     x = load(0); for k { y = load(k + 1); product(x); x = y }

The next step's tiles are then on their way while this step's are multiplied. The load after the last is
harmless: a window may lie anywhere, and nothing reads its result.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ...dialects import host, tile
from ...dialects.builder import Builder
from ..analysis.flow import is_inside, is_tile
from ..analysis.memory import roots, written_roots
from ..analysis.products import on_tensor_cores
from ..marks import INDEPENDENT, MANAGED
from ..rewriting import LaunchPass, all_of, clone, cone, is_pure, remove_dead_code, thread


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
    """In a loop of products that the tensor cores cannot take, carry each operand's load from the step before."""

    name = "tile-load-ahead"

    def rewrite(self, launch: host.LaunchOp) -> None:
        plain = [op for op in all_of(tile.MatmulOp, launch) if not on_tensor_cores(op)]
        if not plain or MANAGED not in launch.attributes:
            return
        written = written_roots(launch)
        for product in plain:
            loop, block = product.parent_op(), product.parent
            if not isinstance(loop, scf.ForOp) or INDEPENDENT in loop.attributes:
                continue
            feeding = cone(
                product.operands[:2],
                lambda op, block=block: op.parent is block and not isinstance(op, tile.MatmulOp),
            )
            loads = [
                op
                for op in feeding
                if isinstance(op, tile.LoadOp) and is_tile(op.result) and not roots(op.view) & written
            ]
            if recipes := [recipe for load in loads if (recipe := _recipe(load, loop))]:
                _rotate(loop, recipes, product)
        remove_dead_code(launch)
