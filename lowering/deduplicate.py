"""Lower duplicate kernels only once. The layers of a model often differ only in the arrays that they use.

Two grids are duplicates if they are the same op for op. The ops of the host plan that compute their inputs
must be the same too, because the alignment analysis reads those. For each set of duplicates, one
representative copy of all these ops goes through the passes in a function of its own, and a call takes the
place of each duplicate. Afterwards each call is replaced by the lowered representative, applied to that
duplicate's own values.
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
from ..dialects.internals import clone, operands_of
from ..dialects.location import where
from ..passes.analysis.flow import definer, ops_of
from ..passes.analysis.memory import roots, written_roots
from ..passes.analysis.structure import structure_of
from ..passes.asynchronous.pool_constants import PoolConstants
from ..passes.rewriting import all_of, backward_slice, body_of
from .kernel.failures import CHECKED


class KernelSlice(NamedTuple):
    grid: tile.GridOp
    setup: list[Operation]
    """The ops of the host plan that the grid depends on, in order."""
    inputs: list[SSAValue]
    """The values that those ops and the grid take from elsewhere: arguments and results of control flow."""

    @classmethod
    def of(cls, grid: tile.GridOp) -> "KernelSlice":
        inside = set(ops := ops_of(grid))
        captured = [x for op in ops for x in operands_of(op) if definer(x) not in inside]
        setup = backward_slice(captured, lambda op: not op.regions)
        made = {result for op in setup for result in op.results}
        used = (*(x for op in setup for x in op.operands), *captured)
        return cls(grid, setup, list(dict.fromkeys(x for x in used if x not in made)))

    @property
    def values(self) -> list[SSAValue]:
        return [*self.inputs, *(result for op in self.setup for result in op.results)]

    def can_move(self) -> bool:
        """Whether the passes would know just as much if the inputs were the arguments of a function."""
        if any(isinstance(definer(x), scf.ForOp) and isinstance(x.owner, Block) for x in self.inputs):
            return False
        chosen = [x for x in self.inputs if isinstance(x.type, tile.ViewType) and roots(x) != {x}]
        return not chosen or written_roots(self.grid).isdisjoint(root for x in chosen for root in roots(x))

    def key(self) -> tuple[Hashable, ...]:
        """A key that is equal for kernels that differ only in their inputs and their source locations."""
        return structure_of((*self.setup, *ops_of(self.grid)), self.inputs, opaque=(host.ConstantOp,))

    def reported_places(self) -> tuple[str, ...]:
        """The source locations that the kernel's error messages may quote."""
        return tuple(where(op) for op in ops_of(self.grid) if isinstance(op, CHECKED))

    def function(self, name: str) -> func.FuncOp:
        """Copy the set-up and the grid into a function of the inputs."""
        block = Block(arg_types=[value.type for value in self.inputs])
        copies: dict[SSAValue, SSAValue] = dict(zip(self.inputs, block.args))
        block.add_ops([*(clone(op, copies) for op in (*self.setup, self.grid)), func.ReturnOp()])
        return func.FuncOp(name, (block.arg_types, ()), Region(block), "private")


def placeholders(function: func.FuncOp) -> list[SSAValue]:
    """The values in a new `KernelSlice.function` that stand for the slice's `values`."""
    setup = body_of(function.body.block)[:-1]
    return [*function.args, *(result for op in setup for result in op.results)]


class _Representative:
    def __init__(self, module: ModuleOp, name: str, duplicates: Sequence[KernelSlice]) -> None:
        first = duplicates[0]
        self.function = first.function(name)
        self.placeholders = placeholders(self.function)
        Rewriter.insert_op(self.function, InsertPoint.at_end(module.body.block))
        locations = [op.location for op in first.grid.walk()]
        self.calls: dict[func.CallOp, dict[LocationAttr, LocationAttr]] = {}
        """For each call, a map from the representative's source locations to those of that duplicate."""
        for duplicate in duplicates:
            pairs = zip(locations, (op.location for op in duplicate.grid.walk()))
            self.calls[call := func.CallOp(name, duplicate.values, ())] = dict(reversed(list(pairs)))
            Rewriter.replace_op(duplicate.grid, call)

    def copy_out(self) -> None:
        existing = {value.owner for value in self.placeholders}
        lowered = [op for op in body_of(self.function.body.block) if op not in existing]
        for call, locations in self.calls.items():
            values, builder = dict(zip(self.placeholders, call.operands)), Builder.before(call)
            for op in lowered:
                for copy in builder.insert(op.clone(values)).walk():
                    copy.location = locations.get(copy.location, copy.location)
            Rewriter.erase_op(call)
        Rewriter.erase_op(self.function)


@contextmanager
def deduplicated_kernels(module: ModuleOp, ctx: Context) -> Iterator[None]:
    """Inside this context, passes see only one grid for each set of duplicates."""
    sets: dict[Hashable, list[KernelSlice]] = {}
    grids = all_of(tile.GridOp, module)
    for kernel in map(KernelSlice.of, grids if len(grids) > 1 else ()):
        if kernel.can_move():
            sets.setdefault((kernel.key(), kernel.reported_places()), []).append(kernel)
    repeated = [duplicates for duplicates in sets.values() if len(duplicates) > 1]
    representatives = [
        _Representative(module, f"duplicate.{number}", duplicates)
        for number, duplicates in enumerate(repeated)
    ]
    yield
    for representative in representatives:
        representative.copy_out()
    if representatives:
        PoolConstants().apply(ctx, module)
