"""Issue matmuls as asynchronous MMAs, and wait for each only when something needs it to be complete.

An MMA in flight holds some resources: its result, a left operand in registers, the stages that it reads, and
any buffer that threads may write again. The pass tracks these through a role, each with its age, which is the
number of groups committed since. Before an op that touches a resource, it waits until no more groups are
pending than that resource's age:

    %s = mma.wgmma ...; mma.commit        %s: 0
    %o = mma.wgmma ...; mma.commit        %s: 1, %o: 0
    mma.wait pending 1; use %s            %o: 0
"""

from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import channel, host, mma, tile
from ...dialects.builder import Builder
from ...dialects.internals import operands_of, walk
from ...dialects.levels import architecture_of
from ..analysis.flow import accumulates_in_place, is_inside, is_tile, result_of, terminator, users
from ..analysis.matmuls import FRAGMENT_ROOM, accumulator_registers, computing_registers, tensor_core_matmuls
from ..analysis.memory import aliases_of, buffer_of
from ..rewriting import LaunchPass, replace
from .fragments import multiply_fragments

Ages = dict[SSAValue, int]


def held_by(op: tile.MatmulOp) -> list[SSAValue] | None:
    """The resources that a matmul holds while it is in flight.

    The result is None if the matmul reads a buffer that the kernel's author synchronises, because the author
    expects it to complete where it is written.
    """
    resources: list[SSAValue] = [op.result]
    for operand in (op.left, op.right):
        buffer = buffer_of(operand)
        slots = [slot.index for alias in aliases_of(operand) if (slot := result_of(alias, tile.SlotOp))]
        if is_tile(operand):
            resources.append(operand)
        elif buffer and buffer.managed:
            resources.append(buffer.result)
        elif buffer and slots and any(isinstance(user, channel.CreateOp) for user in users(buffer.result)):
            resources += slots
        else:
            return None
    return resources


def touched_by(op: Operation, ages: Ages) -> list[SSAValue]:
    """The resources that must be free before an op, or any op inside it, can run."""
    touched: list[SSAValue] = []
    for inner in walk(op) if ages else ():
        touched += [x for x in operands_of(inner) if is_tile(x) or isinstance(inner, channel.ReleaseOp)]
        # Allocation may later give any two managed buffers the same address.
        if isinstance(inner, tile.WriteOp | tile.CopyToSharedOp):
            touched += [x for x in ages if isinstance(x.type, tile.SharedType)]
        # ptxas serialises a kernel's MMAs if one is in flight while an indexed write reads an accumulator.
        if isinstance(inner, tile.AtomicAccess | tile.ScatterOp):
            touched += ages
    return touched


class _Waits:
    """Finds a role's waits. `before[op]` is the number of groups that may still be pending when `op` runs."""

    def __init__(self) -> None:
        self.before: dict[Operation, int] = {}
        self.wait_after: list[Operation] = []

    def settle(self, op: Operation, ages: Ages, resources: list[SSAValue]) -> Ages:
        """Record a wait before `op` for those resources that are still held, and return the ages after it."""
        if not (held := [ages[x] for x in resources if x in ages]):
            return ages
        self.before[op] = min(*held, self.before.get(op, min(held)))
        return {x: age for x, age in ages.items() if age < self.before[op]}

    def block(self, block: Block, ages: Ages) -> Ages:
        for op in block.ops:
            if isinstance(op, tile.MatmulOp):
                ages = self.matmul(op, ages)
            elif isinstance(op, scf.ForOp) and tensor_core_matmuls(op):
                ages = self.loop(op, ages)
            elif op.regions and tensor_core_matmuls(op):
                ages = self.settle(op, ages, list(ages))
                for region in op.regions:
                    if region.blocks:
                        self.closed(region.block)
            elif not (op is block.last_op and isinstance(block.parent_op(), scf.ForOp)):
                ages = self.settle(op, ages, touched_by(op, ages))
        return ages

    def closed(self, block: Block) -> None:
        """Process a block of ops that no MMA may enter or leave in flight."""
        if ages := self.block(block, {}):
            last = terminator(block)
            if isinstance(last, scf.YieldOp | scf.ConditionOp):
                self.settle(last, ages, list(ages))
            else:
                self.wait_after.append(last)

    def matmul(self, op: tile.MatmulOp, ages: Ages) -> Ages:
        in_place = op.accumulator is not None and op.accumulator.has_one_use()
        ages = self.settle(op, ages, [x for x in op.operands[: 2 if in_place else 3] if is_tile(x)])
        if (resources := held_by(op)) is None:
            self.wait_after.append(op)
            return {}
        return {
            **{x: age + 1 for x, age in ages.items() if x is not op.accumulator},
            **dict.fromkeys(resources, 0),
        }

    def loop(self, loop: scf.ForOp, ages: Ages) -> Ages:
        """Stages, and accumulators that are updated in place, can stay in flight into the next iteration."""
        body, end = loop.body.block, terminator(loop.body.block)
        positions = [
            position
            for position, new in enumerate(end.operands)
            if not is_tile(new) or (isinstance(new.owner, tile.MatmulOp) and accumulates_in_place(new.owner))
        ]

        def cross(op: Operation, ages: Ages, sources: list[SSAValue], dying: list[SSAValue]) -> Ages:
            """The ages after `op` has assigned `sources` to the loop-carried values."""
            in_flight = {sources[p]: body.args[1 + p] for p in positions if sources.count(sources[p]) == 1}
            in_flight = {old: new for old, new in in_flight.items() if not is_tile(old) or old.has_one_use()}
            ages = self.settle(op, ages, [x for x in (*sources, *dying) if x not in in_flight])
            return {in_flight.get(x, x): age for x, age in ages.items()}

        state = cross(loop, ages, list(loop.iter_args), [])
        while True:
            ages = self.block(body, state)
            again = cross(end, ages, list(end.operands), [x for x in ages if is_inside(x, loop)])
            merged = {
                x: min(side.get(x, age) for side in (state, again)) for x, age in (state | again).items()
            }
            if merged == state:
                break
            state = merged
        results = dict[SSAValue, SSAValue](zip(body.args[1:], loop.results))
        return {results.get(x, x): age for x, age in state.items()}


def _issue(op: tile.MatmulOp) -> None:
    builder = Builder.before(op)
    left, right = (x if is_tile(x) else builder.value(mma.DescriptorOp(x)) for x in (op.left, op.right))
    builder.insert(mma.FenceOp())
    matmul = mma.WgmmaOp.create(operands=[left, right, *op.operands[2:]], result_types=op.result_types)
    builder.insert(matmul)
    builder.insert(mma.CommitOp())
    replace(op, matmul.result)


@dataclass(frozen=True)
class IssueMmas(LaunchPass):
    """Turn each `tile.matmul` into a fence, an `mma.wgmma` and a commit, and wait as late as possible.

    On a target without asynchronous MMAs, turn it into fragment reads and `mma.sync` instead.
    """

    name = "async-issue-products"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if not (matmuls := tensor_core_matmuls(launch)):
            return
        if (target := architecture_of(launch)).multiplies_by_warp:
            warps = launch.warps.data
            spare = computing_registers(target, warps) - accumulator_registers(launch, warps)
            for op in matmuls:
                multiply_fragments(op, registers_short=spare < FRAGMENT_ROOM)
            return
        waits = _Waits()
        waits.closed(launch.body.block)
        for op, pending in waits.before.items():
            Builder.before(op).insert(mma.WaitOp(pending))
        for op in dict.fromkeys(waits.wait_after):
            Builder.after(op).insert(mma.WaitOp(0))
        for op in matmuls:
            _issue(op)
