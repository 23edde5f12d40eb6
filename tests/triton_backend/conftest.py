"""`device`: runs a test inside `enabled()`, on the CPU at the `tile` and `ptx` levels, and on a GPU."""

import os

import pytest

from warploom.frontend import triton_backend


def pytest_generate_tests(metafunc):
    """The `ptx` level is slower, so CI runs there only the tests that ask for the fixture `simulated`."""
    if "device" in metafunc.fixturenames:
        deep = os.environ.get("WARPLOOM_THOROUGH") or "simulated" in metafunc.fixturenames
        places = ["tile", *["ptx"] * bool(deep), pytest.param("cuda", marks=pytest.mark.gpu)]
        metafunc.parametrize("device", places, indirect=True)


@pytest.fixture
def simulated():
    pass


@pytest.fixture
def device(request):
    import torch

    torch.manual_seed(0)
    triton_backend.fallbacks(clear=True)
    on_gpu = request.param == "cuda"
    with (
        triton_backend.enabled("tile" if on_gpu else request.param),
        torch.device("cuda" if on_gpu else "cpu"),
    ):
        yield request.param
    assert triton_backend.fallbacks() == []
