"""`warploom-explain`: says why a program is as fast as it is, and what to change. It needs no GPU."""

import argparse
from collections.abc import Sequence

from .. import __version__
from .command import ArgumentParser, exit_status, read_input, write_whole
from .run.command_line import add_compiling_flags, add_shape_flags

TOOL = "warploom-explain"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(prog=TOOL, description="Say why a program is as fast as it is. No GPU is needed.")
    parser.add_argument("file", help="a file of IR text at any level, or - for standard input")
    parser.add_argument("--version", action="version", version=f"{TOOL} {__version__}")
    parser.add_argument(
        "--json", metavar="FILE", help="write the figures here; - prints them instead of the summary"
    )
    parser.add_argument("-o", "--output", metavar="REPORT.html", help="write the whole report here")
    parser.add_argument("--card", help="predict for the H100 or the H200 (default: the GPU here, else H100)")
    parser.add_argument(
        "--machine",
        metavar="NAME[,KEY=VALUE...]",
        help="cost it on a model of another kind of accelerator: systolic or dataflow",
    )
    add_shape_flags(parser.add_argument_group("shapes"))
    add_compiling_flags(parser)
    flags = parser.parse_args(arguments)
    return exit_status(TOOL, lambda: _explain(flags))


def _explain(flags: argparse.Namespace) -> int:
    # After parsing, so that --help does not wait for NumPy and xDSL.
    from ..dialects import reader
    from ..explain.machines import machine_from
    from ..explain.subject import assumed
    from ..frontend.compile import compile_own
    from ..frontend.levels import collector_paused
    from ..frontend.program import subject_of
    from ..passes.options import Options
    from .run.data import with_scalars

    study = machine_from(flags.machine)
    options = {name: getattr(flags, name) for name in Options.__dataclass_fields__}
    with collector_paused():
        program = compile_own(reader.parse(*read_input(flags.file)), options)
        if flags.scalar:
            given, _ = assumed(program.parameters, flags.size, dict(flags.shape))
            subject = subject_of(program, with_scalars(given, dict(flags.scalar)), None, {}, flags.card)
        else:
            subject = subject_of(program, (), flags.size, dict(flags.shape), flags.card)
        report = study(subject)
        files = [
            (path, make()) for path, make in ((flags.json, report.json), (flags.output, report.html)) if path
        ]
    for path, text in files:
        if path != "-":
            write_whole(path, text.encode())
    print("".join(text for path, text in files if path == "-") or f"{report}\n", end="")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
