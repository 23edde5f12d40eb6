"""The example kernels of the `language` benchmark suite, on small inputs."""

import os

import pytest

import warploom as wl
from warploom.tools.bench import plain_kernels

torch = pytest.importorskip("torch")
language = pytest.importorskip("warploom.tools.bench.language")

THOROUGH = os.environ.get("WARPLOOM_THOROUGH") == "1"
# The other kernels take long to simulate, and other tests simulate what they are made of.
SIMULATED = ("histogram", "prefix_sums", "recurrence_by_scan", "adamw")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


def call(name, device, *arguments):
    if device == "cuda":
        return getattr(plain_kernels, name)(*arguments)
    module, options, passed = getattr(plain_kernels, name).trace(*arguments)
    level = "ptx" if THOROUGH or name in SIMULATED else "async"
    return wl.compile(module, **options).interpret(*passed, level=level)


@pytest.mark.parametrize("name", language.CASES)
def test_kernel(name, device):
    with torch.device(device):
        case = language.CASES[name](small=True)
    assert case.check(call(name, device, *case.inputs, *case.settings)) is None
    assert all(case.check(peer(*case.inputs)) is None for peer in case.peers.values())


def test_adamw_takes_one_launch_for_a_list(device):
    with torch.device(device):
        lists, peer = language.optimisers(small=True)
    call("adamw", device, *lists, 1, language.RATE, language.DECAY, 2)
    peer.step()
    assert language.disagreement(lists[0], peer) is None
