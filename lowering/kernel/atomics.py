"""Atomic instructions: on one element, or a vector `red` as wide as the target allows."""

from collections.abc import Sequence

from ...hardware.dtypes import DTYPES, DType
from ..emitter import Emitter, Word
from ..numbers.elements import Element, as_word, constant, from_registers, pack, to_registers, unpack
from ..numbers.functions import FunctionEmitter
from ..statements import Register
from .access import Address


def needs_a_loop(function: str, dtype: DType) -> bool:
    """Whether a compare-and-swap loop is needed. PTX has no atomic min or max on floats."""
    return dtype.is_float and function in ("min", "max")


def _space(order: str, scope: str) -> str:
    return "global" if order == "relaxed" else f"{order}.{scope}.global"


def _suffix(function: str, dtype: DType) -> str:
    bits = 8 * dtype.bytes
    if function == "add":
        return f"add.noftz.{dtype.name}" if bits == 16 else f"add.{'f' if dtype.is_float else 'u'}{bits}"
    if function in ("min", "max"):
        return f"{function}.{'s' if dtype.kind == 'signed' else 'u'}{bits}"
    return f"{'exch' if function == 'exchange' else function}.b{bits}"


def update(
    emit: Emitter,
    function: str,
    address: Address,
    guard: Word,
    elements: Sequence[Element],
    dtype: DType,
    order: str = "relaxed",
    *,
    returns_old: bool = False,
    scope: str = "gpu",
) -> Element:
    """Update one element, and return its old value if `returns_old`. Only `cas` takes two operands."""
    operands = [to_registers(emit, [element], dtype)[0] for element in elements]
    if narrow := dtype.bytes == 2:
        operands = [emit.many("mov.b32", 2, x)[0] for x in operands]
    if needs_a_loop(function, dtype):
        return _float_extreme(emit, function, operands[0], address, guard, 8 * dtype.bytes)
    opcode = f"{_space(order, scope)}.{_suffix(function, dtype)}"
    if not returns_old and function not in ("exchange", "cas") and order in ("relaxed", "release"):
        emit.do(f"red.{opcode}", *address, *operands, guard=guard)
        return constant(emit, 0, dtype)
    (old,) = emit.many(f"atom.{opcode}", 1, *address, *operands, guard=guard, into=[0] * (guard != 1))
    return from_registers(emit, [emit("mov.b32", old, old) if narrow else old], 1, dtype)[0]


def _float_extreme(
    emit: Emitter, function: str, operand: Register, address: Address, guard: Word, bits: int
) -> Register:
    """An atomic min or max on floats, as a compare-and-swap loop."""
    extreme = FunctionEmitter(emit, function, DTYPES[f"f{bits}"])

    def attempt(expected: Register) -> tuple[Word, list[Register]]:
        wanted = as_word(extreme(expected, operand))
        (found,) = emit.many(f"atom.global.cas.b{bits}", 1, *address, expected, wanted, guard=guard, into=[0])
        return emit(f"setp.ne.s{bits}", found, expected), [found]

    return emit.loop_while(attempt, lambda found: [found], [emit.register(0, bits)])[0]


def read(
    emit: Emitter, address: Address, guard: Word, dtype: DType, order: str, scope: str = "gpu"
) -> Element:
    """Load one element that other blocks may be writing."""
    width = f"{'u' if dtype.bytes < 4 else 'b'}{8 * dtype.bytes}"
    words = emit.many(f"ld.{order}.{scope}.global.{width}", 1, *address, guard=guard, into=[0] * (guard != 1))
    return unpack(emit, emit.many("mov.b64", 2, *words) if dtype.bytes == 8 else words, 0, dtype)


def combine(
    emit: Emitter, function: str, address: Address, guard: Word, elements: Sequence[Element], dtype: DType
) -> None:
    """Combine an aligned run of up to 16 bytes with memory, atomically for each element."""
    size = len(elements) * dtype.bytes
    vectors = "bf16 additions" in emit.features  # The targets with bf16 atomics also have vector atomics.
    packed = dtype.bytes == 2 or (dtype.name == "f32" and vectors)
    if function != "add" or len(elements) == 1 or not packed:
        for index, element in enumerate(elements):
            place = Address(address.base, address.offset + index * dtype.bytes)
            update(emit, function, place, guard, [element], dtype)
        return
    words, length = pack(emit, elements, dtype), size // 4 if vectors else 1
    vector = f".v{length}" * (length > 1)
    suffix = f"add.noftz{vector}.{dtype.name}x2" if dtype.bytes == 2 else f"add{vector}.f32"
    for start in range(0, len(words), length):
        place = Address(address.base, address.offset + 4 * start)
        emit.do(f"red.global.{suffix}", *place, *words[start : start + length], guard=guard)
