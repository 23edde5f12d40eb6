"""Finding the syntax tree of a Python function.

Files and notebook cells are in `linecache`. The text of `python -c` is in the command line, and that of
`exec` is usually a string in some caller's frame. What was typed at the prompt is in its history, and a file
on standard input can be read again; what came through a pipe is gone. Each candidate is compiled, and the one
that yields the function's own code wins, so an edited file or a similar string is not mistaken for it.
"""

import ast
import linecache
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import decode_source
from mmap import ACCESS_READ, mmap
from types import CodeType
from typing import NamedTuple
from weakref import WeakKeyDictionary

Definition = ast.FunctionDef | ast.Lambda


class PythonSource(NamedTuple):
    file: str
    lines: list[str]
    definition: Definition


_CONTINUATIONS = (" ", "\t", ")", "]", "}", "#")  # What a line starts with if a statement began before it.
_FOUND: WeakKeyDictionary[CodeType, dict[str, PythonSource | None]] = WeakKeyDictionary()


def source_of(code: CodeType, near: PythonSource | None = None) -> PythonSource | None:
    """Return the source of `code`, or None if it cannot be found. It may be in the same text as `near`."""
    by_file = _FOUND.setdefault(code, {})  # Code objects compare equal across files.
    if by_file.get(code.co_filename) is None:
        by_file[code.co_filename] = _search(code, near)
    return by_file[code.co_filename]


def _search(code: CodeType, near: PythonSource | None) -> PythonSource | None:
    remembered = "".join(linecache.getlines(code.co_filename))
    linecache.checkcache(code.co_filename)
    # From Python 3.13 the prompt's text is kept apart, where `inspect` finds it only for a whole function.
    at_prompt = getattr(linecache, "_getlines_from_code", lambda _: [])
    fresh = "".join(linecache.getlines(code.co_filename) or at_prompt(code))
    texts = [fresh, remembered, "".join(near.lines) if near else ""]
    if not fresh:
        mark = "lambda" if code.co_name == "<lambda>" else f"def {code.co_name}"
        typed = _standard_input() if code.co_filename.startswith("<stdin") else ()
        texts += [text for text in (*typed, *_strings_at_hand()) if mark in text]
    # Notebooks and pytest compile a changed tree, so there only the name and the line can agree.
    text = next((text for text in texts if text and code in _parse(text)[1]), fresh)
    definitions = [node for node in _parse(text)[0] if _defines(node, code)]
    if not definitions:
        return None
    return PythonSource(code.co_filename, text.splitlines(keepends=True), definitions[-1])


def _standard_input() -> Iterator[str]:
    """Yield a file redirected to standard input, and then each statement that was typed at the prompt."""
    with suppress(OSError, ValueError, SyntaxError), mmap(0, 0, access=ACCESS_READ) as file:
        yield decode_source(file[:])
    if readline := sys.modules.get("readline"):
        statement = ""
        for number in range(readline.get_current_history_length(), 0, -1):
            entry = f"{readline.get_history_item(number)}\n"
            if not entry.startswith("@") and not statement.startswith(_CONTINUATIONS):
                statement = ""
            statement = entry + statement
            if not statement.startswith(_CONTINUATIONS):
                yield statement


def _strings_at_hand() -> Iterator[str]:
    yield from sys.orig_argv
    frame = sys._getframe()  # pyright: ignore[reportPrivateUsage]
    while frame := frame.f_back:
        for value in (*frame.f_locals.values(), *frame.f_code.co_consts, *frame.f_globals.values()):
            if type(value) is str:
                yield value


@lru_cache(maxsize=16)
def _parse(text: str) -> tuple[list[Definition], set[CodeType]]:
    """The definitions in a text, outermost first, and the code of each."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return [], set()
    return [node for node in ast.walk(tree) if isinstance(node, Definition)], set(_nested(module))


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _defines(node: Definition, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = min(part.lineno for part in (node, *node.decorator_list))
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    if (code.co_name, code.co_firstlineno) != ("<lambda>", node.lineno):
        return False
    # A line may hold several lambdas: ours is the innermost whose body covers all the instructions.
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return all(
        start <= (line or 0, column or 0) and (last or 0, past) <= end
        for line, last, column, past in code.co_positions()
        if past
    )
