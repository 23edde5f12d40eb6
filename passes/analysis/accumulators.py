"""Find a kernel's accumulators: the chains of matmuls whose running total no other op reads.

On a target with tensor memory, an accumulator stays there from its first matmul to its last.
"""

from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from ...dialects import tensor_memory as tm
from ...dialects import tile
from ...dialects.builder import constant_of
from .effects import is_pure
from .flow import controls, definer, dependencies, is_inside
from .matmuls import tensor_core_matmuls


class Accumulator(NamedTuple):
    matmuls: list[tile.MatmulOp]
    loops: list[scf.ForOp]
    """The loops that carry it, innermost first. The bounds of each are invariant in the whole nest."""
    total: SSAValue

    @property
    def loop(self) -> scf.ForOp | None:
        return self.loops[-1] if self.loops else None

    @property
    def start(self) -> SSAValue | None:
        """The initial value. It is not cached, because a pass may replace the accumulator that gives it."""
        if self.loop is None:
            return self.matmuls[0].accumulator
        return next(start for start, end in zip(self.loop.iter_args, self.loop.results) if end is self.total)

    @property
    def starts_at_zero(self) -> bool:
        return self.start is None or constant_of(self.start) == 0

    @property
    def type(self) -> tm.TensorType:
        return tensor_type(self.total)


def tensor_type(value: SSAValue) -> tm.TensorType:
    """The type of the tensor memory buffer that can hold a register tile."""
    return tm.TensorType(tile.shape_of(value.type), tile.element_of(value.type))


def accumulators_of(kernel: Operation) -> list[Accumulator]:
    chains: dict[SSAValue, list[tile.MatmulOp]] = {}  # Each chain is keyed by its latest result.
    for op in tensor_core_matmuls(kernel):
        earlier = op.accumulator
        continues = (
            earlier
            and earlier in chains
            and earlier.has_one_use()
            and chains[earlier][-1].parent is op.parent
        )
        chains[op.result] = [*(chains.pop(earlier) if earlier and continues else ()), op]
    return [
        _extend_through_loops(Accumulator(matmuls, [], matmuls[-1].result)) for matmuls in chains.values()
    ]


def _extend_through_loops(accumulator: Accumulator) -> Accumulator:
    """Extend an accumulator outward through each loop that only passes it on to the next iteration."""
    start, use = accumulator.start, accumulator.total.get_unique_use()
    loop = (accumulator.loop or accumulator.matmuls[0]).parent_op()
    if not (isinstance(loop, scf.ForOp) and isinstance(start, BlockArgument) and start.has_one_use() and use):
        return accumulator
    body = loop.body.block
    if start.owner is not body or use.operation is not body.last_op or use.index != start.index - 1:
        return accumulator
    bounds = dependencies(
        [x for inner in accumulator.loops for x in controls(inner)], lambda x: not is_inside(x, loop)
    )
    if any(is_inside(x, loop) and not is_pure(definer(x)) for x in bounds):
        return accumulator
    return _extend_through_loops(
        Accumulator(accumulator.matmuls, [*accumulator.loops, loop], loop.results[use.index])
    )
