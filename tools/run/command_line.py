"""The flags of `warploom-run`."""

import argparse
import math
import re
from collections.abc import Sequence

from ... import __version__
from ..command import ArgumentParser


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def _counts(text: str) -> tuple[int, ...]:
    return tuple(map(_count, re.split(r"\s*[,x]\s*", text.strip())))


def _shape(text: str) -> tuple[int, tuple[int, ...]]:
    if (match := re.fullmatch(r"(?:in)?(\d+)=(.+)", text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form in0=128x64")
    return int(match[1]), _counts(match[2])


def _scalar(text: str) -> tuple[int, float]:
    if (match := re.fullmatch(r"(?:in)?(\d+)=(-?\d+(\.\d*)?(e[-+]?\d+)?)", text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form in2=4096")
    return int(match[1]), float(match[2]) if match[3] or match[4] else int(match[2])


def _tolerance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")


def add_shape_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--size", type=_count, help="the extent of every `?` axis of the inputs")
    add("--shape", type=_shape, action="append", default=[], metavar="inN=AxB", help="one input's shape")
    add("--scalar", type=_scalar, action="append", default=[], metavar="inN=X", help="one scalar's value")


def add_compiling_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("compiling").add_argument
    add("--arch", help="the target (default: the GPU's, else sm_90a)")
    add("--entry", help="the function to run, if there are several")
    add("--tile", type=_counts, metavar="M,N,K", help="the work tile of each matmul")
    add("--stages", type=_count, help="the number of pipeline stages")
    add("--cluster", type=_count, help="the number of blocks in a cluster")
    add("--blocks", type=_count, help="the maximum number of blocks to launch")
    add("--warps", type=_count, help="the number of consumer warps in a block")
    add("--split", type=_count, help="the split-K factor: how many blocks share each reduction")
    add("--candidate", type=_count, help="take this runner-up in place of each kernel's best schedule")
    add(
        "--autotune", action="store_true", help="time the best few schedules on the GPU, and keep the fastest"
    )
    add("--merge", action=argparse.BooleanOptionalAction, help="merge all the kernels into one, or never do")
    add("--tf32", action="store_true", help="let f32 matmuls use tf32")
    add("--exact", action="store_true", help="forbid the approximations that are allowed by default")
    add("--watchdog", action="store_true", help="on the GPU, report a barrier wait that never ends")
    add("--no-trap", dest="trap", action="store_false", help="report a failed check on the GPU and carry on")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="warploom-run", description="Compile a program, run it, and check it.")
    parser.add_argument("file", help="a file of IR text at any level, or - for standard input")
    parser.add_argument("--version", action="version", version=f"warploom-run {__version__}")

    data = parser.add_argument_group("data")
    add = data.add_argument
    add(
        "--inputs",
        metavar="X.npz",
        help="the arguments, as in0, in1, ...; - is standard input (default: random)",
    )
    add("--output", metavar="Y.npz", help="save the results, then the arguments written, as out0, out1, ...")
    add("--seed", type=_count, default=0, help="the seed of the random inputs")
    add_shape_flags(data)

    add = parser.add_argument_group("running").add_argument
    add("--device", choices=("auto", "cpu", "cuda"), default="auto", help="auto uses a GPU if there is one")
    add("--level", choices=("graph", "tile", "async", "ptx"), help="interpret this level (default: tile)")
    add("--check", action="store_true", help="compare with the file's own level, on the CPU")
    add("--tolerance", type=_tolerance, help="the relative error allowed (default: by each result's dtype)")
    add("--only-blocks", type=_counts, metavar="B,B", help="interpret only these blocks of each kernel")
    add("--profile", metavar="TRACE.json", help="record the timeline on the GPU, as a Perfetto trace")
    add("--bisect", action="store_true", help="run after every pass, and name the first that breaks it")

    add_compiling_flags(parser)
    return parser


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.profile:
        if options.device == "cpu" or options.bisect or options.only_blocks or options.level:
            parser.error(
                "--profile reads a GPU's clocks; drop --device cpu, --level, --bisect and --only-blocks"
            )
        options.device = "cuda"
    if options.device == "cuda" and (
        options.bisect or options.only_blocks or options.level not in (None, "ptx")
    ):
        parser.error("--bisect, --only-blocks and --level use the interpreter; drop --device cuda")
    if options.inputs == options.file == "-":
        parser.error("standard input can hold the program or --inputs, but not both; name a file for one")
    if options.inputs and (options.size is not None or options.shape or options.scalar):
        parser.error("--size, --shape and --scalar are for random inputs; drop them or --inputs")
    if options.only_blocks and options.level == "graph":
        parser.error("the graph level has no blocks; give --only-blocks a lower --level")
    if options.bisect and options.output:
        parser.error("--bisect keeps no results; drop --output")
    return options
