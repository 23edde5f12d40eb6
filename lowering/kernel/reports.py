"""Rules for `tile.assert` and `tile.print`."""

from ...dialects import tile
from ...hardware.dtypes import DTYPES, DType
from ..emitter import Word
from ..numbers.conversions import convert
from ..numbers.elements import as_word, to_registers
from ..statements import PRINT
from .walk import KernelWalk, Rules


def lower_assert(walk: KernelWalk, op: tile.AssertOp) -> None:
    emit, holding = walk.emit, walk.holding(op.condition)
    failed: Word = 0
    for index, element in enumerate(walk.tile(op.condition).elements()):
        failed = emit.either(failed, emit.both(holding.real(index), emit.negate(as_word(element))))
    walk.report(op, op.message.data, failed)


def _printed_as(dtype: DType) -> tuple[str, DType]:
    """The `printf` conversion for a dtype, and the 64-bit dtype that it takes."""
    field, name = {"float": ("%g", "f64"), "unsigned": ("%llu", "ui64")}.get(dtype.kind, ("%lld", "i64"))
    return field, DTYPES[name]


def lower_print(walk: KernelWalk, op: tile.PrintOp) -> None:
    emit, tiles = walk.emit, [walk.tile(value) for value in op.values]
    text, *pieces = op.text.data.replace("%", "%%").split("{}")
    text += "".join(_printed_as(x.dtype)[0] + piece for x, piece in zip(tiles, pieces)) + "\n"

    def line(index: int, guard: Word) -> None:
        values = []
        for x in tiles:
            wide = _printed_as(x.dtype)[1]
            values += to_registers(emit, [convert(emit, x.at(index), x.dtype, wide)], wide)
        emit.branch(guard, lambda: emit.append(PRINT, [text, *values]))

    if not tiles:
        return line(0, walk.threads.first())
    holding = walk.holding(op.values[-1])
    for index in range(len(tiles[-1])):
        line(index, emit.both(holding.owned(), holding.real(index)))


RULES: Rules = {tile.AssertOp: lower_assert, tile.PrintOp: lower_print}
