"""`warploom-opt`: reads IR at any level, runs passes on it, and prints IR or PTX.

It accepts the flags of `xdsl-opt`, and xDSL's passes as well as warploom's. Unlike `xdsl-opt`, it reports a
failure as one message that names the file and line, and writes no output.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches
from io import StringIO

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.printer import Printer
from xdsl.syntax_printer import SyntaxPrinter
from xdsl.transforms import get_all_passes
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError, DiagnosticException

from .. import __version__
from ..dialects import reader, source
from ..dialects.registry import context
from ..dialects.verify import verify
from ..dialects.writer import write
from ..errors import CompileError
from .command import ArgumentParser, ToolError, exit_status, read_input, write_whole

SEPARATOR = "// -----"


def _command_line() -> ArgumentParser:
    parser = ArgumentParser(prog="warploom-opt", description="Run passes on IR, and print IR or PTX.")
    add = parser.add_argument
    add("input_file", nargs="?", default="-", help="a file of IR text (default: standard input)")
    add("-p", "--passes", default="", help="a pipeline, such as 'lower-to-ptx{tile=128,256,64 stages=3},cse'")
    add(
        "-t",
        "--target",
        choices=("mlir", "ptx"),
        default="mlir",
        help="what to print; ptx finishes the lowering",
    )
    add("-o", "--output-file", default="-", help="the file to write (default: standard output)")
    add("-f", "--frontend", choices=("mlir",), default="mlir", help="the input's format")
    add("-v", "--version", action="version", version=f"warploom-opt {__version__}")
    flags = {
        "--list-passes": "list warploom's passes and exit",
        "--split-input-file": f"treat the parts between `{SEPARATOR}` lines as separate programs",
        "--print-between-passes": "print the IR after each pass but the last",
        "--time-passes": "print how long each pass takes",
        "--print-op-generic": "print in MLIR's generic form",
        "--print-no-properties": "in generic form, print properties as attributes, as older MLIR reads them",
        "--syntax-highlight": "print in colour",
        "--no-implicit-module": "require the input to be one builtin.module",
        "--print-debuginfo": "print each op's location",
        "--verify-diagnostics": "print a compile error as output, and continue with status 0",
        "--parsing-diagnostics": "the same, but only for errors while parsing",
        "--disable-verify": "do not verify the input, nor the result of each pass",
        "--allow-unregistered-dialect": "accept unknown ops in generic form",
    }
    for flag, help in flags.items():
        add(flag, action="store_true", help=help)
    return parser


def _own_passes() -> dict[str, Callable[[], type[ModulePass]]]:
    from .universe import UNIVERSE  # Imported late, since loading every pass would slow a run that uses none.

    return UNIVERSE.all_passes


def _pipeline(text: str) -> list[ModulePass]:
    if not text.strip():
        return []
    available = get_all_passes() | _own_passes()
    try:
        specifications = list(parse_pipeline(text))
    except ArgSpecParseError as error:
        problem = str(error).strip().rpartition("\n")[2].strip()
        raise ToolError(f"cannot parse the pipeline {text!r}: {problem}") from None
    passes = []
    for specification in specifications:
        if (name := specification.name) not in available:
            close = get_close_matches(name, available, n=1)
            raise ToolError(
                f"unknown pass {name}; " + (f"did you mean {close[0]}?" if close else "see --list-passes")
            )
        try:
            passes.append(available[name]().from_pass_spec(specification))
        except (ValueError, TypeError) as error:
            raise ToolError(f"bad option for {name}: {error}") from None
    return passes


def _chunks(text: str, split: bool) -> Iterator[tuple[str, int]]:
    """Yield each separate program in the text, with the line that it starts on."""
    line = 1
    for chunk in text.split(SEPARATOR) if split else [text]:
        yield chunk, line
        line += chunk.count("\n")


def _apply(passes: Sequence[ModulePass], module: ModuleOp, name: str, options: argparse.Namespace) -> None:
    dialects = context()
    for number, step in enumerate(passes, 1):
        start = time.perf_counter()
        try:
            step.apply(dialects, module)
        except DiagnosticException as error:
            raise CompileError(f"{name}: {step.name}: {error}") from error
        if options.time_passes:
            print(f"Pass {step.name} took {time.perf_counter() - start} seconds")
        try:
            if not options.disable_verify:
                verify(module)
        except CompileError as error:
            raise CompileError(f"{error} (after the pass {step.name})") from error
        if options.print_between_passes and number < len(passes):
            print(f"IR after {step.name}:\n{write(module)}")


def _print(module: ModuleOp, options: argparse.Namespace) -> str:
    if options.target == "mlir" and (options.syntax_highlight or options.print_no_properties):
        printer = (SyntaxPrinter if options.syntax_highlight else Printer)(stream := StringIO())
        printer.print_generic_format, printer.print_debuginfo = (
            options.print_op_generic,
            options.print_debuginfo,
        )
        printer.print_properties_as_attributes = options.print_no_properties
        printer.print_op(module)
        return f"{stream.getvalue()}\n"
    if options.target == "mlir":
        return write(module, options.print_debuginfo, options.print_op_generic)
    from ..dialects.levels import level_of
    from ..lowering.pipelines import lower
    from ..lowering.printer import print_module
    from ..passes.options import Options

    if level_of(module) != "ptx":
        lower(module, "ptx", Options())
    return print_module(module)


def _process(
    text: str, name: str, line: int, passes: Sequence[ModulePass], options: argparse.Namespace
) -> str:
    dialects, module = context(), None
    dialects.allow_unregistered = options.allow_unregistered_dialect
    try:
        checked, implicit = not options.disable_verify, not options.no_implicit_module
        module = reader.parse(text, name, line, dialects, checked, implicit_module=implicit)
        _apply(passes, module, name, options)
        return _print(module, options)
    except CompileError as error:
        if options.verify_diagnostics or (options.parsing_diagnostics and module is None):
            return f"{error}\n"
        raise


def _run(options: argparse.Namespace) -> int:
    if options.list_passes:
        for name, factory in sorted(_own_passes().items()):
            summary = (factory().__doc__ or "").strip().partition("\n")[0]
            print(f"{name:28} {summary}")
        return 0
    passes = _pipeline(options.passes)
    text, name = read_input(options.input_file)
    chunks = _chunks(source.tidy(text), options.split_input_file)
    output = f"{SEPARATOR}\n".join(
        _process(chunk, name, line, passes, options) for chunk, line in chunks
    ).encode()
    if options.output_file == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(output)
    else:
        write_whole(options.output_file, output)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _command_line().parse_args(arguments)
    return exit_status("warploom-opt", lambda: _run(options))


if __name__ == "__main__":
    sys.exit(main())
