"""Rules for gathers, scatters and atomics, whose elements are named one by one.

Indices made from `tile.iota` are one register and a run of offsets, which shows when neighbours in a
thread are neighbours in memory. Those move as vectors, in threads where no element is masked off.
"""

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from ...dialects import tile
from ...hardware.formats import FORMATS
from ...passes.analysis.facts import facts
from ..emitter import Word
from ..numbers.elements import Element, as_int, as_word, constant, from_registers, to_registers, unpack
from ..numbers.functions import Function
from ..numbers.integers import Int
from .access import Address, global_address, load, store, within
from .walk import Rules, Walk

Move = Callable[[list[int], Address, Word], Sequence[Element]]
"""Moves some adjacent elements where a predicate holds, and returns any that it read."""


class _Elements:
    """The elements that an op names in this thread."""

    def __init__(self, walk: Walk, op: tile.IndexedOp, value: SSAValue, *, writes: bool) -> None:
        self.walk, self.op, self.view = walk, op, walk.view(op.view)
        self.holding, self.format = walk.holding(value), tile.format_of(value.type)
        self.count = len(self.holding.points)
        self.coordinates = [[as_int(walk.tile(x).at(i)) for x in op.indices] for i in range(self.count)]
        owned = self.holding.owned() if writes else 1
        masks = [as_word(walk.tile(op.mask).at(i)) if op.mask else 1 for i in range(self.count)]
        self.wanted = [walk.emit.both(owned, self.holding.real(i), mask) for i, mask in enumerate(masks)]

    def _inside(self, index: int) -> Word:
        return within(self.walk.emit, self.view, self.coordinates[index])

    def _address(self, index: int) -> Address:
        return global_address(self.walk.emit, self.view, self.coordinates[index], self.format)

    def singly(self) -> list[list[int]]:
        return [[index] for index in range(self.count)]

    def vectors(self) -> list[list[int]]:
        """The longest aligned runs that lie along the view's unit axis."""
        unit, align = facts(self.op.view)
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
            self.holding.vectors(axis, align // self.format.bytes >> halvings)
            for halvings in range((align // self.format.bytes).bit_length() - 1)
            for axis in range(len(self.holding.shape))
        )
        return next(
            (runs for runs in choices if len(runs[0]) > 1 and all(map(adjacent, runs))), self.singly()
        )

    def move(self, runs: list[list[int]], move: Move) -> list[Element]:
        """Move runs whose elements share their masks, and report any that is wanted but outside the view."""
        emit, results, failed = self.walk.emit, dict[int, Element](), 0
        for run in runs:
            wanted, inside = self.wanted[run[0]], self._inside(run[0])
            results |= zip(run, move(run, self._address(run[0]), emit.both(wanted, inside)))
            failed = emit.either(failed, emit.both(wanted, emit.negate(inside)))
        self.walk.report(self.op, f"an index of {self.op.name} is out of bounds", failed)
        return [results[index] for index in sorted(results)]

    def move_widely(self, move: Move) -> list[Element]:
        emit, runs = self.walk.emit, self.vectors()
        if all(self.wanted[index] == self.wanted[run[0]] for run in runs for index in run):
            return self.move(runs, move)

        def side(runs: list[list[int]]) -> list[SSAValue]:
            return to_registers(emit, self.move(runs, move), self.format)

        registers = emit.branch(emit.both(*self.wanted), lambda: side(runs), lambda: side(self.singly()))
        return from_registers(emit, registers, self.count, self.format) if registers else []


def _same(a: Int, b: Int) -> bool:
    return a.register is b.register and a.offset == b.offset


def lower_gather(walk: Walk, op: tile.GatherOp) -> None:
    emit, elements = walk.emit, _Elements(walk, op, op.result, writes=False)
    format = elements.format
    fill = [walk.tile(op.fill).at(i) if op.fill else constant(emit, 0, format) for i in range(elements.count)]

    def move(run: list[int], address: Address, guard: Word) -> list[Element]:
        words = load(emit, "global", address, guard, [fill[index] for index in run], format)
        return [unpack(emit, words, position, format) for position in range(len(run))]

    walk.define(op.result, elements.move_widely(move))


def lower_scatter(walk: Walk, op: tile.ScatterOp) -> None:
    elements = _Elements(walk, op, op.value, writes=True)
    values = walk.tile(op.value).elements()

    def move(run: list[int], address: Address, guard: Word) -> list[Element]:
        store(walk.emit, "global", address, guard, [values[index] for index in run], elements.format)
        return []

    elements.move_widely(move)


def lower_atomic(walk: Walk, op: tile.AtomicOp) -> None:
    elements, values = _Elements(walk, op, op.value, writes=True), walk.tile(op.value)

    def move(run: list[int], address: Address, guard: Word) -> list[Element]:
        return [_atomic(walk, op, values[run[0]], address, guard)]

    walk.define(op.result, elements.move(elements.singly(), move))


def _atomic(walk: Walk, op: tile.AtomicOp, element: Element, address: Address, guard: Word) -> Element:
    emit, name, format = walk.emit, op.function.data, tile.format_of(op.value.type)
    bits, zero = 8 * format.bytes, constant(emit, 0, format)
    (operand,) = to_registers(emit, [element], format)
    if bits == 16:
        operand = emit.many("mov.b32", 2, operand)[0]
    if format.is_float and name in ("min", "max"):
        return _float_extreme(walk, name, operand, address, guard, bits)
    if name == "add":
        suffix = f"add.noftz.{format.name}" if bits == 16 else f"add.{'f' if format.is_float else 'u'}{bits}"
    elif name in ("min", "max"):
        suffix = f"{name}.{'s' if format.kind == 'signed' else 'u'}{bits}"
    else:
        suffix = f"{'exch' if name == 'exchange' else name}.b{bits}"
    if op.result.first_use is None and name != "exchange":
        emit.do(f"red.global.{suffix}", *address, operand, guard=guard)
        return zero
    (old,) = emit.many(f"atom.global.{suffix}", 1, *address, operand, guard=guard, into=[0] * (guard != 1))
    return from_registers(emit, [emit("mov.b32", old, old) if bits == 16 else old], 1, format)[0]


def _float_extreme(
    walk: Walk, name: str, operand: SSAValue, address: Address, guard: Word, bits: int
) -> SSAValue:
    """No instruction takes the min or max of floats: swap in the new value until no thread interferes."""
    emit = walk.emit
    extreme = Function(emit, name, FORMATS[f"f{bits}"])

    def attempt(expected: SSAValue) -> tuple[Word, list[SSAValue]]:
        wanted = as_word(extreme(expected, operand))
        (found,) = emit.many(f"atom.global.cas.b{bits}", 1, *address, expected, wanted, guard=guard, into=[0])
        return emit(f"setp.ne.s{bits}", found, expected), [found]

    return emit.loop_while(attempt, lambda found: [found], [emit.register(0, bits)])[0]


RULES: Rules = {tile.GatherOp: lower_gather, tile.ScatterOp: lower_scatter, tile.AtomicOp: lower_atomic}
