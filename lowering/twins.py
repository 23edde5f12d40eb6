"""Lowering equal kernels once: the layers of a model differ only in the arrays that they are given.

Two grids are twins if they are the same op for op, and so are the plan's ops that make what they use, since
the passes read facts off those. For each set of twins one copy of all that, the *model*, goes through the
passes in a function of its own, and a call holds each twin's place. Then each call gives way to what the
model has become, over the twin's own values.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects import func, scf
from xdsl.dialects.builtin import LocationAttr, ModuleOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from ..dialects import host, tile
from ..dialects.builder import Builder
from ..passes.analysis.flow import definer
from ..passes.analysis.memory import roots, written_roots
from ..passes.asynchronous.pool_constants import PoolConstants
from ..passes.rewriting import all_of, body_of, cone

_REPORTING = (tile.AssertOp, tile.IndexedOp)  # Their kernels hold messages that say where they stand.


class _Kernel(NamedTuple):
    grid: tile.GridOp
    making: list[Operation]
    """The plan's ops that it depends on, in order."""
    given: list[SSAValue]
    """What those and the grid take from elsewhere: arguments, and the results of control flow."""

    @classmethod
    def of(cls, grid: tile.GridOp) -> "_Kernel":
        inside = set(grid.walk())
        captured = [x for op in grid.walk() for x in op.operands if definer(x) not in inside]
        making = cone(captured, lambda op: not op.regions)
        made = {result for op in making for result in op.results}
        used = (*(x for op in making for x in op.operands), *captured)
        return cls(grid, making, list(dict.fromkeys(x for x in used if x not in made)))

    @property
    def values(self) -> list[SSAValue]:
        return [*self.given, *(result for op in self.making for result in op.results)]

    def can_move(self) -> bool:
        """Whether the passes would know no less if the given values were a function's arguments."""
        if any(isinstance(definer(x), scf.ForOp) and isinstance(x.owner, Block) for x in self.given):
            return False
        chosen = [x for x in self.given if isinstance(x.type, tile.ViewType) and roots(x) != {x}]
        return not chosen or written_roots(self.grid).isdisjoint(root for x in chosen for root in roots(x))

    def key(self) -> Hashable:
        numbers = {value: number for number, value in enumerate(self.given)}
        parts: list[Hashable] = [value.type for value in self.given]
        for op in (*self.making, *self.grid.walk()):
            blocks = [block for region in op.regions for block in region.blocks]
            defined = [*op.results, *(argument for block in blocks for argument in block.args)]
            parts += [
                (op.name, *(numbers[operand] for operand in op.operands)),
                () if isinstance(op, host.ConstantOp) else (*op.properties.items(), *op.attributes.items()),
                (*(value.type for value in defined), *((len(x.args), len(x.ops)) for x in blocks)),
                op.location if isinstance(op, _REPORTING) else None,
            ]
            numbers.update({value: len(numbers) + offset for offset, value in enumerate(defined)})
        return tuple(parts)


class _Model:
    def __init__(self, module: ModuleOp, name: str, twins: Sequence[_Kernel]) -> None:
        first = twins[0]
        block = Block(arg_types=[value.type for value in first.given])
        copies: dict[SSAValue, SSAValue] = dict(zip(first.given, block.args))
        block.add_ops([*(op.clone(copies) for op in (*first.making, first.grid)), func.ReturnOp()])
        self.stand_ins = [copies[value] for value in first.values]
        self.function = func.FuncOp(name, (block.arg_types, ()), Region(block), "private")
        Rewriter.insert_op(self.function, InsertPoint.at_end(module.body.block))
        places = [op.location for op in first.grid.walk()]
        self.calls: dict[func.CallOp, dict[LocationAttr, LocationAttr]] = {}
        """Each with its twin's place in the source for each of the model's."""
        for twin in twins:
            pairs = zip(places, (op.location for op in twin.grid.walk()))
            self.calls[call := func.CallOp(name, twin.values, ())] = dict(reversed(list(pairs)))
            Rewriter.replace_op(twin.grid, call)

    def copy_out(self) -> None:
        standing = {value.owner for value in self.stand_ins}
        lowered = [op for op in body_of(self.function.body.block) if op not in standing]
        for call, places in self.calls.items():
            values, builder = dict(zip(self.stand_ins, call.operands)), Builder.before(call)
            for op in lowered:
                for copy in builder.insert(op.clone(values)).walk():
                    copy.location = places.get(copy.location, copy.location)
            Rewriter.erase_op(call)
        Rewriter.erase_op(self.function)


@contextmanager
def lowered_once(module: ModuleOp, ctx: Context) -> Iterator[None]:
    """The passes that run inside this see one grid for each set of twins."""
    sets: dict[Hashable, list[_Kernel]] = {}
    grids = all_of(tile.GridOp, module)
    for kernel in map(_Kernel.of, grids if len(grids) > 1 else ()):
        if kernel.can_move():
            sets.setdefault(kernel.key(), []).append(kernel)
    repeated = [twins for twins in sets.values() if len(twins) > 1]
    models = [_Model(module, f"twin.{number}", twins) for number, twins in enumerate(repeated)]
    yield
    for model in models:
        model.copy_out()
    if models:
        PoolConstants().apply(ctx, module)
