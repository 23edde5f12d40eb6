"""Runs warploom's command-line programs and filecheck in the test's process, sparing Python's start-up."""

import io
import sys
from importlib import import_module
from typing import NamedTuple

MAINS = {
    "warploom-opt": "warploom.tools.opt",
    "warploom-run": "warploom.tools.run",
    "warploom-explain": "warploom.tools.explain",
    "filecheck": "filecheck.main",
}


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str


def command(name, *arguments, stdin=""):
    """Run one program, as a shell would."""
    arguments = [str(argument) for argument in arguments]
    if name == "filecheck":
        arguments.insert(0, name)
    main = import_module(MAINS[name]).main
    given = stdin if isinstance(stdin, bytes) else stdin.encode()
    streams = [io.TextIOWrapper(io.BytesIO(data), "utf-8", write_through=True) for data in (given, b"", b"")]
    saved = sys.stdin, sys.stdout, sys.stderr
    sys.stdin, sys.stdout, sys.stderr = streams
    try:
        status = main(arguments)
    except SystemExit as exit:
        status = exit.code
    finally:
        sys.stdin, sys.stdout, sys.stderr = saved
    return Outcome(status or 0, *(stream.buffer.getvalue().decode() for stream in streams[1:]))
