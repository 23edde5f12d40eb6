"""Building `scf` branches and loops from Python code that assigns to ordinary variables.

Both sides of a branch are translated from the same snapshot of the variables, and those that differ become
the results of the `scf.if`. A loop's carried values are known only after its body has been translated, so the
body is translated repeatedly until their types reach a fixed point. For example, with `acc = 0.0` before
`acc += tile`, the first attempt finds that `acc` becomes a tile, and the second carries it as one.

`continue`, `break` and `return` are assignments to three hidden flags, which are merged like other variables.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.builtin import FileLineColLoc, i1
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.rewriter import Rewriter
from xdsl.traits import Pure

from ...dialects import tile
from ...dialects.builder import INDEX, integer_of
from .dtypes import boolean
from .merging import exported, flatten, join, types_of, unflatten
from .snapshots import Path, Slot, Undefined, VariableSnapshot, used
from .tiles import Tile, cast
from .trace import GridAxis, UnlocatedError, builder, current
from .views import View
from .watch import ABSENT

JUMPED = "<jumped>"  # The rest of the innermost loop's body, or of the function, is skipped.
LEFT = "<left>"  # The innermost loop ends.
RETURNED = "<returned>"
FLAGS = (JUMPED, LEFT, RETURNED)
VALUE = "<value>"  # What the function returns.

_RESULT: Slot = (0, "<result>")


def truth(value: Any) -> Tile | bool:
    """Convert a value to the condition that `if value:` tests."""
    return cast(value.item(), boolean) if isinstance(value, Tile) else bool(used(value))


def _place(what: str) -> str:
    location = builder().location
    return f"the {what} at line {location.line.data}" if isinstance(location, FileLineColLoc) else f"a {what}"


def _own(name: str) -> Slot:
    return id(current().scopes[-1]), name


def _inline(block: Block) -> None:
    Rewriter.inline_block(block, builder().point)


@contextmanager
def tentatively() -> Iterator[Block]:
    """Translate speculatively. If that raises, its ops and its assignments are discarded."""
    state, block = VariableSnapshot(), Block()
    try:
        with current().inside(block):
            yield block
    except Exception:
        state.restore()
        raise
    _inline(block)


def dry_run(translate: Callable[[], Any]) -> Any:
    """Translate something only for its result, and discard its ops and its assignments."""
    state = VariableSnapshot()
    try:
        with current().inside(Block()):
            return translate()
    finally:
        state.restore()


@contextmanager
def enclosed(block: Block, what: str, **changes: Any) -> Iterator[None]:
    """Translate into a region with no results. The variables that it assigns are undefined after it."""
    state, place = VariableSnapshot(), _place(what)
    with current().inside(block, **changes):
        yield
    changed = state.changes()
    if any(slot[1] in FLAGS and value is not False for slot, value in changed.items()):
        raise UnlocatedError(f"nothing can jump out of {place}; put the rest of it under an `if`")
    lost = Undefined(f"is assigned inside {place}, and cannot be used outside it")
    state.write({slot: lost for slot in changed if slot[1] not in FLAGS})


class _Side(NamedTuple):
    block: Block
    values: dict[Slot, Any]

    def ignores(self, slot: Slot) -> bool:
        """Whether this side's value of a variable is never read, because the side ends in a jump."""
        absent, name = self.values[slot] is ABSENT, slot[1]
        if slot != _own(name) or name in FLAGS:
            return False
        if name == VALUE:
            return absent
        return self.values.get(_own(RETURNED)) is True or (absent and self.values.get(_own(JUMPED)) is True)


def branch(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """Translate `then() if condition else otherwise()`, where the condition may be a run-time scalar."""
    if not isinstance(condition := truth(condition), Tile):
        return then() if condition else otherwise()
    state, place, sides = VariableSnapshot(), _place("branch"), []
    for side in (then, otherwise):
        with current().inside(block := Block(), conditional=True):
            result = side()
        sides.append(_Side(block, state.changes() | {_RESULT: result}))
    (first, second), paths = sides, [Path(state, side.values) for side in sides]
    patterns: dict[Slot, Any] = {}
    for slot in first.values | second.values:
        for side in sides:
            side.values.setdefault(slot, state[slot])
        if kept := next((other for side, other in (sides, sides[::-1]) if side.ignores(slot)), None):
            patterns[slot] = exported(kept.values[slot], kept.block, place, Path(state, kept.values))
            (second if kept is first else first).values[slot] = ABSENT
        else:
            patterns[slot] = join(first.values[slot], second.values[slot], place, *paths)
    if isinstance(failure := patterns[_RESULT], Undefined):
        raise UnlocatedError(f"the result {failure.reason}")

    yields = []
    for block, values in sides:
        with current().inside(block):
            yields.append(flatten(patterns, values))
    merged = unflatten(patterns, _choose(condition.value, first.block, second.block, *yields))
    result = merged.pop(_RESULT)
    state.write(merged)
    return result


def _choose(
    condition: SSAValue, then: Block, otherwise: Block, first: list[SSAValue], second: list[SSAValue]
) -> Sequence[SSAValue]:
    """Emit an `scf.if`. If both sides are pure scalar arithmetic, emit selects, which are cheaper."""
    ops = [*then.ops, *otherwise.ops]
    values = [*first, *(result for op in ops for result in op.results)]
    if all(op.has_trait(Pure) for op in ops) and all(tile.is_scalar(value.type) for value in values):
        _inline(then)
        _inline(otherwise)
        return [_select(condition, a, b) for a, b in zip(first, second)]
    flags = [a.type == i1 and (integer_of(a), integer_of(b)) == (1, 0) for a, b in zip(first, second)]
    for block, results in ((then, first), (otherwise, second)):
        builder().at_end(block).insert(scf.YieldOp(*results))
    op = builder().insert(scf.IfOp(condition, [x.type for x in first], Region(then), Region(otherwise)))
    return [condition if is_condition else result for is_condition, result in zip(flags, op.results)]


def _select(condition: SSAValue, a: SSAValue, b: SSAValue) -> SSAValue:
    if a.type == i1 and integer_of(b) == 0:
        return condition if integer_of(a) == 1 else builder().apply("and", condition, a)
    if a.type == i1 and integer_of(a) == 1:
        return builder().apply("or", condition, b)
    return builder().apply("select", condition, a, b)


class _LoopBuilder:
    """A translated body, whose block takes some leading arguments and then the carried values."""

    def __init__(
        self,
        leading: Sequence[Attribute],
        body: Callable[..., None],
        widen: Callable[[Any, Any, str, Path, Path], Any] = join,
    ) -> None:
        self.state, self.place, self.leading = VariableSnapshot(), _place("loop"), len(leading)
        self.patterns: dict[Slot, Any] = {}
        scopes = {*map(id, current().scopes), *map(id, current().captured)}
        while True:
            self.block = Block(arg_types=[*leading, *types_of(self.patterns)])
            with current().inside(self.block, conditional=True):
                self.state.write(unflatten(self.patterns, self.block.args[self.leading :]))
                body(*self.block.args[: self.leading])
            self.ends = {slot: self.state[slot] for slot in self.patterns} | self.state.changes()
            heads = {slot: self.patterns.get(slot, self.state[slot]) for slot in self.ends}
            # A variable that has no value cannot be read, but a dict shows whether it has a key.
            heads = {slot: x for slot, x in heads.items() if x is not ABSENT or slot[0] not in scopes}
            paths = Path(self.state, {}), Path(self.state, self.ends)
            wider = {slot: widen(head, self.ends[slot], self.place, *paths) for slot, head in heads.items()}
            if all(wider[slot] is head for slot, head in heads.items()):
                break
            self.patterns = {slot: x for slot, x in wider.items() if x is not self.state[slot]}
        self.starts = {slot: self.state[slot] for slot in self.patterns}

    def export(self, always_assigned: Callable[[str], bool]) -> None:
        """Add results for the variables that have no value before the loop, but certainly have one after."""
        for slot, value in self.ends.items():
            if slot in self.patterns or not (
                self.state[slot] is ABSENT or isinstance(self.state[slot], Undefined)
            ):
                continue
            if slot == _own(slot[1]) and (slot[1] == VALUE or always_assigned(slot[1])):
                self.patterns[slot] = exported(value, self.block, self.place, Path(self.state, self.ends))
                for type in types_of({slot: self.patterns[slot]}):
                    self.block.insert_arg(type, len(self.block.args))
            else:
                reason = (
                    f"is assigned only inside {self.place}, which may not run; give it a value beforehand"
                )
                self.patterns[slot] = Undefined(reason)

    def close(self, *leading: Callable[[], SSAValue]) -> list[SSAValue]:
        """Terminate the body, and return the initial values of the carried variables."""
        with current().inside(self.block):
            builder().insert(scf.YieldOp(*(make() for make in leading), *flatten(self.patterns, self.ends)))
        return flatten(self.patterns, self.starts)

    def repeat_while(self, starts: list[SSAValue], test: Callable[..., Any]) -> None:
        head = Block(arg_types=self.block.arg_types)
        with current().inside(head):
            self.state.write(unflatten(self.patterns, head.args[self.leading :]))
            left = current().scopes[-1][LEFT]
            going = branch(left, lambda: False, lambda: truth(test(*head.args[: self.leading])))
            builder().insert(scf.ConditionOp(cast(going, boolean).value, *head.args))
        self.state.restore()
        op = builder().insert(scf.WhileOp(starts, head.arg_types, Region(head), Region(self.block)))
        self.state.write(unflatten(self.patterns, op.results[self.leading :]))


def counted_loop(
    start: SSAValue,
    stop: SSAValue,
    step: int,
    body: Callable[[SSAValue], None],
    always_assigned: Callable[[str], bool],
) -> None:
    """Emit an `scf.for` with a positive step, or an `scf.while` if the body can leave the loop early."""
    loop = _LoopBuilder([INDEX], body)
    loop.export(always_assigned)
    if _own(LEFT) in loop.patterns:
        starts = loop.close(lambda: builder().add(loop.block.args[0], step))
        loop.repeat_while([start, *starts], lambda counter: Tile(counter) < Tile(stop))
    else:
        op = builder().insert(scf.ForOp(start, stop, builder().constant(step), loop.close(), loop.block))
        loop.state.write(unflatten(loop.patterns, op.results))


def while_loop(
    test: Callable[[], Any], body: Callable[[], None], always_assigned: Callable[[str], bool]
) -> None:
    loop = _LoopBuilder([], body)
    loop.export(always_assigned)
    loop.repeat_while(loop.close(), test)


def grid_loop(
    extents: Sequence[SSAValue], steps: Sequence[SSAValue], body: Callable[..., None], **overrides: int | None
) -> None:
    """Emit a `tile.grid`. Its work tiles are independent, so it carries no variable."""
    trace = current()

    def work_tile(*coordinates: SSAValue) -> None:
        with trace.inside(
            trace.builder.point.block,
            axes=list(map(GridAxis, coordinates, extents, steps)),
            conditional=False,
        ):
            body(*coordinates)

    def widen(before: Any, after: Any, place: str, *paths: Path) -> Any:
        if before is ABSENT or isinstance(before, Undefined) or join(before, after, place, *paths) is before:
            return before
        remedy = "use a new variable for the block's own value"
        remedy += "" if isinstance(before, View) else ", or combine the blocks' results with an atomic"
        return Undefined(f"is changed inside {place}, whose blocks are independent; {remedy}")

    loop = _LoopBuilder([INDEX] * len(extents), work_tile, widen)
    lost = Undefined(f"belongs to one block of {loop.place}; store it in an array to use it afterwards")
    loop.state.write({slot: lost for slot in loop.ends if loop.state[slot] is ABSENT} | loop.patterns)
    builder().insert(tile.GridOp(trace.name, extents, steps, Region(loop.block), **overrides))
