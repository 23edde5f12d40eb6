"""Checks gradients against f64, allowing twice the error that eager PyTorch has in the same dtype."""

import pytest
import torch

from .graphs import THOROUGH

thorough = pytest.mark.skipif(not THOROUGH, reason="set WARPLOOM_THOROUGH=1")
anywhere = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
rarely = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=thorough), pytest.param("cuda", marks=pytest.mark.gpu)]
)


def cases(table, always):
    """(name, device) for each case. On a CPU, only those in `always` run by default."""
    on_cpu = [pytest.param(name, "cpu", marks=[] if name in always else [thorough]) for name in table]
    on_gpu = [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in table]
    return pytest.mark.parametrize(("name", "device"), on_cpu + on_gpu)


def half(*shape):
    return torch.randn(shape).bfloat16()


def differentiate(function, inputs):
    """The result, and then the gradient of each float input."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    result = function(*inputs)
    noise = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(result)
    return [result, *torch.autograd.grad(result, [x for x in inputs if x.requires_grad], noise)]


def as_accurate(ours, eager, inputs, device):
    """Errors are 2-norms. One rounding is always allowed, since eager may be exact by luck."""
    inputs = [x.to(device) for x in inputs]
    exact = differentiate(eager, [x.double() if x.is_floating_point() else x for x in inputs])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        peers = differentiate(eager, inputs)
    for found, peer, truth in zip(differentiate(ours, inputs), peers, exact, strict=True):
        assert (found.shape, found.dtype) == (peer.shape, peer.dtype)
        rounding = torch.finfo(peer.dtype).eps / 2 * truth.norm()
        assert (found - truth).norm() <= max(2 * (peer - truth).norm(), rounding)
