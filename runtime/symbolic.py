"""Turns integer arithmetic into straight-line Python, by running it once on numbers that record their use.

A `Symbol` has a value in the call that is being traced, and a formula for other calls. Whatever needs its
value, such as a branch, an index or a hash, adds a *guard*: a line that gives up unless a call agrees.
So any code may be traced. If it looks at values more than it must, the result is only less general.
"""

import operator
from collections.abc import Callable, Container, Hashable, Sequence
from itertools import product
from math import gcd, prod
from typing import Any

from ..dialects.builder import FOLDS
from ..errors import ArgumentError
from ..hardware.architectures import MAX_EXTENT
from ..hardware.dtypes import DTYPES
from ..interpreter.views import bounds
from . import scalars
from .plan import CompiledPlan, PlanStep
from .schedule import BufferView, Evaluation, Passed, ops_of

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
_FORMULAS = {name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()}
_FORMULAS |= {"min": "{0} if {0} < {1} else {1}", "max": "{0} if {0} > {1} else {1}"}
_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1}


class Source:
    """The lines of a function that returns `MISSED` if a guard fails, and the constants that they name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: list[Any] = []
        self.known: dict[Hashable, Symbol] = {}

    def name(self, value: Any) -> str:
        """Return an expression for a symbol or a constant."""
        if type(value) is Symbol:
            return value.text()
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def listed(self, values: Sequence[Any]) -> str:
        """Return an expression for a tuple of symbols and constants."""
        return listed(map(self.name, values)) if Symbol in map(type, values) else self.name(tuple(values))

    def require(self, *conditions: str) -> None:
        self.lines.append(f"if not ({' and '.join(conditions)}): return MISSED")

    def input(self, text: str, value: int, low: int, high: int, multiple: int = 1) -> "Symbol":
        """Return the symbol of an expression, and add the guard that it lies within these bounds.

        The caller has already tested that it is a multiple of `multiple`.
        """
        symbol = Symbol(self, text, (), value, low, high)
        symbol.multiple, symbol._variable = multiple, text if text.isidentifier() else ""
        self.require(f"{low} <= {symbol.text()} <= {high}")
        return symbol


def listed(texts: Any) -> str:
    return f"({''.join(f'{text}, ' for text in texts)})"


def _operator(name: str, reflected: bool = False) -> Callable[["Symbol", Any], Any]:
    return lambda a, b: applied(name, b, a) if reflected else applied(name, a, b)


class Symbol:
    """An integer from `low` to `high`. Those bounds settle most comparisons without a guard."""

    function = ""
    """The name in `FOLDS` of what it applies to its operands, if it has one."""
    multiple = 1
    """A number that is known to divide it."""

    def __init__(
        self, source: Source, formula: str, operands: Sequence[Any], value: int, low: int, high: int
    ) -> None:
        self.source, self.value, self.low, self.high = source, value, low, high
        self._formula, self.operands, self._variable = formula, operands, ""

    def _expression(self) -> str:
        return self._formula.format(*(x.text() if type(x) is Symbol else int(x) for x in self.operands))

    def text(self) -> str:
        """Return its variable, which is assigned only now if this is its first use."""
        if not self._variable:
            expression, self._variable = self._expression(), f"n{len(self.source.lines)}"
            self.source.lines.append(f"{self._variable} = {expression}")
        return self._variable

    def __index__(self) -> int:
        if self.low != self.high:
            expression = self._variable or f"({self._expression()})"
            is_flag = (self.low, self.high) == (0, 1)
            self.source.require(
                "not " * (not self.value) + expression if is_flag else f"{expression} == {self.value}"
            )
            self.low = self.high = self.value
            if self.function in _COMPARISONS:
                _narrow(self.function, *self.operands)
        return self.value

    def __bool__(self) -> bool:
        return bool(operator.index(self if (self.low, self.high) == (0, 1) else self != 0))

    def __hash__(self) -> int:
        return hash(operator.index(self))

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    __add__, __radd__, __mul__, __rmul__ = (_operator(x) for x in ("add", "add", "mul", "mul"))
    __sub__, __floordiv__, __mod__ = (_operator(x) for x in ("sub", "floordiv", "mod"))
    __rsub__, __rfloordiv__, __rmod__ = (_operator(x, reflected=True) for x in ("sub", "floordiv", "mod"))
    __lt__, __le__, __gt__, __ge__ = (_operator(x) for x in ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # pyright: ignore[reportAssignmentType]


def _range(x: Any) -> tuple[int, int]:
    return (x.low, x.high) if type(x) is Symbol else (x, x)


def _value(x: Any) -> int:
    return x.value if type(x) is Symbol else x


def _multiple(x: Any) -> int:
    return x.multiple if type(x) is Symbol else abs(x)


def _narrow(comparison: str, a: Any, b: Any) -> None:
    """Tighten a symbol's bounds, after a guard has settled its comparison with a constant."""
    if type(a) is Symbol and type(b) is not Symbol and (comparison not in ("eq", "ne") or b == a.low):
        limit = b + (comparison not in ("lt", "ge"))
        a.low, a.high = (a.low, min(a.high, limit - 1)) if a.value < limit else (max(a.low, limit), a.high)


def _simplified(name: str, a: Any, b: Any) -> Any:
    """The result, if it needs no new symbol. Otherwise None."""
    if type(a) is not Symbol and name in ("add", "mul", "and"):
        a, b = b, a
    if type(b) is Symbol:
        return None
    if _IDENTITIES.get(name) == b or (name == "and" and b == 1 and _range(a) == (0, 1)):
        return a
    if name == "mod" and not _multiple(a) % b:
        return 0
    if name == "mul" and type(a) is Symbol and a.function == "floordiv":
        whole, divisor = a.operands
        return whole if type(divisor) is not Symbol and divisor == b and not _multiple(whole) % b else None
    return None


def _made(formula: str, operands: Sequence[Any], value: int, low: int, high: int) -> Any:
    if low != high:
        source = next(x.source for x in operands if type(x) is Symbol)
        key = formula, *((id(x),) if type(x) is Symbol else x for x in operands)
        symbol = source.known.setdefault(key, Symbol(source, formula, operands, value, low, high))
        if symbol.low != symbol.high:
            return symbol
    return value


def applied(name: str, a: Any, b: Any) -> Any:
    """Apply one of `FOLDS`' functions, with the unbounded range of Python's integers."""
    if not all(isinstance(x, int | Symbol) for x in (a, b)):
        return NotImplemented
    if name in ("div", "rem") and a >= 0:
        name = "floordiv" if name == "div" else "mod"
    elif name == "sub" and type(b) is int:  # Equal values then have one formula, and are computed once.
        name, b = "add", -b
    elif name == "le" and type(b) is Symbol and b.function == "add" and _range(b.operands[1]) == (-1, -1):
        name, b = "lt", b.operands[0]
    function, is_bitwise = FOLDS[name], name in ("and", "or", "xor")
    if name not in _FORMULAS or (name in ("floordiv", "mod") and b <= 0) or (is_bitwise and (a < 0 or b < 0)):
        raise Untraceable
    if (simpler := _simplified(name, a, b)) is not None:
        return simpler
    (low, high), (least, most), value = _range(a), _range(b), int(function(_value(a), _value(b)))
    if low == high and least == most:
        return value
    if name in ("min", "max") and (high <= least or most <= low):
        return a if (high <= least) == (name == "min") else b
    if name in ("eq", "ne"):
        ends = [value] if a is b or high < least or most < low else [0, 1]
    elif name == "mod" or is_bitwise:
        ends = [0, most - 1 if name == "mod" else (1 << max(high, most).bit_length()) - 1]
    else:  # The rest are monotonic in each operand.
        divisors = (max(least, 1), most) if name == "floordiv" else (least, most)
        ends = [int(function(x, y)) for x, y in product((low, high), divisors)]
    result = _made(_FORMULAS[name], (a, b), value, min(ends), max(ends))
    if type(result) is Symbol:
        result.function, multiples = name, (_multiple(a), _multiple(b))
        if name in ("mul", "add", "sub", "min", "max"):
            result.multiple = prod(multiples) if name == "mul" else gcd(*multiples)
        elif name == "floordiv" and least == most and not multiples[0] % least:
            result.multiple = multiples[0] // least
    return result


class Untraceable(Exception):
    """The arithmetic has no formula here."""


class SymbolicEvaluation(Evaluation):
    """Evaluates a host plan on arguments whose extents, strides and integers may be symbols."""

    def __init__(self, plan: CompiledPlan, processors: int, inspected: Container[int]) -> None:
        """`inspected` has the values that the host needs. Any others may be left to `Deferred` steps."""
        super().__init__(plan, processors)
        self._inspected, self.ops = inspected, ops_of(SymbolicEvaluation)

    def do_apply(self, step: PlanStep, *operands: Any) -> Sequence[Any]:
        kinds, details = set(map(type, operands)), step.details
        if Symbol not in kinds or Passed in kinds:
            return super().do_apply(step, *operands)
        try:
            return (self._on_integers(details["function"], details["format"], operands),)
        except Untraceable:
            if step.results[0] in self._inspected:
                return super().do_apply(step, *(int(x) if type(x) is Symbol else x for x in operands))
            function = scalars.evaluator(details["function"], details["source"], details["format"])
            return (self.defer(function, operands),)

    def _on_integers(self, function: str, format: str, operands: Sequence[Any]) -> Any:
        dtype = DTYPES[format]
        if dtype.is_float or (function != "convert" and (function not in FOLDS or len(operands) != 2)):
            raise Untraceable
        value = operands[0] if function == "convert" else applied(function, *operands)
        if dtype.kind == "bool":
            return value if _range(value) == (0, 1) else value != 0
        end = 1 << 8 * dtype.bytes - 1
        if not (0 if dtype.kind == "unsigned" else -end) <= value < end:  # It might have to wrap.
            raise Untraceable
        return value

    def do_select(self, step: PlanStep, condition: Any, chosen: Any, otherwise: Any) -> Sequence[Any]:
        is_formula = type(condition) is Symbol and all(
            isinstance(x, int | Symbol) for x in (chosen, otherwise)
        )
        # An extent that is 0 unless a view is in bounds would be tested again, so guard on the condition.
        if not is_formula or (condition.value and type(chosen) is Symbol and _range(otherwise) == (0, 0)):
            return super().do_select(step, bool(condition), chosen, otherwise)
        ends, value = (*_range(chosen), *_range(otherwise)), _value(chosen if condition.value else otherwise)
        return (_made("{1} if {0} else {2}", (condition, chosen, otherwise), value, min(ends), max(ends)),)

    def check_view(self, view: BufferView, at: str) -> None:
        buffer = view.buffer
        if view.shape is buffer.shape and view.strides is buffer.strides and not view.offset:
            return
        is_inside = all(0 <= extent <= MAX_EXTENT for extent in view.shape)
        if is_inside and 0 not in view.shape:
            (low, high), (least, most) = bounds(*view[1:]), bounds(0, buffer.shape, buffer.strides)
            is_inside = 0 not in buffer.shape and least <= low and high <= most
        if not is_inside:
            raise ArgumentError(f"{at}: a view lies outside its base")
