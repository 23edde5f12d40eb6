"""Merge equal integer constants, so that the IR is easier to read. Other passes make many copies."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import arith, func
from xdsl.dialects.builtin import IndexType, IntegerAttr, ModuleOp
from xdsl.passes import ModulePass

from ...dialects.builder import Builder
from ..rewriting import all_of, move, replace


@dataclass(frozen=True)
class PoolConstants(ModulePass):
    """Keep one copy of each integer constant, at the top of its function, named after its value."""

    name = "async-pool-constants"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in (inner for inner in op.ops if isinstance(inner, func.FuncOp) and inner.body.blocks):
            pool: dict[IntegerAttr, arith.ConstantOp] = {}
            for constant in all_of(arith.ConstantOp, function):
                if not isinstance(value := constant.properties["value"], IntegerAttr):
                    continue
                if pool.setdefault(value, constant) is not constant:
                    replace(constant, pool[value].result)
                else:
                    suffix = "" if isinstance(value.type, IndexType) else f"_{value.type}"
                    constant.result.name_hint = f"c{value.value.data}{suffix}"
            for constant in reversed(pool.values()):
                if constant is not (first := function.body.block.first_op) and first is not None:
                    move([constant], Builder.before(first))
