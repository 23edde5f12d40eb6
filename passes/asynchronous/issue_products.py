"""Hand products to the tensor cores, and wait for each no sooner than something needs it to have ended.

A product in flight holds claims: on its result, on a left operand in registers, on the slots that it reads,
and on buffers that threads may write again. The pass follows the claims through a role with their ages (the
groups committed since), and before an op that touches one it waits until no more than that many groups pend:

    %s = mma.wgmma ...; mma.commit        %s: 0
    %o = mma.wgmma ...; mma.commit        %s: 1, %o: 0
    mma.wait pending 1; use %s            %o: 0
"""

from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from ...dialects import channel, host, mma, tile
from ...dialects.builder import Builder
from ...dialects.levels import architecture_of
from ..analysis.flow import accumulates_in_place, is_inside, is_tile, terminator, users
from ..analysis.memory import aliases_of, buffer_of
from ..analysis.products import FRAGMENT_ROOM, accumulator_registers, computing_registers, tensor_products
from ..rewriting import LaunchPass, replace, result_of
from .fragments import multiply_fragments

Ages = dict[SSAValue, int]


def claims_of(op: tile.MatmulOp) -> list[SSAValue] | None:
    """None if the product reads a buffer that its author guards, who expects it to end where it stands."""
    claims: list[SSAValue] = [op.result]
    for operand in (op.left, op.right):
        buffer = buffer_of(operand)
        slots = [slot.index for alias in aliases_of(operand) if (slot := result_of(alias, tile.SlotOp))]
        if is_tile(operand):
            claims.append(operand)
        elif buffer and buffer.managed:
            claims.append(buffer.result)
        elif buffer and slots and any(isinstance(user, channel.CreateOp) for user in users(buffer.result)):
            claims += slots
        else:
            return None
    return claims


def touched_by(op: Operation, ages: Ages) -> list[SSAValue]:
    """The claims that an op, with all that is inside it, cannot run under."""
    touched: list[SSAValue] = []
    for inner in op.walk():
        touched += [x for x in inner.operands if is_tile(x) or isinstance(inner, channel.ReleaseOp)]
        if isinstance(inner, tile.WriteOp | tile.FetchOp):  # Managed buffers may come to share an address.
            touched += [x for x in ages if isinstance(x.type, tile.SharedType)]
    return touched


class _Waits:
    """Finds the waits of one role: `before[op]` is how many groups may still pend when `op` runs."""

    def __init__(self) -> None:
        self.before: dict[Operation, int] = {}
        self.at_once: list[Operation] = []

    def settle(self, op: Operation, ages: Ages, claims: list[SSAValue]) -> Ages:
        """Wait before `op` for whichever of these claims are still held."""
        if not (held := [ages[x] for x in claims if x in ages]):
            return ages
        self.before[op] = min(*held, self.before.get(op, min(held)))
        return {x: age for x, age in ages.items() if age < self.before[op]}

    def block(self, block: Block, ages: Ages) -> Ages:
        for op in block.ops:
            if isinstance(op, tile.MatmulOp):
                ages = self.product(op, ages)
            elif isinstance(op, scf.ForOp) and tensor_products(op):
                ages = self.loop(op, ages)
            elif tensor_products(op):
                ages = self.settle(op, ages, list(ages))
                for region in op.regions:
                    if region.blocks:
                        self.closed(region.block)
            elif not (op is block.last_op and isinstance(block.parent_op(), scf.ForOp)):
                ages = self.settle(op, ages, touched_by(op, ages))
        return ages

    def closed(self, block: Block) -> None:
        """A block that nothing enters or leaves in flight."""
        if ages := self.block(block, {}):
            last = terminator(block)
            if isinstance(last, scf.YieldOp | scf.ConditionOp):
                self.settle(last, ages, list(ages))
            else:
                self.at_once.append(last)

    def product(self, op: tile.MatmulOp, ages: Ages) -> Ages:
        in_place = op.accumulator is not None and op.accumulator.has_one_use()
        ages = self.settle(op, ages, [x for x in op.operands[: 2 if in_place else 3] if is_tile(x)])
        if (claims := claims_of(op)) is None:
            self.at_once.append(op)
            return {}
        return {
            **{x: age + 1 for x, age in ages.items() if x is not op.accumulator},
            **dict.fromkeys(claims, 0),
        }

    def loop(self, loop: scf.ForOp, ages: Ages) -> Ages:
        """Slot numbers, and sums that are updated in place, stay in flight from one iteration to the next."""
        body, end = loop.body.block, terminator(loop.body.block)
        positions = [
            position
            for position, new in enumerate(end.operands)
            if not is_tile(new) or (isinstance(new.owner, tile.MatmulOp) and accumulates_in_place(new.owner))
        ]

        def cross(op: Operation, ages: Ages, sources: list[SSAValue], dying: list[SSAValue]) -> Ages:
            """The ages on the other side of an assignment of `sources` to the loop's variables."""
            flying = {sources[p]: body.args[1 + p] for p in positions if sources.count(sources[p]) == 1}
            flying = {old: new for old, new in flying.items() if not is_tile(old) or old.has_one_use()}
            ages = self.settle(op, ages, [x for x in (*sources, *dying) if x not in flying])
            return {flying.get(x, x): age for x, age in ages.items()}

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
    product = mma.WgmmaOp.create(operands=[left, right, *op.operands[2:]], result_types=op.result_types)
    builder.insert(product)
    builder.insert(mma.CommitOp())
    replace(op, product.result)


@dataclass(frozen=True)
class IssueProducts(LaunchPass):
    """Turn each `tile.matmul` into a fence, a `mma.wgmma` and a commit, with waits as late as they can be.

    On a target that multiplies warp by warp, turn it into reads of fragments and `mma.sync` instead.
    """

    name = "async-issue-products"

    def rewrite(self, launch: host.LaunchOp) -> None:
        if not (products := tensor_products(launch)):
            return
        if (target := architecture_of(launch)).multiplies_by_warp:
            warps = launch.warps.data
            spare = computing_registers(target, warps) - accumulator_registers(launch, warps)
            for op in products:
                multiply_fragments(op, crowded=spare < FRAGMENT_ROOM)
            return
        waits = _Waits()
        waits.closed(launch.body.block)
        for op, pending in waits.before.items():
            Builder.before(op).insert(mma.WaitOp(pending))
        for op in dict.fromkeys(waits.at_once):
            Builder.after(op).insert(mma.WaitOp(0))
        for op in products:
            _issue(op)
