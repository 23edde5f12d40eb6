"""Fusion from end to end: a block of tensors becomes a block of kernels, in an order that they can run in."""

from itertools import groupby

from ....hardware.architectures import Architecture
from ..algebra.nodes import Tensor
from ..plan import Block, Kernel, Plan, Require, blocks_of, inputs_of
from .arithmetic import choose_dtypes, drop_roundings, sink_factors
from .concatenations import write_into_concatenations
from .layouts import choose_layouts
from .partition import Overwrites, inlined, is_view, partition
from .softmax_gradient import sum_through_results
from .unrolling import unroll_short_reductions


def fuse(plan: Plan, exact: bool, target: Architecture) -> None:
    results = {result for result in plan.results if isinstance(result, Tensor)}
    _fuse_block(plan.block, results, set(), exact, target)
    choose_layouts(plan)
    write_into_concatenations(plan)


def _fuse_block(
    block: Block, kept: set[Tensor], views: set[Tensor], exact: bool, target: Architecture
) -> None:
    """`views` are those of the blocks around this one that it may read through, with no copy."""
    if not exact:
        sum_through_results(block)
    unroll_short_reductions(block)
    overwrites, own, pinned = Overwrites(block), dict[Tensor, int](), set[Tensor]()
    for position, step in enumerate(block.steps):
        if isinstance(step, Tensor):
            own[step] = position
        for inner in blocks_of(step):
            intact = {x for x, at in own.items() if is_view(x) and not overwrites.spoil(x, at, position)}
            outer = {x for x in views if not overwrites.spoil(x, -1, position)}
            _fuse_block(inner, set(), intact | outer, exact, target)
        pinned |= inputs_of(step) & own.keys() if blocks_of(step) else set()
    kernels = partition(block, pinned, kept, target)
    steps = [kernels.get(position, step) for position, step in enumerate(block.steps)]
    block.steps = []
    for _, run in groupby(
        (x for x in steps if not isinstance(x, Tensor)), lambda x: isinstance(x, Kernel | Require)
    ):
        # Requirements go first, so that a call is refused before it launches anything.
        for step in sorted(run, key=lambda step: isinstance(step, Kernel)):
            block.steps.append(
                _simplified(_through(step, views), exact) if isinstance(step, Kernel) else step
            )


def _through(kernel: Kernel, views: set[Tensor]) -> Kernel:
    while read := kernel.inputs & views:
        kernel = inlined(kernel, max(read, key=lambda tensor: tensor.number))
    return kernel


def _simplified(kernel: Kernel, exact: bool) -> Kernel:
    kernel = choose_dtypes(kernel if exact else sink_factors(kernel), exact)
    return kernel if exact else drop_roundings(kernel)
