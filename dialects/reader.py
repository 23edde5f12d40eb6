"""Reads a program at any level, from a file, from text or from a module, and returns verified IR."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from io import StringIO

from xdsl.context import Context
from xdsl.dialects.builtin import (
    Builtin,
    DenseResourceAttr,
    FileLineColLoc,
    IntAttr,
    ModuleOp,
    StringAttr,
    UnknownLoc,
)
from xdsl.ir import Operation
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, ParseError, VerifyException

from ..errors import CompileError
from . import source as sources
from .location import refuse
from .registry import context
from .schedule import upgrade_spellings
from .upstream import foreign, linalg, through_iree
from .upstream.normalise import normalise
from .upstream.parser import UpstreamParser
from .verify import verify

Source = str | os.PathLike[str] | ModuleOp

# A message quotes at most this many characters on either side of a syntax error.
QUOTED_CHARACTERS = 60
_TRITON = re.compile(r'^[ \t]*(?:module *\{ *)?"?tt\.func\b', re.MULTILINE)
# What a file that does not parse probably is, by its suffix.
_OTHER_LANGUAGES = {
    ".py": 'Python; run it, and there call `program.explain()` or save `program.ir("tile")`',
    ".ptx": "PTX, which is only ever written; for IR at the `ptx` level, leave out `-t ptx`",
}


def read(source: Source) -> ModuleOp:
    """A private, verified copy of the program, in which each op has a location.

    A string is IR text if it has a line break or a brace and names no file; otherwise it is a path.
    """
    if isinstance(source, ModuleOp):
        return _copy(source)
    if isinstance(source, str) and ("\n" in source or "{" in source) and not os.path.isfile(source):
        return parse(source, "<text>")
    if not isinstance(source, str | os.PathLike):
        remedy = "; give `jax.jit(f).lower(...).as_text()`" * type(source).__module__.startswith("jax")
        raise CompileError(
            f"a program must be a path, IR text or a ModuleOp, not {type(source).__name__}{remedy}"
        )
    if not os.fspath(source):
        raise CompileError("the program is an empty string; give a path, IR text or a ModuleOp")
    return parse(sources.load(source), os.fspath(source))


def parse(
    text: str,
    name: str,
    first_line: int = 1,
    dialects: Context | None = None,
    checked: bool = True,
    implicit_module: bool = True,
) -> ModuleOp:
    """Parse `text`, which starts at line `first_line` of the file `name`, and verify it if `checked`."""
    text = sources.tidy(text)
    sources.check_limits(text, name, first_line)
    if _TRITON.search(text):
        return _parse_triton(text, name, first_line, checked, implicit_module)
    dialects = dialects or context()
    if not dialects.allow_unregistered and (dialect := foreign.dialect_for_iree(text)):
        module, resources = _lowered(text, dialect, name, first_line, dialects)
        return _finished(module, resources, checked)
    if not dialects.allow_unregistered and (refusal := foreign.first_refusal(text)):
        raise _syntax_error(text, name, first_line, *refusal)
    module, parser = _parsed(text, name, first_line, partial(UpstreamParser, dialects), implicit_module)
    _finished(module, parser.resources, checked)
    for op in module.walk():  # This follows verification, so that its errors point into the text.
        op.location = parser.written_location(op)
    return module


def _parse_triton(text: str, name: str, first_line: int, checked: bool, implicit_module: bool) -> ModuleOp:
    # Few programs are Triton's, and defining its ops takes time.
    from .triton.branches import structure_branches
    from .triton.parser import TritonParser

    module, parser = _parsed(text, name, first_line, TritonParser, implicit_module)
    structure_branches(module)
    if checked:
        verify(module)
    for op in module.walk():
        op.location = parser.written_location(op)
    return module


def _finished(module: ModuleOp, resources: Mapping[str, bytes], checked: bool) -> ModuleOp:
    normalise(module, resources)
    upgrade_spellings(module)
    if checked:
        verify(module)
    return module


def _lowered(
    text: str, dialect: str, name: str, first_line: int, dialects: Context
) -> tuple[ModuleOp, Mapping[str, bytes]]:
    """Parse what IREE makes of a text. The user never sees that, so no location may point into it."""
    lowered, unseen = (
        through_iree.lower(text, dialect, name, first_line, dialects),
        f"{name} (lowered by IREE)",
    )
    module, parser = _parsed(lowered, unseen, 1, partial(UpstreamParser, dialects), implicit_module=True)
    file = StringAttr(name)
    last = FileLineColLoc(file, IntAttr(first_line), IntAttr(1))
    for op in module.walk():
        place = parser.written_location(op)
        if isinstance(place, FileLineColLoc) and place.filename.data == through_iree.UNNAMED:
            last = FileLineColLoc(file, IntAttr(max(place.line.data, 1) + first_line - 1), place.column)
        elif isinstance(place, FileLineColLoc) and place.filename.data != unseen:
            last = place
        op.location = last
    return module, parser.resources


def _parsed(
    text: str, name: str, first_line: int, kind: Callable[..., UpstreamParser], implicit_module: bool
) -> tuple[ModuleOp, UpstreamParser]:
    parser = None
    try:
        parser = kind(text, name, first_line)
        if parser._current_token.span.start >= len(text):
            raise CompileError(f"{name}:{first_line}: there is no program here, only white space or comments")
        module = parser.parse_module(implicit_module)
    except ParseError as error:
        raise _syntax_error(text, name, first_line, error.span.start, error.msg) from None
    except CompileError:
        raise
    except Exception as error:
        # On much malformed input, xDSL's parsers raise an arbitrary Python exception.
        position = parser.pos if parser else 0
        raise _syntax_error(text, name, first_line, position, _describe(error)) from error
    if isinstance(module.location, UnknownLoc):
        module.location = parser.place(0)
    return module, parser


def _describe(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"nesting passes the limit of {sources.MAX_NESTING} brackets; flatten it"
    if isinstance(error, DiagnosticException):
        return str(error)
    return f"cannot parse what ends here ({str(error) or 'it is malformed'})"


def _syntax_error(text: str, name: str, first_line: int, position: int, message: str) -> CompileError:
    if language := _OTHER_LANGUAGES.get(os.path.splitext(name)[1]):
        return CompileError(f"{name}: this is not MLIR but {language}")
    if text.startswith("HloModule"):
        return CompileError(
            f"{name}: this is not MLIR but XLA's HLO; give StableHLO, as JAX's `as_text()` writes it"
        )
    position = min(position, len(text.rstrip()))
    start = text.rfind("\n", 0, position) + 1
    line = first_line + text.count("\n", 0, start)
    before = text[max(start, position - QUOTED_CHARACTERS) : position].lstrip()
    after = text[position : position + QUOTED_CHARACTERS].partition("\n")[0]
    quoted = "".join(character if character.isprintable() else " " for character in before + after)
    message = "".join(x if x.isprintable() else ascii(x)[1:-1] for x in " ".join(message.split()))
    return CompileError(
        f"{name}:{line}:{position - start + 1}: {message}\n  {quoted}\n  {' ' * len(before)}^"
    )


def _copy(module: ModuleOp) -> ModuleOp:
    """Clone a module. One that uses xDSL's own linalg ops or resources is printed and parsed instead."""
    dialects = context()

    def is_ours(op: Operation) -> bool:
        resources = any(isinstance(value, DenseResourceAttr) for value in op.properties.values())
        return type(op) is dialects.get_optional_op(op.name) and not resources

    if all(map(is_ours, module.walk())):
        return _finished(module.clone(), {}, checked=True)
    text = StringIO()
    printer = Printer(text, print_generic_format=True, print_debuginfo=True)
    printer.print_op(module)
    printer.print_metadata([Builtin])
    copy = parse(text.getvalue(), "<module>", checked=False)
    for op in list(copy.walk()):
        if isinstance(op, linalg.NamedOp):
            _restore_body(op)
    verify(copy)
    return copy


def _restore_body(op: linalg.NamedOp) -> None:
    """Give an op the body that its name implies. The body that xDSL builds lacks the casts of mixed types."""
    try:
        model = op.of(op.inputs, op.outputs, dict(op.properties))
    except VerifyException as error:
        raise refuse(op, f"{op.name}: {error}") from None
    op.detach_region(0).erase()
    op.add_region(model.detach_region(0))
    model.erase()
    for nested in op.walk():
        nested.location = op.location
