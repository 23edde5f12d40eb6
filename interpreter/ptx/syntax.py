"""Reading the text of one PTX kernel into statements. Nothing here knows what an instruction means.

Three kinds of comment are kept for the checker's reports: `// shared NAME OFFSET BYTES`,
`// role NAME FIRST_WARP WARPS` and `// at FILE:LINE:COLUMN`.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ...dialects.ptx.ops import TENSOR_MAP_BYTES
from ...errors import CompileError
from ..checker import SharedBuffer, Site


class AddressOperand(NamedTuple):
    """`[base+offset]`, or `[tensor_map, {coordinates}]`."""

    base: str
    offset: int
    coordinates: tuple[str, ...]


Operand: TypeAlias = str | tuple[str, ...] | AddressOperand


class Statement(NamedTuple):
    opcode: str
    operands: tuple[Operand, ...]
    guard: str | None
    negated: bool
    location: str | None
    line: int
    site: Site


@dataclass
class ParsedKernel:
    """A parsed kernel. Registers are declared alone (`%x`) or in families (`%r<8>`)."""

    parameters: dict[str, int] = field(default_factory=dict)
    arguments: list[tuple[str, int, int]] = field(default_factory=list)
    """Each argument's parameter, and its offset and size there. A table of words or maps takes several."""
    directives: dict[str, int] = field(default_factory=dict)
    register_bits: dict[str, int] = field(default_factory=dict)
    shared_symbol: str | None = None
    local_bytes: dict[str, int] = field(default_factory=dict)
    strings: dict[str, bytes] = field(default_factory=dict)
    buffers: list[SharedBuffer] = field(default_factory=list)
    roles: dict[int, str] = field(default_factory=dict)
    statements: list[Statement] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)


_NAME = r"[\w$%]+"
_ENTRY = re.compile(rf"\.entry\s+{_NAME}\s*\(([^)]*)\)([^{{]*)\{{")
_PARAMETER = re.compile(rf"\.param\s+(?:\.align\s+\d+\s+)?\.[a-z](\d+)\s+({_NAME})(?:\[(\d+)\])?")
_LABEL = re.compile(rf"\s*({_NAME}):(?!:)")
_INSTRUCTION = re.compile(rf"(?:@(!?)({_NAME})\s+)?([a-z][\w.:]*)\s*(.*)")
_OPERAND = re.compile(r"\[([^\]]*)\]|[{(]([^})]*)[})]|([^,\s]+)")
_ADDRESS = re.compile(rf"\s*({_NAME})\s*(?:\+\s*(-?(?:0x[0-9a-fA-F]+|0|[1-9]\d*)))?\s*(?:,\s*\{{(.*)\}})?\s*")


def parse(text: str) -> ParsedKernel:
    entries = list(_ENTRY.finditer(text))
    if len(entries) != 1:
        raise CompileError(f"the simulator runs PTX with one .entry, and this has {len(entries)}")
    (entry,), source = entries, ParsedKernel()
    head = text[: entry.start()]
    for bits, name, count in _PARAMETER.findall(entry[1]):
        source.parameters[name] = size = int(bits) // 8 * int(count or 1)
        step = min(size, TENSOR_MAP_BYTES) if bits == "8" else int(bits) // 8
        source.arguments += [(name, offset, step) for offset in range(0, size, step)]
    source.directives = {name: int(value) for name, value in re.findall(r"\.(\w+)\s+(\d+)", entry[2])}
    if shared := re.search(rf"\.extern\s+\.shared[^;]*?({_NAME})\[\]", head):
        source.shared_symbol = shared[1]
    for name, values in re.findall(rf"\.global[^;]*?({_NAME})\[\d+\]\s*=\s*\{{([\d,\s]*)\}}", head):
        source.strings[name] = bytes(map(int, values.split(",")))
    _parse_body(source, text[entry.end() : text.rindex("}")], first_line=text.count("\n", 0, entry.end()) + 1)
    return source


def _parse_body(source: ParsedKernel, body: str, first_line: int) -> None:
    location = None
    for number, line in enumerate(body.split("\n"), first_line):
        code, _, comment = line.partition("//")
        if comment.startswith(" at "):
            location = comment[4:].strip()
        elif comment:
            _parse_annotation(source, comment)
        where = f"{location} (PTX line {number})" if location else f"PTX line {number}"
        for part in code.split(";"):
            while label := _LABEL.match(part):
                source.labels[label[1]] = len(source.statements)
                part = part[label.end() :]
            if (part := part.strip()).startswith("."):
                _parse_declaration(source, part, where)
            elif part:
                source.statements.append(_parse_instruction(part, location, number, where))


def _parse_annotation(source: ParsedKernel, comment: str) -> None:
    if found := re.fullmatch(r" (shared|role) (.+) (\d+) (\d+)\s*", comment):
        kind, name, start, size = found[1], found[2], int(found[3]), int(found[4])
        if kind == "shared":
            source.buffers.append(SharedBuffer(name, start, size))
        else:
            for warp in range(start, start + size):
                source.roles.setdefault(warp, name)


def _parse_declaration(source: ParsedKernel, text: str, where: str) -> None:
    if registers := re.fullmatch(r"\.reg\s+\.(?:pred|[bsuf](16|32|64|128))\s+(.*)", text):
        for name, count in re.findall(rf"({_NAME})(?:<(\d+)>)?", registers[2]):
            names = [f"{name}{index}" for index in range(int(count))] if count else [name]
            source.register_bits |= dict.fromkeys(names, int(registers[1] or 1))
    elif local := re.fullmatch(rf"\.local\s+\.align\s+\d+\s+\.b(\d+)\s+({_NAME})\[(\d+)\]", text):
        source.local_bytes[local[2]] = int(local[1]) // 8 * int(local[3])
    elif not text.startswith(".pragma"):
        raise CompileError(f"{where}: the simulator does not know the declaration `{text}`")


def _parse_instruction(text: str, location: str | None, line: int, where: str) -> Statement:
    if not (found := _INSTRUCTION.fullmatch(text)):
        raise CompileError(f"{where}: `{text}` is not a PTX instruction")
    negation, guard, opcode, rest = found.groups()
    operands: list[Operand] = []
    for address, vector, word in _OPERAND.findall(rest):
        if word or vector:
            operands.append(word or _split(vector))
        elif parts := _ADDRESS.fullmatch(address):
            operands.append(AddressOperand(parts[1], int(parts[2] or "0", 0), _split(parts[3] or "")))
        else:
            raise CompileError(f"{where}: `[{address}]` is not an address")
    return Statement(opcode, tuple(operands), guard, bool(negation), location, line, Site(opcode, where))


def _split(names: str) -> tuple[str, ...]:
    return tuple(names.replace(",", " ").split())
