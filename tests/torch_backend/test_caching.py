"""A graph that is in the disk cache is not traced again, and behaves as it did when it was compiled."""

import os

import pytest

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from warploom.frontend.torch_backend import backend, compiler, leftovers, programs  # noqa: E402

anywhere = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def traces(monkeypatch, tmp_path):
    """A list that grows whenever AOTAutograd is used."""
    calls, aot_autograd = [], compiler.aot_autograd
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "aot_autograd", lambda **k: calls.append(k) or aot_autograd(**k))
    return calls


def afresh(function, *calls, **keywords):
    """The results of some calls, as a new process would make them."""
    torch.compiler.reset()
    leftovers(clear=True), programs(clear=True)
    compiled = torch.compile(function, backend=backend, **keywords)
    return [compiled(*arguments) for arguments in calls]


def step(x, state):
    state += (x.T * torch.tensor([0.1, -torch.inf], device=x.device)).clamp(min=-1).lgamma()
    return (state * x.shape[1]).sum(1).view(1, -1), x.shape[1] + 1


@anywhere
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_second_process_traces_nothing(traces, device, dynamic):
    x, reports = torch.rand(2, 5, device=device), []
    for _ in range(2):
        state, expected = (torch.ones(5, 2, device=device) for _ in range(2))
        torch.testing.assert_close(afresh(step, (x, state), dynamic=dynamic)[0], step(x, expected))
        torch.testing.assert_close(state, expected)
        reports.append((leftovers(), state._version, [each.program.ir("tile") for each in programs()]))
    assert len(traces) == 1 and reports[0] == reports[1] and all(reports[0])


def test_a_result_that_is_a_view_stays_one(traces):
    for _ in range(2):
        x = torch.arange(4.0)
        ((view, other),) = afresh(lambda x: (x[1:], x + 1), (x,))
        assert view._base is x and (view.tolist(), other.tolist()) == ([1, 2, 3], [1, 2, 3, 4])
    assert len(traces) == 1


def attended(x, weight, count):
    count += 1
    heads = checkpoint(lambda x: (x @ weight).tanh(), x, use_reentrant=False)[None, None]
    return torch.nn.functional.scaled_dot_product_attention(
        heads, heads, heads, is_causal=True
    ).mT, x.argmax()


@anywhere
@pytest.mark.parametrize("dynamic, dtype", [(False, torch.float16), (True, torch.float32)])
def test_a_second_process_traces_no_training_step(traces, device, dynamic, dtype):
    def gradients(function):
        count = torch.zeros((), device=device)
        y, largest = function(x, weight, count)
        first = torch.autograd.grad(y, [x, weight], given, retain_graph=True)
        return y, largest, count, first, torch.autograd.grad(y.sum(), weight)

    given = torch.randn(1, 1, 16, 8, device=device, dtype=dtype)
    for _ in range(2):
        x, weight = (torch.randn(n, 16, device=device, dtype=dtype).div(4).requires_grad_() for n in (8, 16))
        found = gradients(lambda *arguments: afresh(attended, arguments, dynamic=dynamic)[0])
        torch.testing.assert_close(found, gradients(attended), atol=1e-2, rtol=1e-2)
    assert len(traces) == 1 and not leftovers()


def test_what_compiling_assumed_is_still_guarded(traces):
    def pooled(x, window):
        return torch.nn.functional.avg_pool1d(x, 2, window.shape[0])

    calls = [(torch.randn(4, 24), torch.empty(n)) for n in (2, 3)]
    afresh(pooled, calls[0], dynamic=True)
    torch.testing.assert_close(afresh(pooled, *calls, dynamic=True), [pooled(*x) for x in calls])
    assert len(traces) == 2


def test_a_second_process_compiles_the_variants_that_the_first_did_not_need(traces):
    def centred(x):
        return x - x.amax(1, keepdim=True)

    calls = [(torch.randn(300, 50),), (torch.randn(3, 5000),)]
    afresh(centred, calls[0], dynamic=True)
    torch.testing.assert_close(afresh(centred, *calls, dynamic=True), [centred(*x) for x in calls])
    assert len(traces) == 1 and not leftovers()


def test_layouts_options_and_settings_tell_graphs_apart(traces):
    x = torch.randn(4, 4)
    for given, exact, autocasts in [
        (x, False, False),
        (x.T, False, False),
        (x, True, False),
        (x, False, True),
    ]:
        with torch.autocast("cpu", enabled=autocasts):
            found, wanted = afresh(lambda x: x @ x, (given,), options={"exact": exact})[0], given @ given
        torch.testing.assert_close(found, wanted)
    assert len(traces) == 4


@torch.library.custom_op("caching::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: twice(x) + y,
        lambda x, y: x.mul_(2) + y,
    ],
    ids=["a custom op", "a write to shared memory"],
)
def test_graphs_that_need_more_of_pytorch_are_not_kept(traces, function):
    for _ in range(2):
        ours, theirs = torch.arange(4.0), torch.arange(4.0)
        (found,) = afresh(function, (ours[:3], ours[1:]))
        torch.testing.assert_close((found, ours), (function(theirs[:3], theirs[1:]), theirs))
    assert len(traces) == 2


def test_any_entry_may_be_lost_or_damaged(traces, tmp_path):
    x = torch.randn(8)
    for damaged in range(-1, 3):
        if damaged >= 0:
            os.truncate(sorted(tmp_path.iterdir())[damaged], 40)
        torch.testing.assert_close(afresh(lambda x: x.exp() + 1, (x,))[0], x.exp() + 1)
    assert len(traces) == 2


def test_a_backward_graph_that_was_compiled_under_other_settings_is_not_kept(traces):
    def square(x):
        return x @ x

    x, matmul = torch.randn(4, 4, requires_grad=True), torch.backends.cuda.matmul
    usual = matmul.fp32_precision
    for precision in ("tf32", usual, usual):
        (y,) = afresh(square, (x,))
        matmul.fp32_precision = precision
        try:
            y.sum().backward()
        finally:
            matmul.fp32_precision = usual
    assert len(traces) == 2
