"""The rule for roles: each runs in its own arm of a branch on the warp's number.

Two neighbouring warpgroups that run copies of one role, as in ping-pong, share one arm. Their epilogues are
long, so that nearly halves the code, and the time that the driver takes to compile it.
"""

from collections.abc import Callable
from typing import NamedTuple

from xdsl.dialects.builtin import i32
from xdsl.ir import Block, Operation

from ...dialects import tile, warp
from ...dialects.builder import integer_of
from ...dialects.internals import operands_of
from ...dialects.internals import walk as ops_within
from ...dialects.levels import architecture_of
from ...hardware.architectures import LANES, WARPGROUP
from ..numbers.integers import Int
from .threads import Threads
from .walk import KernelWalk, Rules


class _Differences(NamedTuple):
    """All that tells a role from a copy of it."""

    constants: list[tuple[Operation, int, int, int]]
    """An op of the first, the number of one of its operands, and that operand's value in each."""
    buffers: dict[tile.AllocOp, tile.AllocOp]


def _outline(op: Operation) -> object:
    ignored = {tile.AllocOp: "offset", warp.RoleOp: "label"}.get(type(op))
    properties = {name: x for name, x in op.properties.items() if name != ignored}
    blocks = [[block.arg_types for block in region.blocks] for region in op.regions]
    return type(op), op.location, properties, op.attributes, len(op.operands), op.result_types, blocks


def _blocks(op: Operation) -> list[Block]:
    return [block for region in op.regions for block in region.blocks]


def _differences(first: warp.RoleOp, second: warp.RoleOp) -> _Differences | None:
    """None unless the roles are the same but for the places of buffers, and for 32-bit constants."""
    if first.warps.data != WARPGROUP or first.single or _outline(first) != _outline(second):
        return None
    ours, theirs = ops_within(first)[1:], ops_within(second)[1:]
    if len(ours) != len(theirs):
        return None
    found, twins = _Differences([], {}), dict[object, object]({first.body.block: second.body.block})
    for a, b in zip(ours, theirs):
        if _outline(a) != _outline(b) or twins[a.parent] is not b.parent:
            return None
        twins.update(zip(a.results, b.results))
        for x, y in zip(_blocks(a), _blocks(b)):
            twins.update([(x, y), *zip(x.args, y.args)])
        if isinstance(a, tile.AllocOp) and isinstance(b, tile.AllocOp):
            found.buffers[a] = b
        for number, (x, y) in enumerate(zip(operands_of(a), operands_of(b))):
            if isinstance(x.owner, tile.AllocOp) and isinstance(y.owner, tile.AllocOp):
                twin = found.buffers.setdefault(x.owner, y.owner)
                if twin is not y.owner or _outline(x.owner) != _outline(twin):
                    return None
            elif twins.get(x, x) is not y:
                p, q = integer_of(x), integer_of(y)
                if p is None or q is None or not x.type == y.type == i32:
                    return None
                found.constants.append((a, number, p, q))
    return found


def _lower_both(walk: KernelWalk, role: warp.RoleOp, differences: _Differences, block: Threads) -> None:
    """Lower the first of two roles for both. This spoils its ops, which are about to be erased."""
    emit = walk.emit
    emit.location = role.location
    warps = _counted_from(block.warp, role.first_warp, 2 * WARPGROUP)
    is_second = warps.compare("ge", WARPGROUP)

    def either(first: int, second: int) -> Int:
        return walk.number(first) if first == second else walk.number(second).select(is_second, first)

    for op, number, first, second in differences.constants:
        op.operands[number] = stand_in = Block(arg_types=[i32]).args[0]
        walk.define(stand_in, [either(first, second)])
    outer = dict(walk.values)
    walk.lower(x for pair in differences.buffers.items() for x in pair)
    # One role's buffer may be the twin of another, so every place is read before any is replaced.
    places = {x: walk.place(x.result).offset for pair in differences.buffers.items() for x in pair}
    for buffer, twin in differences.buffers.items():
        walk.values[buffer.result] = either(places[buffer], places[twin])
        if role.is_ancestor(buffer):
            buffer.detach()
    thread = _counted_from(block.thread, role.first_warp * LANES, 2 * WARPGROUP * LANES)
    barrier = either(walk.new_barriers(role, 1), walk.new_barriers(role, 1)).word(32)
    walk.threads = Threads(
        emit, WARPGROUP * LANES, thread & WARPGROUP * LANES - 1, warps & WARPGROUP - 1, barrier
    )
    walk.lower_block(role.body.block)
    walk.values = outer


def lower_roles(walk: KernelWalk, op: warp.RoleOp) -> None:
    """Lower all roles at the first one, as an if-else chain, so that ptxas sees that they are exclusive."""
    if isinstance(op.prev_op, warp.RoleOp):
        return
    walk.settle()
    block = walk.threads

    groups: list[list[warp.RoleOp]] = []  # A warpgroup's warps must all run the same `setmaxnreg`.
    copied: dict[warp.RoleOp, _Differences] = {}
    for role in (x for x in warp.launch_of(op).body.ops if isinstance(x, warp.RoleOp)):
        starts_warpgroup = role.first_warp % WARPGROUP == 0
        if (
            starts_warpgroup
            and groups
            and len(groups[-1]) == 1
            and (found := _differences(groups[-1][0], role))
        ):
            copied[groups[-1][0]] = found
            groups[-1].append(role)
        elif role.registers and not starts_warpgroup:
            groups[-1].append(role)
        else:
            groups.append([role])

    def choose(groups: list[list[warp.RoleOp]], lower: Callable[[list[warp.RoleOp]], None]) -> None:
        first, *later = groups
        walk.emit.branch(
            block.warp.compare("lt", first[-1].first_warp + first[-1].warps.data),
            lambda: lower(first),
            (lambda: choose(later, lower)) if later else None,
        )

    def lower_group(roles: list[warp.RoleOp]) -> None:
        _set_budget(walk, roles[0], block)
        if roles[0] in copied:
            _lower_both(walk, roles[0], copied[roles[0]], block)
        elif len(roles) == 1:
            _lower_role(walk, roles[0], block)
        else:
            choose([[role] for role in roles], lambda alone: _lower_role(walk, alone[0], block))

    choose(groups, lower_group)
    walk.threads = block


def _counted_from(number: Int, first: int, count: int) -> Int:
    """`number - first` in a register. As an `Int` offset, `first` would cost an add in every address."""
    return Int.within(number.emit, number.emit.register(number.shifted(-first).word(32), 32), 0, count - 1)


def _set_budget(walk: KernelWalk, role: warp.RoleOp, block: Threads) -> None:
    walk.emit.location = role.location
    initial = architecture_of(role).registers_per_thread(
        block.count // LANES * warp.launch_of(role).resident_blocks
    )
    if role.registers and (budget := role.registers.data) != initial:
        walk.emit.do(f"setmaxnreg.{'inc' if budget > initial else 'dec'}.sync.aligned.u32", budget)


def _lower_role(walk: KernelWalk, role: warp.RoleOp, block: Threads) -> None:
    emit, first, warps = walk.emit, role.first_warp, role.warps.data
    emit.location = role.location
    thread, own_warp = (
        _counted_from(block.thread, first * LANES, warps * LANES),
        _counted_from(block.warp, first, warps),
    )
    barrier = walk.new_barriers(role, 1) if warps > 1 and not role.single else 0
    walk.threads = threads = Threads(emit, warps * LANES, thread, own_warp, barrier)
    if not role.single:
        walk.lower_block(role.body.block)
        return

    def alone() -> None:
        walk.threads = Threads(emit, 1, walk.number(0), walk.number(0), barrier)
        walk.lower_block(role.body.block)

    emit.branch(own_warp.compare("eq", 0), lambda: emit.branch(threads.one_per_warp(), alone))


RULES: Rules = {warp.RoleOp: lower_roles}
