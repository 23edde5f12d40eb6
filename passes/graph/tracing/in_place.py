"""Turn updates and write-backs into kernels that write in place, so that an update costs what it touches.

An update makes a new version of a tensor. It can overwrite the old version if nothing reads that afterwards,
and if the memory is the plan's to overwrite: a temporary, or an array that ends up holding the new version
anyway. Otherwise a slice's update stays a formula, and a scatter gets a copy of the old version first.
"""

from collections.abc import Iterable, Sequence
from math import inf

from ..algebra.build import read
from ..algebra.nodes import ZERO, Node, Read, Tensor, axes_among
from ..algebra.rewrite import has_loop, transform
from ..plan import MAX_STORES, Block, Kernel, Step, Store, blocks_in, inputs_of, place_in
from .tracer import Tracer, Update, Write


def _updating(target: Tensor, update: Update) -> Kernel:
    values = update.values
    place = place_in(target, update.indices, update.guard)
    store = Store(place, read(values, values.indices), update.combiner)
    return Kernel(axes_among(values.indices), (store,), values.op)


def _replacing(target: Tensor, source: Tensor) -> Kernel:
    return _updating(target, Update(target, source, source.indices))


def _elementwise_sources(tensor: Tensor) -> set[Tensor]:
    found, waiting = {tensor}, [tensor]
    while waiting:
        if (body := waiting.pop().body) and not has_loop(body):
            waiting += (new := [x for x in body.tensors - found if x.shape == tensor.shape])
            found.update(new)
    return found


def _together(writes: Sequence[Write]) -> list[Kernel]:
    """Arrays whose new values have work in common share a kernel: a weight and its two moments, say."""
    groups: list[tuple[set[Tensor], list[Write]]] = []
    for write in writes:
        sources = _elementwise_sources(write.copy) | {write.target}
        linked = [x for x in groups if not sources.isdisjoint(x[0])]
        linked = linked if sum(len(own) for _, own in linked) < MAX_STORES else []
        groups = [x for x in groups if not any(x is other for other in linked)]
        groups.append(
            (sources.union(*(x for x, _ in linked)), [*(x for _, own in linked for x in own), write])
        )
    kernels = [[_replacing(write.target, write.copy) for write in own] for _, own in groups]
    return [Kernel(own[0].axes, tuple(x.stores[0] for x in own), own[0].op) for own in kernels]


class _Versions:
    """The updates in one block."""

    def __init__(self, tracer: Tracer, block: Block) -> None:
        self.block, self.writes = block, [x for x in tracer.writes if x.block is block]
        self.positions = {step: k for k, step in enumerate(block.steps) if isinstance(step, Tensor)}
        self.updates = {x: tracer.updates[x] for x in self.positions if x in tracer.updates}
        self.last_read = {x: inf for x in tracer.plan.results if isinstance(x, Tensor)}
        self.last_read |= {write.copy: inf for write in self.writes}
        for position, step in reversed(list(enumerate(block.steps))):
            if (
                not isinstance(step, Tensor)
                or step in self.last_read
                or (step.body and "Check" in step.body.kinds)
            ):
                update = self.updates.get(step) if isinstance(step, Tensor) else None
                for source in inputs_of(step) | (update.tensors if update else frozenset()):
                    self.last_read.setdefault(source, position)
        self.homes: dict[Tensor, Tensor] = {}
        """The memory that each new version lies in."""

    def can_overwrite(self, new: Tensor) -> bool:
        update = self.updates[new]
        indirect = any(update.base in at.tensors for at in update.indices)
        return self.last_read[update.base] <= self.positions[new] and not indirect

    def settle(self, write: Write) -> bool:
        """Make a chain of updates in its target's memory if that is safe, and say whether it is."""
        chain, version = list[Tensor](), write.new
        # A version that is only a constant has no reader, since its copy has the same formula.
        while version in self.updates and version in self.last_read and self.can_overwrite(version):
            chain.append(version)
            version = self.updates[version].base
        if version is write.target:
            self.homes |= dict.fromkeys(chain, write.target)
        return version is write.target

    def steps_for(self, step: Step) -> list[Step]:
        if not isinstance(step, Tensor) or step not in self.updates or (step.body and step not in self.homes):
            return [step]
        if step not in self.last_read:
            return []
        update, steps = self.updates[step], list[Step]()
        if step not in self.homes:
            home = self.homes.get(update.base, update.base)
            reusable = home in self.updates and home.body is None and self.last_read[step] < inf
            self.homes[step] = home if reusable and self.can_overwrite(step) else step
            steps += [_replacing(step, update.base)] * (self.homes[step] is step)
        return steps + [_updating(self.homes[step], update)] * (ZERO not in update.values.shape)

    def write_backs(self, writes: Iterable[Write]) -> list[Kernel]:
        """A single slice that could not be written early is still written alone."""
        whole, slices = list[Write](), list[Kernel]()
        for write in writes:
            update = self.updates.get(write.new)
            if update and update.base is write.target and write.new.body and len(update.tensors) == 2:
                slices += [_updating(write.target, update)] * (ZERO not in update.values.shape)
            else:
                whole.append(write)
        return slices + _together(whole)


def _renamed(step: Step, homes: dict[Tensor, Tensor]) -> Step:
    def rule(node: Node) -> Node:
        if isinstance(node, Read) and node.tensor in homes:
            return read(homes[node.tensor], node.indices, node.guard)
        return node

    def renamed(nodes: Sequence[Node]) -> list[Node]:
        return transform(nodes, rule, lambda node: not node.tensors.isdisjoint(homes))

    if isinstance(step, Tensor) and step.body:
        (step.body,) = renamed([step.body])
    return step.with_values(renamed(step.values)) if isinstance(step, Kernel) else step


def write_in_place(tracer: Tracer) -> None:
    for block in blocks_in(tracer.plan.block):
        versions = _Versions(tracer, block)
        left = [write for write in versions.writes if not versions.settle(write)]
        steps: list[Step] = []
        for step in block.steps:
            steps += versions.steps_for(step)
            steps += versions.write_backs(write for write in left if write.after is step)
        block.steps = steps
        for inner in blocks_in(block) if versions.homes else ():
            inner.steps = [_renamed(step, versions.homes) for step in inner.steps]
