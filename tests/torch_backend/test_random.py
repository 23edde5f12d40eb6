"""Random ops have the right distributions, repeat with PyTorch's seed, and are independent of each other."""

import pytest

torch = pytest.importorskip("torch")

from warploom.frontend.torch_backend import backend, leftovers, random  # noqa: E402

F = torch.nn.functional
anywhere = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
COUNT = 8192


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    leftovers(clear=True)


def draws(x):
    return (
        torch.rand_like(x),
        torch.rand(x.shape, device=x.device),
        torch.randn_like(x),
        torch.randn_like(x, dtype=torch.float64),
        torch.randint(-3, 1000, x.shape, device=x.device),
        torch.bernoulli(x * 0.3),
        F.dropout(x, 0.25),
        torch.empty_like(x, dtype=torch.bfloat16).uniform_(-2, 3),
        torch.normal(x, 2.0),
        torch.empty_like(x).normal_(1, 3),
        torch.empty_like(x).exponential_(2),
        torch.empty_like(x).log_normal_(0, 0.5),
        torch.empty_like(x).cauchy_(1, 2).atan(),
        torch.empty_like(x).geometric_(0.3),
    )


def largest_gap(a, b):
    """Between two samples' distribution functions: the Kolmogorov-Smirnov statistic."""
    a, b = (x.flatten().double().sort().values for x in (a, b))
    points = torch.cat([a, b])
    return (torch.searchsorted(a, points) - torch.searchsorted(b, points)).abs().max() / len(a)


@anywhere
def test_distributions_and_seeds(device):
    compiled, x = torch.compile(draws, backend=backend), torch.ones(COUNT // 64, 64, device=device)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    torch.testing.assert_close(compiled(x), first, rtol=0, atol=0)
    assert not leftovers()
    for ours, theirs in zip(first, draws(x)):
        assert ours.dtype == theirs.dtype and largest_gap(ours, theirs) < 2.2 * (2 / COUNT) ** 0.5
    assert first[7].max() < 3
    rows = torch.stack([y.flatten().double().cpu() for y in (*first, *second, first[0].roll(1))])
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 4.5 / COUNT**0.5


def test_the_generator_is_philox(monkeypatch):
    """Philox2x32-10 with this key and counter is one of the generator's published test vectors."""
    seed = torch.tensor([0x13198A2E, 0x85A308D3_243F6A88 - 2**64])
    monkeypatch.setattr(torch, "randint", lambda *_, **__: seed)
    assert random.draw_seed(seed.device) is seed
    found = torch.compile(lambda x: torch.rand_like(x), backend=backend)(torch.ones(1, dtype=torch.float64))
    assert found.item() * 2**53 == 0xDD7CE038_F62A4C12 % 2**53


def test_gradients_use_the_mask_of_the_forward_pass():
    x = torch.ones(40, requires_grad=True)
    y = torch.compile(lambda x: torch.native_dropout(x, 0.5, True)[0], backend=backend)(x)
    y.sum().backward()
    assert torch.equal(x.grad, y.detach()) and set(y.tolist()) == {0, 2}


def test_eager_numbers_on_request():
    with torch._inductor.config.patch(fallback_random=True):
        found = torch.compile(lambda x: x + torch.randn(5), backend=backend)(torch.zeros(5))
    torch.manual_seed(0)
    assert torch.equal(found, torch.randn(5))


@pytest.mark.gpu
def test_replays_of_a_cuda_graph_differ():
    compiled, x = torch.compile(lambda x: F.dropout(x, 0.5), backend=backend), torch.ones(999, device="cuda")
    compiled(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = compiled(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not torch.equal(first, y) and 0.8 < y.mean() < 1.2 and not leftovers()
