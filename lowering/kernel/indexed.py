"""Rules for gathers, scatters, atomics and waits, whose elements are indexed individually.

Indices made from `tile.iota` are one register plus constant offsets, which shows when a thread's elements are
contiguous in memory. Those elements are accessed as vectors, in the threads where none is masked off.
"""

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from ...dialects import tile
from ...dialects.levels import checks_indices
from ...passes.analysis.alignment import alignment_of
from ..emitter import Word
from ..numbers.elements import Element, as_int, as_word, constant, from_registers, pack, to_registers, unpack
from ..numbers.functions import FunctionEmitter
from ..numbers.integers import S32, Int
from ..statements import Register
from . import atomics
from .access import Address, global_address, load, load_words, store, within
from .walk import KernelWalk, Rules
from .watchdog import deadline_for

Move = Callable[[list[int], Address, Word], Sequence[Element]]
"""Accesses some contiguous elements where a predicate holds, and returns those that it read."""


class _Elements:
    """The elements that an op accesses in this thread."""

    def __init__(self, walk: KernelWalk, op: tile.IndexedOp, value: SSAValue, *, writes: bool) -> None:
        self.walk, self.op, self.view = walk, op, walk.view(op.view)
        self.holding, self.dtype = walk.holding(value), tile.dtype_of(value.type)
        self.count = len(self.holding.points)
        self.checks = checks_indices(op) or "padded" in op.properties
        self.coordinates = [[as_int(walk.tile(x).at(i)) for x in op.indices] for i in range(self.count)]
        owned = self.holding.owned() if writes else 1
        masks = [as_word(walk.tile(op.mask).at(i)) if op.mask else 1 for i in range(self.count)]
        self.wanted = [walk.emit.both(owned, self.holding.real(i), mask) for i, mask in enumerate(masks)]

    def _inside(self, index: int) -> Word:
        return within(self.walk.emit, self.view, self.coordinates[index]) if self.checks else 1

    def _address(self, index: int) -> Address:
        at = self.coordinates[index]
        return global_address(
            self.walk.emit, self.view, at if self.checks else [*map(_valid, at)], self.dtype
        )

    def singly(self) -> list[list[int]]:
        return [[index] for index in range(self.count)]

    def vectors(self) -> list[list[int]]:
        """The longest aligned runs that lie along the view's contiguous axis."""
        unit, align = alignment_of(self.op.view)
        if unit is None:
            return self.singly()

        def adjacent(run: list[int]) -> bool:
            first = self.coordinates[run[0]]
            return first[unit].alignment >= len(run) and all(
                _same(x, start.shifted(step * (axis == unit)))
                for step, index in enumerate(run)
                for axis, (x, start) in enumerate(zip(self.coordinates[index], first))
            )

        choices = (
            self.holding.vectors(axis, align // self.dtype.bytes >> halvings)
            for halvings in range((align // self.dtype.bytes).bit_length() - 1)
            for axis in range(len(self.holding.shape))
        )
        return next(
            (runs for runs in choices if len(runs[0]) > 1 and all(map(adjacent, runs))), self.singly()
        )

    def move(self, runs: list[list[int]], move: Move) -> list[Element]:
        """Access runs whose elements share a mask, and report any unmasked run that is out of bounds."""
        emit, results, failed = self.walk.emit, dict[int, Element](), 0
        for run in runs:
            wanted, inside = self.wanted[run[0]], self._inside(run[0])
            results |= zip(run, move(run, self._address(run[0]), emit.both(wanted, inside)))
            failed = emit.either(failed, emit.both(wanted, emit.negate(inside)))
        if not (isinstance(self.op, tile.GatherOp) and self.op.padded):
            self.walk.report(self.op, f"an index of {self.op.name} is out of bounds", failed)
        return [results[index] for index in sorted(results)]

    def in_shared_vectors(self, fill: Element) -> list[Element] | None:
        """Take each element from the aligned vector around it, which earlier gathers may have loaded.

        The taps of a sliding window then share their loads, whatever its shift and its stride.
        """
        emit, (unit, align), found = self.walk.emit, alignment_of(self.op.view), list[Element]()
        uniform = all(self.wanted[x] == self.wanted[run[0]] for run in self.vectors() for x in run)
        if unit is None or not uniform:
            return None
        for coordinates, wanted in zip(self.coordinates, self.wanted):
            at = coordinates[unit]
            length = min(align // self.dtype.bytes, at.multiple)
            start = [x.shifted(-(at.offset % length) * (axis == unit)) for axis, x in enumerate(coordinates)]
            address = global_address(emit, self.view, start, self.dtype)
            guard = emit.both(wanted, within(emit, self.view, start))
            otherwise = pack(emit, [fill] * length, self.dtype)
            if (key := (address, guard, length, *otherwise)) not in self.walk.loaded:
                size = length * self.dtype.bytes
                self.walk.loaded[key] = load_words(emit, "global", address, guard, size, otherwise)
            found.append(unpack(emit, self.walk.loaded[key], at.offset % length, self.dtype))
        return found

    def move_widely(self, move: Move) -> list[Element]:
        emit, runs = self.walk.emit, self.vectors()
        if all(self.wanted[index] == self.wanted[run[0]] for run in runs for index in run):
            return self.move(runs, move)

        def side(runs: list[list[int]]) -> list[Register]:
            return to_registers(emit, self.move(runs, move), self.dtype)

        registers = emit.branch(emit.both(*self.wanted), lambda: side(runs), lambda: side(self.singly()))
        return from_registers(emit, registers, self.count, self.dtype) if registers else []


def _valid(index: Int) -> Int:
    """An index in bounds needs only 32 bits. Its offset stays apart, so that neighbours share the rest."""
    offset = index.offset if 0 <= index.offset < 2**30 else 0
    return index.shifted(-offset).cast(S32).shifted(offset)


def _same(a: Int, b: Int) -> bool:
    return a.register is b.register and a.offset == b.offset


def lower_gather(walk: KernelWalk, op: tile.GatherOp) -> None:
    emit, elements = walk.emit, _Elements(walk, op, op.result, writes=False)
    dtype = elements.dtype
    fill = [walk.tile(op.fill).at(i) if op.fill else constant(emit, 0, dtype) for i in range(elements.count)]

    uniform = not (op.fill and tile.shape_of(op.fill.type))
    if op.padded and uniform and (shared := elements.in_shared_vectors(fill[0])):
        return walk.define(op.result, shared)

    def move(run: list[int], address: Address, guard: Word) -> list[Element]:
        words = load(emit, "global", address, guard, [fill[index] for index in run], dtype)
        return [unpack(emit, words, position, dtype) for position in range(len(run))]

    walk.define(op.result, elements.move_widely(move))


def lower_scatter(walk: KernelWalk, op: tile.ScatterOp | tile.AtomicOp) -> None:
    elements = _Elements(walk, op, op.value, writes=True)
    values = walk.tile(op.value).elements()

    def move(run: list[int], address: Address, guard: Word) -> list[Element]:
        own = [values[index] for index in run]
        if isinstance(op, tile.AtomicOp):
            atomics.combine(walk.emit, op.function.data, address, guard, own, elements.dtype)
        else:
            store(walk.emit, "global", address, guard, own, elements.dtype)
        return []

    elements.move_widely(move)


def _scope(op: tile.AtomicAccess) -> str:
    return "sys" if op.system else "gpu"


def _lower_ordered(
    walk: KernelWalk,
    op: tile.AtomicAccess,
    access: Callable[[int, Address, Word, str], Element],
    loops: bool = False,
) -> None:
    """Access each element. A single instruction carries the memory order itself; several share two fences."""
    emit, elements = walk.emit, _Elements(walk, op, op.results[0], writes=True)
    fenced = loops or elements.count > 1
    order = "relaxed" if fenced else op.order.data if op.order else "acq_rel" if op.writes else "acquire"
    if fenced and op.releases:
        emit.do("fence.acq_rel.gpu", guard=elements.holding.owned())
    old = elements.move(
        elements.singly(), lambda run, address, guard: [access(run[0], address, guard, order)]
    )
    if fenced and op.acquires:
        emit.do("fence.acq_rel.gpu", guard=elements.holding.owned())
    walk.define(op.results[0], old)


def lower_atomic(walk: KernelWalk, op: tile.AtomicOp | tile.AtomicCasOp) -> None:
    function, values = (
        (op.function.data, [op.value]) if isinstance(op, tile.AtomicOp) else ("cas", [op.expected, op.value])
    )
    dtype, returns_old = tile.dtype_of(op.view.type), op.result.first_use is not None
    is_blind = not (returns_old or op.acquires or op.releases)
    if isinstance(op, tile.AtomicOp) and function == "add" and dtype.is_float and is_blind:
        return lower_scatter(walk, op)  # A vector `red` adds a whole run.

    def access(index: int, address: Address, guard: Word, order: str) -> Element:
        operands = [walk.tile(x)[index] for x in values]
        return atomics.update(
            walk.emit,
            function,
            address,
            guard,
            operands,
            dtype,
            order,
            returns_old=returns_old,
            scope=_scope(op),
        )

    _lower_ordered(walk, op, access, loops=atomics.needs_a_loop(function, dtype))


def lower_atomic_load(walk: KernelWalk, op: tile.AtomicLoadOp) -> None:
    dtype = tile.dtype_of(op.view.type)
    _lower_ordered(
        walk, op, lambda _, address, guard, order: atomics.read(walk.emit, address, guard, dtype, order)
    )


def lower_wait(walk: KernelWalk, op: tile.WaitOp) -> None:
    """The first warp polls, and a barrier extends its acquire to the rest of the role."""
    walk.settle()
    emit, threads, elements = walk.emit, walk.threads, _Elements(walk, op, op.count, writes=False)
    count, order = walk.tile(op.count)[0], "acquire" if op.acquires else "relaxed"

    def poll(_: list[int], address: Address, guard: Word) -> list[Element]:
        def spin() -> None:
            check = deadline_for(walk, op)

            def is_short() -> tuple[Word, list[Register]]:
                found = atomics.read(emit, address, 1, elements.dtype, order, _scope(op))
                return as_word(FunctionEmitter(emit, "lt", elements.dtype)(found, count)), []

            emit.loop_while(is_short, check, [])

        emit.branch(emit.both(guard, threads.warp.compare("eq", 0)), spin)
        return []

    elements.move(elements.singly(), poll)
    if threads.count > 1:
        threads.sync()


RULES: Rules = {
    tile.GatherOp: lower_gather,
    tile.ScatterOp: lower_scatter,
    tile.AtomicOp: lower_atomic,
    tile.AtomicCasOp: lower_atomic,
    tile.AtomicLoadOp: lower_atomic_load,
    tile.WaitOp: lower_wait,
}
