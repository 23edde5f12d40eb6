"""Run loads ahead in the warps that compute, where a target has no registers to spare for a loading role.

A loop's channels become groups of `cp.async`. Where the consumer acquired a slot, the role waits for that
slot's group and meets at a barrier. That barrier also says that every warp has left the slot used before,
which is therefore refilled at once:

    fetch steps 0 to depth - 2, a group for each
    for i { wait for all but depth - 2 groups;  barrier;  fetch step i + depth - 1;  commit;  use step i }

Channels that an iteration uses one after another take turns in one such sequence, each refilled at the
next one's barrier. So attention overlaps its loads with one slot each: V arrives under Q·K, and K under P·V.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import async_copy, channel, host, tile, warp
from ...dialects.builder import Builder
from ...dialects.levels import architecture_of
from ..analysis.flow import LOOPS, ancestors, users
from ..analysis.memory import piece_bytes
from ..marks import INDEPENDENT, MANAGED
from ..rewriting import LaunchPass, all_of, clone, cone, erase, is_pure, remove_dead_code, replace, thread
from .rings import staged_fetches


def _placing(fetch: tile.FetchOp) -> list[Operation]:
    """The ops of its own block that work out a fetch's window."""
    return cone([fetch.view, *fetch.at], lambda op: op.parent is fetch.parent)


def obstacle_in_role(fetch: tile.FetchOp) -> str | None:
    """Why the window of a later iteration's fetch cannot be known in this one, if it cannot."""
    loop = fetch.parent_op()
    if not isinstance(loop, scf.ForOp):
        return "it does not stand directly in a counted loop"
    ops = _placing(fetch)
    inputs = {fetch.view, *fetch.at, *(x for op in ops for x in op.operands)}
    if not inputs.isdisjoint(loop.body.block.args[1:]):
        return "its place is carried from one iteration to the next; compute it from the loop's counter"
    if not all(is_pure(op) or isinstance(op, tile.LoadOp | tile.GatherOp) for op in ops):
        return "a branch or a loop computes its place"
    return None


def repeats_in_a_point(fetch: tile.FetchOp) -> bool:
    """Whether a fetch is in a loop of the program's own. The others have nothing to run ahead of."""
    around = ancestors(fetch, warp.launch_of(fetch))
    return any(isinstance(op, LOOPS) and INDEPENDENT not in op.attributes for op in around)


def _start(builder: Builder, fetch: tile.FetchOp, values: dict[SSAValue, SSAValue], shared: SSAValue) -> None:
    """Start a fetch by `cp.async`, or if its alignment forbids that, make it."""
    view, *at = (values.get(x, x) for x in (fetch.view, *fetch.at))
    copy = builder.insert(tile.FetchOp(view, at, fetch.axes.data, shared, fetch.stack))
    copy.location = fetch.location
    if pieces := piece_bytes(copy):
        Builder.before(copy).insert(
            async_copy.FetchOp(view, at, fetch.axes.data, shared, pieces, fetch.stack)
        )
        erase(copy)


@dataclass
class _Phase:
    """The channels whose slots an iteration holds together."""

    acquires: list[channel.AcquireOp]
    fetches: list[tile.FetchOp]

    def fill(self, builder: Builder, loop: scf.ForOp, counter: SSAValue, slot: SSAValue) -> None:
        """Fetch the tiles of the iteration with this counter, which may be past the last, as one group."""
        ops = list(dict.fromkeys(op for fetch in self.fetches for op in _placing(fetch)))

        def start(inner: Builder) -> list[SSAValue]:
            values: dict[SSAValue, SSAValue] = {loop.body.block.args[0]: counter}
            clone(ops, inner, values)
            for fetch in self.fetches:
                ring = fetch.shared.owner
                assert isinstance(ring, tile.SlotOp)
                _start(inner, fetch, values, inner.value(tile.SlotOp(ring.buffer, slot)))
            return []

        # A window may lie anywhere, so plain arithmetic needs no branch to cut the loop's code in two.
        if all(not op.operands or tile.function_of(op) in ("add", "sub", "mul", "convert") for op in ops):
            start(builder)
        else:
            builder.branch(builder.apply("lt", counter, loop.ub), start, lambda _: [])
        builder.insert(async_copy.CommitOp("fetches"))


def _phases(block: Block) -> list[_Phase]:
    phases, held = list[_Phase](), 0
    for op in block.ops:
        if isinstance(op, channel.AcquireOp) and op.side.data == "consumer":
            if not held:
                phases.append(_Phase([], []))
            slots = (slot for buffer in op.creation.buffers for slot in users(buffer))
            fetches = {x for slot in slots for x in users(slot.results[0]) if isinstance(x, tile.FetchOp)}
            phases[-1].acquires.append(op)
            phases[-1].fetches += [x for x in block.ops if isinstance(x, tile.FetchOp) and x in fetches]
            held += 1
        elif isinstance(op, channel.ReleaseOp) and op.side.data == "consumer":
            held -= 1
    return phases


def _load_ahead(loop: scf.ForOp) -> None:
    phases = _phases(loop.body.block)
    depth, builder = phases[0].acquires[0].creation.depth.data, Builder.before(loop)
    ahead = len(phases) * depth - 1  # The groups that are under way when one is awaited, itself included.

    def later(builder: Builder, counter: SSAValue, steps: int) -> SSAValue:
        return builder.add(counter, builder.mul(loop.step, steps))

    for number in range(ahead):
        step, phase = divmod(number, len(phases))
        phases[phase].fill(builder, loop, later(builder, loop.lb, step), builder.constant(step, i32))

    def steady(block: Block, cursor: Sequence[SSAValue]) -> list[SSAValue]:
        (slot, previous), counter = cursor if depth > 1 else (first, first), block.args[0]
        for number, phase in enumerate(phases):
            inner = Builder.before(phase.acquires[0])
            if not ahead:
                inner.insert(warp.SyncOp())
                phase.fill(inner, loop, counter, slot)
            inner.insert(async_copy.WaitOp("fetches", max(ahead - 1, 0)))
            inner.insert(warp.SyncOp())
            if ahead:
                steps, freed = (depth, slot) if number else (depth - 1, previous)
                phases[number - 1].fill(inner, loop, later(inner, counter, steps), freed)
        for op in [fetch for phase in phases for fetch in phase.fetches]:
            erase(op)
        for op in [op for op in block.ops if isinstance(op, channel.HandoverOp)]:
            replace(op, *[slot] * len(op.results))
        assert block.last_op is not None
        end = Builder.before(block.last_op)
        following = end.add(slot, 1)
        return [end.apply("select", end.apply("eq", following, depth), 0, following), slot]

    first, last = builder.constant(0, i32), builder.constant(depth - 1, i32)
    first.name_hint, last.name_hint = "slot", "previous"
    after = Builder.after(loop)
    after.insert(async_copy.WaitOp("fetches", 0))
    after.insert(warp.SyncOp())  # The loop may run again.
    thread(loop, [first, last], steady)


@dataclass(frozen=True)
class GroupCopies(LaunchPass):
    """On a target that multiplies warp by warp, lower channels to `cp.async` groups in the computing role."""

    name = "async-group-copies"

    def rewrite(self, launch: host.LaunchOp) -> None:
        in_one_role = MANAGED in launch.attributes and not all_of(warp.RoleOp, launch)
        if not (in_one_role and architecture_of(launch).multiplies_by_warp):
            return
        for fetch in filter(piece_bytes, staged_fetches(launch)):
            builder = Builder.before(fetch)
            _start(builder, fetch, {}, fetch.shared)
            builder.insert(async_copy.CommitOp("fetches"))
            builder.insert(async_copy.WaitOp("fetches", 0))
            erase(fetch)
        for loop in reversed(all_of(scf.ForOp, launch)):
            if any(isinstance(op, channel.HandoverOp) for op in loop.body.ops):
                _load_ahead(loop)
        for creation in all_of(channel.CreateOp, launch):
            erase(creation)
        remove_dead_code(launch)
