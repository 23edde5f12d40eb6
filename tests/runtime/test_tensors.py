"""What a call owes to PyTorch: it needs real memory, drops no gradient, and counts as a write."""

import pytest

import warploom as wl

from .programs import anew

torch = pytest.importorskip("torch")


@wl.kernel
def double(x, out):
    for i in wl.grid(x.shape[0], step=32):
        out.store(i, 2 * x.load(i, 32))


@pytest.fixture(params=["cpu", "fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def ones(request):
    if request.param == "fake":
        return lambda: request.getfixturevalue("fake_torch")(torch.ones(64))
    return lambda: torch.ones(64, device=request.param)


def ways_to_call(x, out):
    """Each has run before, and so is remembered."""
    kernel = anew(double)
    program = kernel.compile(x, out)
    calls = [lambda: kernel(x, out), lambda: kernel(out=out, x=x), lambda: program(x, out)]
    calls += [program.bind(x, out), kernel.prepare(x, out).call]
    for call in calls * 2:
        call()
    return calls


def test_a_write_bumps_the_version_of_that_tensor_alone(ones):
    x, out = ones(), ones()
    for call in ways_to_call(x, out):
        saved = (ones().requires_grad_() * out).sum()
        call()
        assert x._version == 0
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.backward()


def test_inference_tensors_are_written(ones):
    with torch.inference_mode():
        x, out = ones(), ones()
        calls = ways_to_call(x, out)
    calls[0]()
    assert (out == 2).all()


def test_a_gradient_is_never_dropped(ones):
    x, out = ones(), ones()
    calls = ways_to_call(x, out)
    x.requires_grad_()
    for call in calls:
        with torch.no_grad():
            call()
        with pytest.raises(wl.ArgumentError, match=r"`x`\) requires a gradient.*detach.*no_grad.*Function"):
            call()
    assert anew(double).compile(x, out).launches(x, out)


def test_a_tangent_is_never_dropped(ones):
    x, out, forward, kernel = ones(), ones(), torch.autograd.forward_ad, anew(double)
    kernel(x, out)
    with forward.dual_level(), pytest.raises(wl.ArgumentError, match="requires a gradient"):
        kernel(forward.make_dual(x, ones()), out)


@pytest.mark.parametrize("size", [0, 128])
def test_storage_that_was_freed_or_shrunk_is_refused(ones, size):
    x, out = ones()[16:], ones()[16:]
    calls = ways_to_call(x, out)
    out.untyped_storage().resize_(size)
    for call in calls:
        with pytest.raises(wl.ArgumentError, match="freed"):
            call()


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_tensors_with_no_memory_of_their_own_are_refused(ones):
    from torch._subclasses import FakeTensorMode
    from torch.testing._internal.two_tensor import TwoTensor

    kernel, x, out = anew(double), ones(), ones()
    kernel(x, out)
    zero = torch._efficientzerotensor(64, device=x.device)
    for hollow in (TwoTensor(ones(), ones()), FakeTensorMode().from_tensor(x), zero):
        with pytest.raises(wl.ArgumentError, match="memory"):
            kernel(hollow, out)
