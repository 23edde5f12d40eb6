"""The library's functions, and a user's kernel with its backward function, are differentiable."""

import pytest

import warploom as wl
from warploom import kernels

torch = pytest.importorskip("torch")

from warploom.frontend.torch_backend import backend, custom_op  # noqa: E402

from ..support.gradients import anywhere, as_accurate, cases, half, thorough  # noqa: E402

F = torch.nn.functional
OFFSETS = [2, 9, 9, 37]


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def grouped(a, b, _):
    parts = [a[start:end] @ matrix for start, end, matrix in zip(OFFSETS, OFFSETS[1:], b)]
    return F.pad(torch.cat(parts), [0, 0, OFFSETS[0], len(a) - OFFSETS[-1]])


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


FUNCTIONS = {
    "matmul": (kernels.matmul, torch.matmul, lambda: [half(3, 10, 16), half(16, 24)]),
    "broadcast_matmul": (kernels.matmul, torch.matmul, lambda: [half(2, 1, 10, 16), half(3, 16, 8)]),
    "softmax": (kernels.softmax, lambda x: x.softmax(-1), lambda: [half(2, 5, 24)]),
    "rms_norm": (
        kernels.rms_norm,
        lambda x, w: F.rms_norm(x, [24], w, 1e-6),
        lambda: [half(9, 24), half(24)],
    ),
    "plain_layer_norm": (kernels.layer_norm, lambda x: F.layer_norm(x, [24]), lambda: [half(24)]),
    "layer_norm": (
        kernels.layer_norm,
        lambda x, *rest: F.layer_norm(x, [24], *rest),
        lambda: [half(2, 9, 24), half(24), half(24)],
    ),
    "cross_entropy": (
        lambda x, labels: kernels.cross_entropy(x, labels, 3),
        lambda x, labels: F.cross_entropy(wide(x), labels, ignore_index=3, reduction="none"),
        lambda: [half(9, 24), torch.arange(9)],
    ),
    "conv2d": (
        lambda x, w, b: kernels.conv2d(x, w, (2, 1), 1, bias=b, groups=2).relu_(),
        lambda x, w, b: F.conv2d(x, w, b, (2, 1), 1, 1, 2).relu_(),
        lambda: [half(2, 16, 7, 6), half(16, 8, 3, 3), half(16)],
    ),
    "grouped_matmul": (
        kernels.grouped_matmul,
        grouped,
        lambda: [half(40, 16), half(3, 16, 24), torch.tensor(OFFSETS)],
    ),
    "attention": (
        lambda *xs: kernels.attention(*xs, causal=True),
        lambda *xs: F.scaled_dot_product_attention(*xs, is_causal=True),
        lambda: [half(1, 40, 2, 16).transpose(1, 2) for _ in range(3)],
    ),
    "log_sum_exp": (
        lambda q, k: kernels.attention(q, k, k.detach(), lse=True)[1].to(q.dtype),
        lambda q, k: (q @ k.mT / 4).logsumexp(-1),
        lambda: [half(1, 2, 40, 16), half(1, 2, 40, 16)],
    ),
}


@cases(FUNCTIONS, ["matmul", "cross_entropy"])
def test_in_eager_mode(name, device):
    ours, eager, inputs = FUNCTIONS[name]
    as_accurate(ours, eager, inputs(), device)


@cases(FUNCTIONS, ["matmul"])
def test_in_a_compiled_graph(name, device):
    ours, eager, inputs = FUNCTIONS[name]
    chosen = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(lambda *xs: ours(*xs), backend=chosen, fullgraph=True, dynamic=True)
    as_accurate(compiled, eager, inputs(), device)


@thorough
def test_an_empty_batch():
    x, weight = torch.ones(0, 8, requires_grad=True), torch.ones(8, requires_grad=True)
    kernels.rms_norm(x, weight).sum().backward()
    assert x.grad.shape == (0, 8) and weight.grad.equal(torch.zeros(8))


def test_a_second_derivative_is_refused():
    a, b = half(10, 16).requires_grad_(), half(16, 24).requires_grad_()
    (slope,) = torch.autograd.grad(kernels.matmul(a, b).sum(), a, create_graph=True)
    with pytest.raises(wl.ArgumentError, match="matmul has no second derivative"):
        (slope.sum() + a.sum()).backward()


def test_a_tensor_that_is_read_as_a_number_does_not_lose_its_gradient():
    with pytest.raises(wl.ArgumentError, match="`alpha` requires a gradient"):
        kernels.saxpy(torch.ones((), requires_grad=True), torch.ones(4), torch.ones(4))


def test_an_argument_with_no_gradient_is_refused():
    with pytest.raises(wl.ArgumentError, match=r"`seed` requires a gradient.*only by q, k, v, bias"):
        kernels.attention(*[half(1, 1, 8, 16)] * 3, seed=half(1).requires_grad_())


@wl.kernel
def power(x, weight, N: wl.Const, factor=1.0):
    out = wl.empty(x.shape, x.dtype)
    for i in wl.grid(x.shape[0], step=64):
        tile = x.load(i, 64) ** N * factor
        out.store(i, tile if weight is None else tile * weight.load(i, 64))
    return out


def power_backward(gradient, x, N, factor):
    return power(x, gradient, N - 1, factor * N)


POWER = custom_op("gradient_tests::power", power, torch.ones(1), None, 2, backward=power_backward)


@anywhere
def test_a_kernel_and_its_backward_function(device):
    """The op takes other shapes, dtypes and constants than its examples, and None, and a defaulted scalar."""
    x = torch.randn(70, device=device, dtype=torch.float64, requires_grad=True)
    compiled = torch.compile(
        lambda x: POWER(x, None, 3, factor=0.5), backend=backend, fullgraph=True, dynamic=True
    )
    for found, wanted in (compiled(x), 1.5 * x**2), (POWER(x, None, 3), 3 * x**2):
        torch.testing.assert_close(torch.autograd.grad(found.sum(), x)[0], wanted)
    with pytest.raises(wl.ArgumentError, match="gave 1 gradients; give one, or None, for each of x, weight"):
        POWER(x, x, 3).sum().backward()


def test_a_backward_function_with_an_unknown_parameter():
    with pytest.raises(wl.ArgumentError, match=r"takes `y`.*from x, weight, N, factor and result"):
        custom_op("gradient_tests::wrong", power, torch.ones(1), None, 2, backward=lambda gradient, y: y)


@wl.kernel
def numbered(x):
    x.store(wl.program_id(0), wl.full(1, wl.program_id(0), x.dtype))


def test_a_grid_and_a_library_function_as_ops():
    fill = custom_op("gradient_tests::fill", numbered[lambda given: len(given["x"])], torch.ones(1))
    softmax = custom_op("gradient_tests::softmax", kernels.softmax, torch.ones(1, 5))

    def function(x):
        fill(x)
        return softmax(x[None])

    found = torch.compile(function, backend="aot_eager", fullgraph=True)(torch.ones(5))
    torch.testing.assert_close(found, torch.arange(5.0)[None].softmax(1))
