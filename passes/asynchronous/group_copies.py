"""Run loads ahead within the warps that compute, on targets with no registers to spare for a producer role.

The channels of a loop become groups of `cp.async` copies. Where the consumer acquired a stage, the warps wait
for that stage's group and meet at a barrier. The barrier also shows that every warp has finished with the
previous stage, so that stage is refilled at once:

    copy steps 0 to stages - 2, in one group each
    for i { wait for all but stages - 2 groups;  barrier;  copy step i + stages - 1;  commit;  use step i }

Channels that an iteration uses one after another share one such sequence, and each is refilled at the next
one's barrier. Attention thus overlaps its loads with only one stage each: V arrives during Q·K, and K during
P·V.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import async_copy, channel, host, tile, warp
from ...dialects.builder import Builder
from ...dialects.levels import architecture_of
from ...dialects.schedule import LaunchSchedule
from ..analysis.effects import is_pure
from ..analysis.flow import ancestors, is_own_loop, users
from ..analysis.memory import piece_bytes
from ..rewriting import (
    LaunchPass,
    add_carried_values,
    all_of,
    backward_slice,
    clone,
    erase,
    remove_dead_code,
    replace,
)
from .rings import staged_copies


def _address_slice(copy: tile.CopyToSharedOp) -> list[Operation]:
    """The ops in a copy's own block that compute the address of its window."""
    return backward_slice([copy.view, *copy.at], lambda op: op.parent is copy.parent)


def obstacle_in_role(copy: tile.CopyToSharedOp) -> str | None:
    """The reason why this iteration cannot compute the copy's address for a later one, or None if it can."""
    loop = copy.parent_op()
    if not isinstance(loop, scf.ForOp):
        return "it is not directly inside a counted loop"
    ops = _address_slice(copy)
    inputs = {copy.view, *copy.at, *(x for op in ops for x in op.operands)}
    if not inputs.isdisjoint(loop.body.block.args[1:]):
        return "its address is carried from one iteration to the next; compute it from the loop's counter"
    if not all(is_pure(op) or isinstance(op, tile.LoadOp | tile.GatherOp) for op in ops):
        return "a branch or a loop computes its address"
    return None


def repeats_in_a_work_tile(copy: tile.CopyToSharedOp) -> bool:
    """Whether a copy is in one of the kernel's own loops. Any other copy has no iteration to run ahead of."""
    return any(map(is_own_loop, ancestors(copy, warp.launch_of(copy))))


def _start(
    builder: Builder, copy_in: tile.CopyToSharedOp, values: dict[SSAValue, SSAValue], shared: SSAValue
) -> None:
    """Start a copy with `cp.async` or, if it is not aligned well enough, do it synchronously."""
    view, *at = (values.get(x, x) for x in (copy_in.view, *copy_in.at))
    if pieces := piece_bytes(copy_in):
        copy = async_copy.CpAsyncOp(view, at, copy_in.axes.data, shared, pieces, copy_in.stack)
    else:
        copy = tile.CopyToSharedOp(view, at, copy_in.axes.data, shared, copy_in.stack)
    copy.location = copy_in.location
    builder.insert(copy)


@dataclass
class _CopyPhase:
    """The channels whose stages an iteration holds at the same time."""

    acquires: list[channel.AcquireOp]
    copies: list[tile.CopyToSharedOp]

    def fill(self, builder: Builder, loop: scf.ForOp, counter: SSAValue, slot: SSAValue) -> None:
        """Copy the tiles of one iteration as a group. Its counter may lie past the loop's end."""
        ops = list(dict.fromkeys(op for copy in self.copies for op in _address_slice(copy)))

        def start(inner: Builder) -> list[SSAValue]:
            values: dict[SSAValue, SSAValue] = {loop.body.block.args[0]: counter}
            clone(ops, inner, values)
            for copy in self.copies:
                ring = copy.shared.owner
                assert isinstance(ring, tile.SlotOp)
                _start(inner, copy, values, inner.value(tile.SlotOp(ring.buffer, slot)))
            return []

        # A window may lie out of bounds, so an address of plain arithmetic needs no guard. That is better,
        # because a branch would split the loop's body in two.
        if all(not op.operands or tile.function_of(op) in ("add", "sub", "mul", "convert") for op in ops):
            start(builder)
        else:
            builder.branch(builder.apply("lt", counter, loop.ub), start, lambda _: [])
        builder.insert(async_copy.CommitOp("fetches"))


def _phases(block: Block) -> list[_CopyPhase]:
    phases, held = list[_CopyPhase](), 0
    for op in block.ops:
        if isinstance(op, channel.AcquireOp) and op.side.data == "consumer":
            if not held:
                phases.append(_CopyPhase([], []))
            slots = (slot for buffer in op.creation.buffers for slot in users(buffer))
            copies = {
                x for slot in slots for x in users(slot.results[0]) if isinstance(x, tile.CopyToSharedOp)
            }
            phases[-1].acquires.append(op)
            phases[-1].copies += [x for x in block.ops if isinstance(x, tile.CopyToSharedOp) and x in copies]
            held += 1
        elif isinstance(op, channel.ReleaseOp) and op.side.data == "consumer":
            held -= 1
    return phases


def _load_ahead(loop: scf.ForOp) -> None:
    phases = _phases(loop.body.block)
    stages, builder = phases[0].acquires[0].creation.depth.data, Builder.before(loop)
    ahead = len(phases) * stages - 1  # The groups that are in flight when one is awaited, including that one.

    def later(builder: Builder, counter: SSAValue, steps: int) -> SSAValue:
        return builder.add(counter, builder.mul(loop.step, steps))

    for number in range(ahead):
        step, phase = divmod(number, len(phases))
        phases[phase].fill(builder, loop, later(builder, loop.lb, step), builder.constant(step, i32))

    def steady(block: Block, cursor: Sequence[SSAValue]) -> list[SSAValue]:
        (slot, previous), counter = cursor if stages > 1 else (first, first), block.args[0]
        for number, phase in enumerate(phases):
            inner = Builder.before(phase.acquires[0])
            if not ahead:
                inner.insert(warp.SyncOp())
                phase.fill(inner, loop, counter, slot)
            inner.insert(async_copy.WaitOp("fetches", max(ahead - 1, 0)))
            inner.insert(warp.SyncOp())
            if ahead:
                steps, freed = (stages, slot) if number else (stages - 1, previous)
                phases[number - 1].fill(inner, loop, later(inner, counter, steps), freed)
        for op in [copy for phase in phases for copy in phase.copies]:
            erase(op)
        for op in [op for op in block.ops if isinstance(op, channel.HandoverOp)]:
            replace(op, *[slot] * len(op.results))
        assert block.last_op is not None
        end = Builder.before(block.last_op)
        following = end.add(slot, 1)
        return [end.apply("select", end.apply("eq", following, stages), 0, following), slot]

    first, last = builder.constant(0, i32), builder.constant(stages - 1, i32)
    first.name_hint, last.name_hint = "slot", "previous"
    after = Builder.after(loop)
    after.insert(async_copy.WaitOp("fetches", 0))
    after.insert(warp.SyncOp())  # The loop may run again.
    add_carried_values(loop, [first, last], steady)


@dataclass(frozen=True)
class GroupCopies(LaunchPass):
    """On a target that uses `mma.sync`, lower channels to groups of `cp.async` copies in a single role."""

    name = "async-group-copies"

    def rewrite(self, launch: host.LaunchOp) -> None:
        in_one_role = LaunchSchedule.managed.is_set(launch) and not all_of(warp.RoleOp, launch)
        if not (in_one_role and architecture_of(launch).multiplies_by_warp):
            return
        for copy in filter(piece_bytes, staged_copies(launch)):
            builder = Builder.before(copy)
            _start(builder, copy, {}, copy.shared)
            builder.insert(async_copy.CommitOp("fetches"))
            builder.insert(async_copy.WaitOp("fetches", 0))
            erase(copy)
        for loop in reversed(all_of(scf.ForOp, launch)):
            if any(isinstance(op, channel.HandoverOp) for op in loop.body.ops):
                _load_ahead(loop)
        for creation in all_of(channel.CreateOp, launch):
            erase(creation)
        remove_dead_code(launch)
