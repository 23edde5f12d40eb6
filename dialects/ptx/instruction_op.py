"""`ptx.op`: one row of the instruction table, applied to registers and literals.

Registers hold bits and have no other type: `i1` is a predicate, and `i16`, `i32` and `i64` hold integers
and floats alike, as PTX's `.b` registers do. So reinterpreting a value costs nothing.
"""

import math
import re
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Self

from xdsl.dialects.builtin import (
    IntegerType,
    LocationAttr,
    StringAttr,
    UnitAttr,
    i1,
    i16,
    i32,
    i64,
)
from xdsl.ir import Attribute, Data, Operation, SSAValue
from xdsl.irdl import irdl_attr_definition, traits_def
from xdsl.parser import AttrParser, Parser, UnresolvedOperand
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from ..definition import Concrete
from ..internals import NOWHERE, create, operands_of
from .instructions import SHARED_MEMORY, SLOT_BITS, SPECIAL_REGISTERS, Instruction, find, forms

Source = SSAValue | int | str
"""An instruction's source operand: a register, a literal (for a float, its bits) or a name."""

Literals = tuple[int | str | None, ...]
_Parsed = UnresolvedOperand | int | float | str

REGISTER_TYPES: dict[int, IntegerType] = {1: i1, 16: i16, 32: i32, 64: i64, 128: IntegerType(128)}
SLOT_TYPES = {case: REGISTER_TYPES[bits] for slot, bits in SLOT_BITS.items() for case in (slot, slot.upper())}

_LITERALS = (int, str)
_FLOAT_CODES = {"f": ("<f", "<I"), "d": ("<d", "<Q")}
_PARAMETER = re.compile(r"param\d+")


def float_bits(value: float, slot: str) -> int:
    """The bits of a number as an f32 (slot `f`) or an f64 (slot `d`), rounded to nearest."""
    real, integer = _FLOAT_CODES[slot]
    try:
        return struct.unpack(integer, struct.pack(real, value))[0]
    except OverflowError:
        return float_bits(math.copysign(math.inf, value), slot)


def bits_float(bits: int, slot: str) -> float:
    """The inverse of `float_bits`. The bits may be given as a negative number."""
    real, integer = _FLOAT_CODES[slot]
    return struct.unpack(real, struct.pack(integer, bits % (1 << SLOT_BITS[slot])))[0]


@irdl_attr_definition
class LiteralsAttr(Data[Literals]):
    """An instruction's slots in order: a literal, a name, or `_` where the next operand goes.

    #ptx.literals<_, 16, "%tid.x">
    """

    name = "ptx.literals"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Literals:
        def parse_slot() -> int | str | None:
            if parser.parse_optional_keyword("_"):
                return None
            name = parser.parse_optional_str_literal()
            return parser.parse_integer(allow_boolean=False) if name is None else name

        return tuple(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, parse_slot))

    def print_parameter(self, printer: Printer) -> None:
        slots = ("_" if x is None else f'"{x}"' if isinstance(x, str) else str(x) for x in self.data)
        printer.print_string(f"<{', '.join(slots)}>")


@lru_cache(maxsize=4096)
def _properties(opcode: str, literals: Literals, guarded: bool, tied: bool) -> dict[str, Attribute]:
    """The op's properties. They are cached, as they cost more to build than the op and often repeat."""
    flags = {name: UnitAttr() for name, present in (("guarded", guarded), ("tied", tied)) if present}
    return {"opcode": StringAttr(opcode), "literals": LiteralsAttr(literals), **flags}


@cache
def _types(slots: str) -> list[Attribute]:
    return [SLOT_TYPES[slot] for slot in slots]


class InstructionOp(Operation, metaclass=Concrete):
    """One PTX instruction, run by each thread and spelled as in PTX.

        %sum = ptx.op "add.s32" %x, 4 : i32
        %a, %b = ptx.op "ld.global.v2.b32" [%address+16] if %inside into {0, 0} : 2 x i32

    `if` names a predicate that guards the instruction. `into` ties each result to the value that its register
    holds beforehand, such as what a guarded load leaves in place, or the accumulator of a wgmma.
    """

    # Written without IRDL, whose generic verifier would take longer than the whole lowering.
    name = "ptx.op"
    traits = traits_def()
    __hash__ = object.__hash__
    __eq__ = object.__eq__  # pyright: ignore[reportAssignmentType]

    @classmethod
    def of(
        cls,
        instruction: Instruction,
        sources: Sequence[Source],
        guard: SSAValue | None = None,
        into: Sequence[Source] = (),
        location: LocationAttr | None = None,
    ) -> Self:
        literals, operands = [], []
        for slot in (*sources, *into) if guard is None else (*sources, guard, *into):
            if isinstance(slot, _LITERALS):
                literals.append(slot)
            else:
                literals.append(None)
                operands.append(slot)
        properties = _properties(instruction.opcode, tuple(literals), guard is not None, bool(into))
        return create(cls, operands, _types(instruction.results), properties.copy(), location or NOWHERE)

    @property
    def opcode(self) -> str:
        return self.properties["opcode"].data  # pyright: ignore[reportAttributeAccessIssue]

    @property
    def parameter(self) -> int | None:
        """The number of the kernel's parameter that the instruction names, if it names one."""
        if ".param." not in (opcode := self.opcode) and opcode != "mov.u64":
            return None
        name = self.parts()[1][0]
        return (
            int(name.removeprefix("param")) if isinstance(name, str) and _PARAMETER.fullmatch(name) else None
        )

    def parts(self) -> tuple[Instruction, list[Source], Source | None, list[Source]]:
        """The instruction's row in the table, its sources, its guard, and the values tied to its results."""
        literals = self.properties["literals"]
        assert isinstance(literals, LiteralsAttr)
        operands = iter(operands_of(self))
        slots: list[Source] = [next(operands) if x is None else x for x in literals.data]
        guarded = "guarded" in self.properties
        tied = len(self.results) if "tied" in self.properties else 0
        count = len(slots) - guarded - tied
        instruction = find(self.opcode, len(self.results), count)
        if instruction is None:
            raise VerifyException(_no_such_form(self.opcode, len(self.results), count))
        return instruction, slots[:count], slots[count] if guarded else None, slots[count + guarded :]

    def verify_(self) -> None:
        literals = self.properties.get("literals")
        if (
            not isinstance(self.properties.get("opcode"), StringAttr)
            or not isinstance(literals, LiteralsAttr)
            or literals.data.count(None) != len(self.operands)
            or self.regions
        ):
            raise VerifyException("needs an opcode, and literals with one `_` for each operand")
        instruction, sources, guard, into = self.parts()
        for slot, source in zip(instruction.sources, sources):
            _verify_slot(self.opcode, slot, source)
        if guard is not None:
            _verify_slot(self.opcode, "P", guard)
        for slot, result in zip(instruction.results, self.results):
            _verify_slot(self.opcode, slot, result)
        for slot, source in zip(instruction.results.lower(), into):
            _verify_slot(self.opcode, slot, source)

    def print(self, printer: Printer) -> None:
        instruction, sources, guard, into = self.parts()
        printer.print_string(f' "{self.opcode}"')
        if sources:
            _print_slots(printer, " " + instruction.sources_format, instruction.sources, sources)
        if guard is not None:
            _print_slots(printer, " if {}", "P", [guard])
        if into:
            _print_slots(
                printer, " into {{" + ", ".join(["{}"] * len(into)) + "}}", instruction.results, into
            )
        if self.results:
            count = f"{len(self.results)} x " if len(self.results) > 1 else ""
            printer.print_string(f" : {count}{self.results[0].type}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        opcode = parser.parse_str_literal("the instruction's opcode, in quotes")
        if not forms(opcode):
            parser.raise_error(_no_such_form(opcode, 0, 0), start)
        sources = _parse_slots(parser) if forms(opcode)[0].sources else []
        guard = None
        if parser.parse_optional_keyword("if"):
            guard = parser.resolve_operand(parser.parse_unresolved_operand(), i1)
        into = _parse_slots(parser) if parser.parse_optional_keyword("into") else []
        count, result_type = 0, None
        if parser.parse_optional_punctuation(":"):
            if (count := parser.parse_optional_integer(allow_boolean=False)) is None:
                count = 1
            else:
                parser.parse_keyword("x")
            result_type = parser.parse_type()
        instruction = find(opcode, count, len(sources))
        if instruction is None:
            parser.raise_error(_no_such_form(opcode, count, len(sources)), start)
        if count and result_type != (expected := SLOT_TYPES[instruction.results[0]]):
            parser.raise_error(f"{opcode} gives {expected}, not {result_type}", start)
        if into and len(into) != count:
            parser.raise_error(
                f"`into` lists {len(into)} values, but needs one for each of {count} results", start
            )

        def resolve(slot: str, parsed: _Parsed) -> Source:
            if isinstance(parsed, UnresolvedOperand):
                return parser.resolve_operand(parsed, SLOT_TYPES.get(slot, i32))
            if isinstance(parsed, float) and slot not in _FLOAT_CODES:
                parser.raise_error(f"{opcode} takes no floating-point literal there", start)
            return float_bits(parsed, slot) if isinstance(parsed, float) else parsed

        initial = list(map(resolve, instruction.results.lower(), into))
        return cls.of(instruction, list(map(resolve, instruction.sources, sources)), guard, initial)


def _no_such_form(opcode: str, results: int, sources: int) -> str:
    if not forms(opcode):
        return f'"{opcode}" is not in the table of instructions; add it to dialects/ptx/instructions.py'
    counts = " or ".join(f"{len(form.results)} and {len(form.sources)}" for form in forms(opcode))
    return f"{opcode} has {results} results and {sources} sources here, but takes {counts}"


def _verify_slot(opcode: str, slot: str, source: Source) -> None:
    if isinstance(source, str):
        known = source in SPECIAL_REGISTERS or source == SHARED_MEMORY or _PARAMETER.fullmatch(source)
        if slot == "s" and known:
            return
        given = f'the name "{source}"'
    elif isinstance(source, int):
        bits = SLOT_BITS.get(slot, 32)
        if slot.islower() and slot != "s" and -(1 << bits - 1) <= source < 1 << bits:
            return
        given = f"the literal {source}"
    else:
        expected = SLOT_TYPES.get(slot)
        if source.type is expected or source.type == expected:
            return
        given = f"a register of type {source.type}"
    if slot == "s":
        wanted = f"one of {', '.join(SPECIAL_REGISTERS)}, {SHARED_MEMORY} or paramN"
    elif slot == "n":
        wanted = "a 32-bit literal"
    else:
        wanted = f"an {SLOT_TYPES[slot]} register" + (" or a literal that fits one" if slot.islower() else "")
    raise VerifyException(f"{opcode} is given {given} where it takes {wanted}")


def _print_slots(printer: Printer, form: str, slots: str, sources: Sequence[Source]) -> None:
    first, *separators = form.format(*"\0" * len(sources)).split("\0")
    printer.print_string(first)
    for slot, source, separator in zip(slots.lower(), sources, separators):
        if isinstance(source, str):
            printer.print_string(f'"{source}"')
        elif not isinstance(source, int):
            printer.print_ssa_value(source)
        elif slot in _FLOAT_CODES and math.isfinite(number := bits_float(source, slot)):
            text = f"{number:.9g}" if slot == "f" else repr(number)  # Nine digits identify an f32.
            printer.print_string(re.sub(r"^(-?\d+)(?=e|$)", r"\1.0", text))
        else:
            printer.print_string(str(source) if abs(source) < 1 << 20 else hex(source))
        printer.print_string(separator)


def _parse_slots(parser: Parser, nesting: int = 0) -> list[_Parsed]:
    """Parse operands into a flat list. The brackets are dropped, because the instruction table has them."""
    slots: list[_Parsed] = []
    while True:
        if nesting == 0 and parser.parse_optional_punctuation("["):
            slots += _parse_slots(parser, 1)
            parser.parse_punctuation("]")
        elif nesting < 2 and parser.parse_optional_punctuation("{"):
            slots += _parse_slots(parser, 2)
            parser.parse_punctuation("}")
        elif (register := parser.parse_optional_unresolved_operand()) is not None:
            slots.append(register)
        elif (name := parser.parse_optional_str_literal()) is not None:
            slots.append(name)
        else:
            slots.append(parser.parse_number(context_msg=": a register, a literal or a quoted name"))
        if not (parser.parse_optional_punctuation(",") or parser.parse_optional_punctuation("+")):
            return slots
