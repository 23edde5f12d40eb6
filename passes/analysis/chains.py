"""The sums of a kernel: the chains of products whose running total nothing else sees.

On a target with tensor memory, a sum stays there from its first product to its last.
"""

from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from ...dialects import tensor_memory as tm
from ...dialects import tile
from ...dialects.builder import constant_of
from ..rewriting import is_pure
from .flow import controls, definer, dependencies, is_inside
from .products import tensor_products


class Sum(NamedTuple):
    links: list[tile.MatmulOp]
    loops: list[scf.ForOp]
    """The nest of loops that carry it, innermost first. The bounds of each are fixed throughout the nest."""
    total: SSAValue

    @property
    def loop(self) -> scf.ForOp | None:
        return self.loops[-1] if self.loops else None

    @property
    def start(self) -> SSAValue | None:
        """Looked up afresh, since it may be the total of another sum, which a pass has replaced."""
        if self.loop is None:
            return self.links[0].accumulator
        return next(start for start, end in zip(self.loop.iter_args, self.loop.results) if end is self.total)

    @property
    def starts_at_zero(self) -> bool:
        return self.start is None or constant_of(self.start) == 0

    @property
    def type(self) -> tm.TensorType:
        return tensor_type(self.total)


def tensor_type(value: SSAValue) -> tm.TensorType:
    """What holds a register tile in tensor memory."""
    return tm.TensorType(tile.shape_of(value.type), tile.element_of(value.type))


def sums_of(kernel: Operation) -> list[Sum]:
    chains: dict[SSAValue, list[tile.MatmulOp]] = {}  # By their latest results.
    for op in tensor_products(kernel):
        earlier = op.accumulator
        continues = (
            earlier
            and earlier in chains
            and earlier.has_one_use()
            and chains[earlier][-1].parent is op.parent
        )
        chains[op.result] = [*(chains.pop(earlier) if earlier and continues else ()), op]
    return [_carried(Sum(links, [], links[-1].result)) for links in chains.values()]


def _carried(total: Sum) -> Sum:
    """The same sum, through each further loop that only hands it from one step to the next."""
    start, use, loop = total.start, total.total.get_unique_use(), (total.loop or total.links[0]).parent_op()
    if not (isinstance(loop, scf.ForOp) and isinstance(start, BlockArgument) and start.has_one_use() and use):
        return total
    body = loop.body.block
    if start.owner is not body or use.operation is not body.last_op or use.index != start.index - 1:
        return total
    bounds = dependencies(
        [x for inner in total.loops for x in controls(inner)], lambda x: not is_inside(x, loop)
    )
    if any(is_inside(x, loop) and not is_pure(definer(x)) for x in bounds):
        return total
    return _carried(Sum(total.links, [*total.loops, loop], loop.results[use.index]))
