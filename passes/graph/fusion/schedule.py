"""Fusion from end to end: a block of tensors becomes a block of kernels, in an order that they can run in."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from ..algebra.build import read
from ..algebra.nodes import Read, Tensor
from ..algebra.rewrite import reads_of
from ..plan import Allocate, Block, Kernel, Plan, Require, Store, blocks_of
from .arithmetic import choose_formats, drop_roundings, sink_factors
from .axes import merge_axes
from .partition import inlined, is_view, partition
from .siblings import join_siblings
from .staging import Stage, spread_reductions, stage_operands


def fuse(plan: Plan, exact: bool) -> None:
    _fuse_block(plan.block, plan.numbers, exact)


def _fuse_block(block: Block, numbers: Iterator[int], exact: bool) -> set[Tensor]:
    """Gives the tensors that the block reads."""
    wanted: set[Tensor] = set()
    for step in block.steps:
        for inner in blocks_of(step):
            wanted |= _fuse_block(inner, numbers, exact)
    own = {step for step in block.steps if isinstance(step, Tensor)}
    kernels = partition(block, wanted & own)
    steps = [kernels.get(position, step) for position, step in enumerate(block.steps)]
    allocated = {step.tensor for step in steps if isinstance(step, Allocate)}
    block.steps = []
    runs = groupby((x for x in steps if not isinstance(x, Tensor)), lambda x: isinstance(x, Kernel | Require))
    for _, run in runs:
        run, stage = list(run), Stage(numbers)
        # Requirements go first, so that a call is refused before it launches anything.
        block.steps += [step for step in run if not isinstance(step, Kernel)]
        found = [_with_outer_views(step, own) for step in run if isinstance(step, Kernel)]
        refined = [part for kernel in found for part in _refined(kernel, stage, exact)]
        block.steps += join_siblings(_without_hazards(refined, allocated, stage))
    return wanted.union(*(step.inputs for step in block.steps if isinstance(step, Kernel)))


def _with_outer_views(kernel: Kernel, own: set[Tensor]) -> Kernel:
    """A loop's body reads through the views made before the loop, rather than have them copied."""
    while views := [tensor for tensor in kernel.inputs - own if is_view(tensor)]:
        kernel = inlined(kernel, max(views, key=lambda tensor: tensor.number))
    return kernel


def _refined(kernel: Kernel, stage: Stage, exact: bool) -> list[Kernel]:
    """The kernel in its final form, after any that it has passed work to."""
    kernel = choose_formats(kernel if exact else sink_factors(kernel), exact)
    kernel = kernel if exact else drop_roundings(kernel)
    kernel = merge_axes(spread_reductions(stage_operands(kernel, stage), stage))
    earlier, stage.new = stage.new, []
    return [*earlier, kernel]


def _without_hazards(kernels: Sequence[Kernel], allocated: set[Tensor], stage: Stage) -> list[Kernel]:
    """Write in place only what no other point or later kernel still reads; else copy it there at the end."""
    safe: list[Kernel] = []
    copies: list[Kernel] = []
    for position, kernel in enumerate(kernels):
        (place, value), *others = kernel.stores
        target = place.tensor
        if kernel.writes_in_place and target not in allocated:
            reads = reads_of(target, kernel.values)
            elsewhere = any(x is not place for x in reads)
            if elsewhere or any(target in later.inputs for later in kernels[position + 1 :]):
                temporary = stage.memory(value, kernel.axes, kernel.op)
                spare = read(temporary, kernel.axes)
                assert isinstance(spare, Read)
                copies.append(replace(kernel, stores=(Store(place, spare),)))
                kernel = replace(kernel, stores=(Store(spare, value), *others))
        safe.append(kernel)
    return safe + copies
