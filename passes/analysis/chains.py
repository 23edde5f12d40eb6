"""The sums of a kernel: the chains of products whose running total nothing else sees.

On a target with tensor memory, a sum stays there from its first product to its last.
"""

from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from ...dialects import tensor_memory as tm
from ...dialects import tile
from ...dialects.builder import constant_of
from .flow import accumulates_in_place
from .products import tensor_products


class Sum(NamedTuple):
    links: list[tile.MatmulOp]
    loop: scf.ForOp | None
    """The loop whose variable it is, if any."""

    @property
    def _position(self) -> int:
        variable = self.links[0].accumulator
        assert isinstance(variable, BlockArgument)
        return variable.index - 1

    @property
    def start(self) -> SSAValue | None:
        return self.loop.iter_args[self._position] if self.loop else self.links[0].accumulator

    @property
    def starts_at_zero(self) -> bool:
        return self.start is None or constant_of(self.start) == 0

    @property
    def total(self) -> SSAValue:
        return self.loop.results[self._position] if self.loop else self.links[-1].result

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
        continues = earlier in chains and earlier.has_one_use() and chains[earlier][-1].parent is op.parent
        chains[op.result] = [*(chains.pop(earlier) if earlier and continues else ()), op]

    def loop_of(first: tile.MatmulOp) -> scf.ForOp | None:
        loop = first.parent_op()
        carried = isinstance(first.accumulator, BlockArgument) and accumulates_in_place(first)
        return loop if carried and isinstance(loop, scf.ForOp) else None

    return [Sum(links, loop_of(links[0])) for links in chains.values()]
