"""Integer subscripts of arrays, which count from the end when they are negative.

Whether a subscript can be negative is often known only after its loops and grids are complete. The translator
therefore wraps every subscript, and `drop_needless_wraps` removes the wraps that are provably unnecessary.
"""

from collections.abc import Iterator
from typing import Any

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from ...dialects import tile
from ...dialects.builder import integer_of
from ...passes.analysis.alignment import never_negative
from .checks import require
from .strides import index
from .tiles import apply, kind_of

_WRAP = "wrap"  # Marks the select of a wrapped subscript, until `drop_needless_wraps` has seen it.
_TOO_LOW = "a negative subscript reaches before the start of its axis"


def from_start(subscript: Any, extent: Any, checked: bool = False) -> Any:
    """Convert a subscript to a coordinate. With `checked`, assert that it is not before the axis's start.

    An element access checks its own coordinates, but a window reads padding wherever it is out of bounds.
    """
    given = index(subscript, "a subscript")
    if isinstance(given, int):
        if given >= 0:
            return given
        coordinate = given + extent
    elif kind_of(subscript).dtype.kind == "unsigned":
        return given
    else:
        coordinate = apply("select", given < 0, given + extent, given)
        coordinate.value.owner.attributes[_WRAP] = UnitAttr()
    if checked:
        require(coordinate >= 0, _TOO_LOW)
    return coordinate


def drop_needless_wraps(function: Operation) -> None:
    for select in [op for op in function.walk() if op.attributes.pop(_WRAP, None)]:
        given, (coordinate,) = select.operands[-1], select.results
        if never_negative(given) or _unwidened(given) in _tested_not_negative(select):
            for user in {use.operation for use in coordinate.uses}:
                for check in [use.operation for result in user.results for use in result.uses]:
                    if isinstance(check, tile.AssertOp) and check.message.data == _TOO_LOW:
                        Rewriter.erase_op(check)
            coordinate.replace_all_uses_with(given)


def _unwidened(value: SSAValue) -> SSAValue:
    """Strip any sign extensions from an integer."""
    if isinstance(op := value.owner, tile.ConvertOp):
        source, result = tile.dtype_of(op.source.type), tile.dtype_of(value.type)
        if source.kind == result.kind == "signed" and source.bytes <= result.bytes:
            return _unwidened(op.source)
    return value


def _tested_not_negative(op: Operation) -> Iterator[SSAValue]:
    """The integers that the `if` statements around an op have found to be at least 0."""
    conditions = []
    while parent := op.parent_op():
        if isinstance(parent, scf.IfOp) and op.parent_region() is parent.true_region:
            conditions.append(parent.cond)
        op = parent
    while conditions:
        if not isinstance(test := conditions.pop().owner, Operation):
            continue
        function = tile.function_of(test)
        if function == "and":
            conditions += test.operands
        elif function in ("lt", "le", "gt", "ge"):
            low, high = test.operands if function[0] == "l" else reversed(test.operands)
            if (bound := integer_of(low)) is not None and bound >= 0:
                yield _unwidened(high)
