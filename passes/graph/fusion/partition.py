"""Decide which tensors are stored. Each of those is a kernel; the rest are computed where they are read.

The walk runs from the last tensor to the first, so it knows every reader of the one that it decides. Views
and elementwise tensors join their readers. A reduction joins its one reader if that kernel can still hold it.
Otherwise something must be stored: not the reduction itself, but its outlet, the end of the elementwise work
that follows it. The walk goes back to there, and the outlet's new kernel takes the reduction in.
"""

from collections.abc import Iterator
from dataclasses import replace
from heapq import heappop, heappush

from ..algebra.build import unwidened
from ..algebra.integers import estimate, exact_quotient, flatten, linear, points
from ..algebra.nodes import ONE, TRUE, ZERO, Read, Reduce, Tensor, is_call, product
from ..algebra.products import products_in
from ..algebra.rewrite import find, has_loop, inline, reads_of
from ..plan import Block, Kernel, Store
from .axes import share_rows, split_axes
from .rules import holds, size_of

_MAX_COPIES = 4  # Of an elementwise formula. Stencils of stencils would otherwise grow without limit.
_MAX_NODES = 400  # In one kernel, beyond which registers run out and compiling slows down.
_MAX_DEPTH = 100  # Of a kernel's formulas: each tensor that joins has everything above it rebuilt.
_MAX_STORES = 8

Kernels = dict[int, Kernel]
"""By the position in the block at which each runs."""


def is_view(tensor: Tensor) -> bool:
    """Whether it only moves or widens the elements of another."""
    source = tensor.body and unwidened(tensor.body)
    return isinstance(source, Read) and source.tensors == {source.tensor}


def inlined(kernel: Kernel, tensor: Tensor) -> Kernel:
    kernel = replace(kernel, fused=(tensor, *kernel.fused))
    return split_axes(kernel.with_values(inline(kernel.values, tensor)))


def _is_full(kernel: Kernel) -> bool:
    return max(value.depth for value in kernel.values) > _MAX_DEPTH or size_of(kernel) > _MAX_NODES


def _covers(kernel: Kernel, access: Read) -> bool:
    """Whether the kernel's points and the tensor's elements correspond one to one."""
    form = linear(flatten(access.indices, access.tensor.shape))
    if access.guard is not TRUE or not form or form[1] is not ZERO or set(form[0]) != set(kernel.axes):
        return False
    steps, reached = dict(form[0]), ONE
    while axis := next((axis for axis, step in steps.items() if step is reached), None):
        reached *= axis.extent
        del steps[axis]
    return not steps and reached is access.tensor.size


def _reaches_all(access: Read) -> bool:
    regular = access.guard is TRUE and not any(at.tensors for at in access.indices)
    return regular and exact_quotient(product(x.extent for x in access.axes), access.tensor.size) is not None


def _joined(kernel: Kernel, tensor: Tensor) -> Kernel | None:
    """The kernel with a reduction computed in it, if no element is then computed twice."""
    assert tensor.body is not None
    reads = reads_of(tensor, share_rows(kernel).values)
    if any(x.guard is not TRUE or not all(map(linear, x.indices)) for x in reads):
        return None
    if sum(points(x.axes) for x in reads) > estimate(tensor.size) or _is_full(kernel):
        return None
    joined = inlined(kernel, tensor)
    if not tensor.body.kinds.isdisjoint(("Fold", "Scan")) or not holds(share_rows(joined)):
        return None
    return replace(joined, op=tensor.op) if products_in([tensor.body]) else joined


def _absorbed(tensor: Tensor, readers: Kernels) -> Kernels | None:
    """The readers, with the tensor computed in each; None if it had better be stored."""
    assert tensor.body is not None
    reads = [x for kernel in readers.values() for x in reads_of(tensor, kernel.values)]
    if "Check" in tensor.body.kinds and not any(map(_reaches_all, reads)):
        return None  # Every element's check must be made, even if nothing wants its value.
    if has_loop(tensor.body) and readers:
        (position, kernel), *others = readers.items()
        joined = None if others else _joined(kernel, tensor)
        return joined and {position: joined}
    if not is_view(tensor) and (len(reads) > _MAX_COPIES or any(map(_is_full, readers.values()))):
        return None
    return {position: inlined(kernel, tensor) for position, kernel in readers.items()}


def _attached(tensor: Tensor, readers: Kernels) -> Kernels | None:
    """The first reader, computing the tensor and storing it too, for the others."""
    assert tensor.body is not None
    position = min(readers)
    kernel = readers[position]
    place = next((x for x in reads_of(tensor, kernel.values) if _covers(kernel, x)), None)
    if place is None or len(kernel.stores) >= _MAX_STORES:
        return None
    return _absorbed(tensor, {position: replace(kernel, stores=(*kernel.stores, Store(place, place)))})


def _merges_tile_axes(view: Tensor) -> bool:
    """A producer can write such a view for nothing, while a matmul that read through it would suffer."""
    assert view.body is not None
    indices = [at for access in find(Read, [view.body]) for at in access.indices if is_call(at, "mod")]
    return any(not at.axes.isdisjoint(view.indices[-2:]) for at in indices)


class _Walk:
    def __init__(self, block: Block, pinned: set[Tensor]) -> None:
        self.block = block
        self.positions = {step: k for k, step in enumerate(block.steps) if isinstance(step, Tensor)}
        self.roots = pinned | set(block.places)
        """Tensors that have kernels of their own, whatever their readers."""
        self.users: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in self.positions}
        live = self.roots | block.kept
        for tensor in reversed(self.positions):
            assert tensor.body is not None
            if tensor in live or "Check" in tensor.body.kinds:
                live |= tensor.body.tensors
                for source in tensor.body.tensors & self.users.keys():
                    self.users[source].append(tensor)

    def _downstream(self, start: Tensor) -> Iterator[tuple[Tensor, bool]]:
        """What depends on a tensor, in order; each with whether all later ones do so only through it."""
        waiting, seen, tensor = [], set(), start
        while True:
            for user in self.users[tensor]:
                if user not in seen:
                    seen.add(user)
                    heappush(waiting, (self.positions[user], user))
            if not waiting:
                return
            _, tensor = heappop(waiting)
            yield tensor, not waiting

    def outlet(self, start: Tensor, stored: set[Tensor]) -> Tensor:
        """What to store so that a reduction need not be: the last of the narrowest tensors that follow it.

        A row's statistic is followed by whole rows. Those are stored only as the operand of a product.
        """
        assert start.body is not None
        if "Reduce" not in start.body.kinds or start in self.block.kept:
            return start
        rows = start.size * product(axis.extent for axis in find(Reduce, [start.body])[-1].bound)
        sizes = [start.size] if products_in([start.body]) else [start.size, rows]
        candidates, feeds_product = [start], False
        for tensor, alone in self._downstream(start):
            assert tensor.body is not None
            if has_loop(tensor.body) or tensor.size not in sizes or tensor in stored:
                feeds_product = bool(products_in([tensor.body]))
                break
            if alone and (not is_view(tensor) or _merges_tile_axes(tensor)):
                candidates.append(tensor)
            if tensor in self.block.kept:
                break
        candidates = [x for x in candidates if x.size is start.size or feeds_product]
        return max(reversed(candidates), key=lambda x: (x.size is not start.size, -x.format.bytes))

    def run(self) -> Kernels:
        order = list(self.positions)
        kernels: Kernels = {}
        waiting: dict[Tensor, frozenset[int]] = {}
        """The kernels that read each tensor."""
        stored: set[Tensor] = set()
        history: list[tuple[Tensor, dict[int, Kernel | None]]] = []
        while order:
            tensor = order.pop()
            readers = {
                k: kernels[k]
                for k in sorted(waiting.get(tensor, ()))
                if k in kernels and tensor in kernels[k].inputs
            }
            changed = self._decide(tensor, readers, stored)
            if isinstance(changed, Tensor):
                self.roots.add(changed)
                order.append(tensor)
                while order[-1] is not changed:
                    tensor, before = history.pop()
                    order.append(tensor)
                    stored.discard(tensor)
                    _restore(kernels, before)
                continue
            history.append((tensor, {k: kernels.get(k) for k in changed}))
            kernels |= changed
            for position, kernel in changed.items():
                for source in kernel.inputs:
                    waiting[source] = waiting.get(source, frozenset()) | {position}
        return kernels

    def _decide(self, tensor: Tensor, readers: Kernels, stored: set[Tensor]) -> Kernels | Tensor:
        """The kernels that change or begin; or a later tensor that must be stored instead."""
        if ZERO in tensor.shape:
            return {}
        if tensor not in self.roots:
            if tensor not in self.block.kept and (changed := _absorbed(tensor, readers)) is not None:
                return changed
            if (outlet := self.outlet(tensor, stored)) is not tensor:
                return outlet
            if readers and (changed := _attached(tensor, readers)):
                return changed
        stored.add(tensor)
        return {self.positions[tensor]: split_axes(Kernel.storing(tensor, self.block.places.get(tensor)))}


def _restore(kernels: Kernels, before: dict[int, Kernel | None]) -> None:
    for position, kernel in before.items():
        if kernel is None:
            del kernels[position]
        else:
            kernels[position] = kernel


def partition(block: Block, pinned: set[Tensor]) -> Kernels:
    """The block's kernels. The `pinned` tensors are in memory from their own place in the block on."""
    return _Walk(block, pinned).run()
