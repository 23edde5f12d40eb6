"""Let small independent kernels share one launch, as the updates of an optimizer's many tensors should."""

from collections.abc import Sequence
from itertools import islice

from ....hardware.architectures import MAX_WARPS, Architecture
from ....hardware.cost import rates_of
from ....hardware.latencies import MAX_RESIDENT_WARPS
from ...tile.block_shape import BLOCK_ELEMENTS, plain_warps
from ..algebra.nodes import known
from ..algebra.rewrite import walk
from ..plan import Launch, Variants, launches_in
from .siblings import independent_tail
from .steps import Timed
from .workload import Sample

MAX_PARAMETER_WORDS = 480  # Addresses and strides must fit the 4 kB of parameters.
MAX_EARLY_BYTES = 2**22
WORTH_SHARING = 25  # A kernel that lasts as long as this many launches gains too little.


def _warps(timed: Timed, target: Architecture) -> range:
    """The sizes of block that suit a small plain kernel. If it has few blocks, larger ones do too."""
    if not isinstance(timed.step, Launch) or timed.seconds > WORTH_SHARING * rates_of(target).launch:
        return range(0)
    kernel, tiling = timed.step.parts[0]
    largest = max(tiling.elements(x.axes) for x in (*walk(kernel.values), *kernel.accesses))
    if (
        tiling.matmuls
        or tiling.looks_back
        or largest > BLOCK_ELEMENTS
        or any(known(axis.extent) is None for axis in tiling.grid)
    ):
        return range(0)
    warps = plain_warps(largest)
    in_one_wave = MAX_RESIDENT_WARPS * target.processors // max(tiling.blocks, 1)
    return range(warps, max(min(in_one_wave, MAX_WARPS), warps) + 1)


def _words(launch: Launch) -> int:
    views = {(x.tensor, x.indices) for part in launch.parts for x in part.kernel.accesses}
    return sum(1 + len(indices) for _, indices in views)


def share_launches(steps: Sequence[Timed], target: Architecture) -> list[Launch | Variants]:
    """A launch moves up to an earlier one if some size of block suits both."""
    done: list[Launch | Variants] = []
    sizes: list[set[int]] = []
    for timed in steps:
        step, own = timed.step, set(_warps(timed, target))
        # To make a large temporary early would keep it in memory beside those that it could replace.
        made = sum(Sample().bytes(x) for x in step.outputs if x.body is not None)
        reach = islice(independent_tail(done, step), 1 if made > MAX_EARLY_BYTES else None)
        for position in (x for x in reach if sizes[x] & own):
            both = Launch(tuple(part for x in launches_in([done[position], step]) for part in x.parts))
            if _words(both) <= MAX_PARAMETER_WORDS:
                done[position], sizes[position] = both, sizes[position] & own
                break
        else:
            done.append(step)
            sizes.append(own)
    return done
