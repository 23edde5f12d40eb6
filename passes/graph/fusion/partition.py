"""Decide which tensors are stored. Each of those is a kernel; the rest are computed where they are read.

The walk runs from the last tensor to the first, so it knows every reader of the one that it decides. A view
joins its readers. So does an elementwise tensor, unless storing it takes less time than computing it again.
A reduction joins its one reader if that kernel can hold it; the scheduler parts them if that is quicker.
A matmul with a short K may join several, as attention's scores do in the backward pass.
Otherwise something must be stored: not the reduction itself, but its materialisation point, the end of the
elementwise work that follows it. The walk goes back to there, and the new kernel takes the reduction in.

No tensor moves past a kernel that overwrites what it reads.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from heapq import heappop, heappush

from ....hardware.architectures import Architecture
from ....hardware.cost import rates_of
from ....hardware.latencies import CLOCK, FLOAT_LANES, SECTOR_BYTES
from ..algebra.build import all_of, check, element_type, unwidened
from ..algebra.integers import estimate, exact_quotient, flatten, linear, points
from ..algebra.matmuls import matmuls_in
from ..algebra.nodes import BOOL, ONE, TRUE, ZERO, Axis, Check, Read, Reduce, Scan, Tensor, is_call, product
from ..algebra.rewrite import find, has_loop, inline, nodes_of, reads_of
from ..algebra.windows import padded_read
from ..plan import MAX_STORES, Block, Kernel, Store
from .axes import share_rows, split_axes
from .rules import MAX_COLUMNS, gathers_apart, holds, matmul_nest_of, size_of, slots_of

_MAX_NODES = 400  # In one kernel, beyond which registers run out and compiling slows down.
_MAX_DEPTH = 100  # Of a kernel's formulas: each tensor that joins has everything above it rebuilt.

Kernels = dict[int, Kernel]
"""By the position in the block at which each runs."""


def is_view(tensor: Tensor) -> bool:
    """Whether it only moves or widens the elements of another."""
    source = tensor.body and unwidened(tensor.body)
    return isinstance(source, Read) and source.tensors == {source.tensor}


def inlined(kernel: Kernel, tensor: Tensor) -> Kernel:
    new = kernel.with_values(inline(kernel.values, tensor))
    return split_axes(Kernel(new.axes, new.stores, new.op, (tensor, *new.fused), new.splits))


def _is_full(kernel: Kernel, more: int = 0) -> bool:
    return max(value.depth for value in kernel.values) > _MAX_DEPTH or size_of(kernel) + more > _MAX_NODES


def _covers(kernel: Kernel, access: Read, rows: bool = False) -> bool:
    """Whether the tensor's elements correspond one to one to the kernel's points, or else to its `rows`."""
    form = linear(flatten(access.indices, access.tensor.shape))
    if access.guard is not TRUE or not form or form[1] is not ZERO:
        return False
    if not (set(form[0]) <= set(kernel.axes) if rows else set(form[0]) == set(kernel.axes)):
        return False
    steps, reached = dict(form[0]), ONE
    while axis := next((axis for axis, step in steps.items() if step is reached), None):
        reached *= axis.extent
        del steps[axis]
    return not steps and reached is access.tensor.size


def _reaches_all(access: Read) -> bool:
    regular = access.guard is TRUE and not any(at.tensors for at in access.indices)
    return regular and exact_quotient(product(x.extent for x in access.axes), access.tensor.size) is not None


def _checks_alone(tensor: Tensor) -> Kernel:
    """A kernel that makes a tensor's checks, as of an embedding's indices, and stores only their verdicts."""
    assert tensor.body is not None
    checks = find(Check, [tensor.body])
    verdict = all_of(check(x.operands[1], x.operands[1], x.detail) for x in checks)
    shape = tuple(size if at in verdict.axes else ONE for at, size in zip(tensor.indices, tensor.shape))
    return Kernel.storing(Tensor(tensor.number, shape, element_type(BOOL), BOOL, tensor.op, verdict))


def _sectors(kernels: Kernels) -> int:
    """The memory sectors that scattered gathers move."""
    return sum(
        points(x.axes) for kernel in kernels.values() for x in find(Read, kernel.values) if gathers_apart(x)
    )


def _follows_the_scans(kernel: Kernel, tensor: Tensor, reads: list[Read]) -> bool:
    """Whether the kernel is elementwise work on a scan's results, in the order in which those come."""
    assert tensor.body is not None
    scans = find(Scan, [tensor.body])
    if (
        len(reads) > 1
        or any(map(has_loop, kernel.values))
        or not all(x.detail and not has_loop(x.body) for x in scans)
    ):
        return False
    indices = dict(zip(tensor.indices, reads[0].indices))
    along = [(indices[scan.axis], scan.axis.extent) for scan in scans]
    return _covers(kernel, reads[0]) and all(
        isinstance(at, Axis) and at.extent is extent for at, extent in along
    )


def _joined(kernel: Kernel, tensor: Tensor) -> Kernel | None:
    """The kernel with a reduction computed in it, if no element is then computed twice."""
    assert tensor.body is not None
    reads = reads_of(tensor, share_rows(kernel).values)
    if any(x.guard is not TRUE or not all(map(linear, x.indices)) for x in reads):
        return None
    if sum(points(x.axes) for x in reads) > estimate(tensor.size) or _is_full(kernel):
        return None
    if "Scan" in tensor.body.kinds:
        return inlined(kernel, tensor) if _follows_the_scans(kernel, tensor, reads) else None
    if not holds(share_rows(joined := inlined(kernel, tensor))):
        return None
    return replace(joined, op=tensor.op) if matmuls_in([tensor.body]) else joined


def _is_cheap_matmul(tensor: Tensor) -> bool:
    """Whether its K is so short that computing an element takes less time than storing and loading it."""
    matmuls = matmuls_in([tensor.body]) if tensor.body else []
    return len(matmuls) == 1 and points(matmuls[0].node.bound) <= MAX_COLUMNS


def _are_narrow_matmuls(tensor: Tensor, readers: Kernels) -> bool:
    """Whether each reads the tensor just once, as the operand of a matmul whose columns fit in a tile.

    If it is a batch of matrices, one more reader may store those or their sum, as a bias's gradient does.
    A layer's result is no such batch: each later layer of a residual network would compute it again.
    """

    def is_narrow(kernel: Kernel) -> bool:
        nest, reads = matmul_nest_of(kernel), reads_of(tensor, kernel.values)
        if not nest or len(reads) > 1 or reads[0].axes <= set(kernel.axes):
            return False
        return points(x for x in kernel.axes if x not in reads[0].axes) <= MAX_COLUMNS

    def keeps_matrices(kernel: Kernel) -> bool:
        (access, *more), nest = reads_of(tensor, kernel.values), matmul_nest_of(kernel)
        is_tile = nest is None or all(x.node.axes == access.axes for x in nest.outer + nest.inner)
        return not more and is_tile and len(kernel.axes) > 1 and access.axes >= set(kernel.axes)

    others = [kernel for kernel in readers.values() if not is_narrow(kernel)]
    is_batched = any(x.batch for kernel in readers.values() for x in matmuls_in(kernel.values))
    return len(others) < min(len(readers), 1 + is_batched) and all(map(keeps_matrices, others))


class Overwrites:
    """Where in a block each array is written in place."""

    def __init__(self, block: Block) -> None:
        self._positions = defaultdict[Tensor, list[int]](list)
        for position, step in enumerate(block.steps):
            for target in step.outputs if isinstance(step, Kernel) else ():
                self._positions[target].append(position)

    def spoil(self, tensor: Tensor, start: int, end: int) -> bool:
        """Whether something that a tensor reads is overwritten between two positions."""
        sources = tensor.body.tensors & self._positions.keys() if tensor.body else ()
        return any(start < position < end for source in sources for position in self._positions[source])


def _merges_tile_axes(view: Tensor) -> bool:
    """A producer can write such a view for nothing, while a matmul that read through it would suffer."""
    assert view.body is not None
    indices = [at for access in find(Read, [view.body]) for at in access.indices if is_call(at, "mod")]
    return any(not at.axes.isdisjoint(view.indices[-2:]) for at in indices)


class _Walk:
    def __init__(self, block: Block, pinned: set[Tensor], kept: set[Tensor], target: Architecture) -> None:
        self.kept, self.target, self.overwrites = kept, target, Overwrites(block)
        self.positions = {step: k for k, step in enumerate(block.steps) if isinstance(step, Tensor)}
        self.given = {k: step for k, step in enumerate(block.steps) if isinstance(step, Kernel)}
        self._recipes: dict[Tensor, tuple[float, set[Tensor]]] = {}
        self.roots = set(pinned)
        """Tensors that have kernels of their own, whatever their readers."""
        self.users: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in self.positions}
        live = self.roots.union(kept, *(kernel.inputs for kernel in self.given.values()))
        for tensor in reversed(self.positions):
            assert tensor.body is not None
            if tensor in live or "Check" in tensor.body.kinds:
                live |= tensor.body.tensors
                for source in tensor.body.tensors & self.users.keys():
                    self.users[source].append(tensor)

    def _recipe(self, tensor: Tensor) -> tuple[float, set[Tensor]]:
        """The issue slots of one element, and the memory that it reads, back to the nearest reductions."""
        if tensor in self._recipes:
            return self._recipes[tensor]
        slots, sources, waiting, seen = 0.0, set[Tensor](), [tensor], {tensor}
        while waiting:
            own = waiting.pop()
            if own.body is None or has_loop(own.body) or own not in self.positions or len(seen) > _MAX_DEPTH:
                sources.add(own)
                continue
            share = min(estimate(own.size) / max(estimate(tensor.size), 1), 1)
            slots += share * sum(map(slots_of, nodes_of([own.body])))
            waiting += sorted(own.body.tensors - seen, key=lambda x: x.number)
            seen |= own.body.tensors
        return self._recipes.setdefault(tensor, (slots, sources))

    def _is_quicker_stored(self, tensor: Tensor, readers: Kernels) -> bool:
        """Than computed again for each read. Its first reader can often store it, which saves a launch."""
        rates, size, (slots, sources) = rates_of(self.target), estimate(tensor.size), self._recipe(tensor)
        if any(x.size is tensor.size and _is_cheap_matmul(x) for x in sources) and _are_narrow_matmuls(
            tensor, readers
        ):
            return False  # The sources need not reach memory either.

        def bytes_of(some: set[Tensor]) -> int:
            return sum(min(estimate(x.size), size) * x.dtype.bytes for x in some)

        def evaluations(kernel: Kernel) -> int:
            """A convolution computes its image once, in a copy, and not for each tap."""
            counts = [points(x.axes) for x in reads_of(tensor, share_rows(kernel).values)]
            return sum(min(x, size) for x in counts) if matmuls_in(kernel.values) else sum(counts)

        repeated = max(sum(map(evaluations, readers.values())) - size, 0)
        again = sum(bytes_of(sources - kernel.inputs) for kernel in list(readers.values())[1:]) / rates.memory
        again += repeated * slots / (self.target.processors * FLOAT_LANES * CLOCK)
        return again > max(len(readers), 2) * bytes_of({tensor}) / rates.memory + rates.launch / len(readers)

    def _would_strand_more(self, tensor: Tensor, readers: Kernels) -> bool:
        """Whether a matmul feeds another, and is fed by a larger one, as attention's second matmul may be.

        A kernel chains only two matmuls, so the smaller of the results between them should be the one stored.
        Nor can a chain stand beside another matmul, as it would in a sum over the heads that share keys.
        """
        assert tensor.body is not None
        if not matmuls_in([tensor.body]):
            return False
        sources = (x for operand in tensor.body.tensors for x in self._recipe(operand)[1])
        larger = [
            x for x in sources if x.body and matmuls_in([x.body]) and estimate(x.size) > estimate(tensor.size)
        ]
        others = [matmul for kernel in readers.values() for matmul in matmuls_in(kernel.values)]
        reads = [x for kernel in readers.values() for x in reads_of(tensor, kernel.values)]
        in_parts = len(reads) > 1 and all(points(x.axes) < estimate(tensor.size) for x in reads)
        if (others or in_parts) and any(map(_is_cheap_matmul, larger)):
            return True
        return bool(larger) and any(tensor in matmul.node.tensors for matmul in others)

    def _multiplies_gathers(self, tensor: Tensor, before: Kernels, after: Kernels) -> bool:
        """Whether to gather all of a tensor's sources takes longer than to store it and gather that."""
        if is_view(tensor) or not (already := _sectors(before)):
            return False
        rates, stored = rates_of(self.target), 2 * estimate(tensor.size) * tensor.dtype.bytes
        return (_sectors(after) - already) * SECTOR_BYTES > stored + rates.launch * rates.memory

    def _is_stored_for_matmuls(self, view: Tensor, readers: Kernels) -> bool:
        """Whether it merges transposed axes of a computed tensor, which several matmuls read this way."""
        if len(readers) < 2 or not is_view(view) or not _merges_tile_axes(view):
            return False
        source, is_transposed = view, False
        while source.body and is_view(source):
            (access,) = find(Read, [source.body])
            is_transposed |= set(access.indices) == set(source.indices) and access.indices != source.indices
            if (source := access.tensor) in self.kept or len(self.users.get(source, ())) != 1:
                return False
        return is_transposed and sum(bool(matmuls_in(kernel.values)) for kernel in readers.values()) > 1

    def _absorbed(self, tensor: Tensor, readers: Kernels) -> Kernels | None:
        """The readers, with the tensor computed in each; None if it cannot be, or had better be stored."""
        assert tensor.body is not None
        reads = [x for kernel in readers.values() for x in reads_of(tensor, kernel.values)]
        checks: Kernels = {}
        if "Check" in tensor.body.kinds and not any(map(_reaches_all, reads)):
            # Every element's check must be made, even if nothing wants its value.
            if has_loop(tensor.body) or sum(points(x.axes) for x in reads) >= estimate(tensor.size):
                return None
            checks = {self.positions[tensor]: _checks_alone(tensor)}
        if self.overwrites.spoil(tensor, self.positions[tensor], max(readers, default=0)):
            return None
        if has_loop(tensor.body) and readers:
            if len(readers) > 1 and not (_is_cheap_matmul(tensor) and _are_narrow_matmuls(tensor, readers)):
                return None
            if self._would_strand_more(tensor, readers):
                return None
            joined = {at: x for at, kernel in readers.items() if (x := _joined(kernel, tensor))}
            fits = len(joined) == len(readers) and all(
                x.reads_only_what_it_replaces() for x in joined.values()
            )
            return joined if fits else None
        if self._is_stored_for_matmuls(tensor, readers):
            return None
        if readers and not is_view(tensor) and not padded_read(unwidened(tensor.body)):
            copies = (len(reads) - 1) * len(nodes_of([tensor.body])) // len(readers)
            if any(_is_full(kernel, copies) for kernel in readers.values()):
                return None
            if len(reads) > 1 and self._is_quicker_stored(tensor, readers):
                return None
        changed = {position: inlined(kernel, tensor) for position, kernel in readers.items()}
        if self._multiplies_gathers(tensor, readers, changed):
            return None
        return checks | changed if all(x.reads_only_what_it_replaces() for x in changed.values()) else None

    def _attached(self, tensor: Tensor, readers: Kernels) -> Kernels | None:
        """The first reader, computing the tensor and storing it too, for the others.

        A statistic of rows, as a norm's mean is in training, is stored once for each row.
        """
        kernel = readers[position := min(readers)]
        rows = all(x.body and has_loop(x.body) for x in self._recipe(tensor)[1])
        place = next((x for x in reads_of(tensor, kernel.values) if _covers(kernel, x, rows)), None)
        if place is None or len(kernel.stores) >= MAX_STORES:
            return None
        return self._absorbed(
            tensor, {position: replace(kernel, stores=(*kernel.stores, Store(place, place)))}
        )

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

    def materialisation_point(self, start: Tensor, stored: set[Tensor]) -> Tensor:
        """Follow a tensor's elementwise users, and take the last one with the smallest dtype.

        The users of a row's statistic are whole rows. Those count only if they are a matmul's operand.
        """
        assert start.body is not None
        if "Fold" in start.body.kinds or is_view(start) or start in self.kept:
            return start
        rows = start.size * product(x.extent for node in find(Reduce, [start.body])[-1:] for x in node.bound)
        sizes = [start.size] if matmuls_in([start.body]) else [start.size, rows]
        candidates, feeds_matmul = [start], False
        for tensor, alone in self._downstream(start):
            assert tensor.body is not None
            if has_loop(tensor.body) or tensor.size not in sizes or tensor in stored:
                feeds_matmul = bool(matmuls_in([tensor.body]))
                break
            if alone and (not is_view(tensor) or _merges_tile_axes(tensor)):
                candidates.append(tensor)
            if tensor in self.kept:
                break
        candidates = [x for x in candidates if x.size is start.size or feeds_matmul]
        if not has_loop(start.body):
            candidates = [x for x in candidates if x is start or x.dtype.bytes < start.dtype.bytes]
        return max(reversed(candidates), key=lambda x: (x.size is not start.size, -x.dtype.bytes))

    def _new_value_to_store(self, tensor: Tensor, readers: Kernels, stored: set[Tensor]) -> Tensor | None:
        """What a kernel writes in place, if that needs a large part of the old value from other positions.

        A stencil in a loop does. To store its result and copy that costs no more than to store one such part.
        """
        assert tensor.body is not None
        is_needed_later = self.overwrites.spoil(tensor, self.positions[tensor], max(readers, default=0))
        if is_needed_later or tensor in self.kept or has_loop(tensor.body):
            return None  # It has to be stored in any case.
        for position in sorted(readers.keys() & self.given.keys()):
            if not inlined(readers[position], tensor).reads_only_what_it_replaces():
                values = self.given[position].inputs - stored - self.roots
                for later, _ in self._downstream(tensor):
                    if later in values and estimate(later.size) <= 2 * estimate(tensor.size):
                        return later
        return None

    def _can_be_recomputed(self, rows: Tensor, statistic: Tensor, readers: Kernels) -> bool:
        """Whether several matmuls can each compute some rows again from their statistic, as in attention."""
        sources = self._recipe(rows)[1] if rows.size is not statistic.size else ()
        is_cheap = any(x.size is rows.size and _is_cheap_matmul(x) for x in sources)
        nests = [nest for x in readers.values() if is_cheap and (nest := matmul_nest_of(x))]
        return len(nests) > 1 and all(points([nest.columns]) <= MAX_COLUMNS for nest in nests)

    def run(self) -> Kernels:
        order = list(self.positions)
        kernels = dict(self.given)
        waiting = defaultdict[Tensor, set[int]](set)
        """The kernels that read each tensor."""
        for position, kernel in kernels.items():
            for source in kernel.inputs:
                waiting[source].add(position)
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
                    waiting[source].add(position)
        return kernels

    def _decide(self, tensor: Tensor, readers: Kernels, stored: set[Tensor]) -> Kernels | Tensor:
        """The kernels that change or begin; or a later tensor that must be stored instead."""
        if ZERO in tensor.shape:
            return {}
        if tensor not in self.roots:
            if tensor not in self.kept and (changed := self._absorbed(tensor, readers)) is not None:
                return changed
            if later := self._new_value_to_store(tensor, readers, stored):
                return later
            later = self.materialisation_point(tensor, stored)
            if later is not tensor and not self._can_be_recomputed(later, tensor, readers):
                return later
            if readers and (changed := self._attached(tensor, readers)):
                return changed
        stored.add(tensor)
        return {self.positions[tensor]: split_axes(Kernel.storing(tensor))}


def _restore(kernels: Kernels, before: dict[int, Kernel | None]) -> None:
    for position, kernel in before.items():
        if kernel is None:
            del kernels[position]
        else:
            kernels[position] = kernel


def partition(block: Block, pinned: set[Tensor], kept: set[Tensor], target: Architecture) -> Kernels:
    """The block's kernels. `kept` tensors end up in memory; `pinned` ones are there once they are defined."""
    return _Walk(block, pinned, kept, target).run()
