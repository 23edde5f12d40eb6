"""The axes and the scalar ops that formulas are made of."""

import re
from collections.abc import Iterable, Sequence
from typing import Self

from xdsl.dialects import arith
from xdsl.dialects.builtin import ArrayAttr, IndexType, IntegerAttr, StringAttr, UnitAttr, i1, i64
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, MemoryReadEffect, Pure

from .. import tile
from ..definition import Numbers, Op, Word, define, require, require_choice
from ..tile import ViewType
from ..tile.functions import COMBINERS, FUNCTIONS, can_overflow_fp8
from ..tile.memory import require_elements

PREVIOUS = "scanned"
"""The state through which a recurrence reads its result for the index before."""

SEGMENTS = (AttrSizedOperandSegments(as_property=True),)


def spelled(value: SSAValue | str) -> str:
    return f'the state "{value}"' if isinstance(value, str) else f"%{value.name_hint or '<unnamed>'}"


def axis_of(value: SSAValue) -> "AxisOp":
    require(isinstance(value.owner, AxisOp), f"needs an axis, not {spelled(value)}; make one with loops.axis")
    return value.owner  # pyright: ignore[reportReturnType]


def name_of(variable: SSAValue | str) -> str:
    """The name of an axis or of a state."""
    return variable if isinstance(variable, str) else axis_of(variable).label.data


def names_of(axes: Iterable[SSAValue]) -> set[str]:
    names = [name_of(axis) for axis in axes]
    require(len(set(names)) == len(names), f"has the axes {', '.join(names)}; give each a name of its own")
    return set(names)


class FormulaOp(Op):
    """An op that stands only in the body of a tensor or a kernel."""


class DirectiveOp(Op):
    """An op that stands only in the body of a kernel, and has no result."""


@define
class AxisOp(Op):
    """An index from 0 up to an extent. It has a value only under a tensor, kernel or loop that runs over it.

    Axes of one name advance together, even if their extents differ. By custom `p0` is a parallel axis, `r0`
    that of a reduction and `f0` that of a fold.

        %p0 = loops.axis p0 to %rows
        %r0 = loops.axis r0 to %columns
    """

    name = "loops.axis"
    label = prop_def(Word)
    extent = operand_def(IndexType)
    result = result_def(IndexType)
    traits = traits_def(Pure())
    assembly_format = "$label `to` $extent"

    def verify_(self) -> None:
        require(
            re.fullmatch(r"[a-z]\d+", self.label.data), "needs a name of a letter and a number, such as p0"
        )
        for user in (use.operation for use in self.result.uses):
            require(
                isinstance(user, NestOp) or isinstance(user.parent_op(), NestOp),
                f"has no value where {user.name} uses it; move that op into a loops.tensor or a loops.kernel",
            )


@irdl_op_definition
class IndexOp(IRDLOperation):
    """A polynomial of indices that does not overflow, so the compiler may rearrange it.

    %last = loops.index %p0 * %columns + 2 * %r0 - 1
    """

    name = "loops.index"
    factors = var_operand_def(IndexType)
    coefficients = prop_def(ArrayAttr[IntegerAttr])
    degrees = prop_def(Numbers)
    result = result_def(IndexType)
    traits = traits_def(Pure())

    def __init__(self, terms: Sequence[tuple[Sequence[SSAValue], int]]) -> None:
        properties = {
            "coefficients": ArrayAttr([IntegerAttr(coefficient, i64) for _, coefficient in terms]),
            "degrees": Numbers(tuple(len(factors) for factors, _ in terms)),
        }
        operands = [[factor for factors, _ in terms for factor in factors]]
        super().__init__(operands=operands, result_types=[IndexType()], properties=properties)

    @property
    def terms(self) -> list[tuple[list[SSAValue], int]]:
        factors, pairs = iter(self.factors), zip(self.degrees.data, self.coefficients)
        return [([next(factors) for _ in range(degree)], x.value.data) for degree, x in pairs]

    def verify_(self) -> None:
        degrees = self.degrees.data
        matched = len(degrees) == len(self.coefficients) > 0 and sum(degrees) == len(self.factors)
        require(matched, "needs a coefficient and a degree for each term, and the operands that those count")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        terms: list[tuple[Sequence[SSAValue], int]] = []
        while (
            (sign := parser.parse_optional_punctuation("-"))
            or not terms
            or parser.parse_optional_punctuation("+")
        ):
            coefficient = parser.parse_optional_integer(allow_boolean=False)
            factors = [parser.parse_operand(IndexType())] if coefficient is None else []
            while parser.parse_optional_punctuation("*"):
                factors.append(parser.parse_operand(IndexType()))
            terms.append((factors, (1 if coefficient is None else coefficient) * (-1 if sign else 1)))
        return cls(terms)

    def print(self, printer: Printer) -> None:
        for position, (factors, coefficient) in enumerate(self.terms):
            printer.print_string(" - " if coefficient < 0 else " + " if position else " ")
            if abs(coefficient) != 1 or not factors:
                printer.print_string(f"{abs(coefficient)}{' * ' if factors else ''}")
            printer.print_list(factors, printer.print_ssa_value, " * ")


def verify_access(view: SSAValue, indices: Sequence[SSAValue], element: Attribute) -> None:
    rank = ViewType.of(view).rank
    require(len(indices) == rank, f"needs {rank} indices for {spelled(view)}, not {len(indices)}")
    require_elements(element, view.type)


@define
class LoadOp(FormulaOp):
    """One element. Where the guard is false the indices may be out of range, and the value is junk.

    %element = loops.load %x[%p0, %r0] if %ok : f32
    """

    name = "loops.load"
    view = operand_def(ViewType)
    indices = var_operand_def(IndexType)
    guard = opt_operand_def(i1)
    result = result_def()
    irdl_options = SEGMENTS
    traits = traits_def(MemoryReadEffect())
    assembly_format = "$view `[` $indices `]` (`if` $guard^)? `:` type($result)"

    def verify_(self) -> None:
        verify_access(self.view, self.indices, self.result.type)


@define
class CheckOp(FormulaOp):
    """Its first operand; and an error wherever the condition is false.

    %checked = loops.check %element if %ok else "an index is out of range" : f32
    """

    name = "loops.check"
    value = operand_def()
    condition = operand_def(i1)
    message = prop_def(StringAttr)
    result = result_def()
    assembly_format = "$value `if` $condition `else` $message `:` type($result)"

    def verify_(self) -> None:
        require(self.result.type == self.value.type, f"gives {self.value.type}")


@define
class MultiplyOp(FormulaOp):
    """The product of two operands, computed in the result's type. A sum of these can become a `tile.matmul`.

    A third operand scales the product. In a matmul it is the same throughout a tile. With `tf32`, a matmul
    may round its f32 operands to tf32.

    %square = loops.multiply %element, %element : f32
    """

    name = "loops.multiply"
    left = operand_def()
    right = operand_def()
    scale = opt_operand_def()
    tf32 = opt_prop_def(UnitAttr)
    result = result_def()
    traits = traits_def(Pure())
    assembly_format = "$left `,` $right (`,` $scale^)? (`tf32` $tf32^)? `:` type($result)"


def _verify_combiner(op: "ReduceOp | ScanOp") -> None:
    require(op.result.type == op.value.type, f"gives {op.value.type}")
    if op.combiner:
        require_choice(op.combiner, COMBINERS)
        kinds = FUNCTIONS[op.combiner.data].kinds
        require(tile.dtype_of(op.value.type).kind in kinds, f"has no `{op.combiner.data}` on {op.value.type}")


@define
class ReduceOp(FormulaOp):
    """Combine a value over some axes, in any order. The result does not depend on those.

    %sum = loops.reduce add %square over (%r0) : f32
    """

    name = "loops.reduce"
    combiner = prop_def(Word)
    value = operand_def()
    axes = var_operand_def(IndexType)
    result = result_def()
    traits = traits_def(Pure())
    assembly_format = "$combiner $value `over` ` ` `(` $axes `)` `:` type($result)"

    def verify_(self) -> None:
        require(names_of(self.axes), "needs an axis to run over")
        _verify_combiner(self)


@define
class ScanOp(FormulaOp):
    """The running combination of a value along an axis, each element included in its own.

    The axis is one of the tensor or kernel around it. In a kernel it may also be that of a reduction.
    With no combiner it is a recurrence: the value is the result, and reads the result for the index before
    as the state "scanned", which starts at 0.

        %running = loops.scan %sum along %p0 with add : f32
    """

    name = "loops.scan"
    combiner = opt_prop_def(Word)
    value = operand_def()
    axis = operand_def(IndexType)
    result = result_def()
    traits = traits_def(Pure())
    assembly_format = "$value `along` $axis (`with` $combiner^)? `:` type($result)"

    def verify_(self) -> None:
        nest = self.parent_op()
        reduced = (
            (x for op in self.parent.ops if isinstance(op, ReduceOp) for x in op.axes) if self.parent else ()
        )
        known = isinstance(nest, NestOp) and (
            self.axis in nest.axes or (self.combiner and self.axis in reduced)
        )
        require(known, f"runs along {spelled(self.axis)}; use an axis of the tensor or kernel around it")
        _verify_combiner(self)


@define
class StateOp(FormulaOp):
    """What a fold or a recurrence carries under this name. It lists every index along which it may vary.

    %state = loops.state "s0" (%p0, %r0) : f32
    """

    name = "loops.state"
    label = prop_def(StringAttr)
    indices = var_operand_def(IndexType)
    result = result_def()
    traits = traits_def(Pure())
    assembly_format = "$label ` ` `(` $indices `)` `:` type($result)"


@define
class FoldOp(FormulaOp):
    """A loop that runs in order: each state has a first value and a next one. It gives the last ones.

    With `while` it ends as soon as its first state is false.

        %folded = loops.fold ["s0"] over (%r0) first (%zero) next (%state) : f32
    """

    name = "loops.fold"
    states = prop_def(ArrayAttr[StringAttr])
    conditional = opt_prop_def(UnitAttr)
    axes = var_operand_def(IndexType)
    firsts = var_operand_def()
    nexts = var_operand_def()
    lasts = var_result_def()
    irdl_options = SEGMENTS
    traits = traits_def(Pure())
    assembly_format = (
        "(`while` $conditional^)? $states `over` ` ` `(` $axes `)` `first` ` ` `(` $firsts `)` "
        "`next` ` ` `(` $nexts `)` `:` type($lasts)"
    )

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(state.data for state in self.states)

    def verify_(self) -> None:
        require(names_of(self.axes), "needs an axis to run over")
        types = tuple(self.result_types)
        alike = tuple(self.firsts.types) == tuple(self.nexts.types) == types
        require(
            alike and len(set(self.names)) == len(types), "needs a name, a first and a next for each result"
        )
        ends = types[:1] == (i1,) and len(self.axes) == 1
        require(ends or not self.conditional, "with `while` needs one axis, and an i1 as its first state")


@define
class YieldOp(FormulaOp):
    """Ends the body of a tensor, and gives its element.

    loops.yield %sum
    """

    name = "loops.yield"
    value = operand_def()
    traits = traits_def(IsTerminator())
    assembly_format = "$value"


def bound_by(op: Operation) -> set[SSAValue | str]:
    """The axes and states that have values only inside a loop."""
    if isinstance(op, ScanOp):
        return set() if op.combiner else {PREVIOUS}
    return (
        {*op.axes, *(op.names if isinstance(op, FoldOp) else ())}
        if isinstance(op, ReduceOp | FoldOp)
        else set()
    )


class FreeVariables(dict[SSAValue, frozenset[SSAValue | str]]):
    """The axes, and the names of the states, that each value of a formula depends on."""

    def __init__(self, body: Block) -> None:
        for op in body.ops:
            own = [op.label.data] if isinstance(op, StateOp) else []
            self.update(dict.fromkeys(op.results, self.of(op).union(own) - bound_by(op)))

    def __missing__(self, value: SSAValue) -> frozenset[SSAValue | str]:
        return frozenset([value] if isinstance(value.owner, AxisOp) else [])

    def of(self, op: Operation) -> frozenset[SSAValue | str]:
        return frozenset().union(*(self[operand] for operand in op.operands))


def verify_states(fold: FoldOp, free: FreeVariables) -> None:
    for state in (x for x in free if isinstance(x.owner, StateOp) and x.owner.label.data in fold.names):
        listed = free[state].issuperset(fold.axes)
        require(listed, f"has {spelled(state)} in a fold whose axes it does not list; add them")


def is_arithmetic(op: Operation) -> bool:
    """Whether it is an op on scalars that may stand both in a formula and in the host plan."""
    known = isinstance(op, arith.ConstantOp | IndexOp) or (tile.function_of(op) and not can_overflow_fp8(op))
    return bool(known) and tile.is_scalar(op.results[0].type)


class NestOp(Op):
    """Runs a formula at every point of some axes. `source` names the op of the graph that it stands for."""

    source = prop_def(StringAttr)
    axes = var_operand_def(IndexType)
    body = region_def("single_block")
