"""Order the ops of a loop's body so that arithmetic runs while MMAs are in flight.

This is list scheduling, over any number of matmuls. Each step takes the first of these that exists:

1. A matmul that can be issued without waiting for an MMA, and whose tiles fit in the free registers. The ops
   that compute its operands go just before it. A matmul whose result this iteration reads comes before one
   that only accumulates, so that there is arithmetic to overlap the latter. But idle tensor cores first get
   one whose operands need not pass through shared memory.
2. The next op, in the order of the source, that does not wait for the newest MMA.
3. The next op that does. The tensor cores then run dry.

For example, with `s` and `t` read by arithmetic, and `u` and `v` carried by the loop:

    s = a @ b;  p = exp(s);  u += p @ c;  t = d @ e;  r = p * t;  v += r @ f;  store(r' @ a)

becomes

    s = a @ b;  t = d @ e;  p = exp(s);  u += p @ c;  r = p * t;  x = r' @ a;  v += r @ f;  store(x)

Only the order is chosen here. `async-issue-products` inserts the waits that it implies.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from xdsl.ir import Operation, SSAValue

from ...dialects import channel, tile, warp
from ...dialects.definition import number_or
from ...dialects.levels import architecture_of
from ..analysis.effects import has_effects
from ..analysis.flow import accumulates_in_place, carried_position, is_tile, terminator, users, uses_within
from ..analysis.matmuls import WORKING_REGISTERS, matmul_tiles, on_tensor_cores, registers_of
from ..analysis.memory import buffer_of
from .issue_mmas import held_by, touched_by

# The kinds of memory besides the buffers of channels. Allocation may give any two managed buffers the same
# address, so they count as one.
_MANAGED, _OTHER = "managed", "other"


def _place_of(buffer: tile.AllocOp | None) -> object:
    if buffer and any(isinstance(user, channel.CreateOp) for user in users(buffer.result)):
        return buffer
    return _MANAGED if buffer and buffer.managed else _OTHER


def _accesses(top: Operation) -> list[tuple[object, bool]]:
    """The places in memory that an op accesses, each with whether it writes there."""
    found: list[tuple[object, bool]] = []
    for op in top.walk():
        if isinstance(op, channel.HandoverOp):
            found += [(buffer.owner, True) for buffer in op.creation.buffers]
        elif isinstance(op, tile.AllocOp):
            found.append((_place_of(op), True))
        elif isinstance(op, tile.MatmulOp | tile.ReadOp | tile.WriteOp):
            shared = (x for x in op.operands if isinstance(x.type, tile.SharedType))
            found += [(_place_of(buffer_of(x)), isinstance(op, tile.WriteOp)) for x in shared]
        elif isinstance(op, tile.LoadOp | tile.GatherOp):
            found.append((_OTHER, False))
        elif has_effects(op):
            shared = (x for x in op.operands if isinstance(x.type, tile.SharedType))
            found += [(place, True) for place in (_OTHER, *(_place_of(buffer_of(x)) for x in shared))]
    return found


def _dependences(ops: Sequence[Operation]) -> dict[Operation, set[Operation]]:
    """For each op, the earlier ones whose results it uses or whose memory accesses conflict with its own."""
    found: dict[Operation, set[Operation]] = {}
    earlier = defaultdict[object, list[tuple[Operation, bool]]](list)
    for op in ops:
        inputs = {x.owner for x in uses_within(op) if isinstance(x.owner, Operation) and x.owner in found}
        accesses = _accesses(op)
        found[op] = inputs | {
            x for place, writes in accesses for x, wrote in earlier[place] if writes or wrote
        }
        for place, writes in accesses:
            earlier[place].append((op, writes))
    return found


def _on_demand(ops: Sequence[Operation]) -> set[Operation]:
    """The ops that run only once another needs them, because their results would hold registers until then.

    They are the roundings of matmuls' operands, the reads of rows, and the broadcasts of those rows.
    """
    found = set[Operation]()
    for op in ops:
        if isinstance(op, tile.ConvertOp):
            lazy = is_tile(op.result) and all(isinstance(user, tile.MatmulOp) for user in users(op.result))
        elif isinstance(op, tile.ReadOp):
            is_loaded = _place_of(buffer_of(op.shared)) not in (_MANAGED, _OTHER)
            lazy = is_loaded and tile.shape_of(op.result.type)[:1] == (1,)
        else:
            lazy = isinstance(op, tile.BroadcastOp) and op.source.owner in found
        if lazy:
            found.add(op)
    return found


def _disturbs_mmas(op: Operation) -> bool:
    """Whether ptxas would wait for all MMAs before an op: it can trap, or it reads an MMA's accumulator."""
    if any(isinstance(x, tile.AssertOp) for x in op.walk()):
        return True
    readers = ((x, user) for x in op.operands if is_tile(x) for user in users(x))
    accumulated = any(isinstance(user, tile.MatmulOp) and user.accumulator is x for x, user in readers)
    return accumulated and not isinstance(op, tile.MatmulOp)


class _Scheduler:
    def __init__(
        self, ops: Sequence[Operation], late: Collection[Operation], last: Sequence[Operation]
    ) -> None:
        block, role = ops[0].parent, warp.role_of(ops[0])
        assert block is not None
        self.late, self.warps = late, role.warps.data
        self.dependences = _dependences(ops)
        self.on_demand = _on_demand(ops) | set(last)
        self.tiles, self.outputs = matmul_tiles(block), set(terminator(block).operands)
        registers = architecture_of(role).registers_per_thread(warp.launch_of(role).warps.data)
        if isinstance(role, warp.RoleOp):
            registers = number_or(role.registers, registers)
        self.room = registers - WORKING_REGISTERS
        self.pending, self.order = dict.fromkeys(ops), list[Operation]()
        self.in_flight: list[tile.MatmulOp] = []
        """The MMAs that nothing has waited for yet, oldest first."""

    def with_inputs(self, op: Operation) -> list[Operation]:
        """An op, after all the pending ops that it depends on."""
        needed = {op}
        for other in reversed(self.pending):
            if other in needed:
                needed |= self.dependences[other]
        return [other for other in self.pending if other in needed]

    def waits_for(self, op: Operation) -> int:
        """How many of the MMAs in flight must complete before an op runs. They complete in order."""
        if _disturbs_mmas(op):
            return len(self.in_flight)
        ages = {x: count for count, mma in enumerate(self.in_flight, 1) for x in held_by(mma) or ()}
        if isinstance(op, tile.MatmulOp):  # MMAs may share a left operand, and may chain in an accumulator.
            touched = [x for x in op.operands[:1] if isinstance(x.owner, tile.MatmulOp)]
        else:
            touched = touched_by(op, ages)
        return max((ages.get(x, 0) for x in touched), default=0)

    def fits(self, group: Sequence[Operation]) -> bool:
        """Whether the registers suffice once these ops have run. The last of them is a matmul."""
        rest = self.pending.keys() - set(group)
        live: set[SSAValue] = {x for x in self.outputs if x.owner not in rest}
        for op in rest:  # A late op takes its operands from the previous iteration.
            ready = (x for x in uses_within(op) if x.owner not in rest or op in self.late)
            live.update(x for x in ready if not (x.owner in rest and x.owner in self.late))
        live.update(op.operands[0] for op in (*self.in_flight, group[-1]))
        return sum(registers_of(x, self.warps) for x in live & self.tiles) <= self.room

    def can_issue(self, group: Sequence[Operation]) -> bool:
        if any(map(on_tensor_cores, group[:-1])) or any(map(self.waits_for, group)):
            return False
        # The choice of warps has made room for the first matmul, and `async-schedule` for the late ones.
        return group[-1] in self.late or not any(map(on_tensor_cores, self.order)) or self.fits(group)

    def priority(self, group: Sequence[Operation]) -> tuple[bool, ...]:
        """The key that orders the matmuls which can be issued, each of which ends its group of ops."""
        op = group[-1]
        readers = [x for x in users(op.operands[0]) if x in self.pending and x not in group]
        # No other op may read a left operand in registers while its MMA is in flight.
        blocks_a_reader = is_tile(op.operands[0]) and not all(map(on_tensor_cores, readers))
        idles_at_a_barrier = not self.in_flight and any(isinstance(x, tile.WriteOp) for x in group)
        only_accumulates = carried_position(op) is not None or accumulates_in_place(op)
        return op in self.late, blocks_a_reader, idles_at_a_barrier, only_accumulates

    def next_ops(self) -> list[Operation]:
        groups = (self.with_inputs(op) for op in self.pending if on_tensor_cores(op))
        if issuable := list(filter(self.can_issue, groups)):
            return min(issuable, key=self.priority)
        others = [op for op in self.pending if op not in self.on_demand and not on_tensor_cores(op)]
        ready = (op for op in others if self.is_ready(op))
        if (first := next(ready, None)) is None:
            matmul = next(filter(on_tensor_cores, self.pending), None)
            return self.with_inputs(matmul) if matmul else list(self.pending)
        drains = len(self.in_flight) or None
        return self.with_inputs(next((op for op in (first, *ready) if self.waits_for(op) != drains), first))

    def is_ready(self, op: Operation) -> bool:
        """Whether an op needs only ops that run on demand. A release is no reason to run those."""
        waiting = [x for x in self.dependences[op] if x in self.pending]
        if isinstance(op, channel.ReleaseOp):
            return not waiting
        return all(x in self.on_demand and self.is_ready(x) for x in waiting)

    def run(self, ops: Sequence[Operation]) -> None:
        for op in ops:
            del self.pending[op], self.in_flight[: self.waits_for(op)]
            self.order.append(op)
            if isinstance(op, tile.MatmulOp) and on_tensor_cores(op):
                self.in_flight = [*self.in_flight, op] if held_by(op) else []


def overlapped_order(
    ops: Sequence[Operation], late: Collection[Operation] = (), last: Sequence[Operation] = ()
) -> list[Operation]:
    """The order in which to run all the ops of a loop's body, given that `ops` and then `last` is legal.

    The `late` ops belong to the previous iteration, so they use no result of the others. The ops before the
    first matmul stay at the start, and those of `last` stay at the end.
    """
    scheduler = _Scheduler([*ops, *last], late, last)
    first = next((at for at, op in enumerate(ops) if op in late or on_tensor_cores(op)), 0)
    for op in ops[:first]:
        if op not in scheduler.on_demand and scheduler.is_ready(op):
            scheduler.run(scheduler.with_inputs(op))
    while scheduler.pending:
        scheduler.run(scheduler.next_ops())
    return scheduler.order
