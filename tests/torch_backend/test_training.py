"""The backward graph is compiled, gives the right gradients, and saves little."""

import copy
import os
import subprocess
import sys
import weakref
from collections import Counter
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from warploom.frontend.torch_backend import backend, compiler, leftovers, lifetimes  # noqa: E402
from warploom.frontend.torch_backend.calls import in_pytorch  # noqa: E402
from warploom.frontend.torch_backend.dropout import MASK  # noqa: E402
from warploom.tools.bench.training import SmallGpt  # noqa: E402

from ..support.gradients import anywhere, as_accurate, cases, differentiate, half, rarely, thorough  # noqa: E402

F, randn = torch.nn.functional, torch.randn
attend = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def nothing_is_left():
    torch.compiler.reset()
    torch.manual_seed(0)
    leftovers(clear=True)
    yield
    assert leftovers() == []


def compiled(function, dynamic=False):
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)


def saved_by(function, *inputs):
    """The shapes and dtypes of the tensors that a call saves."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(*(x.detach().requires_grad_(x.is_floating_point()) for x in inputs))
    return [(x.numel(), x.dtype) for x in saved]


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def capped(q, k, v):
    ahead = torch.arange(q.shape[2], device=q.device)[:, None] - torch.arange(k.shape[2], device=q.device)
    return (torch.tanh(q @ k.mT / 20) * 5).masked_fill(ahead < 0, -torch.inf).softmax(-1) @ v


def by_hand(q, k, v):
    weights = (scores := q @ k.mT).sub(scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def with_a_scaled_gradient(q, k, v):
    """The row sum of softmax's gradient is not that of the output's here."""
    weights = (q @ k.mT / 4).softmax(-1)
    return (weights * 0.25 + (weights * 0.75).detach()) @ v


def doubled_through_a_view(x):
    y = x.sin()
    y.view(-1).mul_(2)
    return y


def heads(make=half, shared=2):
    return [make(1, 2, 40, 16), make(1, shared, 48, 16), make(1, shared, 48, 16)]


def experts(a, b, ends):
    if a.dtype == torch.bfloat16:
        return torch._grouped_mm(a, b, ends)
    return torch.cat([part @ matrix for part, matrix in zip(a.tensor_split(ends[:-1].tolist()), b)])


LAYERS = {
    "layer_norm": (lambda x, w, b: F.layer_norm(x, [24], w, b), lambda: [half(3, 7, 24), half(24), half(24)]),
    "rms_norm": (lambda x, w: F.rms_norm(x, [24], w, 1e-6), lambda: [half(21, 24), half(24)]),
    "gated_mlp": (
        lambda x, a, b, c: F.silu(x @ a) * (x @ b) @ c,
        lambda: [half(30, 16), *half(2, 16, 24), half(24, 8)],
    ),
    "weight_norm": (torch._weight_norm, lambda: [half(6, 4, 6), half(6, 1, 1)]),
    "write_to_a_view": (doubled_through_a_view, lambda: [half(5, 8)]),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w), lambda: [half(3, 8, 5), half(8)]),
    "batch_norm_and_mean": (
        lambda x, w: F.adaptive_avg_pool2d(F.batch_norm(x, None, None, w, None, True).relu(), 1),
        lambda: [last(half(4, 8, 5, 5)), half(8)],
    ),
    "embedding_and_loss": (
        lambda table, ids: F.cross_entropy(F.embedding(ids, table, 2), ids, ignore_index=1),
        lambda: [half(9, 20), torch.randint(9, [30])],
    ),
    "embedding_by_atomics": (
        lambda table, ids: F.embedding(ids, table),
        lambda: [half(70, 8), torch.randint(70, [3, 50])],
    ),
    "weighted_loss": (
        lambda x, t: F.cross_entropy(x, t, torch.arange(5.0, device=x.device).to(x), reduction="none"),
        lambda: [half(3, 5, 4, 2), torch.randint(5, [3, 4, 2])],
    ),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1), lambda: [last(half(2, 3, 9, 8))]),
    "max_pool_of_256_columns": (lambda x: F.max_pool2d(x, 2, 1, 0, (1, 2)), lambda: [half(1, 1, 3, 256)]),
    "average_pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), lambda: [half(2, 3, 9, 8)]),
    "adaptive_pool": (lambda x: F.adaptive_avg_pool2d(x, (4, 11)), lambda: [half(2, 3, 9, 8)]),
    "convolution": (
        lambda x, w, b: F.conv2d(x, w, b, 1, 1),
        lambda: [last(half(2, 8, 6, 5)), last(half(16, 8, 3, 3)), half(16)],
    ),
    "strided_groups": (
        lambda x, w: F.conv2d(x, w, None, (2, 1), 1, 1, 2),
        lambda: [half(2, 4, 7, 6), half(6, 2, 3, 3)],
    ),
    "strided_and_dilated": (
        lambda x, w: F.conv2d(x, w, None, (3, 2), (0, 3), (1, 2)),
        lambda: [half(2, 4, 8, 9), half(6, 4, 2, 3)],
    ),
    "grouped_matmul": (experts, lambda: [half(40, 16), half(3, 16, 24), torch.tensor([8, 8, 40]).int()]),
    "attention": (lambda *xs: attend(*xs, is_causal=True, enable_gqa=True), lambda: heads(shared=1)),
    "attention_with_a_mask": (attend, lambda: [*heads(), torch.arange(40)[:, None] > torch.arange(48)]),
    "attention_with_a_learnt_bias": (attend, lambda: [*heads(), half(2, 40, 48)]),
    "attention_with_a_permuted_bias": (
        lambda q, k, v, bias: attend(q, k, v, bias.permute(2, 0, 1)),
        lambda: [*heads(), half(40, 48, 2)],
    ),
    "attention_written_out": (capped, heads),
    "attention_written_out_with_a_learnt_bias": (
        lambda q, k, v, bias: (q @ k.mT / 4 + bias).softmax(-1) @ v,
        lambda: [*heads(), half(40, 48)],
    ),
    "attention_written_out_with_shared_keys": (
        lambda q, *xs: capped(q, *(x.expand(-1, 2, -1, -1) for x in xs)),
        lambda: heads(shared=1),
    ),
    "attention_with_large_scores": (lambda q, k, v: (q @ k.mT * 30).softmax(-1) @ v, heads),
    "attention_with_a_softmax_by_hand": (by_hand, heads),
    "attention_with_a_scaled_gradient": (with_a_scaled_gradient, heads),
}


@cases(
    LAYERS,
    [
        "layer_norm",
        "weight_norm",
        "write_to_a_view",
        "embedding_and_loss",
        "embedding_by_atomics",
        "max_pool",
        "strided_groups",
        "attention_written_out",
    ],
)
def test_gradients_are_as_accurate_as_eager(name, device):
    function, inputs = LAYERS[name]
    as_accurate(compiled(function), function, inputs(), device)


@cases(LAYERS, ["batch_norm_and_mean"])
def test_dynamic_shapes(name, device):
    function, inputs = LAYERS[name]
    as_accurate(compiled(function, dynamic=True), function, inputs(), device)


@pytest.fixture
def traced_only(monkeypatch):
    """PyTorch runs the graphs that would have been compiled."""
    monkeypatch.setattr(compiler._Rewriter, "rewritten", lambda self: self.module)


@pytest.mark.parametrize(
    "function",
    [capped, by_hand, lambda *xs: attend(*xs, dropout_p=0.1), lambda q, k, v: (q @ k.mT).relu() @ v],
)
def test_no_scores_are_saved(function, traced_only):
    assert max(saved_by(compiled(function), *heads(randn)))[0] == 2 * 48 * 16


def test_no_scores_are_saved_under_autocast_and_checkpointing(traced_only):
    def function(*inputs):
        return checkpoint(capped, *inputs, use_reentrant=False)

    with torch.autocast("cpu", torch.bfloat16):
        assert max(saved_by(compiled(function), *heads(randn)))[0] == 2 * 48 * 16
        as_accurate(compiled(function), capped, heads(randn), "cpu")


def test_only_a_true_softmax_gradient_is_rewritten(traced_only):
    as_accurate(compiled(with_a_scaled_gradient), with_a_scaled_gradient, heads(), "cpu")


def test_a_loss_saves_its_narrow_logits(traced_only):
    loss = compiled(lambda x, w, labels: F.cross_entropy((x @ w).float(), labels))
    saved = saved_by(loss, half(30, 8), half(8, 50), torch.arange(30))
    assert [dtype for size, dtype in saved if size == 30 * 50] == [torch.bfloat16]


@anywhere
@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_saves_a_seed_and_follows_manual_seed(device, checkpointed):
    def plain(x):
        return F.dropout(x, 0.5)

    function = compiled((lambda x: checkpoint(plain, x, use_reentrant=False)) if checkpointed else plain)
    x, results = torch.ones(300, device=device, requires_grad=True), []
    assert saved_by(function, x) == [(2, torch.int64)]
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        results.append(function(x))
    assert results[0].equal(results[2]) and not results[0].equal(results[1]) and 0.7 < results[0].mean() < 1.3
    assert torch.autograd.grad(results[1].sum(), x)[0].equal(results[1])


def test_pytorch_computes_the_same_mask():
    seed = torch.tensor([2**62 + 12345, 2**32 - 50])
    assert compiled(lambda seed: MASK(seed, [5, 20], 0.3))(seed).equal(MASK(seed, [5, 20], 0.3))


@anywhere
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=thorough)])
def test_both_passes_of_attention_drop_the_same_weights(device, dtype):
    """With the identity as its values, attention gives its weights."""
    q, k = (randn(1, 2, 32, 32, device=device, dtype=dtype) for _ in range(2))
    v = torch.eye(32, device=device, dtype=dtype).repeat(1, 2, 1, 1)
    found = differentiate(compiled(lambda *xs: attend(*xs, dropout_p=0.5)), [q, k, v])
    kept = found[0] != 0
    wanted = differentiate(lambda q, k, v: ((q @ k.mT / 32**0.5).softmax(-1) * kept * 2) @ v, [q, k, v])
    assert 0.4 < kept.float().mean() < 0.6
    torch.testing.assert_close(found, wanted, atol=8 * torch.finfo(dtype).eps, rtol=0.02)


@pytest.mark.gpu
def test_a_deterministic_step_repeats_bit_for_bit(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with torch.device("cuda"):
        model, tokens = SmallGpt(512, 1024, 256, 1, 4).bfloat16(), torch.randint(512, (8, 1025))
    torch.use_deterministic_algorithms(True)
    try:
        step = compiled(model)
        first, *others = (torch.autograd.grad(step(tokens), [*model.parameters()]) for _ in range(6))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(x, y) for other in others for x, y in zip(first, other))
    assert {x.reason for x in leftovers(clear=True)} == {"its sums must be deterministic"}


def test_a_saved_tensor_is_freed_after_its_last_use():
    graph, alive = torch.fx.Graph(), []
    doubled = graph.call_function(torch.mul, (graph.placeholder("x"), 2))
    graph.output(graph.call_method("apply_", (doubled, graph.placeholder("probe"))))
    arguments = [torch.ones(1), lambda x: alive.append(first() is not None) or x]
    first = weakref.ref(arguments[0])
    compiler._taking_a_list(torch.fx.GraphModule({}, graph))(arguments)
    assert alive == [False]


def test_a_second_derivative_is_refused(traced_only):
    x = torch.ones(3, requires_grad=True)
    (slope,) = torch.autograd.grad(compiled(lambda x: x.sin().sum())(x), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        slope.sum().backward()


def losses(model, batches, compile, accumulated=2):
    """Train with autocast, gradient accumulation and AdamW."""
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, foreach=True)
    forward, step, found = compile(model), compile(optimizer.step), []
    for number, batch in enumerate(batches, 1):
        with torch.autocast(batch.device.type, torch.bfloat16):
            found.append(forward(batch))
        found[-1].backward()
        if number % accumulated == 0:
            step()
            optimizer.zero_grad()
    return torch.stack(found).detach()


@rarely
def test_a_small_gpt_follows_eager(device, monkeypatch):
    """The text counts upwards in steps, which the model must learn from the tokens before."""
    monkeypatch.undo()
    steps, shape, sizes = (200, (16, 128), (128, 2)) if device == "cuda" else (3, (2, 20), (32, 1))
    with torch.device(device):
        model = SmallGpt(64, shape[1], *sizes, heads=2, checkpointed=True)
        starts, strides = (
            torch.randint(64, (2 * steps, shape[0], 1)),
            torch.randint(1, 4, (2 * steps, shape[0], 1)),
        )
        batches = (starts + strides * torch.arange(shape[1] + 1)) % 64
    eager = losses(copy.deepcopy(model), batches, lambda function: function)
    ours = losses(model, batches, lambda function: torch.compile(function, backend=backend))
    torch.testing.assert_close(ours[:6], eager[:6], atol=0.02, rtol=0)
    if device == "cuda":
        torch.testing.assert_close(*(x.view(-1, 40).mean(1) for x in (ours, eager)), atol=0.05, rtol=0.1)
        assert ours[-40:].mean() < ours[0] / 8


def test_data_parallel_on_two_ranks():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*command, "--nproc-per-node=2", Path(__file__).parents[2] / "examples" / "data_parallel.py"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.stdout.count("has the gradients of the whole batch") == 2, done.stderr


@anywhere
def test_a_gradient_is_written_over_the_logits(device, monkeypatch):
    def loss(x, weight, labels):
        return F.cross_entropy((x @ weight).flatten(0, 1), labels)

    written, build = [], compiler._Rewriter._built
    monkeypatch.setattr(lifetimes, "LEAST_BYTES", 30 * 48 * 2)
    monkeypatch.setattr(
        compiler._Rewriter, "_built", lambda self, part: written.extend(part.written) or build(self, part)
    )
    as_accurate(compiled(loss), loss, [half(2, 15, 8), half(8, 48), torch.arange(30)], device)
    assert [node.meta["val"].shape for node in written] == [(30, 48)]

    step, x = compiled(loss), half(2, 15, 8).to(device).requires_grad_()
    arguments = x, half(8, 48).to(device), torch.arange(30, device=device)
    wanted, again = torch.autograd.grad(step(*arguments), x), step(*arguments)
    for retained in (True, False):
        torch.testing.assert_close(torch.autograd.grad(again, x, retain_graph=retained), wanted)
    assert len(written) == 2


def test_a_backward_graph_is_cut_to_free_what_was_saved(monkeypatch):
    regions = []
    monkeypatch.setattr(lifetimes, "LEAST_BYTES", 0)

    def built(_, part):
        regions.append(part)
        return lambda values, *tensors: in_pytorch(part, values, tensors)

    monkeypatch.setattr(compiler._Rewriter, "_built", built)

    def chain(x, *weights):
        for weight in weights:
            x = (x @ weight).sin()
        return x

    as_accurate(compiled(chain), chain, [randn(64, 8), *randn(4, 8, 8)], "cpu")
    assert len(regions) >= 4


def test_pytorch_repeats_nothing_that_an_earlier_region_computed(monkeypatch):
    graphs, boxed = [], compiler._taking_a_list
    monkeypatch.setattr(
        compiler, "_taking_a_list", lambda module: graphs.append(module.graph) or boxed(module)
    )
    x = torch.rand(5, requires_grad=True)
    compiled(lambda x: (y := x.sin().exp()).lgamma() * y)(x).sum().backward()
    ops = [str(node.target) for graph in graphs for node in graph.nodes]
    left = {x.op: x.occurrences for x in leftovers(clear=True)}
    assert Counter(op for op in ops if op.startswith("aten.")) == left
    assert left.keys() == {"aten.lgamma.default", "aten.digamma.default"}


def test_an_error_in_compiling_the_backward_graph_leaves_it_to_pytorch(monkeypatch):
    monkeypatch.setattr(compiler, "reuse_saved", lambda graph: 1 / 0)
    x = torch.randn(5, requires_grad=True)
    (found,) = torch.autograd.grad(torch.compile(lambda x: x.sin().sum(), backend=backend)(x), x)
    torch.testing.assert_close(found, x.cos())
    assert [left.op for left in leftovers(clear=True)] == ["the whole backward graph"]


@pytest.mark.parametrize("axis, largest", [(2, 2 * 48 * 16), (1, 4 * 48 * 16)])
def test_repeated_heads_are_saved_once(axis, largest, traced_only):
    """Along axis 1 the copies are not side by side, so they are not the groups of `enable_gqa`."""

    def function(q, k, v):
        return attend(q, *(x.unsqueeze(axis).expand(1, 2, 2, 48, 16).reshape(1, 4, 48, 16) for x in (k, v)))

    inputs = [half(1, 4, 20, 16), *heads()[1:]]
    assert max(size for size, _ in saved_by(compiled(function), *inputs)) == largest
    if axis == 2:
        as_accurate(compiled(function), function, inputs, "cpu")


@pytest.mark.parametrize("bias", [[], [randn(200)]])
def test_the_logits_are_freed_before_the_layers_below_a_tied_head(bias, monkeypatch):
    regions = []
    monkeypatch.setattr(lifetimes, "LEAST_BYTES", 30_000)
    monkeypatch.setattr(
        compiler._Rewriter,
        "_built",
        lambda _, part: regions.append(part) or (lambda n, *xs: in_pytorch(part, n, xs)),
    )

    def model(tokens, table, *weights):
        x = table[tokens]
        for weight in weights[:12]:
            x = (x @ weight).sin()
        return F.cross_entropy(F.linear(x, table, *weights[12:]), tokens)

    as_accurate(compiled(model), model, [torch.arange(64), randn(200, 8), *randn(12, 8, 8), *bias], "cpu")
    assert [sum(x.target is torch.ops.aten.mm.default for x in part.nodes) for part in regions[1:]] == [
        0,
        2,
        24,
    ]
    assert regions[1].written
