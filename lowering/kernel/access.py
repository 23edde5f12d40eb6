"""One thread's load or store of up to 16 contiguous bytes, in any state space."""

from collections.abc import Sequence
from typing import NamedTuple

from ...hardware.dtypes import DType
from ..emitter import Emitter, Word
from ..numbers.elements import Element, pack
from ..numbers.integers import S32, Int
from .values import LoweredView

_WIDTHS = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


class Address(NamedTuple):
    """`[base+offset]`."""

    base: Word
    offset: int


def shared_address(address: Int) -> Address:
    return Address(address.bare(32), address.offset)


def global_address(emit: Emitter, view: LoweredView, coordinates: Sequence[Int], dtype: DType) -> Address:
    """An element's address. Register terms are added before constants, so that neighbours share them."""

    def advanced(base: Word, count: Int, pitch: Int) -> Word:
        if 0 in (count.constant, pitch.constant):
            return base
        if S32.holds(count.least, count.most) and S32.holds(pitch.least, pitch.most):
            return emit("mad.wide.s32", count.word(32), pitch.word(32), base)
        return emit("mad.lo.s64", count.word(64), pitch.word(64), base)

    def register_terms() -> tuple[Word, list[Int]]:
        base, pitches = view.address, [stride * dtype.bytes for stride in view.strides]
        for coordinate, pitch in zip(coordinates, pitches):
            base = advanced(base, coordinate.shifted(-coordinate.offset), pitch)
        return base, pitches

    key = view, dtype.bytes, *[(x.register, x.low, x.high) for x in coordinates]
    (base, pitches), offset = emit.once(key, register_terms), 0
    for coordinate, pitch in zip(coordinates, pitches):
        if pitch.register is None and abs(total := offset + coordinate.offset * pitch.offset) < 2**31:
            offset = total
        else:
            base = advanced(base, coordinate.like(coordinate.offset), pitch)
    return Address(base, offset)


def within(emit: Emitter, view: LoweredView, coordinates: Sequence[Int]) -> Word:
    """Whether an element is inside the view."""
    tests: list[Word] = []
    for coordinate, extent in zip(coordinates, view.extents):
        tests += [coordinate.compare("ge", 0), coordinate.compare("lt", extent)]
    return emit.both(*tests)


def load_words(
    emit: Emitter, space: str, address: Address, guard: Word, size: int, otherwise: Sequence[Word] = ()
) -> Sequence[Word]:
    """Load `size` bytes as 32-bit words. Where `guard` is false, they are `otherwise`, or else zeros."""
    count = -(-size // 4)
    into = () if guard == 1 else otherwise or [0] * count
    return (
        into
        if guard == 0
        else emit.many(f"ld.{space}.{_WIDTHS[size]}", count, *address, guard=guard, into=into)
    )


def store_words(
    emit: Emitter, space: str, address: Address, guard: Word, size: int, words: Sequence[Word]
) -> None:
    emit.do(f"st.{space}.{_WIDTHS[size]}", *address, *words, guard=guard)


def load(
    emit: Emitter, space: str, address: Address, guard: Word, fill: Sequence[Element], dtype: DType
) -> Sequence[Word]:
    """Load `len(fill)` elements as packed words. Where `guard` is false, the result is `fill`."""
    otherwise = () if guard == 1 else pack(emit, fill, dtype)
    return load_words(emit, space, address, guard, len(fill) * dtype.bytes, otherwise)


def store(
    emit: Emitter, space: str, address: Address, guard: Word, elements: Sequence[Element], dtype: DType
) -> None:
    store_words(emit, space, address, guard, len(elements) * dtype.bytes, pack(emit, elements, dtype))
