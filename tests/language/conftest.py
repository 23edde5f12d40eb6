"""The `run` fixture: a kernel at every level of the interpreter, and in a copy of each test on the GPU."""

import pytest

from ..support.kernels import run_on_cpu, run_on_gpu


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    return run_on_gpu if request.param == "gpu" else run_on_cpu
