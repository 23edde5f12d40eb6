"""What the tests of number formats share."""

import ml_dtypes
import numpy as np
import pytest

import warploom as wl

from ..support.graphs import THOROUGH
from ..support.kernels import interpret_everywhere, run_on_gpu
from ..support.ptxas import assemble

bf16, e4m3, e5m2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def whole(shape, dtype, order="C", seed=0):
    """Small integers, whose products every format sums exactly."""
    low = 0 if np.dtype(dtype).kind == "u" else -3
    return np.random.default_rng(seed).integers(low, 4, shape).astype(dtype, order=order)


def exact(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def places(usual, more):
    """Parameters: every case on the GPU, and on the CPU the `usual` ones, unless the run is thorough."""
    on_cpu = usual | (more if THOROUGH else {})
    return [
        *(pytest.param(False, *case, id=f"cpu-{name}") for name, case in on_cpu.items()),
        *(
            pytest.param(True, *case, id=f"gpu-{name}", marks=pytest.mark.gpu)
            for name, case in (usual | more).items()
        ),
    ]


def call(on_gpu, function, *arguments, instruction=None, **keywords):
    """The result on the GPU, or at every level. The first launch must assemble, and hold `instruction`."""
    if on_gpu:
        return run_on_gpu(function, *arguments, **keywords)
    module, options, passed = function.trace(*arguments, **keywords)
    program = wl.compile(module, **options)
    first = program.launches(*passed)[0].ptx
    assert instruction is None or instruction in first
    result = interpret_everywhere(program, passed)
    assemble(first)
    return result
