"""The body of `warploom-run`: it compiles a file, runs it, and checks the results."""

import argparse
import json
import time
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from ...dialects import reader
from ...dialects.levels import LEVELS, architecture_of, entry_of, level_of
from ...errors import DeviceError
from ...frontend.compile import compile, options_for
from ...frontend.program import Program, profile
from ...frontend.progress import Progress
from ...lowering.pipelines import pipeline
from ...passes.options import Options
from ...passes.triton import lower_triton
from ...runtime.device import Device, device
from ...runtime.driver import import_cupy
from ..command import ToolError, read_input, write_whole
from . import data
from .bisection import bisect
from .job import Job, Outcome

PREVIEWED_ELEMENTS = 6


def run_file(flags: argparse.Namespace) -> int:
    source = lower_triton(reader.parse(*read_input(flags.file)))
    options = options_for(source, {field.name: getattr(flags, field.name) for field in fields(Options)})
    function, start = entry_of(source, options.entry), level_of(source)
    gpu, why_not = _choose_gpu(flags, options.arch or architecture_of(source).name)
    inputs = data.inputs_of(function)
    if flags.inputs:
        arguments = data.load_arguments(flags.inputs, inputs)
    else:
        arguments = data.random_arguments(inputs, flags.seed, flags.size, dict(flags.shape))
        arguments = data.with_scalars(arguments, dict(flags.scalar))
    job = Job(source, options, arguments, flags.tolerance, flags.only_blocks)
    if flags.bisect:
        bisect(job, pipeline(flags.level or "ptx", options, start))
        return 0

    program = compile(source, **asdict(options))
    began, level = time.perf_counter(), None
    if gpu:
        outcome, place = _on_gpu(job, program, gpu), f"on the {gpu.name}"
    else:
        level = flags.level or _default_level(start, flags.check)
        outcome, place = _on_cpu(job, program, level), f"on the CPU at the {level} level"
    print(
        f"ran @{function.sym_name.data} {place} in {time.perf_counter() - began:.2g} s{why_not}", flush=True
    )

    written = [number for number, parameter in enumerate(program.parameters) if parameter.written]
    outputs = outcome.results + [outcome.arguments[number] for number in written]
    if flags.output:
        data.save(flags.output, outputs)
    if flags.profile:
        trace = profile(program, [_upload(argument) for argument in job.arguments])
        write_whole(flags.profile, json.dumps(trace).encode())
        print(f"wrote {flags.profile}; open it in Perfetto")
    if flags.check and level != start:
        _check(job, outcome, written, outputs)
        return 0
    _describe(outputs, [_preview(output) for output in outputs])
    if flags.check:
        print(_without_reference(start))
    return 0


def _choose_gpu(flags: argparse.Namespace, arch: str) -> tuple[Device | None, str]:
    """Return the GPU to use, or None. The text says why there is none, if one was looked for."""
    if flags.device == "cpu" or (
        flags.device == "auto" and (flags.level or flags.only_blocks or flags.bisect)
    ):
        return None, ""
    try:
        gpu = device()
        gpu.require(arch)
        import_cupy()
    except DeviceError as error:
        if flags.device == "cuda":
            raise
        return None, f" ({error})"
    return gpu, ""


def _default_level(start: str, checking: bool) -> str:
    """Choose the highest level that has blocks. For a check, it must also be below the reference."""
    below = checking or start == "graph"
    return LEVELS[min(LEVELS.index(start) + below, len(LEVELS) - 1)]


def _listed(returned: Any) -> list[Any]:
    return [] if returned is None else list(returned) if isinstance(returned, tuple) else [returned]


def _on_cpu(job: Job, program: Program, level: str) -> Outcome:
    arguments = job.fresh_arguments()
    with Progress(f"{level} level", logs=True) as progress:
        returned = program.interpret(
            *arguments, level=level, only_blocks=job.only_blocks, progress=progress.blocks
        )
    return Outcome([np.asarray(x) for x in _listed(returned)], [np.asarray(x) for x in arguments])


def _upload(x: Any) -> Any:
    """Copy an array to the GPU as raw bits, because CuPy cannot convert every narrow float."""
    return import_cupy().asarray(x.view(f"u{x.itemsize}")).view(x.dtype) if isinstance(x, np.ndarray) else x


def _on_gpu(job: Job, program: Program, gpu: Device) -> Outcome:
    cupy = import_cupy()

    def download(x: Any) -> np.ndarray:
        return x.view(f"u{x.itemsize}").get().view(x.dtype) if isinstance(x, cupy.ndarray) else np.asarray(x)

    arguments = [_upload(argument) for argument in job.arguments]
    results = _listed(program(*arguments))
    gpu.synchronize()
    return Outcome([download(x) for x in results], [download(x) for x in arguments])


def _check(job: Job, outcome: Outcome, written: Sequence[int], outputs: Sequence[np.ndarray]) -> None:
    reference, level = job.interpret(job.source), level_of(job.source)
    verdicts = [job.judge_result(outcome, reference, number) for number in range(len(outcome.results))]
    verdicts += [job.judge_argument(outcome, reference, number) for number in written]
    _describe(outputs, [verdict.text for verdict in verdicts])
    if {verdict.compared for verdict in verdicts} == {0}:
        raise ToolError(
            "there is nothing to check: those blocks wrote nothing; give --only-blocks lower numbers"
        )
    if wrong := [f"out{number}" for number, verdict in enumerate(verdicts) if not verdict.agrees]:
        raise ToolError(
            f"check failed: the {level} level disagrees on {', '.join(wrong)}; --bisect looks for the pass"
        )
    why = "" if level == "graph" else ", the highest that this file has"
    print(f"check passed: the results agree with the {level} level{why}")


def _without_reference(level: str) -> str:
    """Return what `--check` prints when the level that ran is itself the reference."""
    found = "the checker found no fault, but " if level in ("async", "ptx") else ""
    remedy = "run it on a GPU" + " or at a lower --level" * (level != LEVELS[-1])
    return f"{found}nothing was compared: the {level} level is this file's own reference; {remedy}"


def _preview(array: np.ndarray) -> str:
    first = " ".join(
        f"{x:.4g}" if isinstance(x, float) else str(x) for x in array.flat[:PREVIEWED_ELEMENTS].tolist()
    )
    return first + " ..." * (array.size > PREVIEWED_ELEMENTS)


def _describe(outputs: Sequence[np.ndarray], remarks: Sequence[str]) -> None:
    for number, (output, remark) in enumerate(zip(outputs, remarks)):
        print(f"out{number} {data.spelled(output.dtype, output.shape)}: {remark}", flush=True)
