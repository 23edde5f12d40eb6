"""The `warp` dialect: warp specialisation, a block's position in its launch, and hardware barriers.

A *role* is a group of warps that runs its own code, such as a producer or a consumer. Outside any
`warp.role`, "the role" means the whole block. The ops belong in a `host.launch`. The examples assume 12 warps
and use this value:

    %armed: i1
"""

from xdsl.dialects.builtin import StringAttr, UnitAttr, i1, i32
from xdsl.ir import Block, Dialect, Operation, Region, SSAValue
from xdsl.irdl import operand_def, opt_prop_def, prop_def, region_def, result_def, traits_def
from xdsl.traits import MemoryWriteEffect, NoTerminator, Pure

from ..hardware.architectures import WARPGROUP
from ..hardware.tcgen05 import PAIR
from .definition import Number, Op, Word, define, flag, number, require, require_choice
from .host import LaunchOp

MIN_REGISTERS, MAX_REGISTERS = 24, 256  # What setmaxnreg can ask for, in steps of 8.


@define
class RoleOp(Op):
    """Code that only some of a block's warps run. The roles of a launch run concurrently.

    Roles are the last ops of their launch, and take its warps in order. `registers` is each thread's register
    budget (`setmaxnreg`): some roles give up registers so that others can have more. Only one thread runs a
    `single` role, so it can contain no register tile and no `warp.sync`. Roles that share a warpgroup must
    have the same budget.

        warp.role "load" warps 4 registers 40 single {
        }
    """

    name = "warp.role"
    label = prop_def(StringAttr)
    warps = prop_def(Number)
    registers = opt_prop_def(Number)
    single = opt_prop_def(UnitAttr)
    body = region_def("single_block")
    traits = traits_def(NoTerminator())
    assembly_format = (
        "$label `warps` $warps (`registers` $registers^)? (`single` $single^)? "
        "attr-dict-with-keyword custom<Body>($body)"
    )

    def __init__(self, label: str, warps: int, registers: int | None = None, single: bool = False) -> None:
        properties = {
            "label": StringAttr(label),
            "warps": Number(warps),
            "registers": number(registers),
            "single": flag(single),
        }
        super().__init__(regions=[Region(Block())], properties=properties)

    @property
    def first_warp(self) -> int:
        earlier = self.prev_op
        return earlier.first_warp + earlier.warps.data if isinstance(earlier, RoleOp) else 0

    def verify_(self) -> None:
        launch, warps = self.parent_op(), self.warps.data
        require(isinstance(launch, LaunchOp), "must be directly in a host.launch")
        assert isinstance(launch, LaunchOp)
        require(
            isinstance(self.next_op, RoleOp | None), "can be followed only by roles; move that code into one"
        )
        require(not self.body.block.args, "takes no block arguments")
        last = self.first_warp + warps
        require(
            warps and last <= launch.warps.data,
            f"needs warps up to {last}; the launch has {launch.warps.data}",
        )
        if self.registers:
            budget = self.registers.data
            valid = MIN_REGISTERS <= budget <= MAX_REGISTERS and budget % 8 == 0
            require(
                valid, f"has {budget} registers; use a multiple of 8 from {MIN_REGISTERS} to {MAX_REGISTERS}"
            )
            whole = all(
                edge % WARPGROUP == 0 or (isinstance(other, RoleOp) and other.registers == self.registers)
                for edge, other in ((self.first_warp, self.prev_op), (last, self.next_op))
            )
            require(
                whole,
                f"sets registers, so it must start and end at a multiple of {WARPGROUP} warps, "
                "or beside a role with the same budget",
            )


def launch_of(op: Operation) -> LaunchOp:
    parent: Operation | None = op
    while parent is not None and not isinstance(parent, LaunchOp):
        parent = parent.parent_op()
    require(parent, "must be inside a host.launch")
    assert parent is not None
    return parent


def role_of(op: Operation) -> RoleOp | LaunchOp:
    """The op that determines which warps run `op`: the enclosing role, or else the launch."""
    parent = op.parent_op()
    while parent is not None and not isinstance(parent, RoleOp):
        parent = parent.parent_op()
    return parent or launch_of(op)


def require_pair(op: Op, pair: UnitAttr | None) -> None:
    require(
        not pair or launch_of(op).least_cluster_size % PAIR == 0,
        "is for a pair, so it needs `cluster 2`, or another even size",
    )


class PlaceOp(Op):
    result = result_def(i32)
    traits = traits_def(Pure())
    assembly_format = ""

    def __init__(self) -> None:
        super().__init__(result_types=[i32])

    def verify_(self) -> None:
        launch_of(self)


@define
class BlockOp(PlaceOp):
    """This block's index in the launch. The blocks of a cluster have consecutive indices.

    %block = warp.block
    """

    name = "warp.block"


@define
class BlocksOp(PlaceOp):
    """How many blocks the launch has.

    %blocks = warp.blocks
    """

    name = "warp.blocks"


@define
class RankOp(PlaceOp):
    """This block's rank, which is its index in its cluster.

    %rank = warp.rank
    """

    name = "warp.rank"


@define
class RanksOp(PlaceOp):
    """How many blocks this cluster has: the launch's `cluster`, or its `fallback`.

    %ranks = warp.ranks
    """

    name = "warp.ranks"


class OrderingOp(Op):
    """An op with no operands, whose only effect is to order other ops."""

    traits = traits_def(MemoryWriteEffect())
    assembly_format = ""

    def __init__(self) -> None:
        super().__init__()

    def verify_(self) -> None:
        launch_of(self)


@define
class SyncOp(Op):
    """Wait for all threads of the `role`, or of this `warp`, and order their accesses across the barrier.

    warp.sync role
    """

    name = "warp.sync"
    scope = prop_def(Word)
    traits = traits_def(MemoryWriteEffect())
    assembly_format = "$scope"

    def __init__(self, scope: str = "role") -> None:
        super().__init__(properties={"scope": Word(scope)})

    def verify_(self) -> None:
        require_choice(self.scope, ("role", "warp"))
        role = role_of(self)
        require(not (isinstance(role, RoleOp) and role.single), "has no one to wait for in a `single` role")


@define
class ClusterArriveOp(Op):
    """Arrive at the barrier of all the cluster's threads. A `relaxed` arrival does not release earlier
    writes.

    warp.cluster_arrive relaxed
    """

    name = "warp.cluster_arrive"
    relaxed = opt_prop_def(UnitAttr)
    traits = traits_def(MemoryWriteEffect())
    assembly_format = "(`relaxed` $relaxed^)?"

    def __init__(self, relaxed: bool = False) -> None:
        super().__init__(properties={"relaxed": flag(relaxed)})

    def verify_(self) -> None:
        launch_of(self)


@define
class ClusterWaitOp(OrderingOp):
    """Wait until all the cluster's threads have arrived. Arrivals and waits must alternate.

    warp.cluster_wait
    """

    name = "warp.cluster_wait"


@define
class PingPongStartOp(OrderingOp):
    """Start ping-pong scheduling, by giving the first turn to the role's first warpgroup.

    It runs once, before any `warp.take_turn`.

    warp.start_turns
    """

    name = "warp.start_turns"


@define
class PingPongWaitOp(OrderingOp):
    """Each warpgroup waits for its turn in a ping-pong schedule.

    Turns protect no data. They only stagger the warpgroups' use of the tensor cores.

    warp.take_turn
    """

    name = "warp.take_turn"


@define
class PingPongArriveOp(OrderingOp):
    """Each warpgroup passes the ping-pong turn to the next, and the last passes it to the first.

    The kernel may exit with a turn that nobody has taken.

    warp.pass_turn
    """

    name = "warp.pass_turn"


@define
class WatchdogOp(Op):
    """If `armed`, a later wait for another block of this launch fails the run after about ten seconds.

    The compiler arms it when the launch may have more work than can be resident at once.

        warp.watchdog %armed
    """

    name = "warp.watchdog"
    armed = operand_def(i1)
    traits = traits_def(MemoryWriteEffect())
    assembly_format = "$armed"

    def __init__(self, armed: SSAValue) -> None:
        super().__init__(operands=[armed])

    def verify_(self) -> None:
        launch_of(self)


Warp = Dialect(
    "warp",
    [
        BlockOp,
        BlocksOp,
        RankOp,
        RanksOp,
        SyncOp,
        ClusterArriveOp,
        ClusterWaitOp,
        PingPongStartOp,
        PingPongWaitOp,
        PingPongArriveOp,
        WatchdogOp,
        RoleOp,
    ],
)
