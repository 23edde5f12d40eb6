"""Write out the reductions of a few terms, as over a point's coordinates or a pixel's colours.

Their results are then elementwise work, which any reader can take in, and threads exchange nothing.
"""

from functools import partial, reduce

from ..algebra.build import apply
from ..algebra.integers import estimate
from ..algebra.matmuls import as_matmul
from ..algebra.nodes import Node, Read, Reduce, Tensor, index, known
from ..algebra.rewrite import find, has_loop, substitute, transform
from ..plan import Block

MAX_TERMS = 4
_FEW_RESULTS = 2**14  # These take about as long as a launch, however they are computed.


def _unrolled(node: Node) -> Node:
    if not isinstance(node, Reduce) or len(node.bound) != 1 or has_loop(node.body) or as_matmul(node):
        return node
    (axis,), indices = node.bound, (at for access in find(Read, [node.body]) for at in access.indices)
    slides = any(axis in at.axes and at is not axis for at in indices)  # Patches suit a window better.
    if slides or not 0 < (count := known(axis.extent) or 0) <= MAX_TERMS:
        return node
    terms = (substitute([node.body], {axis: index(number)})[0] for number in range(count))
    return reduce(partial(apply, node.combiner), terms)


def unroll_short_reductions(block: Block) -> None:
    for step in block.steps:
        if isinstance(step, Tensor) and step.body and estimate(step.size) > _FEW_RESULTS:
            (step.body,) = transform([step.body], _unrolled, has_loop)
