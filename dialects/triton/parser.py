"""Parses Triton IR, and locates each op at the line of the user's Python."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from xdsl.context import Context
from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import CallSiteLoc, FileLineColLoc, LocationAttr, ModuleOp, NameLoc
from xdsl.ir import Attribute, Dialect, Operation
from xdsl.parser import Parser

from ..definition import Word
from ..upstream import completed
from ..upstream.parser import UpstreamParser
from . import borrowed, memory, ops  # noqa: F401 (they add their ops to OPS)
from .definition import OPS
from .types import CachePolicyAttr, DescriptorType, PointerType

_TRITONS_OWN = re.compile(r"[/\\]triton[/\\]language[/\\]")


def _context() -> Context:
    members = defaultdict[str, list[type[Operation]]](list)
    for op in (*OPS, ops.FuncOp, arith.ConstantOp):
        members[op.name.partition(".")[0]].append(op)
    context = Context()
    for name in ("builtin", "cf", "scf"):
        context.load_dialect(completed(name))
    context.load_dialect(Dialect("tile", [], [Word]))  # The generic form of our printer spells out keywords.
    for name, kinds in members.items():
        attributes: list[type[Attribute]] = [PointerType, DescriptorType, CachePolicyAttr]
        context.load_dialect(Dialect(name, kinds, attributes if name == "tt" else []))
    return context


class _BareWhile:
    """Parses an `scf.while` that carries no values, as a spin on a lock is. xDSL would want `()` first."""

    @staticmethod
    def dialect_name() -> str:
        return "scf"

    @staticmethod
    def parse(parser: Parser) -> Operation:
        parser.parse_punctuation(":")
        type, before = parser.parse_function_type(), parser.parse_region()
        parser.parse_keyword("do")
        return scf.WhileOp([], type.outputs.data, before, parser.parse_region())


class TritonParser(UpstreamParser):
    def __init__(self, text: str, name: str, first_line: int = 1) -> None:
        super().__init__(_context(), text, name, first_line)

    def _get_op_by_name(self, name: str) -> Any:
        if name == "scf.while" and self.lexer.input.content.startswith(":", self.pos):
            return _BareWhile
        op = self.ctx.get_optional_op(name)
        return op if op in OPS else super()._get_op_by_name(name)

    def parse_module(self, allow_implicit_module: bool = True) -> ModuleOp:
        """xDSL drops one number from `%h_1_2`, and could then print that value and another both as `%h_1`."""
        module = super().parse_module(allow_implicit_module)
        arguments = (x for block in module.walk_blocks() for x in block.args)
        for value in (*arguments, *(x for op in module.walk() for x in op.results)):
            value.name_hint = value.name_hint and re.sub(r"_(?=\d[\d_]*$)", ".", value.name_hint)
        return module

    def _unknown(self, name: str) -> str:
        return f"unknown op {name} in Triton IR; give the `ttir` stage, from Triton 3.6 or 3.9"

    def _parse_location(self) -> LocationAttr:
        if not self.parse_optional_keyword("callsite"):
            return super()._parse_location()
        with self.in_parens():
            callee = self._parse_location()
            self.parse_keyword("at")
            return CallSiteLoc(callee, self._parse_location())

    def written_location(self, op: Operation) -> LocationAttr:
        """The innermost call that is not in Triton's own library, or else the op's place in the text."""
        frames = self._frames(self._written_locations.get(op.location))
        return next((x for x in frames if not _TRITONS_OWN.search(x.filename.data)), op.location)

    def _frames(self, location: Attribute | None) -> Iterator[FileLineColLoc]:
        pending, seen = [location], set[str]()
        while pending:
            match location := pending.pop():
                case FileLineColLoc():
                    yield location
                case CallSiteLoc():
                    pending += [location.caller, location.callee]
                case NameLoc() if (alias := location.desc.data) not in seen:
                    seen.add(alias)
                    pending.append(self.attribute_aliases.get(alias))
