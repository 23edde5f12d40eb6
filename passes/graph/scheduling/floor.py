"""The floor: the least time that some work could take, however it is scheduled.

That is one launch, and then the longest of three times that can overlap: its bytes over the memory's
bandwidth, its matmuls over the tensor cores' rate, and its other arithmetic over the peak rate for floats.
A whole graph's bytes are those of its arguments and results, and only the elements that it touches count.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

from ....hardware import cost
from ....hardware.architectures import Architecture
from ....hardware.latencies import CLOCK, FLOAT_LANES
from ....hardware.mma_dtypes import MMA_DTYPES, multiplies
from ..algebra.build import constant, unwidened
from ..algebra.matmuls import as_matmul, factors, narrowest, rounds
from ..algebra.nodes import (
    F32,
    Apply,
    Axis,
    Node,
    Read,
    Reduce,
    Scan,
    Symbol,
    Tensor,
    Times,
    axes_among,
    known,
)
from ..algebra.rewrite import find, nodes_of, replace
from ..plan import Block, Branch, Kernel, Launch, Loop, Plan, Variants, While
from .emulation import PRODUCTS, products_in
from .workload import Sample

_NOT_ARITHMETIC = ("select", "convert", "bitcast")

Count = Callable[[frozenset[Axis]], float]
"""How many values must be computed of a formula that varies along some axes."""


@dataclass
class Work:
    bytes: float = 0
    tensor: float = 0
    """Operations on the tensor cores, counted as the 16-bit ones that would take as long."""
    flops: float = 0
    """Operations on floats elsewhere."""

    def limits(self, rates: cost.Rates, target: Architecture) -> dict[str, float]:
        """The seconds that each resource would take alone."""
        return {
            "memory": self.bytes / rates.memory,
            "tensor cores": self.tensor / (rates.operations * target.processors),
            "instructions": self.flops / (2 * FLOAT_LANES * CLOCK * target.processors),
        }

    def floor(self, rates: cost.Rates, target: Architecture) -> float:
        return rates.launch + max(self.limits(rates, target).values())

    def add_arithmetic(self, values: Sequence[Node], count: Count, target: Architecture, tf32: bool) -> None:
        terms: set[Node] = set()
        for node in find(Reduce, values):
            operations = count(node.axes.union(node.bound))
            is_matmul = isinstance(node.body, Times) or as_matmul(node)
            if is_matmul and (width := _operand_bytes(node, target, tf32)):
                self.tensor += operations * width
            elif is_matmul or node.dtype.is_float:
                self.flops += operations * (2 if is_matmul else 1)
            terms.update([node.body, unwidened(node.body)] if is_matmul else [])
        for node in nodes_of(values):
            computes = isinstance(node, Apply) and node.function not in _NOT_ARITHMETIC
            if (computes or isinstance(node, Scan)) and node.dtype.is_float and node not in terms:
                self.flops += count(node.axes)


def _operand_bytes(matmul: Reduce, target: Architecture, tf32: bool) -> int | None:
    """The narrowest elements in which the tensor cores could take a matmul's operands, if they can.

    An f32 counts as a 16-bit element for each product that `emulation` makes of it.
    """
    products = products_in(matmul.body) if isinstance(matmul.body, Times) else PRODUCTS
    emulated = 2 * products if matmul.dtype == F32 else None
    if isinstance(matmul.body, Times):
        operand, tf32 = matmul.body.sides[0].dtype, tf32 or rounds(matmul.body)
        return operand.bytes if multiplies(target, operand, matmul.dtype, tf32) else emulated
    sides = [narrowest(x) for x in factors(matmul.body) if not x.axes.isdisjoint(matmul.bound)]
    widths = [x.bytes for x in sides if x.name in MMA_DTYPES and (x.bytes < 4 or tf32)]
    if not widths:
        return emulated
    return 1 if all(x.bytes == 1 for x in sides) else max(min(widths), 2)


def _points(kernel: Kernel, sample: Sample, axes: frozenset[Axis]) -> int:
    """An axis that is split has its whole extent, so its pieces add no points."""
    return sample.points(axes - {split.piece for split in kernel.splits if split.axis in axes})


def floor_of(
    kernels: Iterable[Kernel], moved: int, sample: Sample, target: Architecture, tf32: bool
) -> float:
    """Of some kernels' work, if `moved` bytes must cross the memory bus and the first must be waited for."""
    work, rates = Work(moved), cost.rates_of(target)
    for kernel in kernels:
        work.add_arithmetic(kernel.values, partial(_points, kernel, sample), target, tf32)
    return work.floor(rates, target) + rates.latency


class _Demand:
    """A walk from a plan's results back to its arguments, which counts the elements wanted of each tensor."""

    def __init__(self, values: dict[Symbol, int], target: Architecture, tf32: bool) -> None:
        self.constants: dict[Node, Node] = {x: constant(value, x.dtype) for x, value in values.items()}
        self.sample, self.target, self.tf32 = Sample(values), target, tf32
        self.work, self.read, self.written = Work(), Counter[Tensor](), Counter[Tensor]()

    def block(self, block: Block, runs: int) -> None:
        """What runs only if the data say so is left out."""
        for step in reversed(block.steps):
            match step:
                case Tensor(body=Node() as body):
                    wanted = min(self.read[step], runs * self.sample(step.size))
                    self._compute([body], partial(self._count, axes_among(step.indices), wanted, runs))
                case Kernel():
                    count = partial(self._count, step.axes, runs * self.sample.points(step.axes), runs)
                    self._compute(step.values, count)
                    for store in step.stores:
                        self.written[store.place.tensor] += count(store.place.axes)
                case Launch():
                    self.block(Block([part.kernel for part in step.parts]), runs)
                case Variants():
                    self.block(Block(list(step.cases[-1][1])), runs)
                case Loop():
                    start, stop, stride = map(self._value, step.limits)
                    if None not in (start, stop) and stride:
                        self.block(step.body, runs * len(range(start, stop, stride)))
                case Branch() if (taken := self._value(step.condition)) is not None:
                    self.block(step.sides[not taken], runs)
                case While() if self._value(step.firsts[0]):
                    self.block(step.body, runs)

    def _value(self, node: Node) -> Any:
        return known(replace([node], self.constants)[0])

    def _count(self, own: Sequence[Axis], wanted: int, runs: int, axes: frozenset[Axis]) -> int:
        """For `wanted` points of the axes `own`, out of so many runs through all of them."""
        return min(runs * self.sample.points(axes), wanted * self.sample.points(axes.difference(own)))

    def _compute(self, values: Sequence[Node], count: Callable[[frozenset[Axis]], int]) -> None:
        self.work.add_arithmetic(values, count, self.target, self.tf32)
        for access in find(Read, values):
            self.read[access.tensor] += count(access.axes)


def work_of(plan: Plan, arguments: Sequence[Any], target: Architecture, tf32: bool) -> Work:
    """What a traced plan must do in one call. Of an argument that is an array, only its `shape` matters."""
    given = dict(zip(plan.arguments, arguments))
    values = {x: int(n) for x, n in given.items() if isinstance(x, Symbol) and isinstance(n, Integral)}
    values |= {
        x: given[of].shape[axis] for x, (of, axis, is_stride) in plan.measures.items() if not is_stride
    }
    demand = _Demand(values, target, tf32)
    results = {x: demand.sample(x.size) for x in plan.results if isinstance(x, Tensor)}
    demand.read.update(results)
    demand.block(plan.block, 1)
    inputs = [x for x in (*plan.arguments, *plan.constants) if isinstance(x, Tensor)]
    touched = [*results.items(), *((x, side[x]) for x in inputs for side in (demand.read, demand.written))]
    demand.work.bytes = sum(min(count, demand.sample(x.size)) * x.dtype.bytes for x, count in touched)
    return demand.work
