"""A translation that works out symbolic numbers in its own IR, for a program that no Python code calls."""

from collections.abc import Mapping, Sequence, Set
from functools import partial, reduce
from typing import Any

import sympy
from torch.fx import Node
from xdsl.dialects import cf
from xdsl.dialects.builtin import FileLineColLoc, IndexType, f64, i1, i64
from xdsl.ir import Attribute, SSAValue

from ...dialects.builder import Builder
from ..graph_builder.graph import Output, Size
from ..graph_builder.scalars import cast, compare, op
from ..graph_builder.tensor import SymbolicTensor
from .symbols import example, expression
from .table import Unsupported
from .translate import Translation

# By the name of SymPy's class, or PyTorch's: the op on f64.
_ON_FLOATS = {
    "Add": "arith.addf",
    "Mul": "arith.mulf",
    "Max": "arith.maximumf",
    "Min": "arith.minimumf",
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), "arith.divf"),
    **dict.fromkeys(("Pow", "FloatPow"), "math.powf"),
    **dict.fromkeys(("floor", "FloorToInt"), "math.floor"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "math.ceil"),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), "math.trunc"),
    **{"RoundToInt": "math.roundeven", "Abs": "math.absf"},
    **{f"OpaqueUnaryFn_{x}": f"math.{x}" for x in ("sqrt", "exp", "log", "log2", "sin", "cos", "tanh")},
}
_PREDICATES = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


class ClosedTranslation(Translation):
    """Its function takes the inputs, then integers, and perhaps a seed; but nothing in place of a formula."""

    def __init__(self, inputs: Sequence[Node], extents: Mapping[Any, int], written: Set[Node]) -> None:
        self._given: list[tuple[Any, Size]] = []
        super().__init__(inputs, extents, written)

    def _parameter(self, node: Node, written: bool) -> SymbolicTensor:
        given = super()._parameter(node, written)
        self._given += zip(map(expression, example(node).shape), given.sizes)
        return given

    def integer(self, node: Node) -> SSAValue:
        """A further parameter, for an input that is a symbolic integer."""
        formula, argument = expression(example(node)), self.graph.argument(i64)
        size = cast(self.graph, argument, IndexType())
        self._given.append((formula, size))
        same = compare(self.graph, "eq", size, self.graph.operand(self.size(formula)))
        self.graph.insert(cf.AssertOp(same, f"`{node.name}` does not agree with the other inputs"))
        return argument

    def require(self, condition: Any, message: str) -> None:
        if condition is not sympy.true:
            self.graph.insert(cf.AssertOp(self._scalar(condition, i1), message))

    def check(self, node: Node, message: str, location: FileLineColLoc) -> None:
        """Fail a running program unless a tensor's element is true."""
        x, self.graph.location = self.values[node], location

        def body(builder: Builder, given: SSAValue, _: SSAValue) -> list[SSAValue]:
            builder.insert(cf.AssertOp(cast(builder, given, i1), message))
            return [given]

        self.graph.nest(x.sizes, [(x.value, range(x.ndim))], [Output(x.dtype)], body)

    def _extent(self, formula: Any) -> Size:
        if formula.is_Integer:  # The parameter of a function that would otherwise have no array.
            return super()._extent(formula)
        return self._solved(formula) if formula.is_Symbol else self._integer(formula)

    def _solved(self, symbol: sympy.Symbol) -> Size:
        """From an input's extent that is a linear function of it, such as `2 * s + 1`."""
        for formula, size in self._given:
            offset, term = formula.as_coeff_Add()
            factor, rest = term.as_coeff_Mul()
            if rest == symbol:
                return self.graph.size("floordiv", self.graph.size("sub", size, int(offset)), int(factor))
        raise Unsupported("a size depends on the elements of a tensor")

    def _scalar(self, formula: Any, type: Attribute) -> SSAValue:
        graph, name = self.graph, formula.func.__name__
        if formula.is_Number or formula in (sympy.true, sympy.false):
            number = float(formula) if type == f64 else int(formula) if type == i64 else int(bool(formula))
            return graph.constant(number, type)
        if formula.is_Symbol:
            value = cast(graph, graph.operand(self._solved(formula)), i64)
        elif formula.is_Relational:
            kind = i64 if all(part.is_integer for part in formula.args) else f64
            value = compare(graph, _PREDICATES[formula.rel_op], *(self.part(x, kind) for x in formula.args))
        elif name in ("And", "Or"):
            parts = (self._scalar(part, i1) for part in formula.args)
            value = reduce(partial(op(f"arith.{name.lower()}i"), graph), parts)
        elif name in ("ToFloat", "Identity"):
            value = self.part(formula.args[0], type)
        elif name in _ON_FLOATS:
            parts, function = [self.part(x, f64) for x in formula.args], partial(op(_ON_FLOATS[name]), graph)
            value = reduce(function, parts) if len(parts) > 1 else function(*parts)
        else:
            raise Unsupported(f"a program cannot work out the number {formula}")
        return cast(graph, value, type)

    def part(self, formula: Any, type: Attribute) -> SSAValue:
        """The value of a formula. Integers are computed as extents are, so that they stay exact."""
        if formula.is_integer:
            return cast(self.graph, cast(self.graph, self.graph.operand(self.size(formula)), i64), type)
        return self._scalar(formula, type)
