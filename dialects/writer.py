"""Prints a module as text that `reader.read` can read back."""

import re
from io import StringIO

from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, ModuleOp
from xdsl.ir import Attribute, Operation
from xdsl.printer import Printer

from .upstream.constants import print_dense

# Attributes too long to repeat in every type, and the stem of the aliases that stand for them.
ALIASED = {"tile.layout": "layout"}
_PLAIN = re.compile(rb"[ !#-\[\]-~]*")  # Printable, and neither a quote nor a backslash.


class _Printer(Printer):
    def __init__(self, stream: StringIO, locations: bool, generic: bool) -> None:
        super().__init__(stream, print_debuginfo=locations, print_generic_format=generic)
        self.aliases: dict[Attribute, str] = {}
        self._texts: dict[int, tuple[str, Attribute]] = {}

    def print_attribute(self, attribute: Attribute) -> None:
        """Many ops share a type or a location, so each is formatted once."""
        if id(attribute) not in self._texts:
            outer, text = self.stream, StringIO()
            self.stream = text
            self._format(attribute)
            self.stream, self._texts[id(attribute)] = outer, (text.getvalue(), attribute)
        self.stream.write(self._texts[id(attribute)][0])

    def print_bytes_literal(self, bytestring: bytes) -> None:
        if _PLAIN.fullmatch(bytestring):  # xDSL prints a byte at a time.
            self.print_string(f'"{bytestring.decode()}"')
        else:
            super().print_bytes_literal(bytestring)

    def _format(self, attribute: Attribute) -> None:
        if attribute.name in ALIASED:
            fresh = f"#{ALIASED[attribute.name]}{len(self.aliases)}"
            self.print_string(self.aliases.setdefault(attribute, fresh))
        elif isinstance(attribute, DenseIntOrFPElementsAttr):
            print_dense(self, attribute)
        else:
            super().print_attribute(attribute)

    def print_operation_type(self, op: Operation) -> None:
        # xDSL would print a location before the regions of `scf.while`, which upstream MLIR cannot parse.
        if op.name == "scf.while" and not self.print_generic_format:
            self.print_function_type(op.operand_types, op.result_types)
        else:
            super().print_operation_type(op)


def write(module: ModuleOp, locations: bool = False, generic: bool = False) -> str:
    """The module's text; with each op's `loc(...)` if `locations`, and in generic form if `generic`."""
    body = StringIO()
    printer = _Printer(body, locations, generic)
    printer.print_op(module)
    aliases = "".join(f"{alias} = {attribute}\n" for attribute, alias in printer.aliases.items())
    return f"{aliases}{body.getvalue()}\n"
