"""Inline the calls that Triton leaves: of `noinline` functions, and of those that return early in a loop."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from ...dialects.builder import Builder
from ...dialects.location import refuse
from ..analysis.flow import ops_of, terminator
from ..rewriting import body_of, clone, erase, replace


def triton_functions(module: ModuleOp) -> list[FuncOp]:
    return [op for op in module.ops if isinstance(op, FuncOp) and op.name == "tt.func"]


@dataclass(frozen=True)
class Inline(ModulePass):
    """Replace each `tt.call` by the body of its function, and erase the private functions."""

    name = "tt-inline"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        functions = {f"@{function.sym_name.data}": function for function in triton_functions(op)}

        def inline_into(function: FuncOp, callers: tuple[FuncOp, ...]) -> None:
            for call in (x for x in ops_of(function) if x.name == "tt.call"):
                callee = functions.get(name := str(call.properties["callee"]).replace('"', ""))
                if callee is None or callee in callers:
                    raise refuse(
                        call, f"{name} is {'recursive' if callee else 'not defined'}, so it cannot be inlined"
                    )
                inline_into(callee, (*callers, callee))
                block = callee.body.block
                if (call.operand_types, call.result_types) != (
                    block.arg_types,
                    terminator(block).operand_types,
                ):
                    raise refuse(call, f"this call does not have the types of {name}")
                values = dict(zip(block.args, call.operands))
                clone(body_of(block), Builder.before(call), values)  # pyright: ignore[reportArgumentType]
                replace(call, *map(values.__getitem__, terminator(block).operands))  # pyright: ignore

        for function in functions.values():
            inline_into(function, (function,))
        for function in functions.values():
            if function.sym_visibility == StringAttr("private"):
                erase(function)
