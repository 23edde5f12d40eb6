"""The error reporting and file handling that the command-line programs share."""

import argparse
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ..dialects import source
from ..errors import WarploomError
from ..runtime.files import replace_file

REFUSED = 1
BAD_USAGE = 2
# The exit statuses that a shell reports for a program killed by SIGINT or SIGPIPE.
INTERRUPTED = 130
PIPE_CLOSED = 141


class ToolError(WarploomError):
    """A command-line program could not do what its arguments ask."""


class ArgumentParser(argparse.ArgumentParser):
    """Reports a bad command line in one line, without the whole usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(BAD_USAGE, f"{self.prog}: error: {message}; see {self.prog} --help\n")


def exit_status(tool: str, body: Callable[[], int]) -> int:
    """Run a program's body. Any failure becomes one message on stderr, unless WARPLOOM_TRACEBACK is set."""
    try:
        status = body()
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits.
        return PIPE_CLOSED
    except Exception as error:
        if os.environ.get("WARPLOOM_TRACEBACK"):
            raise
        print(f"{tool}: error: {_describe(error)}", file=sys.stderr)
        return REFUSED


def _describe(error: Exception) -> str:
    if isinstance(error, WarploomError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"out of memory. {error}".strip()
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"internal error: {type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {error}. "
        "This is a bug in warploom; set WARPLOOM_TRACEBACK=1 for the details to report"
    )


def read_input(path: str) -> tuple[str, str]:
    """Return the text of a file, or of standard input for `-`, and its name for use in messages."""
    if path == "-":
        return source.decode(sys.stdin.buffer, "<stdin>"), "<stdin>"
    return source.load(path), path


def write_whole(path: str, data: bytes) -> None:
    """Write a file atomically."""
    try:
        replace_file(path, data)
    except OSError as error:
        raise ToolError(f"{path}: cannot write the file: {error.strerror}") from None
