"""Scheduling from end to end: a plan of kernels becomes a plan of launches."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

from ....dialects.location import refuse
from ....hardware.architectures import Architecture
from ...options import Options
from ..algebra.nodes import Node, Tensor
from ..plan import Kernel, Launch, Plan, Variants, blocks_in, inputs_of, launches_in
from .chains import with_scalars_recomputed
from .columns import join_column_sums
from .decisions import decided
from .grouping import share_launches
from .joining import join_neighbours
from .padding import with_operands_padded
from .peaks import (
    spare_bytes,
    with_small_results_first,
    with_the_last_step_in_place,
    with_the_peak_divided,
    within,
)
from .search import Search
from .siblings import join_siblings
from .stages import as_stage
from .staging import Temporaries, with_column_values_first, with_results_unscattered
from .steps import Timed
from .variants import for_any_size


def schedule(plan: Plan, target: Architecture, options: Options) -> None:
    for block in blocks_in(plan.block):
        runs = [list(run) for _, run in groupby(block.steps, lambda step: isinstance(step, Kernel))]
        block.steps = []
        for run in runs:
            needed = {*plan.results}.union(
                *(inputs_of(x) for other in runs if other is not run for x in other)
            )
            kernels = with_operands_padded([x for x in run if isinstance(x, Kernel)], needed)
            block.steps += (
                _launches(kernels, needed, target, options, Temporaries(plan.numbers)) if kernels else run
            )
    parts = [
        x for block in blocks_in(plan.block) for launch in launches_in(block.steps) for x in launch.parts
    ]
    if (
        (options.split or 1) > 1
        and parts
        and not any(x.kernel.splits or "split" in x.tiling.overrides for x in parts)
    ):
        raise refuse(
            parts[0].kernel.op,
            f"split is {options.split}, but the program has no reduction or scan that blocks could "
            "share; leave it out",
        )


def _launches(
    kernels: Sequence[Kernel],
    needed: set[Tensor | Node],
    target: Architecture,
    options: Options,
    temporaries: Temporaries,
) -> list[Launch | Variants]:
    searcher = partial(Search, target, options, temporaries)
    search = searcher()
    steps: list[Timed] = []
    stored: dict[Tensor, frozenset[Tensor]] = {}
    """The temporaries that a later kernel can use again, each with all that it was computed from."""
    kernels = [x for kernel in kernels for x in with_results_unscattered(kernel, temporaries)]
    if options.merge:  # Joining saves no launch there, and would make each part wait for the other's inputs.
        joined = join_siblings(with_scalars_recomputed(kernels, needed), search)
    else:
        kernels = join_siblings(join_neighbours(kernels, search, needed, equals_only=True), search)
        joined = join_neighbours(join_column_sums(kernels, search), search, needed)
    joined = with_small_results_first(joined, search.sample)
    kernels = with_the_peak_divided(with_column_values_first(joined, temporaries), needed, search)
    for kernel, spare in zip(kernels, spare_bytes(kernels, needed, search.sample)):
        earlier, best = set(stored), for_any_size(kernel, search, searcher)
        for timed in decided(kernel, within(spare, kernel, best, search), search).steps:
            if not timed.step.outputs <= earlier:
                steps.append(timed)
            stored |= dict.fromkeys(timed.step.outputs - kernel.outputs, kernel.inputs)
        if kernel.writes_in_place:
            stored = {x: sources for x, sources in stored.items() if sources.isdisjoint(kernel.outputs)}
    if options.merge:
        return [as_stage(timed.step, target, options) for timed in steps]
    return share_launches(with_the_last_step_in_place(steps, needed), target)
