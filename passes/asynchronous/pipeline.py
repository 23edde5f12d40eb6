"""Software pipelining: run the late ops of a loop's iteration inside the next one.

    for i in lo..hi { early(i); late(i) }

    if lo < hi { early(lo);  for i in lo+1..hi { early(i) woven with late(i-1) };  late(hi-1) }

The weave issues this iteration's first products, then the late ones, and only then turns to the early
results: the arithmetic on those runs while the late products do. Waits come later, from the order made here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from ...dialects import channel, host, tile, warp
from ...dialects.builder import Builder, constant_of, integer_of
from ..analysis.flow import is_tile, terminator, users, uses_within
from ..analysis.memory import buffer_of
from ..marks import LATE, TURNS
from ..rewriting import LaunchPass, all_of, body_of, clone, is_pure, move, remove_dead_code, replace

Values = dict[SSAValue, SSAValue]


def _is_free(op: Operation) -> bool:
    """Whether an op only renames, so that repeating it costs less than carrying its result."""
    return isinstance(op, tile.BroadcastOp | tile.SplatOp | tile.SlotOp) or (
        isinstance(op, tile.TransposeOp) and not is_tile(op.result)
    )


def _late_ops(loop: scf.ForOp) -> set[Operation]:
    """The marked ops, what leads to them from their own variables, and the handovers that only they need."""
    block = loop.body.block
    late = {op for op in block.ops if op.attributes.pop(LATE, None) is not None}
    updates = zip(block.args[1:], terminator(block).operands)
    values = set[SSAValue](variable for variable, new in updates if new.owner in late)
    for op in body_of(block):
        if op in late or not values.isdisjoint(uses_within(op)):
            late.add(op)
            values.update(op.results)
    for op in reversed(body_of(block)):
        if op in late or not (_is_free(op) or isinstance(op, channel.AcquireOp)):
            continue
        (result,) = op.results
        if all(user in late for user in users(result)):
            late.add(op)
        elif _is_free(op) and any(user in late for user in users(result)):
            copy = Builder.after(op).insert(op.clone())
            result.replace_uses_with_if(copy.results[0], lambda use: use.operation in late)
            late.add(copy)
    return late


def _refills(loop: scf.ForOp, late: set[Operation]) -> list[Operation]:
    """The early ops that make the next operands of late products, in the places that those still read."""
    operands = [x for op in late if isinstance(op, tile.MatmulOp) for x in (op.left, op.right)]
    buffers = {buffer for x in operands if (buffer := buffer_of(x)) and buffer.managed}

    def refills(op: Operation) -> bool:
        if isinstance(op, tile.ConvertOp):
            return op.result in operands and late.issuperset(users(op.result))
        return isinstance(op, tile.WriteOp) and buffer_of(op.shared) in buffers

    move([op for op in loop.body.ops if op in buffers], Builder.before(loop))
    return [op for op in loop.body.ops if op not in late and refills(op)]


def _first_products(early: list[Operation]) -> range:
    """Where the first products are, with whatever stands between them and takes no time."""
    first = stop = next((at for at, op in enumerate(early) if isinstance(op, tile.MatmulOp)), 0)
    for position, op in enumerate(early[first:], first):
        if isinstance(op, tile.MatmulOp):
            stop = position + 1
        elif not (isinstance(op, channel.AcquireOp) or (is_pure(op) and not any(map(is_tile, op.results)))):
            break
    return range(first, stop)


def _weave(loop: scf.ForOp, late: set[Operation]) -> list[Operation]:
    """The order of the steady state. It adds the turns to the loop's body."""
    refills = _refills(loop, late)
    ops = body_of(loop.body.block)
    early = [op for op in ops if op not in late and op not in refills]
    releases = [op for op in ops if op in late and isinstance(op, channel.ReleaseOp)]
    products = _first_products(early)
    issued = [
        *early[products.start : products.stop],
        *(op for op in ops if op in late and op not in releases),
    ]
    if loop.attributes.pop(TURNS, None) is not None:
        builder = Builder.before(ops[0])
        issued = [builder.insert(warp.TakeTurnOp()), *issued, builder.insert(warp.PassTurnOp())]
    return [*early[: products.start], *issued, *early[products.stop :], *releases, *refills]


def _expand(loop: scf.ForOp) -> None:
    late = _late_ops(loop)
    order, block = _weave(loop, late), loop.body.block
    counter, *variables = list[SSAValue](block.args)
    updates = dict(zip(variables, terminator(block).operands))
    late_variables = [x for x in variables if updates[x].owner in late]
    early_variables = [x for x in variables if x not in late_variables]
    # What the late ops take from the early ones of their own iteration travels through the loop.
    needed = dict.fromkeys(x for op in order if op in late for x in op.operands)
    crossing = [
        x
        for x in needed
        if x not in late_variables and x.owner not in late and (x.owner is block or x.owner in order)
    ]

    def run(builder: Builder, early: Values | None, delayed: Values | None) -> list[SSAValue]:
        """Emit either stage or both, and give the early variables, the late ones, and what crosses."""
        for op in order:
            if (values := delayed if op in late else early) is not None:
                clone([op], builder, values)
        return [
            *(early.get(updates[x], updates[x]) for x in early_variables if early is not None),
            *(delayed[updates[x]] for x in late_variables if delayed is not None),
            *(early[x] for x in crossing if early is not None),
        ]

    def steady(builder: Builder, index: SSAValue, carried: Sequence[SSAValue]) -> list[SSAValue]:
        index.name_hint, count = counter.name_hint, len(early_variables)
        for name, value in zip([*early_variables, *late_variables, *crossing], carried):
            value.name_hint = name.name_hint
        early = {counter: index, **dict(zip(early_variables, carried))}
        return run(builder, early, dict(zip([*late_variables, *crossing], carried[count:])))

    def pipelined(builder: Builder) -> list[SSAValue]:
        starts, count = dict(zip(variables, loop.iter_args)), len(early_variables)
        first = run(builder, {counter: loop.lb, **{x: starts[x] for x in early_variables}}, None)
        carried = [*first[:count], *(starts[x] for x in late_variables), *first[count:]]
        ends = builder.loop(builder.add(loop.lb, loop.step), loop.ub, loop.step, carried, steady)
        last = run(builder, None, dict(zip([*late_variables, *crossing], ends[count:])))
        results = dict(zip([*early_variables, *late_variables], [*ends[:count], *last]))
        return [results[x] for x in variables]

    builder = Builder.before(loop)
    runs = builder.apply("lt", loop.lb, loop.ub)
    results = (
        pipelined(builder) if integer_of(runs) else builder.branch(runs, pipelined, lambda _: loop.iter_args)
    )
    replace(loop, *results)


@dataclass(frozen=True)
class Pipeline(LaunchPass):
    """Peel the first and last steps off each loop with `late` ops, and weave the two stages in between."""

    name = "async-pipeline"

    def rewrite(self, launch: host.LaunchOp) -> None:
        loops = [
            loop for loop in all_of(scf.ForOp, launch) if any(LATE in op.attributes for op in loop.body.ops)
        ]
        if not loops:
            return
        if turning := next((loop for loop in loops if TURNS in loop.attributes), None):
            Builder.before(turning).at_start(warp.role_of(turning).body.block).insert(warp.StartTurnsOp())
        for loop in reversed(loops):
            _expand(loop)
        for op in all_of(
            tile.MatmulOp, launch
        ):  # The peeled first product need not read the zeros it adds to.
            if op.accumulator and constant_of(op.accumulator) == 0:
                op.operands = op.operands[:2]
        remove_dead_code(launch)
