"""The source locations of ops, and compile errors that cite them."""

from xdsl.dialects.builtin import FileLineColLoc
from xdsl.ir import Operation

from ..errors import CompileError

NAME = "warploom.name"
"""On an op of a graph: the path of its module and what the user called it, as in "layers.3.mlp.linear"."""


def where(op: Operation | None) -> str:
    """The `file:line:column` of the op, or of the nearest enclosing op that has a location."""
    while op is not None:
        if isinstance(place := op.location, FileLineColLoc):
            return f"{place.filename.data}:{place.line.data}:{place.column.data}"
        op = op.parent_op()
    return "<unknown>"


def refuse(op: Operation, text: str) -> CompileError:
    return CompileError(f"{where(op)}: {text}")
