"""Evaluating a kernel's expressions.

Python does most of the work, because tiles overload the operators and everything else is a constant. This
module handles what cannot be overloaded (`and`, `or`, `not` and conditional expressions), and reports each
read of a value from outside the kernel to the `Watch`.
"""

import ast
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from types import FunctionType
from typing import Any

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr

from ...errors import WarploomError
from .checks import Text
from .control import branch
from .dtypes import boolean
from .iterators import Guarded
from .library import missing
from .shapes import PerAxis
from .snapshots import defined, following_aliases, used
from .source import Definition, PythonSource
from .tiles import Tile, apply, cast
from .trace import LocatedError, LocatedRankError, RankError, UnlocatedError, current
from .watch import ABSENT

OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}


@lru_cache(maxsize=4096)  # A loop's body is translated twice or more, and attributes are slow to make.
def _location(file: str, line: int, column: int) -> FileLineColLoc:
    return FileLineColLoc(StringAttr(file), IntAttr(line), IntAttr(column))


def _is_tile(value: Any) -> bool:
    return isinstance(value, Tile) and value.size > 1


def negation(value: Any) -> Any:
    return ~cast(value, boolean) if isinstance(value, Tile) else not used(value)


def _logical(is_and: bool, first: Any, rest: Callable[[], Any]) -> Any:
    """Evaluate `first and rest()` or `first or rest()`. On tiles this is elementwise."""
    if _is_tile(first):
        return apply("and" if is_and else "or", cast(first, boolean), cast(rest(), boolean))
    is_condition = isinstance(first, Tile) and first.dtype is boolean and not first.shape
    own = not is_and if is_condition else first
    return branch(first, rest, lambda: own) if is_and else branch(first, lambda: own, rest)


def _compare(op: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(op, ast.Is | ast.IsNot):
        same = _is(left, right) if isinstance(left, Tile) else _is(right, left)
        return same if isinstance(op, ast.Is) else negation(same)
    left, right = used(left), used(right)
    if not isinstance(op, ast.In | ast.NotIn):
        absent = (left is None or right is None) and isinstance(op, ast.Eq | ast.NotEq)
        if absent and any(isinstance(side, Tile) for side in (left, right)):
            return isinstance(op, ast.NotEq)
        if isinstance(left, tuple) and isinstance(right, tuple) and isinstance(op, ast.Eq | ast.NotEq):
            same = len(left) == len(right)
            for a, b in zip(left, right):
                same = same & _compare(ast.Eq(), a, b)
            return same if isinstance(op, ast.Eq) else negation(same)
        return getattr(operator, OPERATORS[type(op)])(left, right)
    found = _contains(right, left)
    return found if isinstance(op, ast.In) else negation(found)


def _is(left: Any, right: Any) -> Any:
    """Python has one object for each bool and each member of an enum, so identity is equality there."""
    if isinstance(left, Tile) and not left.shape and isinstance(right, int):
        return (left.dtype is boolean) == isinstance(right, bool) and left == right
    return left is right


def _contains(items: Any, wanted: Any) -> Any:
    if isinstance(wanted, Tile) and isinstance(items, range) and items:
        low, high = sorted((items[0], items[-1]))
        return (wanted >= low) & (wanted <= high) & (wanted % items.step == low % items.step)
    if not any(isinstance(x, Tile) for x in (wanted, *(items if isinstance(items, tuple | list) else ()))):
        return wanted in items
    found: Any = False
    for item in items:
        found = found | _compare(ast.Eq(), wanted, item)
    return found


class Expressions:
    """The scope of one running function or comprehension, in which expressions are evaluated."""

    def __init__(
        self, function: FunctionType, source: PythonSource, parent: "Expressions | None" = None
    ) -> None:
        self.function, self.source, self.parent = function, source, parent
        self.variables: dict[str, Any] = {}
        self.nonlocals: set[str] = set()

    def closure(self, node: Definition) -> Callable[..., Any]:
        raise NotImplementedError

    def call(self, callee: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        raise NotImplementedError

    @contextmanager
    def at(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        """Attach the node's source location to the ops that are built and the errors that are raised."""
        builder, file, line, column = current().builder, self.source.file, node.lineno, node.col_offset + 1
        outer, builder.location = builder.location, _location(file, line, column)
        try:
            yield
        except Exception as error:
            if isinstance(error, WarploomError) and not isinstance(error, UnlocatedError):
                raise
            text = str(error) if isinstance(error, UnlocatedError) else f"{type(error).__name__}: {error}"
            raise (LocatedRankError if isinstance(error, RankError) else LocatedError)(
                f"{file}:{line}:{column}: {text}\n    {self.source.lines[line - 1].strip()}"
            ) from error
        finally:
            builder.location = outer

    def lookup(self, name: str) -> Any:
        if name in self.variables:
            value = self.variables[name]
        elif self.parent:
            return self.parent.lookup(name)
        elif name in self.function.__code__.co_varnames + self.function.__code__.co_cellvars:
            raise UnlocatedError(f"`{name}` is used before it is assigned; give it a value first")
        else:
            value = current().watch.variable(self.function, name)
        if value is ABSENT:
            raise UnlocatedError(f"`{name}` is not defined")
        return defined(value, f"`{name}`")

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                owner = self
                while name in self.nonlocals and name not in owner.variables and owner.parent:
                    owner = owner.parent
                owner.variables[name] = value
                if isinstance(value, Tile) and not value.value.name_hint and name.isascii():
                    value.value.name_hint = name
            case ast.Tuple(targets) | ast.List(targets):
                self._unpack(targets, value)
            case ast.Subscript():
                self.store(self.evaluate(target.value), self.evaluate(target.slice), value)
            case _:
                raise UnlocatedError(
                    "a kernel cannot assign to an attribute; use a variable, a list or a dict"
                )

    def store(self, container: Any, key: Any, value: Any) -> None:
        if current().watch.is_outside(container):
            raise UnlocatedError(
                "a kernel cannot change an object from outside it; pass an array as an argument"
            )
        with following_aliases():
            container[key] = value

    def _unpack(self, targets: Sequence[ast.expr], items: Any) -> None:
        values = list(used(items))
        star = next((n for n, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
        if star is not None and len(values) >= len(targets) - 1:
            rest = slice(star, len(values) - len(targets) + star + 1)
            values[rest] = [values[rest]]
        if len(values) != len(targets):
            mistake = RankError if isinstance(items, PerAxis) else UnlocatedError
            raise mistake(f"cannot unpack {len(values)} values into {len(targets)} names")
        for target, value in zip(targets, values):
            self.assign(target.value if isinstance(target, ast.Starred) else target, value)

    def evaluate(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name):  # Names are common, and need a location only if they fail.
            with suppress(UnlocatedError):
                return self.lookup(node.id)
        with self.at(node):
            return self._evaluate(node)

    def _evaluate(self, node: ast.expr) -> Any:
        evaluate = self.evaluate
        match node:
            case ast.Name(name):
                return self.lookup(name)
            case ast.Attribute(owner, name):
                return _attribute(evaluate(owner), name)
            case ast.Subscript(owner, key):
                return item_of(evaluate(owner), evaluate(key))
            case ast.Slice(lower, upper, step):
                return slice(*(part and evaluate(part) for part in (lower, upper, step)))
            case ast.Call(callee, arguments, keywords):
                named = [(word.arg and ast.Constant(word.arg), word.value) for word in keywords]
                return self.call(evaluate(callee), self._items(arguments), self._pairs(named))
            case ast.JoinedStr(values):
                parts = tuple(map(self._formatted, values))
                return Text(parts) if any(isinstance(part, Tile) for part in parts) else "".join(parts)
            case ast.Lambda():
                return self.closure(node)
            case ast.BinOp() | ast.UnaryOp() | ast.BoolOp() | ast.Compare() | ast.IfExp():
                return self._operation(node)
        return self._collection(node)

    def _operation(self, node: ast.BinOp | ast.UnaryOp | ast.BoolOp | ast.Compare | ast.IfExp) -> Any:
        evaluate = self.evaluate
        match node:
            case ast.BinOp(left, op, right):
                return getattr(operator, f"__{OPERATORS[type(op)]}__")(
                    used(evaluate(left)), used(evaluate(right))
                )
            case ast.UnaryOp(ast.Not(), operand):
                return negation(evaluate(operand))
            case ast.UnaryOp(op, operand):
                return getattr(operator, OPERATORS[type(op)])(used(evaluate(operand)))
            case ast.BoolOp(op, values):
                return self._chain(isinstance(op, ast.And), values)
            case ast.Compare(left, ops, comparators):
                return self._comparisons(evaluate(left), ops, comparators)
            case ast.IfExp(test, body, orelse):
                if _is_tile(condition := evaluate(test)):
                    return apply("select", condition, evaluate(body), evaluate(orelse))
                return branch(condition, partial(evaluate, body), partial(evaluate, orelse))

    def _collection(self, node: ast.expr) -> Any:
        """Evaluate a display or a comprehension, and refuse every other kind of expression."""
        match node:
            case ast.Tuple(items):
                return tuple(self._items(items))
            case ast.List(items):
                return self._items(items)
            case ast.Set(items):
                return set(self._items(items))
            case ast.Dict(keys, values):
                return self._pairs(list(zip(keys, values)))
            case ast.ListComp(item, loops):
                return list(self._comprehend(item, loops))
            case ast.GeneratorExp(item, loops):
                return Guarded(self._comprehend(item, loops))
            case ast.SetComp(item, loops):
                return set(self._comprehend(item, loops))
            case ast.DictComp(key, value, loops):
                return dict(self._comprehend(ast.copy_location(ast.Tuple([key, value]), node), loops))
        raise UnlocatedError(
            f"kernels do not support this kind of expression ({type(node).__name__}); rewrite it without one"
        )

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items = []
        for node in nodes:
            items += (
                list(used(self.evaluate(node.value)))
                if isinstance(node, ast.Starred)
                else [self.evaluate(node)]
            )
        return items

    def _pairs(self, nodes: Sequence[tuple[Any, ast.expr]]) -> dict[Any, Any]:
        pairs = {}
        for key, value in nodes:
            pairs |= {self.evaluate(key): self.evaluate(value)} if key else self.evaluate(value)
        return pairs

    def _chain(self, is_and: bool, values: Sequence[ast.expr]) -> Any:
        first = self.evaluate(values[0])
        return _logical(is_and, first, partial(self._chain, is_and, values[1:])) if values[1:] else first

    def _comparisons(self, left: Any, ops: Sequence[ast.cmpop], rights: Sequence[ast.expr]) -> Any:
        right = self.evaluate(rights[0])
        first = _compare(ops[0], left, right)
        return (
            _logical(True, first, partial(self._comparisons, right, ops[1:], rights[1:]))
            if ops[1:]
            else first
        )

    def _comprehend(self, item: ast.expr, loops: Sequence[ast.comprehension]) -> Iterator[Any]:
        """As in Python, only the outermost iterable is evaluated before the first item is wanted."""
        inner = type(self)(self.function, self.source, self)

        def items(values: Iterable[Any]) -> Iterator[Any]:
            for value in values:
                inner.assign(loops[0].target, value)
                if all(inner.evaluate(condition) for condition in loops[0].ifs):
                    yield from inner._comprehend(item, loops[1:]) if loops[1:] else [inner.evaluate(item)]

        return items(iter(used(self.evaluate(loops[0].iter))))

    def _formatted(self, node: ast.expr) -> Any:
        if not isinstance(node, ast.FormattedValue):
            return self.evaluate(node)
        if isinstance(value := self.evaluate(node.value), Tile):
            return value
        value = (
            {"r": repr, "s": str, "a": ascii}[chr(node.conversion)](value) if node.conversion > 0 else value
        )
        return format(value, self.evaluate(node.format_spec) if node.format_spec else "")

    def signature(self, arguments: ast.arguments) -> inspect.Signature:
        """Build the signature of a nested function, and evaluate its defaults."""
        kinds = inspect.Parameter
        positional = [(x, kinds.POSITIONAL_ONLY) for x in arguments.posonlyargs]
        positional += [(x, kinds.POSITIONAL_OR_KEYWORD) for x in arguments.args]
        defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
        rows = [
            *((x, kind, default) for (x, kind), default in zip(positional, defaults)),
            (arguments.vararg, kinds.VAR_POSITIONAL, None),
            *(
                (x, kinds.KEYWORD_ONLY, default)
                for x, default in zip(arguments.kwonlyargs, arguments.kw_defaults)
            ),
            (arguments.kwarg, kinds.VAR_KEYWORD, None),
        ]
        return inspect.Signature(
            [
                inspect.Parameter(x.arg, kind, default=self.evaluate(default) if default else kinds.empty)
                for x, kind, default in rows
                if x
            ]
        )


def _attribute(owner: Any, name: str) -> Any:
    try:
        return current().watch.attribute(owner, name)
    except AttributeError:
        if hasattr(type(owner), name):  # A property has failed, and its own error says more.
            raise
        raise missing(owner, name) from None


def item_of(owner: Any, key: Any) -> Any:
    return defined(current().watch.item(owner, key), "this item")
