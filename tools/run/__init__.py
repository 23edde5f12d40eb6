"""`warploom-run`: compiles a program, runs it on a GPU or in the interpreter, and checks its results."""

from collections.abc import Sequence

from ..command import exit_status
from .command_line import parse_arguments


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(arguments)

    def run() -> int:
        from .running import run_file  # After parsing, so that --help does not wait for NumPy and xDSL.

        return run_file(options)

    return exit_status("warploom-run", run)
