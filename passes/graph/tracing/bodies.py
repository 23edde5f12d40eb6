"""Regions that compute scalars: the bodies of linalg ops, with any branches and loops inside them."""

from collections.abc import Callable, Sequence

from xdsl.dialects import cf, scf
from xdsl.ir import Block, Operation

from ....dialects.location import refuse
from ....dialects.upstream import linalg
from ..algebra.build import apply, check, convert, negation, select
from ..algebra.integers import bounds, floordiv
from ..algebra.nodes import INT, ZERO, Complaint, Fold, Node, State, axes_among, axis, in_order
from ..algebra.rewrite import guarded
from .scalars import scalar, unsupported
from .shaped import contents, extent_of
from .tracer import Tracer

_MAX_MASKED_TRIPS = 2**16  # A loop whose length varies by element runs to its greatest, with idle trips.


def scalar_result(tracer: Tracer, op: Operation) -> Node:
    """The result of an op that has no regions and gives one scalar."""
    if op.name in ("tensor.dim", "memref.dim"):
        return extent_of(tracer, op)
    if op.name in ("tensor.extract", "memref.load"):
        indices = [tracer.scalar(value) for value in op.operands[1:]]
        return tracer.extract(op, contents(tracer, op, op.operands[0]), indices)
    operands = [tracer.values[value] for value in op.operands]
    if not all(isinstance(operand, Node) for operand in operands):
        raise unsupported(op)
    return scalar(op, [tracer.scalar(value) for value in op.operands])


def evaluate(tracer: Tracer, block: Block, arguments: Sequence[Node], loops: Sequence[Node]) -> list[Node]:
    """What a block yields. `loops` are the indices of the loops around it, linalg's first."""
    tracer.values.update(zip(block.args, arguments))
    *ops, end = block.ops
    checks: list[tuple[Node, Complaint]] = []
    for op in ops:
        if isinstance(op, cf.AssertOp):
            checks.append((tracer.scalar(op.arg), Complaint(op.msg.data, op)))
        elif isinstance(op, linalg.IndexOp):
            tracer.values[op.results[0]] = loops[op.dim.value.data]
        elif isinstance(op, scf.IfOp) and op.results:
            tracer.values.update(zip(op.results, _branch(tracer, op, loops)))
        elif isinstance(op, scf.ForOp) and op.results:
            tracer.values.update(zip(op.results, _loop(tracer, op, loops)))
        else:
            result = scalar_result(tracer, op)
            tracer.values[op.results[0]] = result
    results = [tracer.scalar(value) for value in end.operands]
    for condition, complaint in checks:
        results = [check(result, condition, complaint) for result in results]
    return results


def _branch(tracer: Tracer, op: scf.IfOp, loops: Sequence[Node]) -> list[Node]:
    condition = tracer.scalar(op.cond)
    then, otherwise = (evaluate(tracer, region.block, (), loops) for region in op.regions)
    return [
        select(condition, guarded(a, condition), guarded(b, negation(condition)))
        for a, b in zip(then, otherwise)
    ]


def _loop(tracer: Tracer, op: scf.ForOp, loops: Sequence[Node]) -> list[Node]:
    start, stop, step = (convert(tracer.scalar(value), INT) for value in (op.lb, op.ub, op.step))
    trips = apply("max", floordiv(stop - start + step - 1, step), ZERO)
    most = trips
    if trips.axes or trips.tensors:
        if (limit := bounds(trips)[1]) > _MAX_MASKED_TRIPS:
            raise refuse(
                op, "this loop's length has no known limit; bound it by a shape, and use arith.select"
            )
        most = ZERO + int(limit)
    trip = axis(f"f{next(tracer.plan.numbers)}", most)
    counter = convert(start + trip * step, tracer.scalar(op.lb).format)

    def advance(states: Sequence[Node]) -> list[Node]:
        nexts = evaluate(tracer, op.body.block, [counter, *states], [*loops, trip])
        return only_where(apply("lt", trip, trips), nexts, states) if most is not trips else nexts

    return fold(tracer, [trip], loops, [tracer.scalar(value) for value in op.iter_args], advance)


def only_where(condition: Node, nexts: Sequence[Node], states: Sequence[Node]) -> list[Node]:
    return [select(condition, guarded(new, condition), old) for new, old in zip(nexts, states)]


def states_for(tracer: Tracer, models: Sequence[Node], indices: Sequence[Node]) -> list[Node]:
    varying = in_order(frozenset().union(*(at.axes for at in indices)))
    return [State(model.format, f"s{next(tracer.plan.numbers)}", *varying) for model in models]


def fold(
    tracer: Tracer,
    over: Sequence[Node],
    outer: Sequence[Node],
    firsts: Sequence[Node],
    advance: Callable[[Sequence[Node]], Sequence[Node]],
) -> list[Node]:
    """The states after a nest of loops that runs in order, inside the `outer` ones."""
    if not (bound := axes_among(over)):
        return list(advance(firsts))
    states = states_for(tracer, firsts, [*outer, *over])
    names, operands = tuple(state.detail for state in states), (*bound, *firsts, *advance(states))
    return [Fold(first.format, (which, len(bound), names), *operands) for which, first in enumerate(firsts)]
