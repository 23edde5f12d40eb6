"""The `model` suite: the time that `program.explain()` predicts, over the cases of the other suites."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch

from ... import kernels
from ...dialects.writer import write
from ...frontend.parallel import MAX_WORKERS
from . import attention, formats, gemm, memory, operators, sources
from .contest import Inputs, contest, normal, rotating
from .predicting import predicted
from .preparing import load_ahead, prepared
from .report import Row, with_progress

# These are too small or too skewed to reach either limit of the roofline.
AWKWARD_SHAPES = [(1024,) * 3, (3000,) * 3, (128, 8192, 8192), (512, 512, 16384), (8192, 8192, 512)]


class PredictionCase(NamedTuple):
    name: str
    inputs: Callable[[], Inputs]
    trace: Callable[..., tuple[Any, dict[str, Any], list[Any]]]
    """Returns the source, its options and the program's arguments for given inputs."""

    def __str__(self) -> str:
        return self.name


def _gemm(case: gemm.GemmCase) -> PredictionCase:
    return PredictionCase(str(case), case.inputs, lambda *inputs: (sources.gemm(*case), {}, list(inputs)))


def _library_case(case: Any, kernel: Any, *scalars: float, **keywords: Any) -> PredictionCase:
    return PredictionCase(str(case), case.inputs, lambda *inputs: kernel.trace(*scalars, *inputs, **keywords))


def _quantized_inputs() -> Inputs:
    return normal(16, operators.K), *kernels.quantize(normal(operators.COLUMNS, operators.K).T)


def _cases(quick: bool) -> list[PredictionCase]:
    streams = [memory.MemoryCase(name, *shape) for name, x in memory.OPERATIONS.items() for shape in x.shapes]
    cases = [
        *(_gemm(gemm.GemmCase(m, n, k, "kn")) for m, n, k in (*gemm.SHAPES, *AWKWARD_SHAPES)),
        *(_library_case(x, x.operation.ours, *x.operation.scalars) for x in streams),
        *(_library_case(x, kernels.attention, causal=x.causal) for x in (*attention.CASES, attention.DECODE)),
        *(
            PredictionCase(str(x), partial(x.make, x.size), partial(x.ours.trace, **x.keywords))
            for x in formats._cases(4096)
        ),
        PredictionCase("convolution", operators.image_inputs, partial(kernels.conv2d.trace, padding=1)),
        PredictionCase("int4 weights, 16 rows", _quantized_inputs, kernels.quantized_matmul.trace),
    ]
    return cases[:: 3 if quick else 1]


def rows(quick: bool) -> Iterator[Row]:
    cases = _cases(quick)
    traces = [case.trace(*case.inputs()) for case in cases]
    with ThreadPoolExecutor(MAX_WORKERS) as workers:
        predictions = [
            workers.submit(
                predicted, x if isinstance(x, str) else write(x), options, [*map(_geometry, arguments)]
            )
            for x, options, arguments in traces
        ]
        programs = prepared({n: (source, options) for n, (source, options, _) in enumerate(traces)})
        load_ahead([(programs[n], tuple(arguments)) for n, (_, _, arguments) in enumerate(traces)])
    errors = []
    for n, case in enumerate(with_progress("model", cases)):
        inputs = rotating(case.inputs)
        calls = {id(x[0]): case.trace(*x)[2] for x in inputs}

        def run(first: torch.Tensor, *_: torch.Tensor, n: int = n, calls: Any = calls) -> torch.Tensor:
            return programs[n](*calls[id(first)])

        # The other suites check these programs' results.
        score = contest({}, inputs, lambda _: None, True, {"ours": run})["ours"]
        if score.burst is None:
            yield {"case": case.name, "failure": str(score.failure)}
            continue
        found = predictions[n].result()
        errors.append(100 * abs(found["seconds"] / score.burst - 1))
        yield {
            "case": case.name,
            "bound": max(found["kernels"], key=lambda kernel: kernel["seconds"])["bound"],
            "predicted us": found["seconds"] * 1e6,
            "measured us": score.burst * 1e6,
            "error %": errors[-1],
        }
    for name, fold in (("median", median), ("worst", max)) if errors else ():
        yield {"case": f"{name} of {len(errors)}", "error %": fold(errors)}


def _geometry(argument: Any) -> Any:
    if not isinstance(argument, torch.Tensor):
        return argument
    return str(argument.dtype).removeprefix("torch."), tuple(argument.shape), argument.stride()
