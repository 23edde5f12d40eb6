"""Decide whether to merge a chain of kernels into one, and shorten the chain if so.

Each link of that chain costs a signal and a wait. Independent stages cost neither, and run side by side.
"""

from collections.abc import Sequence, Set
from dataclasses import replace as with_fields

from ....hardware import chain_cost
from ....hardware.architectures import Architecture
from ....hardware.cards import CARDS
from ....hardware.cost import LINE_BYTES, Rates
from ...tile.ordered import MOST_MAPS
from ..algebra.matmuls import matmuls_in
from ..algebra.nodes import ONE, TRUE, Node, Tensor, Times, known
from ..algebra.rewrite import has_loop, reads_of, replace
from ..fusion.arithmetic import is_half
from ..fusion.rules import holds, matmul_nest_of
from ..plan import Kernel, Plan
from .floor import floor_of
from .stages import draining_seconds
from .workload import Sample, traffic

SHORTEST_CHAIN = 8  # A shorter one cannot make up for a merged kernel's start.
DOUBT = 1.02  # Merging has to win by this factor, since the model errs and compiling takes longer.
LEAST_STREAMED = 2**16  # The bytes below which it makes no difference how a kernel loads them.
FEW_RESULTS = 2**13  # Attention with so few cannot fill the GPU unless its keys are split.
RECOMPUTED_BYTES = 2**15  # A block loads and sums so much in less time than a signal takes.


def _has_plain_mmas(kernel: Kernel) -> bool:
    """A convolution, or a matmul of wider operands, does not count, since it may take further kernels."""
    sums = [matmul.node for matmul in matmuls_in(kernel.values)]
    sides = [x.body.sides if isinstance(x.body, Times) and len(x.bound) == 1 else () for x in sums]
    return bool(sides) and all(own and all(is_half(x.dtype) for x in own) for own in sides)


def _draining(kernel: Kernel, sample: Sample, target: Architecture, seconds: float) -> float | None:
    """TMA is slow on rows that straddle cache lines, which costs all that loading them early would gain."""
    if matmuls_in(kernel.values) or not any(map(has_loop, kernel.values)):
        return None
    work = sample.workload(kernel)[1]
    if (draining := draining_seconds(work, target)) is None:
        return None
    matrix = max(work.accesses, key=lambda x: x.footprint)
    return (
        max(draining, seconds) if any(x * matrix.size % LINE_BYTES for x in matrix.strides[1:]) else draining
    )


def links_of(kernels: Sequence[Kernel], target: Architecture, rates: Rates) -> list[chain_cost.Link]:
    sample, links, level = Sample(), list[chain_cost.Link](), set[Tensor]()
    for kernel in kernels:
        waits = int(not links or not level.isdisjoint(kernel.inputs))
        level = {*kernel.outputs, *(() if waits else level)}
        nest = matmul_nest_of(kernel) if len(matmuls_in(kernel.values)) > 1 else None
        # Attention in pieces comes after a kernel for its queries, and before one that adds the pieces up.
        waits += 2 * bool(nest and nest.inner and sample.points(kernel.axes) <= FEW_RESULTS)
        moved, arithmetic = traffic(kernel, sample), floor_of([kernel], 0, sample, target, tf32=False)
        seconds = max(moved / rates.memory, arithmetic - rates.launch - rates.latency)
        draining = _draining(kernel, sample, target, seconds) if moved >= LEAST_STREAMED else None
        links.append(chain_cost.Link(seconds, _has_plain_mmas(kernel), waits, draining))
    return links


def pays_to_merge(plan: Plan, target: Architecture) -> bool:
    """It must on each measured card of the target. Only a plain list of kernels of static shapes counts."""
    kernels = [step for step in plan.block.steps if isinstance(step, Kernel)]
    cards = [card.rates for card in CARDS.values() if card.arch == target.name]
    if len(kernels) < max(len(plan.block.steps), SHORTEST_CHAIN) or not cards:
        return False
    if any(known(x.size) is None for kernel in kernels for x in kernel.inputs | kernel.outputs):
        return False
    chain: list[chain_cost.Link] = []
    for rates in cards:
        chain = links_of(kernels, target, rates)
        if chain_cost.merged_seconds(chain, rates) * DOUBT >= chain_cost.separate_seconds(chain, rates):
            return False
    # A matrix whose tensor map finds no room among the parameters would be loaded slowly.
    by_tma = (kernel for kernel, link in zip(kernels, chain) if link.tensor_cores or link.draining)
    arguments = {x for kernel in by_tma for x in kernel.inputs if x.body is None}
    return sum(Sample().bytes(x) >= LEAST_STREAMED for x in arguments) <= MOST_MAPS


def _computing(reader: Kernel, scalar: Kernel) -> Kernel | None:
    """The reader, with the scalar computed where it is read."""
    ((place, value, _),) = scalar.stores
    reads = reads_of(place.tensor, reader.values)
    if matmuls_in(reader.values) or any(x.guard is not TRUE or x.dtype != value.dtype for x in reads):
        return None
    kernel = reader.with_values(replace(reader.values, dict.fromkeys(reads, value)))
    is_shared = (
        scalar.inputs <= reader.inputs
    )  # It waits for nothing new, and keeps nothing alive for longer.
    return with_fields(kernel, fused=scalar.fused + reader.fused) if is_shared and holds(kernel) else None


def with_scalars_recomputed(kernels: Sequence[Kernel], needed: Set[Tensor | Node]) -> list[Kernel]:
    """A scalar that sums a short vector, such as the scale of a norm, is computed by each of its readers."""
    done = list(kernels)
    for position in reversed(range(len(done))):
        scalar, tensor = done[position], done[position].stores[0].place.tensor
        if scalar.axes or len(scalar.stores) > 1 or tensor.size is not ONE or tensor.body is None:
            continue
        if tensor in needed or traffic(scalar, Sample()) > RECOMPUTED_BYTES:
            continue
        later = range(position + 1, len(done))
        readers = {n: _computing(done[n], scalar) for n in later if tensor in done[n].inputs}
        between = done[position : max(readers, default=0) + 1]
        if readers and all(readers.values()) and all(x.outputs.isdisjoint(scalar.inputs) for x in between):
            done = [readers.get(n) or x for n, x in enumerate(done) if n != position]
    return done
