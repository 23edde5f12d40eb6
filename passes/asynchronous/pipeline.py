"""Software pipelining: run the ops that are marked `pipelined` during the loop's next iteration.

With `late` for those ops and `early` for the rest,

    for i in lo..hi { early(i); late(i) }

becomes

    if lo < hi { early(lo);  for i in lo+1..hi { early(i) interleaved with late(i-1) };  late(hi-1) }

`async-schedule` has checked that no early op needs a late one. `list_scheduling.py` orders the steady state,
so that the arithmetic on the early results overlaps the late MMAs. It also orders any other loop in which one
matmul feeds another. A later pass inserts the waits, from the order that is chosen here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import channel, host, tile, warp
from ...dialects.builder import Builder, constant_of, integer_of
from ...dialects.levels import architecture_of
from ...dialects.schedule import LaunchSchedule, LoopSchedule, OverlapSchedule
from ..analysis.effects import is_pure
from ..analysis.flow import is_tile, terminator, users, uses_within
from ..analysis.matmuls import tensor_core_matmuls
from ..analysis.memory import buffer_of
from ..analysis.ordering import ordering_ops
from ..rewriting import LaunchPass, all_of, body_of, clone, move, remove_dead_code, replace
from .list_scheduling import overlapped_order
from .rings import generations_in

Values = dict[SSAValue, SSAValue]


def _is_free(op: Operation) -> bool:
    """Whether an op only renames a value, so that repeating it costs less than carrying its result."""
    return isinstance(op, tile.BroadcastOp | tile.SplatOp | tile.SlotOp) or (
        isinstance(op, tile.TransposeOp) and not is_tile(op.result)
    )


def _pipelined_ops(loop: scf.ForOp) -> set[Operation]:
    """The marked ops, the ops that use their results or variables, and the acquires that only they need."""
    block = loop.body.block
    pipelined = {op for op in block.ops if OverlapSchedule.pipelined.pop(op)}

    def add_users(values: set[SSAValue]) -> None:
        for op in body_of(block):
            if op in pipelined or not values.isdisjoint(uses_within(op)):
                pipelined.add(op)
                values.update(op.results)

    add_users(set())
    add_users({old for old, new in zip(block.args[1:], terminator(block).operands) if new.owner in pipelined})
    for op in reversed(body_of(block)):
        if op in pipelined or not (_is_free(op) or isinstance(op, channel.AcquireOp)):
            continue
        (result,) = op.results
        if all(user in pipelined for user in users(result)):
            pipelined.add(op)
        elif _is_free(op) and any(user in pipelined for user in users(result)):
            copy = Builder.after(op).insert(op.clone())
            result.replace_uses_with_if(copy.results[0], lambda use: use.operation in pipelined)
            pipelined.add(copy)
    return pipelined


def _refills(loop: scf.ForOp, pipelined: set[Operation]) -> list[Operation]:
    """The early ops that write the next operands of late matmuls, where those matmuls are still reading."""
    operands = [x for op in pipelined if isinstance(op, tile.MatmulOp) for x in (op.left, op.right)]
    buffers = {buffer for x in operands if (buffer := buffer_of(x)) and buffer.managed}

    def refills(op: Operation) -> bool:
        if isinstance(op, tile.ConvertOp):
            return op.result in operands and pipelined.issuperset(users(op.result))
        return isinstance(op, tile.WriteOp) and buffer_of(op.shared) in buffers

    move([op for op in loop.body.ops if op in buffers], Builder.before(loop))
    return [op for op in loop.body.ops if op not in pipelined and refills(op)]


def _take_turns(order: list[Operation], pipelined: set[Operation]) -> list[Operation]:
    """Put the MMAs up to the last late one into a ping-pong turn.

    A block barrier inside a turn would hang, so the turn starts after any early op that might need one.
    """
    stop = 1 + max(at for at, op in enumerate(order) if op in pipelined and isinstance(op, tile.MatmulOp))
    start = stop
    for at, op in reversed(list(enumerate(order[:stop]))):
        if op in pipelined or isinstance(op, tile.MatmulOp):
            start = at
        elif not (is_pure(op) or isinstance(op, channel.AcquireOp)):
            break
    builder = Builder.before(order[0])
    wait, arrive = builder.insert(warp.PingPongWaitOp()), builder.insert(warp.PingPongArriveOp())
    return [*order[:start], wait, *order[start:stop], arrive, *order[stop:]]


def _interleave(loop: scf.ForOp, pipelined: set[Operation]) -> list[Operation]:
    """The order of the ops in the steady state. This also adds any ping-pong ops to the loop's body."""
    refills = _refills(loop, pipelined)
    ops = body_of(loop.body.block)
    early = [op for op in ops if op not in pipelined and op not in refills]
    releases = [op for op in ops if op in pipelined and isinstance(op, channel.ReleaseOp)]
    late = [op for op in ops if op in pipelined and op not in releases]
    first = next((at for at, op in enumerate(early) if isinstance(op, tile.MatmulOp)), 0)
    order = overlapped_order([*early[:first], *late, *early[first:], *releases], pipelined, refills)
    return _take_turns(order, pipelined) if LoopSchedule.ping_pong.pop(loop) else order


def _crossing_values(
    block: Block, order: list[Operation], pipelined_ops: set[Operation], pipelined_variables: list[SSAValue]
) -> list[SSAValue]:
    """The values that late ops take from the early ops of their own iteration. The loop must carry them."""
    needed = dict.fromkeys(x for op in order if op in pipelined_ops for x in op.operands)
    return [
        x
        for x in needed
        if x not in pipelined_variables
        and x.owner not in pipelined_ops
        and (x.owner is block or x.owner in order)
    ]


def _expand(loop: scf.ForOp) -> None:
    pipelined_ops = _pipelined_ops(loop)
    order, block = _interleave(loop, pipelined_ops), loop.body.block
    counter, *variables = list[SSAValue](block.args)
    updates = dict(zip(variables, terminator(block).operands))
    pipelined_variables = [x for x in variables if updates[x].owner in pipelined_ops]
    early_variables = [x for x in variables if x not in pipelined_variables]
    crossing = _crossing_values(block, order, pipelined_ops, pipelined_variables)

    def run(builder: Builder, early: Values | None, delayed: Values | None) -> list[SSAValue]:
        """Emit the early ops, the late ops or both. Return their carried values, then the crossing values."""
        for op in order:
            if (values := delayed if op in pipelined_ops else early) is not None:
                clone([op], builder, values)
        return [
            *(early.get(updates[x], updates[x]) for x in early_variables if early is not None),
            *(delayed[updates[x]] for x in pipelined_variables if delayed is not None),
            *(early[x] for x in crossing if early is not None),
        ]

    def steady(builder: Builder, index: SSAValue, carried: Sequence[SSAValue]) -> list[SSAValue]:
        index.name_hint, count = counter.name_hint, len(early_variables)
        for name, value in zip([*early_variables, *pipelined_variables, *crossing], carried):
            value.name_hint = name.name_hint
        early = {counter: index, **dict(zip(early_variables, carried))}
        return run(builder, early, dict(zip([*pipelined_variables, *crossing], carried[count:])))

    def pipelined(builder: Builder) -> list[SSAValue]:
        starts, count = dict(zip(variables, loop.iter_args)), len(early_variables)
        first = run(builder, {counter: loop.lb, **{x: starts[x] for x in early_variables}}, None)
        carried = [*first[:count], *(starts[x] for x in pipelined_variables), *first[count:]]
        ends = builder.loop(builder.add(loop.lb, loop.step), loop.ub, loop.step, carried, steady)
        last = run(builder, None, dict(zip([*pipelined_variables, *crossing], ends[count:])))
        results = dict(zip([*early_variables, *pipelined_variables], [*ends[:count], *last]))
        return [results[x] for x in variables]

    builder = Builder.before(loop)
    runs = builder.apply("lt", loop.lb, loop.ub)
    results = (
        pipelined(builder) if integer_of(runs) else builder.branch(runs, pipelined, lambda _: loop.iter_args)
    )
    replace(loop, *results)


def _has_mmas_to_order(loop: scf.ForOp, launch: host.LaunchOp) -> bool:
    """Whether a loop has asynchronous MMAs, of which some depend on others, and the compiler orders it."""
    managed = LaunchSchedule.managed.is_set(launch) and not LoopSchedule.work_tiles.is_set(loop)
    if not (managed and "wgmma" in architecture_of(launch).features) or ordering_ops(loop):
        return False
    block, matmuls = loop.body.block, tensor_core_matmuls(loop)
    return (
        len(matmuls) > 1
        and all(op.parent is block for op in matmuls)
        and max(generations_in(block).values()) > 1
    )


@dataclass(frozen=True)
class Pipeline(LaunchPass):
    """Give each loop with `pipelined` ops a prologue and an epilogue, and interleave the rest.

    In any other loop of dependent matmuls, issue each as early as its operands and the registers allow.
    """

    name = "async-pipeline"

    def rewrite(self, launch: host.LaunchOp) -> None:
        loops = [
            loop
            for loop in all_of(scf.ForOp, launch)
            if any(OverlapSchedule.pipelined.is_set(op) for op in loop.body.ops)
        ]
        for loop in all_of(scf.ForOp, launch):
            if loop not in loops and _has_mmas_to_order(loop, launch):
                block = loop.body.block
                move(overlapped_order(body_of(block)), Builder.before(terminator(block)))
        if not loops:
            return
        if ping_pong_loop := next((loop for loop in loops if LoopSchedule.ping_pong.is_set(loop)), None):
            Builder.before(ping_pong_loop).at_start(warp.role_of(ping_pong_loop).body.block).insert(
                warp.PingPongStartOp()
            )
        for loop in reversed(loops):
            _expand(loop)
        # The peeled first matmul need not read the zeros that it would add to.
        for op in all_of(tile.MatmulOp, launch):
            if op.accumulator and constant_of(op.accumulator) == 0:
                op.operands = op.operands[:2]
        remove_dead_code(launch)
