"""A scan across blocks in a single pass: each block learns the total of the tiles before its own.

A block publishes its tile's total, and reads those of the earlier tiles in its group. The last block of a
group then publishes the group's total, and every block reads those of the earlier groups. No block waits for
a chain of others, and the order of the additions is fixed, so equal calls give equal bits.

A total travels in 32-bit halves, each in one word with a flag above it. So relaxed atomics are enough.
"""

from collections.abc import Sequence
from functools import partial, reduce

from xdsl.dialects.builtin import IntegerType, Signedness, i32
from xdsl.ir import SSAValue

from ....dialects import tile
from ....dialects.builder import Builder
from ....dialects.definition import Word
from ....dialects.tile.functions import identity
from .loops import repeat

WORD, HALF = IntegerType(64, Signedness.UNSIGNED), IntegerType(32, Signedness.UNSIGNED)
_FLAG = 1 << 32


def group_size(tiles: int) -> int:
    """For at most so many tiles. There are then no more groups than tiles in a group."""
    return 1 << -(-max(tiles - 1, 1).bit_length() // 2)


class LookBack:
    """`table` starts as zeros, and is indexed by [the row's indices, level, half, tile or group]."""

    def __init__(self, table: SSAValue, row: Sequence[SSAValue], combiner: str, group: int) -> None:
        self.table, self.row, self.combiner, self.group = table, row, combiner, group

    def _publish(
        self, builder: Builder, level: int, position: SSAValue, total: SSAValue
    ) -> Sequence[SSAValue]:
        halves = tile.dtype_of(total.type).bytes // 4
        bits = builder.convert(builder.value(tile.BitcastOp(total, WORD if halves == 2 else HALF)), WORD)
        for half in range(halves):
            word = builder.apply(
                "or", builder.apply("and", builder.apply("shr", bits, 32 * half), _FLAG - 1), _FLAG
            )
            at = [*self.row, *builder.indices([level, half]), position]
            builder.insert(tile.AtomicOp("exchange", word, self.table, at, order="relaxed"))
        return ()

    def _collect(
        self, builder: Builder, level: int, first: SSAValue, count: SSAValue, like: SSAValue
    ) -> SSAValue:
        """Wait for `count` totals from the `first` on, and combine them."""
        dtype, lanes = tile.dtype_of(like.type), builder.value(tile.IotaOp([self.group], 0))
        wanted = builder.apply("lt", lanes, builder.convert(count, i32))
        positions, halves = builder.add(lanes, builder.convert(first, i32)), range(dtype.bytes // 4)

        def poll(builder: Builder, _: Sequence[SSAValue]) -> list[SSAValue]:
            words: list[SSAValue] = []
            for half in halves:
                at = [*self.row, *builder.indices([level, half]), positions]
                load = builder.insert(tile.AtomicLoadOp(self.table, at, [self.group], wanted))
                load.order = Word("relaxed")
                words.append(load.result)
            missing = reduce(partial(builder.apply, "or"), (builder.apply("lt", x, _FLAG) for x in words))
            return [builder.apply("and", wanted, missing), *words]

        zeros = builder.constant(0, tile.RegType([self.group], WORD))
        _, *words = repeat(builder, [wanted, *[zeros] * len(halves)], poll)
        bits = builder.convert(words[0], HALF)
        if len(words) == 2:
            bits = builder.apply("or", builder.convert(bits, WORD), builder.apply("shl", words[1], 32))
        totals = builder.value(tile.BitcastOp(bits, tile.RegType([self.group], like.type)))
        totals = builder.apply("select", wanted, totals, identity(self.combiner, dtype))
        return builder.value(
            tile.ExtractOp(builder.value(tile.ReduceOp(self.combiner, totals, 0)), like.type)
        )

    def before(self, builder: Builder, number: SSAValue, total: SSAValue) -> SSAValue:
        """The total of all the tiles before tile `number`, whose own is given."""
        group, within = builder.apply("div", number, self.group), builder.apply("rem", number, self.group)
        self._publish(builder, 0, number, total)
        near = self._collect(builder, 0, builder.sub(number, within), within, total)
        builder.branch(
            builder.apply("eq", within, self.group - 1),
            lambda builder: self._publish(builder, 1, group, builder.apply(self.combiner, near, total)),
        )
        return builder.apply(
            self.combiner, self._collect(builder, 1, builder.constant(0), group, total), near
        )
