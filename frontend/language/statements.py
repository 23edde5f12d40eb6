"""Translating a kernel's statements, and inlining the functions that it calls.

A condition or a bound that is constant is evaluated during translation and leaves nothing in the IR. A loop
with constant bounds is translated in the first of three ways that works. If its body builds no op, it is
simply run. Otherwise it stays a loop, which the compiler can pipeline. If its body needs the counter as a
constant, it is unrolled.
"""

import ast
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import FunctionType, MethodType
from typing import Any

from xdsl.dialects import arith
from xdsl.ir import Block

from ...errors import CompileError
from . import control
from .checks import check
from .control import FLAGS, JUMPED, LEFT, RETURNED, VALUE, branch, truth
from .expressions import OPERATORS, Expressions, item_of
from .iterators import Guarded, eagerly
from .library import check_keywords, counterpart, is_ours, takes_a_list
from .ranges import Grid, RunTimeRange
from .snapshots import Undefined, VariableSnapshot, following_aliases, require_defined, used
from .source import Definition, PythonSource, source_of
from .tiles import Tile, as_index, wrap
from .trace import LocatedError, UnlocatedError, Unrepeatable, current
from .watch import ABSENT, is_library

MAX_CALL_DEPTH = 32  # Inlining a call takes about twenty of the thousand frames that Python allows.
MAX_UNROLLED = 1024
_ITERATOR_MODULES = ("builtins", "itertools")  # The state of their iterators cannot be saved and restored.

# A helper that contains one of these is run by Python. That works unless it has run-time control flow.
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
    """The way in which a loop is being translated does not work for it, so the next should be tried."""


class _AssigningTest(CompileError):
    """A `while` loop's test assigns to variables, which only the loop's body can carry."""


@dataclass(frozen=True, eq=False)
class Closure:
    """A function defined inside a kernel."""

    home: "FunctionFrame"
    definition: Definition
    signature: inspect.Signature

    def __repr__(self) -> str:
        return f"the function at line {self.definition.lineno}"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        frame = FunctionFrame(self.home.function, self.home.source, self.home)
        return frame.run(self.definition, _bound(self.signature, arguments, keywords))


def _bound(
    signature: inspect.Signature, arguments: Sequence[Any], keywords: dict[str, Any]
) -> dict[str, Any]:
    bound = signature.bind(*arguments, **keywords)
    bound.apply_defaults()
    return bound.arguments


class FunctionFrame(Expressions):
    def __init__(
        self, function: FunctionType, source: PythonSource, parent: Expressions | None = None
    ) -> None:
        super().__init__(function, source, parent)
        self._jumps: list[set[str]] = []
        """For each jump in the innermost loop so far, the variables that had a value there."""

    def run(self, definition: Definition, arguments: dict[str, Any]) -> Any:
        scopes = current().scopes
        if len(scopes) >= MAX_CALL_DEPTH:
            raise UnlocatedError(
                f"calls nest over {MAX_CALL_DEPTH} deep; a recursion must end on a wl.Const value"
            )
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
                raise UnlocatedError(f"the result of {definition.name} {value.reason}")
        return value

    def closure(self, node: Definition) -> Closure:
        signature = self.signature(node.args)
        current().captured += self.variables, {name: x.default for name, x in signature.parameters.items()}
        return Closure(self, node, signature)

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
            check_keywords(callee, keywords)
            if takes_a_list(callee):
                arguments = [list(x) if isinstance(x, Guarded) else x for x in arguments]
            if not isinstance(callee, Closure):
                require_defined(callee, arguments)
            with following_aliases():
                result = counterpart(callee, arguments)(*arguments, **keywords)
            watch.opaque(callee, [*arguments, *keywords.values()])  # By now it has made its imports.
            module = getattr(callee, "__module__", None) or type(callee).__module__
            if is_library(module) and not is_ours(callee):
                watch.library_call(callee, arguments, ABSENT if keywords else result)
            is_library_iterator = (
                isinstance(result, Iterator) and type(result).__module__ in _ITERATOR_MODULES
            )
            return Guarded(result) if is_library_iterator else result
        assert isinstance(callee, FunctionType)
        watch.function(callee)
        bound = _bound(inspect.signature(callee, follow_wrapped=False), arguments, keywords)
        try:
            return FunctionFrame(callee, source).run(source.definition, bound)
        except LocatedError as error:
            place = current().builder.location
            note = f"\n  called from {place.filename.data}:{place.line.data}"  # pyright: ignore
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
        if (handler := _STATEMENTS.get(type(node))) is None:
            raise _unsupported(node)
        handler(self, node)

    def _assignment(self, node: ast.Assign | ast.AnnAssign) -> None:
        if node.value:
            value = self.evaluate(node.value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self.assign(target, value)

    def _augmented_assignment(self, node: ast.AugAssign) -> None:
        def updated(old: Any) -> Any:
            in_place = "" if current().watch.is_outside(old) else "i"
            function = getattr(operator, f"__{in_place}{OPERATORS[type(node.op)]}__")
            with following_aliases():
                return function(used(old), used(self.evaluate(node.value)))

        if isinstance(target := node.target, ast.Subscript):
            container, key = self.evaluate(target.value), self.evaluate(target.slice)
            self.store(container, key, updated(item_of(container, key)))
        else:
            self.assign(target, updated(self.evaluate(target)))

    def _if(self, node: ast.If) -> None:
        branch(self.evaluate(node.test), partial(self._block, node.body), partial(self._block, node.orelse))

    def _return(self, node: ast.Return) -> None:
        self.variables[VALUE] = node.value and self.evaluate(node.value)
        self.variables |= dict.fromkeys(FLAGS, True)

    def _assert(self, node: ast.Assert) -> None:
        if isinstance(condition := self.evaluate(node.test), Tile) or not condition:
            # Only the message's constant text is reported, so its run-time parts need not run.
            message = node.msg and control.dry_run(partial(self.evaluate, node.msg))
            check(condition, message if node.msg else f"assertion failed: {ast.unparse(node.test)}")

    def _raise(self, node: ast.Raise) -> None:
        if node.exc is None:
            raise _unsupported(node)
        error = self.evaluate(node.exc)
        if not current().conditional:
            raise error
        check(False, error)

    def _with(self, node: ast.With) -> None:
        with ExitStack() as stack:
            for item in node.items:
                entered = stack.enter_context(self.evaluate(item.context_expr))
                if item.optional_vars:
                    self.assign(item.optional_vars, entered)
            self._block(node.body)

    def _define(self, node: ast.FunctionDef) -> None:
        decorators = [self.evaluate(decorator) for decorator in node.decorator_list]
        function = self.closure(node)
        for decorator in reversed(decorators):
            function = self.call(decorator, [function], {})
        self.variables[node.name] = function

    def _nonlocal(self, node: ast.Nonlocal) -> None:
        if self.parent is None:
            raise _unsupported(node)
        self.nonlocals.update(node.names)

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        scope, watch, imported = self.function.__globals__, current().watch, {}
        exec(compile(ast.Module([node], []), self.source.file, "exec"), scope, imported)
        self.variables |= {name: watch.admit(value) for name, value in imported.items()}
        if isinstance(node, ast.ImportFrom):
            module = import_module("." * node.level + (node.module or ""), scope.get("__package__"))
            for alias in node.names:
                watch.attribute(watch.admit(module), alias.name)

    def _delete(self, node: ast.Delete) -> None:
        if not all(isinstance(target, ast.Name) for target in node.targets):
            raise _unsupported(node)
        self.variables |= {ast.unparse(target): Undefined("has been deleted") for target in node.targets}

    # Loops.

    def _iteration(self, node: ast.For | ast.While, item: Any = None) -> None:
        """Translate one iteration of the body."""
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

    def _assigned_by_first_iteration(self, name: str) -> bool:
        return all(name in assigned for assigned in self._jumps)

    def _unroll(self, node: ast.For | ast.While, items: Iterable[Any]) -> None:
        for item in items:
            self._unless_jumped(partial(self._iteration, node, item))
            if self.variables[LEFT] is True:
                break

    def _run_or_roll(
        self, node: ast.For | ast.While, items: Callable[[], Iterator[Any]], roll: Callable[[], None]
    ) -> None:
        """Translate a loop whose iterations Python can count, in the first of three ways that suits it."""

        def iterations(is_abandoned: Callable[[], bool]) -> Iterator[Any]:
            for number, item in enumerate(items()):
                if number >= MAX_UNROLLED:
                    raise _Abandoned
                yield item
                if is_abandoned():
                    raise _Abandoned

        try:
            with control.tentatively() as block:
                return self._unroll(node, iterations(partial(_computes, block)))
        except CompileError as error:
            if not isinstance(error, _Abandoned) and not isinstance(error.__cause__, Unrepeatable):
                raise
        try:
            with control.tentatively():
                roll()
        except CompileError as refusal:
            try:
                self._unroll(node, iterations(lambda: False))
            except _Abandoned:
                raise refusal from refusal.__cause__

    def _for(self, node: ast.For) -> None:
        _refuse_else(node)
        items = self.evaluate(node.iter)
        if isinstance(items, Grid):
            self._loop(partial(self._grid, node, items))
        elif isinstance(items, RunTimeRange):
            self._loop(partial(self._count, node, items, lambda _: False))
        elif isinstance(items, range):
            bounds = RunTimeRange(items.start, items.stop, items.step)
            roll = partial(self._count, node, bounds, self._assigned_by_first_iteration)
            self._loop(partial(self._run_or_roll, node, items.__iter__, roll))
        else:
            items = eagerly(used(items), lambda: self.variables[LEFT] is not False)
            self._loop(partial(self._unroll, node, items))

    def _count(self, node: ast.For, bounds: RunTimeRange, always_assigned: Callable[[str], bool]) -> None:
        upwards = isinstance(bounds.step, int) and bounds.step > 0
        start, stop, step = (bounds.start, bounds.stop, bounds.step) if upwards else (0, bounds.trips, 1)

        def body(counter: Any) -> None:
            self._iteration(node, Tile(counter) if upwards else bounds.start + Tile(counter) * bounds.step)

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
            try:
                with control.tentatively():
                    self._roll_while(node)
            except _AssigningTest:
                self._roll_while(_with_test_in_body(node))

        _refuse_else(node)
        self._loop(partial(self._run_or_roll, node, tests, roll))

    def _roll_while(self, node: ast.While) -> None:
        def test() -> Tile | bool:
            state, going = VariableSnapshot(), truth(self.evaluate(node.test))
            if state.changes():
                raise _AssigningTest
            return going

        runs = control.dry_run(test) is True
        always_assigned = self._assigned_by_first_iteration if runs else lambda _: False
        control.while_loop(test, partial(self._iteration, node), always_assigned)
        endless = isinstance(node.test, ast.Constant) and runs
        if endless and VALUE in self.variables and not any(isinstance(x, ast.Break) for x in ast.walk(node)):
            self.variables[RETURNED] = True

    def _grid(self, node: ast.For, grid: Grid) -> None:
        def body(*coordinates: Any) -> None:
            one = len(coordinates) == 1 and isinstance(node.target, ast.Name)
            self._iteration(node, wrap(coordinates[0]) if one else tuple(map(wrap, coordinates)))
            if self.variables[LEFT] is not False:
                raise UnlocatedError(
                    "the blocks of a grid are independent, so none can end it; skip one with `continue`"
                )

        extents = [as_index(extent, "a grid's extent") for extent in grid.extents]
        steps = [as_index(step, "a grid's step") for step in grid.steps]
        control.grid_loop(extents, steps, body, **grid.overrides)


_STATEMENTS: dict[type, Callable[[FunctionFrame, Any], object]] = {
    ast.Expr: lambda frame, node: frame.evaluate(node.value),
    ast.Assign: FunctionFrame._assignment,
    ast.AnnAssign: FunctionFrame._assignment,
    ast.AugAssign: FunctionFrame._augmented_assignment,
    ast.If: FunctionFrame._if,
    ast.For: FunctionFrame._for,
    ast.While: FunctionFrame._while,
    ast.Continue: lambda frame, _: frame._jump(JUMPED),
    ast.Break: lambda frame, _: frame._jump(JUMPED, LEFT),
    ast.Return: FunctionFrame._return,
    ast.Assert: FunctionFrame._assert,
    ast.Raise: FunctionFrame._raise,
    ast.With: FunctionFrame._with,
    ast.FunctionDef: FunctionFrame._define,
    ast.Nonlocal: FunctionFrame._nonlocal,
    ast.Import: FunctionFrame._import,
    ast.ImportFrom: FunctionFrame._import,
    ast.Delete: FunctionFrame._delete,
    ast.Pass: lambda frame, node: None,
}


def _unsupported(node: ast.stmt) -> UnlocatedError:
    kind = type(node).__name__.lower()
    return UnlocatedError(
        f"kernels do not support this `{kind}` statement; do that before calling the kernel"
    )


def _refuse_else(node: ast.For | ast.While) -> None:
    if node.orelse:
        raise UnlocatedError("a kernel's loops have no `else`; set a variable before `break`, and test it")


def _computes(block: Block) -> bool:
    return not all(isinstance(op, arith.ConstantOp) for op in block.ops)


def _with_test_in_body(node: ast.While) -> ast.While:
    """The same loop as `while True`, whose body begins by leaving it unless the test holds."""
    leave = ast.If(node.test, [], [ast.copy_location(ast.Break(), node.test)])
    body = [ast.copy_location(leave, node.test), *node.body]
    return ast.copy_location(ast.While(ast.Constant(True), body, []), node)


def _is_same_flag(a: Any, b: Any) -> bool:
    return isinstance(a, Tile) and isinstance(b, Tile) and a.value is b.value
