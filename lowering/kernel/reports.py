"""Rules for what a kernel tells its author: failed assertions, and printed lines."""

from ...dialects import tile
from ...dialects.ptx import PrintOp
from ...hardware.formats import FORMATS, Format
from ..emitter import Word
from ..numbers.conversions import convert
from ..numbers.elements import as_word, to_registers
from .walk import Rules, Walk


def lower_assert(walk: Walk, op: tile.AssertOp) -> None:
    emit, holding = walk.emit, walk.holding(op.condition)
    failed: Word = 0
    for index, element in enumerate(walk.tile(op.condition).elements()):
        failed = emit.either(failed, emit.both(holding.real(index), emit.negate(as_word(element))))
    walk.report(op, op.message.data, failed)


def _printed_as(format: Format) -> tuple[str, Format]:
    """The `printf` field for a format, and the 64-bit format that it takes."""
    field, name = {"float": ("%g", "f64"), "unsigned": ("%llu", "ui64")}.get(format.kind, ("%lld", "i64"))
    return field, FORMATS[name]


def lower_print(walk: Walk, op: tile.PrintOp) -> None:
    emit, tiles = walk.emit, [walk.tile(value) for value in op.values]
    text, *pieces = op.text.data.replace("%", "%%").split("{}")
    text += "".join(_printed_as(x.format)[0] + piece for x, piece in zip(tiles, pieces)) + "\n"

    def line(index: int, guard: Word) -> None:
        values = []
        for x in tiles:
            wide = _printed_as(x.format)[1]
            values += to_registers(emit, [convert(emit, x.at(index), x.format, wide)], wide)
        emit.branch(guard, lambda: emit.append(PrintOp(text, values)))

    if not tiles:
        return line(0, walk.threads.first())
    holding = walk.holding(op.values[-1])
    for index in range(len(tiles[-1])):
        line(index, emit.both(holding.owned(), holding.real(index)))


RULES: Rules = {tile.AssertOp: lower_assert, tile.PrintOp: lower_print}
