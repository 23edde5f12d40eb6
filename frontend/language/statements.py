"""Translating a kernel's statements, and the functions that it calls.

A condition or a bound that Python can work out is decided here and leaves nothing in the IR. A loop with
fixed bounds has three chances: to be run here, if it builds no op; to stay a loop, which is what the compiler
pipelines; and to be unrolled, if its body needs the counter when compiling.
"""

import ast
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from xdsl.dialects import arith

from ...errors import CompileError
from . import control
from .checks import check
from .control import FLAGS, JUMPED, LEFT, RETURNED, VALUE, branch, truth
from .expressions import OPERATORS, Expressions
from .library import check_keywords, counterpart
from .merging import Undefined
from .ranges import Grid, Range
from .source import Definition, Source, source_of
from .tiles import Tile, as_index, wrap
from .trace import Mistake, Placed, current
from .watch import is_library

MAX_CALL_DEPTH = 32  # Each call here takes some twenty of Python's thousand frames.
MAX_UNROLLED = 1024

# A helper with one of these is left to Python, which serves as long as it has no run-time branch or loop.
_UNTRANSLATED = (
    ast.Try,
    ast.Yield,
    ast.YieldFrom,
    ast.Await,
    ast.Global,
    ast.ClassDef,
    ast.Match,
    ast.NamedExpr,
)


class _Abandoned(CompileError):
    """A way of translating a loop does not suit it."""


@dataclass(frozen=True, eq=False)
class Closure:
    """A function defined inside a kernel."""

    home: "Frame"
    definition: Definition
    signature: inspect.Signature

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        frame = Frame(self.home.function, self.home.source, self.home)
        return frame.run(self.definition, _bound(self.signature, arguments, keywords))


def _bound(
    signature: inspect.Signature, arguments: Sequence[Any], keywords: dict[str, Any]
) -> dict[str, Any]:
    bound = signature.bind(*arguments, **keywords)
    bound.apply_defaults()
    return bound.arguments


class Frame(Expressions):
    def __init__(self, function: FunctionType, source: Source, parent: Expressions | None = None) -> None:
        super().__init__(function, source, parent)
        self._jumps: list[set[str]] = []
        """For each jump in the innermost loop so far, the variables that had a value there."""

    def run(self, definition: Definition, arguments: dict[str, Any]) -> Any:
        scopes = current().scopes
        if len(scopes) >= MAX_CALL_DEPTH:
            raise Mistake(f"calls nest over {MAX_CALL_DEPTH} deep; a recursion must end on a wl.Const value")
        self.variables |= arguments | dict.fromkeys(FLAGS, False)
        scopes.append(self.variables)
        try:
            if isinstance(definition, ast.Lambda):
                return self.evaluate(definition.body)
            self._block([*definition.body, ast.copy_location(ast.Return(), definition)])
        finally:
            scopes.pop()
        if isinstance(value := self.variables[VALUE], Undefined):
            with self.at(definition):
                raise Mistake(f"the result of {definition.name} {value.reason}")
        return value

    def closure(self, node: Definition) -> Closure:
        current().captured.append(self.variables)
        return Closure(self, node, self.signature(node.args))

    def call(self, callee: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        watch = current().watch
        if isinstance(callee, partial):
            return self.call(callee.func, [*callee.args, *arguments], callee.keywords | keywords)
        if isinstance(callee, MethodType) and not is_library(callee.__func__.__module__):
            return self.call(callee.__func__, [callee.__self__, *arguments], keywords)
        if isinstance(method := getattr(type(callee), "__call__", None), FunctionType):  # noqa: B004
            if not is_library(method.__module__):
                return self.call(method, [callee, *arguments], keywords)
            callee = getattr(callee, "__wrapped__", callee)  # Another kernel, which is inlined.
        is_users = isinstance(callee, FunctionType) and not is_library(callee.__globals__.get("__name__"))
        source = source_of(callee.__code__, self.source) if is_users else None
        if source is None or any(isinstance(node, _UNTRANSLATED) for node in ast.walk(source.definition)):
            watch.opaque(callee, [*arguments, *keywords.values()])
            check_keywords(callee, keywords)
            return counterpart(callee, arguments)(*arguments, **keywords)
        assert isinstance(callee, FunctionType)
        watch.function(callee)
        bound = _bound(inspect.signature(callee, follow_wrapped=False), arguments, keywords)
        try:
            return Frame(callee, source).run(source.definition, bound)
        except Placed as error:
            place = current().builder.location
            note = f"\n  called from {self.source.file}:{place.line.data}"  # pyright: ignore
            raise type(error)(str(error) if note in str(error) else f"{error}{note}") from error.__cause__

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for position, statement in enumerate(statements):
            if self.variables[JUMPED] is not False:
                with self.at(statement):
                    return self._unless_jumped(partial(self._block, statements[position:]))
            with self.at(statement):
                self._execute(statement)

    def _unless_jumped(self, rest: Callable[[], None]) -> None:
        jumped = self.variables[JUMPED]

        def skip() -> None:
            self.variables |= {flag: True for flag in FLAGS if _is_same_flag(self.variables[flag], jumped)}

        def proceed() -> None:
            self.variables |= dict.fromkeys(FLAGS, False)
            rest()

        branch(jumped, skip, proceed)

    def _jump(self, *flags: str) -> None:
        self._jumps.append(
            {name for name, value in self.variables.items() if not isinstance(value, Undefined)}
        )
        self.variables |= dict.fromkeys(flags, True)

    def _execute(self, node: ast.stmt) -> None:
        evaluate = self.evaluate
        match node:
            case ast.Expr(value):
                evaluate(value)
            case ast.Assign(targets, value):
                result = evaluate(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target, _, value) if value:
                self.assign(target, evaluate(value))
            case ast.AugAssign(target, op, value):
                old = evaluate(target)
                in_place = "" if current().watch.is_outside(old) else "i"
                self.assign(
                    target, getattr(operator, f"__{in_place}{OPERATORS[type(op)]}__")(old, evaluate(value))
                )
            case ast.If(test, body, orelse):
                branch(evaluate(test), partial(self._block, body), partial(self._block, orelse))
            case ast.For(orelse=[]):
                self._for(node, evaluate(node.iter))
            case ast.While(orelse=[]):
                self._while(node)
            case ast.For() | ast.While():
                raise Mistake("a kernel's loops have no `else`; set a variable before `break`, and test it")
            case ast.Continue():
                self._jump(JUMPED)
            case ast.Break():
                self._jump(JUMPED, LEFT)
            case ast.Return(value):
                self.variables[VALUE] = value and evaluate(value)
                self.variables |= dict.fromkeys(FLAGS, True)
            case ast.Assert(test, message):
                if isinstance(condition := evaluate(test), Tile) or not condition:
                    check(
                        condition, evaluate(message) if message else f"assertion failed: {ast.unparse(test)}"
                    )
            case ast.Raise(error) if error:
                error = evaluate(error)
                if not current().conditional:
                    raise error
                check(False, error)
            case ast.With(items, body):
                with ExitStack() as stack:
                    for item in items:
                        entered = stack.enter_context(evaluate(item.context_expr))
                        if item.optional_vars:
                            self.assign(item.optional_vars, entered)
                    self._block(body)
            case ast.FunctionDef(name, decorator_list=decorators):
                self.variables[name] = self.closure(node)
                for decorator in reversed(decorators):
                    self.variables[name] = self.call(evaluate(decorator), [self.variables[name]], {})
            case ast.Nonlocal(names) if self.parent:
                self.nonlocals.update(names)
            case ast.Import() | ast.ImportFrom():
                imported: dict[str, Any] = {}
                exec(
                    compile(ast.Module([node], []), self.source.file, "exec"),
                    self.function.__globals__,
                    imported,
                )
                self.variables |= {name: current().watch.admit(value) for name, value in imported.items()}
            case ast.Delete(targets) if all(isinstance(target, ast.Name) for target in targets):
                self.variables |= {ast.unparse(target): Undefined("has been deleted") for target in targets}
            case ast.Pass() | ast.AnnAssign():
                pass
            case _:
                kind = type(node).__name__.lower()
                raise Mistake(
                    f"kernels do not have this `{kind}` statement; do that before calling the kernel"
                )

    # Loops.

    def _round(self, node: ast.For | ast.While, item: Any = None) -> None:
        """The body, once."""
        self.variables |= dict.fromkeys(FLAGS, False)
        if isinstance(node, ast.For):
            self.assign(node.target, item)
        self._block(node.body)
        self.variables[JUMPED] = self.variables[LEFT]

    def _loop(self, translate: Callable[[], None]) -> None:
        outer, self._jumps = self._jumps, []
        try:
            translate()
        finally:
            self._jumps = outer
        self.variables |= dict.fromkeys(FLAGS, self.variables[RETURNED])

    def _assigned_by_first_round(self, name: str) -> bool:
        return all(name in assigned for assigned in self._jumps)

    def _unroll(self, node: ast.For | ast.While, items: Iterable[Any]) -> None:
        for item in items:
            self._unless_jumped(partial(self._round, node, item))
            if self.variables[LEFT] is True:
                break

    def _three_ways(
        self, node: ast.For | ast.While, items: Callable[[], Iterator[Any]], roll: Callable[[], None]
    ) -> None:
        """Translate a loop whose rounds Python can count, in the first way that suits it."""

        def unroll(may_build: bool) -> None:
            with control.tentatively() as block:

                def rounds() -> Iterator[Any]:
                    for number, item in enumerate(items()):
                        if number >= MAX_UNROLLED:
                            raise _Abandoned
                        yield item
                        if not may_build and not all(isinstance(op, arith.ConstantOp) for op in block.ops):
                            raise _Abandoned

                self._unroll(node, rounds())

        try:
            return unroll(may_build=False)
        except _Abandoned:
            pass
        try:
            with control.tentatively():
                roll()
        except CompileError as refusal:
            try:
                unroll(may_build=True)
            except _Abandoned:
                raise refusal from refusal.__cause__

    def _for(self, node: ast.For, items: Any) -> None:
        if isinstance(items, Grid):
            self._loop(partial(self._grid, node, items))
        elif isinstance(items, Range):
            self._loop(partial(self._count, node, items, lambda _: False))
        elif isinstance(items, range):
            bounds = Range(items.start, items.stop, items.step)
            roll = partial(self._count, node, bounds, self._assigned_by_first_round)
            self._loop(partial(self._three_ways, node, items.__iter__, roll))
        else:
            self._loop(partial(self._unroll, node, items))

    def _count(self, node: ast.For, bounds: Range, always_assigned: Callable[[str], bool]) -> None:
        upwards = isinstance(bounds.step, int) and bounds.step > 0
        start, stop, step = (bounds.start, bounds.stop, bounds.step) if upwards else (0, bounds.trips, 1)

        def body(counter: Any) -> None:
            self._round(node, Tile(counter) if upwards else bounds.start + Tile(counter) * bounds.step)

        control.counted_loop(
            as_index(start, "a bound"), as_index(stop, "a bound"), step, body, always_assigned
        )

    def _while(self, node: ast.While) -> None:
        def tests() -> Iterator[None]:
            while (going := truth(self.evaluate(node.test))) is True:
                yield
                if self.variables[LEFT] is not False:
                    raise _Abandoned
            if going is not False:
                raise _Abandoned

        def roll() -> None:
            with control.tentatively():
                runs = truth(self.evaluate(node.test)) is True
            always_assigned = self._assigned_by_first_round if runs else lambda _: False
            control.while_loop(partial(self.evaluate, node.test), partial(self._round, node), always_assigned)
            endless = isinstance(node.test, ast.Constant) and runs
            if (
                endless
                and VALUE in self.variables
                and not any(isinstance(x, ast.Break) for x in ast.walk(node))
            ):
                self.variables[RETURNED] = True

        self._loop(partial(self._three_ways, node, tests, roll))

    def _grid(self, node: ast.For, grid: Grid) -> None:
        def body(*points: Any) -> None:
            one = len(points) == 1 and isinstance(node.target, ast.Name)
            self._round(node, wrap(points[0]) if one else tuple(map(wrap, points)))
            if self.variables[LEFT] is not False:
                raise Mistake(
                    "the blocks of a grid are independent, so none can end it; skip one with `continue`"
                )

        extents = [as_index(extent, "a grid's extent") for extent in grid.extents]
        steps = [as_index(step, "a grid's step") for step in grid.steps]
        control.grid_loop(extents, steps, body, **grid.overrides)


def _is_same_flag(a: Any, b: Any) -> bool:
    return isinstance(a, Tile) and isinstance(b, Tile) and a.value is b.value
