"""Deciding which ops run on the host and which run in the GPU's blocks.

The code outside a kernel's grids is the host plan, which can compute only with scalars and views. Work on
tiles there has to move. An op that writes memory or prints becomes a launch of one block, and a value that a
grid uses is rematerialised in each of its blocks. In the other direction, views and f64 scalars that are the
same in every block are hoisted to the host, because tensor maps are made there and f64 is slow on a GPU.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from xdsl.dialects import scf
from xdsl.dialects.builtin import f64
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import IsTerminator

from ...dialects import async_copy, host, tile
from ...dialects.builder import Builder
from ...dialects.location import refuse, where
from ...passes.analysis.effects import has_effects
from ...passes.analysis.flow import CONTROL, ops_of
from ...passes.analysis.memory import GLOBAL_WRITES, roots
from ...passes.rewriting import all_of, move
from .checks import EARLY

_KERNELS = (tile.GridOp, host.LaunchOp)
_VIEW_OPS = (tile.DimOp, tile.StrideOp, tile.ViewOp, tile.AssumeOp)
_OF_THE_PLAN = (
    *CONTROL,
    scf.YieldOp,
    scf.ConditionOp,
    tile.AssertOp,
    *host.Host.operations,
    async_copy.TensorMapOp,
)
_ACCESSES = (tile.WindowOp, tile.IndexedOp)


def _is_arithmetic(op: Operation) -> bool:
    """Whether an op is pure, and one that both the host plan and a block can run."""
    return isinstance(op, _VIEW_OPS) or tile.is_arithmetic(op)


def _captured(op: Operation) -> Iterator[SSAValue]:
    """The values from outside an op that it, or any op inside it, uses."""
    return (x for inner in op.walk() for x in inner.operands if not op.is_ancestor(x.owner))


def _definitions(values: Iterable[SSAValue], wanted: Callable[[Operation], bool]) -> set[Operation]:
    """The backward slice of these values, through the ops for which `wanted` is true."""
    found: set[Operation] = set()
    pending = list(values)
    while pending:
        if isinstance(op := pending.pop().owner, Operation) and op not in found and wanted(op):
            found.add(op)
            pending += _captured(op)
    return found


class _Placer:
    def __init__(self, function: FuncOp) -> None:
        self.name = function.sym_name.data
        self.order = {op: number for number, op in enumerate(function.walk())}
        self.stores = [op for op in self.order if isinstance(op, GLOBAL_WRITES)]
        self.on_device: set[Operation] = set()

    def needs_block(self, op: Operation) -> bool:
        foreign = any(not (_is_arithmetic(inner) or isinstance(inner, _OF_THE_PLAN)) for inner in op.walk())
        return foreign or any(value.owner in self.on_device for value in _captured(op))

    def place(self, block: Block) -> None:
        for is_planned, group in groupby(list(block.ops), key=_is_planned):
            if is_planned:
                for op in group:
                    self.place_planned(op)
            else:
                self.place_run(list(group))

    def place_planned(self, op: Operation) -> None:
        if any(value.owner in self.on_device for value in op.operands):
            raise refuse(
                op,
                "outside a grid, the host must decide or return this, but it depends on a tile or on an "
                "array's contents; use only shapes and scalar arguments here, and store results in arrays",
            )
        if isinstance(op, _KERNELS):
            self.recompute(op)
        else:
            for region in op.regions:
                for block in region.blocks:
                    self.place(block)

    def place_run(self, ops: list[Operation]) -> None:
        """Place a run of consecutive ops that lies between two launches."""
        following = ops[-1].next_op
        assert following is not None
        for op in ops:
            if self.needs_block(op):
                self.on_device.add(op)
            else:
                for assertion in all_of(tile.AssertOp, op):
                    _assert_on_host(assertion)
        own = [op for op in ops if op in self.on_device]
        effects = [op for op in own if _has_effects(op)]
        if effects:
            builder = Builder(InsertPoint.before(following), effects[0].location)
            one = builder.constant(1)
            grid = builder.insert(tile.GridOp(self.name, [one], [one]))
            copies: dict[SSAValue, SSAValue] = {}
            grid.body.block.add_ops(op.clone(copies) for op in own)
            self.recompute(grid)

    def recompute(self, kernel: Operation) -> None:
        """Rematerialise in the kernel the values that it uses and that the host cannot compute."""
        ops = sorted(_definitions(_captured(kernel), self.on_device.__contains__), key=self.order.__getitem__)
        block = kernel.regions[0].block
        originals, copies = list(block.walk()), {}
        for op in ops:
            self.require_repeatable(op, kernel)
        Rewriter.insert_op([op.clone(copies) for op in ops], InsertPoint.at_start(block))
        for op in originals if ops else ():
            op.operands = [copies.get(value, value) for value in op.operands]

    def require_repeatable(self, op: Operation, kernel: Operation) -> None:
        later = f"the blocks at {where(kernel)} would each repeat this"
        if _has_effects(op):
            raise refuse(op, f"{later}, which writes memory; store its result in an array and load it there")
        for load in (inner for inner in op.walk() if isinstance(inner, _ACCESSES)):
            for store in self.stores:
                if self.order[store] > self.order[load] and roots(load.view) & roots(store.view):
                    raise refuse(load, f"{later} load, but {where(store)} writes that array; copy it first")


def _has_effects(op: Operation) -> bool:
    return any(map(has_effects, op.walk()))


def _is_planned(op: Operation) -> bool:
    """Whether an op has to stay in the host plan."""
    return op.has_trait(IsTerminator) or any(
        isinstance(inner, (*_KERNELS, host.AllocOp)) for inner in op.walk()
    )


def _hoist(kernel: Operation) -> None:
    movable: set[Operation] = set()
    inside = ops_of(kernel)[1:]

    def is_invariant(op: Operation) -> bool:
        return all(x.owner in movable or not kernel.is_ancestor(x.owner) for x in op.operands)

    for op in inside:
        if _is_arithmetic(op) and is_invariant(op):
            movable.add(op)
    early = [
        op
        for op in inside
        if op.attributes.pop(EARLY, None) and op.parent_op() is kernel and is_invariant(op)
    ]
    worthwhile = [
        result
        for op in movable
        for result in op.results
        if isinstance(op, _VIEW_OPS) or (op.operands and f64 in (result.type, *op.operand_types))
    ]
    chosen = _definitions([*worthwhile, *(op.operands[0] for op in early)], movable.__contains__)
    move([op for op in inside if op in chosen or op in early], Builder.before(kernel))
    for op in early:
        _assert_on_host(op)


def _assert_on_host(op: Operation) -> None:
    assert isinstance(op, tile.AssertOp)
    Builder.before(op).insert(host.AssertOp(op.condition, op.message.data))
    Rewriter.erase_op(op)


def place(function: FuncOp) -> None:
    placer = _Placer(function)
    placer.place(function.body.block)
    for op in sorted(placer.on_device, key=placer.order.__getitem__, reverse=True):
        Rewriter.erase_op(op, safe_erase=False)
    for op in list(function.walk()):
        if isinstance(op, _KERNELS):
            _hoist(op)
