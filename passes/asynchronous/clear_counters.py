"""Have a kernel clear its own counters, so that a call needs no memset before it.

The counters are temporaries of the call, and hold junk. So does the *gate*, two words that are only ever
compared with one random key:

    if (exchange(gate[0], KEY) != KEY) { clear the counters;  release gate[1] = KEY }
    until (acquire gate[1] == KEY) {}

Whichever block comes first does the clearing, so none waits for a block that is not resident. The kernel
wipes the key again before it ends. Junk then holds the key only by a chance of 1 in 2**64.
"""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import i64
from xdsl.ir import Block, Region, SSAValue

from ...dialects import host, tile, warp
from ...dialects.builder import Builder
from ...hardware.architectures import LANES
from ...hardware.layout import blocked

KEY = 0x5D1C_83A7_49E2_6BF1
WORD_BYTES = 16  # The shared memory through which a block's first thread tells the others what it found.


def spin(builder: Builder, test: Block, repeats: SSAValue) -> None:
    """Insert a loop that runs the ops of `test` for as long as their result `repeats` is true."""
    builder.at_end(test).insert(scf.ConditionOp(repeats))
    builder.insert(scf.WhileOp([], [], Region(test), Region(Block([scf.YieldOp()]))))


def _exchange(builder: Builder, gate: SSAValue, place: int, value: int, order: str = "relaxed") -> SSAValue:
    new = builder.constant(value, i64)
    return builder.value(tile.AtomicOp("exchange", new, gate, builder.indices([place]), order=order))


def _clear(builder: Builder, counters: SSAValue, warps: int) -> None:
    """Only the first element of each row is a counter."""
    type, threads = tile.ViewType.of(counters), warps * LANES
    row = tile.RegType([threads], type.element, blocked([threads], warps, 0, 1))
    zeros, rest = builder.constant(0, row), [0] * (type.rank - 1)

    def store(inner: Builder, start: SSAValue, _: object) -> list[SSAValue]:
        inner.insert(tile.StoreOp(zeros, counters, inner.indices([start, *rest]), [0]))
        return []

    builder.loop(0, builder.dim(counters, 0), threads, [], store)


def clear_at_start(builder: Builder, launch: host.LaunchOp, arrays: Sequence[SSAValue]) -> SSAValue:
    """Insert code for all of a block's warps, after which the arrays have been cleared. Return the gate."""
    gate = Builder.before(launch).value(host.AllocOp(tile.ViewType([2], i64)), "gate")
    word = builder.value(tile.AllocOp("gate", tile.SharedType([1], i64), managed=True), "word")

    def lacks_key(inner: Builder, found: SSAValue) -> SSAValue:
        inner.insert(tile.WriteOp(found, word, inner.indices([0])))
        return inner.apply("ne", inner.value(tile.ReadOp(word, inner.indices([0]), i64)), KEY)

    def clear(inner: Builder) -> list[SSAValue]:
        for counters in arrays:
            _clear(inner, counters, launch.warps.data)
        _exchange(inner, gate, 1, KEY, "release")
        return []

    builder.branch(lacks_key(builder, _exchange(builder, gate, 0, KEY)), clear)
    inner = builder.at_end(test := Block())
    spin(builder, test, lacks_key(inner, inner.value(tile.AtomicLoadOp(gate, inner.indices([1]), ()))))
    builder.insert(warp.SyncOp())
    return gate


def wipe(builder: Builder, gate: SSAValue, is_last: SSAValue) -> None:
    """Wipe the key if `is_last`, which must hold in one block, after all have passed the gate."""
    for place in (0, 1):
        zero, at = builder.constant(0, i64), builder.indices([place])
        builder.insert(tile.AtomicOp("and", zero, gate, at, is_last, "relaxed"))
