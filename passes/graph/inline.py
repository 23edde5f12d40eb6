"""Leave the module with one function, so that fusion sees across calls."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from ...dialects.internals import walk
from ...dialects.levels import entry_of
from ...dialects.location import refuse

MAX_OPS = 500_000  # After inlining. Nested calls can otherwise double a program at each level.


def _size(function: func.FuncOp, functions: dict[str, func.FuncOp], sizes: dict[func.FuncOp, int]) -> int:
    if function not in sizes:
        calls = [op for op in walk(function) if type(op) is func.CallOp]
        inlined = sum(_size(_callee(call, functions), functions, sizes) for call in calls)
        sizes[function] = inlined + len(walk(function))
    return sizes[function]


def _callee(call: func.CallOp, functions: dict[str, func.FuncOp]) -> func.FuncOp:
    name = call.callee.string_value()
    if name not in functions or functions[name].is_declaration:
        raise refuse(call, f"@{name} has no body to compile; define it in this module")
    return functions[name]


@dataclass(frozen=True)
class Inline(ModulePass):
    """Replace each call in the entry function by its callee's body, and drop the other functions."""

    name = "graph-inline"
    entry: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        entry = entry_of(op, self.entry)
        functions = {x.sym_name.data: x for x in op.ops if isinstance(x, func.FuncOp)}
        calls = [x for x in walk(entry) if type(x) is func.CallOp]
        if calls and (size := _size(entry, functions, {})) > MAX_OPS:
            raise refuse(
                entry, f"inlining its calls gives {size} ops, over the limit of {MAX_OPS}; use scf.for"
            )
        while calls:
            call = calls.pop()
            callee = _callee(call, functions)
            values = dict(zip(callee.args, call.arguments))
            *body, end = callee.body.block.ops
            copies = [x.clone(values) for x in body]  # pyright: ignore[reportArgumentType]
            calls += [x for copy in copies for x in copy.walk() if isinstance(x, func.CallOp)]
            Rewriter.replace_op(call, copies, [values.get(x, x) for x in end.operands])  # pyright: ignore
        for function in functions.values():
            if function is not entry:
                Rewriter.erase_op(function)
        entry.sym_visibility = None
