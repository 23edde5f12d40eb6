"""Regions that compute scalars: the bodies of linalg ops, with any branches and loops inside them."""

from collections.abc import Callable, Sequence

from xdsl.dialects import cf, scf
from xdsl.ir import Block, Operation

from ....dialects.tile.functions import COMBINERS
from ....dialects.upstream import linalg
from ....hardware.architectures import MAX_EXTENT
from ....hardware.mma_dtypes import is_fp8
from ..algebra.build import apply, check, convert, negation, neutral, overflowing, select
from ..algebra.integers import at_least_zero, floordiv
from ..algebra.nodes import (
    F32,
    INT,
    ZERO,
    Apply,
    Check,
    Complaint,
    Fold,
    Node,
    Repeat,
    State,
    axes_among,
    axis,
    in_order,
    index,
    is_call,
    known,
)
from ..algebra.rewrite import find, guarded, needs_kernel, reduce
from .scalars import scalars, unsupported
from .shaped import contents, extent_of
from .tracer import Tracer

Advance = Callable[[Sequence[Node]], Sequence[Node]]
"""From a loop's states to their next values."""
Checks = list[tuple[Node, Complaint]]


def scalar_results(tracer: Tracer, op: Operation) -> list[Node]:
    """The results of an op that has no regions and gives scalars."""
    if op.name in ("tensor.dim", "memref.dim"):
        return [extent_of(tracer, op)]
    if op.name in ("tensor.extract", "memref.load"):
        indices = [tracer.scalar(value) for value in op.operands[1:]]
        return [tracer.extract(op, contents(tracer, op, op.operands[0]), indices)]
    operands = [tracer.values[value] for value in op.operands]
    if not all(isinstance(operand, Node) for operand in operands):
        raise unsupported(op)
    return scalars(op, [tracer.scalar(value) for value in op.operands])


def evaluate(tracer: Tracer, block: Block, arguments: Sequence[Node], loops: Sequence[Node]) -> list[Node]:
    """What a block yields. `loops` are the indices of the loops around it, linalg's first."""
    checks: Checks = []
    return checked(_run(tracer, block, arguments, loops, checks), checks)


def checked(results: Sequence[Node], checks: Checks) -> list[Node]:
    for condition, complaint in checks:
        results = [check(result, condition, complaint) for result in results]
    return list(results)


def _run(
    tracer: Tracer, block: Block, arguments: Sequence[Node], loops: Sequence[Node], checks: Checks
) -> list[Node]:
    tracer.values.update(zip(block.args, arguments))
    *ops, end = block.ops
    for op in ops:
        tracer.values.update(zip(op.results, results_of(tracer, op, loops, checks)))
    return [tracer.scalar(value) for value in end.operands]


def results_of(tracer: Tracer, op: Operation, loops: Sequence[Node], checks: Checks) -> list[Node]:
    """The results of any op on scalars. What it asserts is added to `checks`."""
    match op:
        case cf.AssertOp():
            checks.append((tracer.scalar(op.arg), Complaint(op.msg.data, op)))
            return []
        case linalg.IndexOp():
            return [loops[op.dim.value.data]]
        case scf.ExecuteRegionOp():
            return _run(tracer, op.region.block, (), loops, checks)
        case scf.IfOp():
            return _branch(tracer, op, loops, checks)
        case scf.ForOp() if op.results:
            return _loop(tracer, op, loops, checks)
        case scf.WhileOp() if op.results:
            return _while(tracer, op, loops)
    return scalar_results(tracer, op)


def _branch(tracer: Tracer, op: scf.IfOp, loops: Sequence[Node], checks: Checks) -> list[Node]:
    condition, sides = tracer.scalar(op.cond), []
    for region, taken in zip(op.regions, (condition, negation(condition))):
        own: Checks = []
        results = _run(tracer, region.block, (), loops, own) if region.blocks else []
        sides.append([guarded(result, taken) for result in results])
        checks += [(apply("or", negation(taken), guarded(holds, taken)), why) for holds, why in own]
    return [select(condition, a, b) for a, b in zip(*sides)]


def _loop(tracer: Tracer, op: scf.ForOp, loops: Sequence[Node], checks: Checks) -> list[Node]:
    start, stop, step = (convert(tracer.scalar(value), INT) for value in (op.lb, op.ub, op.step))
    firsts, positive = [tracer.scalar(value) for value in op.iter_args], at_least_zero(step - 1)
    checks.append((positive, Complaint("the step of scf.for must be positive", op)))

    def body(counter: Node, states: Sequence[Node], trip: Node) -> list[Node]:
        counter = convert(counter, tracer.scalar(op.lb).dtype)
        return evaluate(tracer, op.body.block, [counter, *states], [*loops, trip])

    trips = apply("max", floordiv(stop - start + step - 1, step), ZERO)
    if not (trips.axes or needs_kernel(trips)):
        trip = axis(f"f{next(tracer.plan.numbers)}", trips)
        return fold(tracer, [trip], loops, firsts, lambda states: body(start + trip * step, states, trip))

    def advance(states: Sequence[Node], trip: Node) -> list[Node]:
        following = states[0] + step
        return [apply("lt", following, stop), following, *body(states[0], states[1:], trip)]

    going = apply("and", positive, apply("lt", start, stop))
    return _repeat(tracer, loops, [going, start, *firsts], advance)[1:]


def _while(tracer: Tracer, op: scf.WhileOp, loops: Sequence[Node]) -> list[Node]:
    test, body = op.before_region.block, op.after_region.block

    def advance(states: Sequence[Node], trip: Node) -> list[Node]:
        return evaluate(tracer, test, evaluate(tracer, body, states, [*loops, trip]), [*loops, trip])

    firsts = evaluate(tracer, test, [tracer.scalar(value) for value in op.operands], loops)
    return _repeat(tracer, loops, firsts, advance)


def _repeat(
    tracer: Tracer,
    outer: Sequence[Node],
    firsts: Sequence[Node],
    advance: Callable[[Sequence[Node], Node], Sequence[Node]],
) -> list[Node]:
    """The states after a loop whose length varies by element.

    `firsts` start with whether it goes on, and so does what `advance` makes of the states and the trip.
    """
    trip = axis(f"f{next(tracer.plan.numbers)}", index(MAX_EXTENT))

    def step(states: Sequence[Node]) -> list[Node]:
        return only_where(states[0], advance(states[1:], trip), states)

    return fold(tracer, [trip], outer, firsts, step, Repeat)[1:]


def only_where(condition: Node, nexts: Sequence[Node], states: Sequence[Node]) -> list[Node]:
    return [select(condition, guarded(new, condition), old) for new, old in zip(nexts, states)]


def uses(node: Node, states: Sequence[Node]) -> bool:
    return any(state in states for state in find(State, [node]))


def combined(combiner: str, first: Node, over: Sequence[Node], value: Node) -> Node:
    """A reduction that starts from `first`. Narrow floats are summed in f32."""
    dtype = first.dtype
    if combiner in ("add", "mul") and dtype.is_float and dtype.bytes < F32.bytes:
        wide = combined(combiner, convert(first, F32), over, convert(value, F32))
        return overflowing(wide, dtype) if is_fp8(dtype) else convert(wide, dtype)
    result = reduce(combiner, over, value)
    return result if known(first) == known(neutral(combiner, dtype)) else apply(combiner, first, result)


def as_combiner(update: Node, state: Node, states: Sequence[Node]) -> tuple[str, Node] | None:
    """`f` and `x`, if the update is `f(state, x)` for a combiner `f` and an `x` that reads no state."""
    if isinstance(update, Check) and not uses(update.operands[1], states):
        found = as_combiner(update.operands[0], state, states)
        return found and (found[0], check(found[1], update.operands[1], update.detail))
    if is_call(update, "fma") and update.operands[2] is state:
        update = apply("add", state, apply("mul", *update.operands[:2]))
    if is_call(update, "sub") and update.operands[0] is state:
        update = apply("add", state, apply("neg", update.operands[1]))
    if isinstance(update, Apply) and update.function in COMBINERS and state in update.operands:
        value = update.operands[1 - update.operands.index(state)]
        return None if uses(value, states) else (update.function, value)
    return None


def states_for(tracer: Tracer, models: Sequence[Node], indices: Sequence[Node]) -> list[Node]:
    varying = in_order(frozenset().union(*(at.axes for at in indices)))
    return [State(model.dtype, f"s{next(tracer.plan.numbers)}", *varying) for model in models]


def fold(
    tracer: Tracer,
    over: Sequence[Node],
    outer: Sequence[Node],
    firsts: Sequence[Node],
    advance: Advance,
    kind: type[Fold] = Fold,
) -> list[Node]:
    """The states after a nest of loops inside the `outer` ones. It runs in order, unless it only reduces."""
    if not (bound := axes_among(over)):
        return list(advance(firsts))
    if any(axis.extent is ZERO for axis in bound):
        return list(firsts)
    states = states_for(tracer, firsts, [*outer, *over])
    nexts = advance(states)
    terms = [found for new, old in zip(nexts, states) if (found := as_combiner(new, old, states))]
    if (
        kind is Fold
        and len(terms) == len(states)
        and all(x.kinds.isdisjoint(("State", "Fold")) for _, x in terms)
    ):
        return [combined(combiner, first, bound, term) for first, (combiner, term) in zip(firsts, terms)]
    names, operands = tuple(state.detail for state in states), (*bound, *firsts, *nexts)
    return [kind(first.dtype, (which, len(bound), names), *operands) for which, first in enumerate(firsts)]
