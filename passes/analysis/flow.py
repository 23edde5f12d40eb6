"""How values flow through `scf.for`, `scf.if` and `scf.while`, so that passes can treat all three alike."""

from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import NamedTuple, TypeVar

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import tile
from ...dialects.builder import integer_of
from ...dialects.internals import operands_of, parent_of, users_of, walk
from ...dialects.schedule import LoopSchedule

T = TypeVar("T")
OpT = TypeVar("OpT", bound=Operation)

CONTROL = (scf.ForOp, scf.IfOp, scf.WhileOp)
LOOPS = (scf.ForOp, scf.WhileOp)


class CarriedValue(NamedTuple):
    """A value that control flow carries: the operands that set it, and the values that hold it."""

    sources: tuple[SSAValue, ...]
    targets: tuple[SSAValue, ...]


def ops_of(top: Operation) -> list[Operation]:
    """The ops that `top.walk()` yields, but not those in the body of a reduction or a scan."""
    return walk(top, tile.FoldWithOp)


def terminator(block: Block) -> Operation:
    assert block.last_op is not None
    return block.last_op


def flows(op: Operation) -> list[CarriedValue]:
    """The values that a control-flow op carries. Any other op carries none."""

    def paired(
        sources: Iterable[Iterable[SSAValue]], targets: Iterable[Iterable[SSAValue]]
    ) -> list[CarriedValue]:
        return [CarriedValue(*pair) for pair in zip(zip(*sources), zip(*targets))]

    if type(op) is scf.ForOp and op.results:
        body = op.regions[0].block
        return paired([operands_of(op)[3:], operands_of(terminator(body))], [body.args[1:], op.results])
    if type(op) is scf.IfOp and op.results:
        return paired([operands_of(terminator(region.block)) for region in op.regions], [op.results])
    if type(op) is scf.WhileOp:
        before, after = (region.block for region in op.regions)
        entering = paired([op.operands, terminator(after).operands], [before.args])
        return entering + paired([terminator(before).operands[1:]], [after.args, op.results])
    return []


def controls(op: Operation) -> tuple[SSAValue, ...]:
    """The values that decide whether, and how often, the regions of `op` run."""
    if type(op) is scf.WhileOp:
        return (terminator(op.regions[0].block).operands[0],)
    return tuple(operands_of(op))[:3] if type(op) in CONTROL else ()


def is_own_loop(op: Operation | None) -> bool:
    """Whether an op is a loop within one work tile, and not the loop over a block's work tiles."""
    return isinstance(op, LOOPS) and not LoopSchedule.work_tiles.is_set(op)


def steps_of(loop: scf.ForOp) -> range | None:
    """The values of a loop's counter, if they are known."""
    start, stop, step = map(integer_of, controls(loop))
    return None if start is None or stop is None or step is None or step <= 0 else range(start, stop, step)


def work_tiles_along(grid: tile.GridOp) -> list[int | None]:
    """The number of work tiles along each axis of a grid, where it is known."""
    sizes = zip(map(integer_of, grid.extents), map(integer_of, grid.steps))
    return [
        None if size is None or not step or step < 0 else len(range(0, size, step)) for size, step in sizes
    ]


def definer(value: SSAValue) -> Operation:
    """The op that defines a value, either as a result or as an argument of one of its regions."""
    op = owner.parent_op() if type(owner := value.owner) is Block else owner
    return op  # pyright: ignore[reportReturnType]


def result_of(value: SSAValue, kind: type[OpT]) -> OpT | None:
    """The op whose result is `value`, if that op is of this kind."""
    return owner if isinstance(owner := value.owner, kind) else None


def inputs_of(value: SSAValue) -> tuple[SSAValue, ...]:
    """The values that `value` is directly computed from, including its control dependences."""
    op = definer(value)
    if type(op) in CONTROL:
        sources = next((flow.sources for flow in flows(op) if value in flow.targets), ())
        return (*controls(op), *sources)
    return () if type(value.owner) is Block else tuple(operands_of(op))


def dependencies(
    values: Iterable[SSAValue], stop: Callable[[SSAValue], bool] = lambda _: False
) -> set[SSAValue]:
    """These values and all that they depend on. The search ends at any value for which `stop` holds."""
    found, pending = set[SSAValue](), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            if not stop(value):
                pending.extend(inputs_of(value))
    return found


def evaluate(function: Callable[[SSAValue], T], value: SSAValue, follow: Callable[[Operation], bool]) -> T:
    """Call a function that remembers its results, and that recurses through the ops which `follow` accepts.

    It is first called on their operands, in the order of that recursion, so no chain is too long for it.
    """
    seen, pending = set[SSAValue](), [(value, False)]
    while pending:
        x, is_ready = pending.pop()
        if is_ready or isinstance(op := x.owner, Block) or not follow(op):
            function(x)
        elif x not in seen:
            seen.add(x)
            pending += [(x, True), *((operand, False) for operand in reversed(operands_of(op)))]
    return function(value)


def ancestors(op: Operation, within: Operation) -> Iterator[Operation]:
    """The ops around `op`, innermost first, up to but not including `within`."""
    parent = parent_of(op)
    while parent is not None and parent is not within:
        yield parent
        parent = parent_of(parent)


def in_different_arms(a: Operation, b: Operation, within: Operation) -> bool:
    """Whether two ops lie in opposite arms of the same `scf.if`."""
    fork = next((op for op in ancestors(a, within) if op.is_ancestor(b)), None)
    return isinstance(fork, scf.IfOp) and fork.true_region.is_ancestor(a) != fork.true_region.is_ancestor(b)


def control_dependences(op: Operation, within: Operation) -> list[SSAValue]:
    """The values that decide whether, and how often, `op` runs."""
    return [value for parent in ancestors(op, within) for value in controls(parent)]


def loop_depth(op: Operation, within: Operation) -> int:
    return sum(isinstance(parent, LOOPS) for parent in ancestors(op, within))


def is_inside(value: SSAValue, op: Operation) -> bool:
    """Whether a region of `op` defines the value."""
    return op.is_ancestor(value.owner) and value.owner is not op


def users(value: SSAValue) -> list[Operation]:
    return list(dict.fromkeys(users_of(value)))


def uses_within(op: Operation) -> set[SSAValue]:
    """The operands of `op` and of all the ops inside it."""
    return {x for inner in walk(op) for x in operands_of(inner)} if op.regions else set(operands_of(op))


def carried_position(op: Operation) -> int | None:
    """The position of the loop-carried value that the result of `op` becomes, if that is its only use."""
    use, loop = op.results[0].get_unique_use(), op.parent_op()
    return (
        use.index
        if use and isinstance(loop, scf.ForOp) and use.operation is loop.body.block.last_op
        else None
    )


def accumulates_in_place(op: Operation) -> bool:
    """Whether a matmul is in a chain of matmuls that adds to a loop-carried value which no other op reads."""
    last = op
    while (use := last.results[0].get_unique_use()) and type(use.operation) is type(op) and use.index == 2:
        last = use.operation
    first = op
    while (
        len(first.operands) == 3
        and type(first.operands[2].owner) is type(op)
        and first.operands[2].has_one_use()
    ):
        first = definer(first.operands[2])
    position, block = carried_position(last), op.parent_block()
    if position is None or block is None or not (first.parent_block() is last.parent_block() is block):
        return False
    variable = block.args[1 + position]
    return variable.has_one_use() and tuple(first.operands[2:]) == (variable,)


def elementwise_chain(op: Operation) -> list[Operation]:
    """The op, followed by each elementwise op of its block that is the only user of the one before it."""
    chain = [op]
    while (
        (use := chain[-1].results[0].get_unique_use())
        and use.operation.parent is op.parent
        and tile.function_of(use.operation)
    ):
        chain.append(use.operation)
    return chain


def is_tile(value: SSAValue) -> bool:
    return isinstance(value.type, tile.RegType)


def tile_bytes(value: SSAValue) -> int:
    return prod(tile.shape_of(value.type)) * tile.dtype_of(value.type).bytes
