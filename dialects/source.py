"""Turns a file's bytes into text, and refuses what is not a program of reasonable size before parsing it."""

import json
import os
import re
from typing import BinaryIO

from ..errors import CompileError
from .upstream import through_iree

MAX_BYTES = 256 << 20  # Room for 64 million 16-bit weights written in hexadecimal.
MAX_VALUE_MENTIONS = 1_000_000  # About 300,000 ops, which take a minute to parse.
MAX_LIST_ITEMS = 4_000_000  # Constants written as lists of this many numbers also take a minute.
MAX_NESTING = 50  # The parser, the passes and the interpreter all recurse into regions.

BYTECODE_MAGIC = b"ML\xefR"
ZIP_MAGIC = b"PK\x03\x04"
_BRACKETS = re.compile(r'"(?:[^"\\\n]++|\\.)*+"|//[^\n]*+|(?P<open>[(\[{])|(?P<close>[)\]}])')


def load(path: str | os.PathLike[str]) -> str:
    """The text of the file at `path`."""
    name = os.fspath(path)
    try:
        with open(name, "rb") as file:
            return decode(file, name)
    except OSError as error:
        raise CompileError(f"{name}: cannot read the file: {error.strerror}") from None
    except ValueError as error:
        raise CompileError(f"{name!r} is not a file's name: {error}") from None


def decode(file: BinaryIO, name: str) -> str:
    """The text of an open file, in UTF-8, UTF-16 or UTF-32. Python's JSON reader tells the three apart."""
    data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise _too_large(name)
    if data.startswith(BYTECODE_MAGIC):
        return through_iree.as_text(data, name)
    if data.startswith(ZIP_MAGIC):
        raise CompileError(
            f"{name}: this is an archive; open a saved program with `wl.load`, and give arrays as --inputs"
        )
    # A comment in a legacy encoding does no harm, and anywhere else the parser will point at it.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise CompileError(f"{name}: this is not a text file; give a program in MLIR's text form, as UTF-8")
    return text


def _too_large(name: str) -> CompileError:
    return CompileError(
        f"{name}: larger than the limit of {MAX_BYTES >> 20} MiB; pass big weights as arguments"
    )


def tidy(text: str) -> str:
    """The text without a byte-order mark, and with every kind of line ending made a newline."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def check_limits(text: str, name: str, first_line: int = 1) -> None:
    if len(text) > MAX_BYTES:
        raise _too_large(name)
    if text.count("%") > MAX_VALUE_MENTIONS:
        raise CompileError(
            f"{name}: mentions values more than the limit of {MAX_VALUE_MENTIONS:,} times; split it"
        )
    if text.count(",") > MAX_LIST_ITEMS:
        raise CompileError(
            f"{name}: lists pass the limit of {MAX_LIST_ITEMS:,} items; write big constants in hexadecimal"
        )
    depth = 0
    for match in _BRACKETS.finditer(text):
        depth += (match.lastgroup == "open") - (match.lastgroup == "close")
        if depth > MAX_NESTING:
            line = first_line + text.count("\n", 0, match.start())
            raise CompileError(
                f"{name}:{line}: nesting passes the limit of {MAX_NESTING} brackets; flatten it"
            )
