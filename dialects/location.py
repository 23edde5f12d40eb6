"""Where an op came from, and refusals that say so."""

from xdsl.dialects.builtin import FileLineColLoc
from xdsl.ir import Operation

from ..errors import CompileError


def where(op: Operation | None) -> str:
    """`file:line:column` of the op, or of the nearest op around it that has a place."""
    while op is not None:
        if isinstance(place := op.location, FileLineColLoc):
            return f"{place.filename.data}:{place.line.data}:{place.column.data}"
        op = op.parent_op()
    return "<unknown>"


def refuse(op: Operation, text: str) -> CompileError:
    return CompileError(f"{where(op)}: {text}")
