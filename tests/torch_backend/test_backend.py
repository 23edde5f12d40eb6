"""torch.compile through warploom gives what eager PyTorch gives."""

import math
import operator
import os
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import warploom as wl

from ..support.graphs import THOROUGH

torch = pytest.importorskip("torch")

from warploom.frontend.torch_backend import backend, compiler, custom_op, leftovers, regions  # noqa: E402

F = torch.nn.functional
ROOT = Path(__file__).parents[2]
anywhere = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def programs(monkeypatch):
    """The programs that the back end compiles."""
    made = []
    monkeypatch.setattr(compiler, "compile", lambda *a, **k: made.append(wl.compile(*a, **k)) or made[-1])
    torch.compiler.reset()
    torch.manual_seed(0)
    leftovers(clear=True)
    return made


def agree(function, *arguments, tolerance=1e-4, compiled=None):
    with torch.no_grad():
        found = (compiled or torch.compile(function, backend=backend, fullgraph=True))(*arguments)
        torch.testing.assert_close(found, function(*arguments), atol=tolerance, rtol=tolerance)


def pointwise(x, y):
    a = F.gelu(x) + F.gelu(y, approximate="tanh") - F.leaky_relu(x).clamp(max=0.5) * F.silu(y) + F.softplus(x)
    b = torch.where(x > y, x.abs() ** 1.5, y**2).masked_fill(x < -1, 3) + torch.add(x, y, alpha=2).round()
    return a, b, (x * 9).long() // 2 % 3, (x > 0) & ~(y > 0)


def reductions(x, y):
    return x.log_softmax(0), F.layer_norm(x + y, [12]), *x.max(1), x.var(1), x.cumsum(1), (x > 2).any()


def views(x, y):
    a, b = (x + 1).split([5, 7], 1)
    moved = torch.cat([b.flip(1), a[:, 1::2], x[:, -1:]], 1).repeat(2, 1).t() * 2
    return moved, moved.t().reshape(-1)[3:], F.pad(x, [1, 0, 2, 2], value=1).tril(), x[2], y.expand(3, -1) * 2


def rarer(x, y):
    changed = x.clone()
    changed[2:9:3, 1:] = y[1:]
    angles = torch.atan2(x, y).sinh() + x.sign() * x.fmod(0.7) + (1 / x.round()).isinf()
    whole = torch.div((x * 9).long(), -4, rounding_mode="trunc")
    return changed, angles, whole, F.normalize(x), F.pad(x, [-2, 1, 3, -1]), x[:, 0].addmv(x, y)


def gathers(x, y):
    at = (y > 0).long() * 3
    return F.embedding(at, x), x[at - 1, torch.arange(12, device=x.device)], x.gather(0, at[None])


@anywhere
@pytest.mark.parametrize("function", [pointwise, reductions, views, rarer, gathers])
def test_ops(function, device, programs):
    agree(function, torch.randn(10, 12, device=device), torch.randn(12, device=device))
    assert len(programs) == 1 and not leftovers()


@anywhere
def test_a_convolutional_block(device, programs):
    nn = torch.nn
    layers = [nn.Conv2d(4, 16, 3, 2, 1, groups=2), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    model = nn.Sequential(*layers, nn.AvgPool2d(3, 2, 1), nn.Flatten(), nn.Linear(64, 5)).to(device).eval()
    x = torch.randn(2, 4, 13, 11, device=device).to(memory_format=torch.channels_last)
    agree(model, x, tolerance=2e-3)  # cuDNN multiplies in tf32.
    assert len(programs) == 1 and not leftovers()


@anywhere
def test_group_norm_is_one_kernel(device, programs):
    x, weight, bias = (torch.randn(shape, device=device) for shape in [(16, 12, 5, 6), 12, 12])
    agree(lambda x, weight, bias: F.silu(F.group_norm(x, 4, weight, bias)), x, weight, bias)
    assert len(programs) == 1 and len(programs[0].launches(*(a.cpu() for a in (x, weight, bias)))) == 1


@anywhere
def test_an_input_comes_in_the_order_of_its_memory(device, programs):
    agree(torch.relu, torch.randn(2, 8, 5, 3, device=device).to(memory_format=torch.channels_last))
    assert "(%arg0: tensor<2x5x3x8xf32>)" in programs[0].ir("graph").replace("%0", "%arg0")


@anywhere
def test_padding_to_a_multiple(device, programs):
    def function(x):
        padded = F.pad(x, [0, -x.shape[1] % 8], value=1)
        padded[:, x.shape[1] - 2 : x.shape[1]] = x[:, :2]
        return padded.cumsum(1)

    compiled = torch.compile(function, backend=backend, dynamic=True)
    for width in (13, 19):
        agree(function, torch.randn(3, width, device=device), compiled=compiled)
    assert not leftovers()


@anywhere
def test_attention_with_dynamic_shapes_compiles_once(device, programs):
    def block(x, weight):
        batch, length, _ = x.shape
        q, k, v = F.linear(x, weight).view(batch, length, -1, 32).transpose(1, 2).split([2, 1, 1], 1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return mixed.transpose(1, 2).reshape(batch, length, -1) + x

    compiled = torch.compile(block, backend=backend, fullgraph=True)
    weight = torch.randn(128, 64, dtype=torch.bfloat16, device=device) / 8
    for shape in [(2, 37, 64), (3, 140, 64)]:
        x = torch.randn(shape, dtype=torch.bfloat16, device=device)
        torch._dynamo.mark_dynamic(x, [0, 1])
        agree(block, x, weight, tolerance=3e-2, compiled=compiled)
    assert len(programs) == 1 and not leftovers()
    assert len(programs[0].launches(*(x.cpu() for x in (x, weight)))) == 2


@anywhere
def test_floats_that_follow_from_dynamic_sizes(device, programs):
    def attention(q, k, v):
        scores = q @ k.mT * q.shape[-1] ** -0.5 / (k.shape[1] / q.shape[1]) / math.sqrt(q.shape[0])
        return scores.softmax(-1) @ v

    compiled = torch.compile(attention, backend=backend, dynamic=True)
    for queries, keys, depth in [(20, 30, 16), (9, 50, 24)]:
        arrays = [torch.randn(2, rows, depth, device=device).half() for rows in (queries, keys, keys)]
        agree(attention, *arrays, tolerance=1e-2, compiled=compiled)
    assert len(programs) == 1 and not leftovers()
    assert programs[0].ir("tile").count("host.alloc") == 1  # The result, and no scores.


@anywhere
def test_numbers_that_are_cpu_tensors(device, programs):
    agree(
        lambda x, scale: x * scale + 1, torch.randn(9, device=device), torch.tensor(0.5, dtype=torch.float64)
    )
    assert len(programs) == 1 and not leftovers()


def test_what_is_left_to_pytorch_is_reported(programs):
    def function(x):
        ordered = (x.t() * 2).lgamma()
        x.mul_(2)
        return ordered.t().reshape(-1)[: x.shape[0]] + 1, torch.zeros(x.shape[0] * 2), x.to(torch.uint16)

    compiled = torch.compile(function, backend=backend, dynamic=True)
    x, y = (same := torch.rand(5, 7) * 9), same.clone()
    torch.testing.assert_close([*compiled(x), x], [*function(y), y])
    reasons = {left.op: left.reason for left in leftovers()}
    assert "no rule" in reasons["aten.lgamma.default"] and "uint16" in reasons["aten._to_copy.default"]
    assert len(programs) == 2


def test_views_of_a_result_keep_their_layouts(programs):
    def views(x):
        y = x.T * 2
        first, second = y.T.view(4, 2, 3).split(1, 1)
        return y, first.permute(2, 1, 0), second.expand(4, 5, 3), y[1:, 2].view(torch.int32)

    found, wanted = (f(torch.arange(24.0).view(4, 6)) for f in (torch.compile(views, backend=backend), views))
    torch.testing.assert_close(found, wanted, check_stride=True)
    assert len({x.untyped_storage().data_ptr() for x in found}) == 1


def test_a_refused_region_still_runs(programs):
    a = torch.randn(64, 64).half()
    compiled = torch.compile(lambda a: a @ a, backend=backend, options={"tile": (1024, 1024, 64)})
    agree(lambda a: a @ a, a, compiled=compiled)
    assert "refused" in leftovers()[0].reason and not programs


def test_gradients_stay_right(programs):
    model = torch.nn.Sequential(torch.nn.Linear(12, 8), torch.nn.GELU(), torch.nn.LayerNorm(8))
    x = torch.randn(3, 5, 12, requires_grad=True)
    found, wanted = (
        torch.autograd.grad(function(x).pow(3).sum(), [x, *model.parameters()])
        for function in (torch.compile(model, backend=backend), model)
    )
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)
    assert programs


@wl.kernel
def scale(x, factor):
    for i in wl.grid(x.shape[0], step=256):
        x.store(i, x.load(i, 256) * factor)


@wl.kernel
def doubled(x, BLOCK: wl.Const):
    out = wl.empty(x.shape, x.dtype)
    for i in wl.grid(x.shape[0], step=BLOCK):
        out.store(i, x.load(i, BLOCK) * 2)
    return out


def test_kernels_as_custom_ops(programs):
    x = torch.randn(300)
    in_place = custom_op("warploom_tests::scale", scale, x, 1.5)
    returning = custom_op("warploom_tests::doubled", doubled, x, BLOCK=128)
    returning.register_fake(torch.empty_like)

    def function(x):
        y = returning(x + 1)
        in_place(y, 3.0)
        return y - 1

    torch.testing.assert_close(torch.compile(function, backend=backend, fullgraph=True)(x), x * 6 + 5)
    torch.library.opcheck(in_place, (x, 2.0), test_utils="test_schema")


def test_the_back_end_has_a_name(programs):
    if not entry_points(group="torch_dynamo_backends", name="warploom"):
        pytest.skip("warploom is not installed, so PyTorch cannot see its entry point")
    torch.testing.assert_close(
        torch.compile(lambda x: x + 1, backend="warploom")(torch.ones(3)), torch.full([3], 2.0)
    )
    assert programs


def test_two_ranks():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [*command, "--nproc-per-node=2", ROOT / "examples" / "tensor_parallel.py"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.stdout.count("agrees with the whole model") == 2, done.stderr


@anywhere
def test_distilgpt2(device, programs):
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).eval()
    except OSError as error:
        pytest.skip(f"the model cannot be had: {error}")
    compiled = torch.compile(model, backend=backend)
    tokens = torch.tensor([[464, 3139, 286, 4881, 318]], device=device)  # "The capital of France is"
    for _ in range(5 if THOROUGH else 2):
        torch._dynamo.mark_dynamic(tokens, 1)
        with torch.no_grad():
            found, wanted = (function(tokens, use_cache=False).logits for function in (compiled, model))
        torch.testing.assert_close(found, wanted, atol=2e-3, rtol=1e-4)
        assert torch.equal(found.argmax(-1), wanted.argmax(-1))
        tokens = torch.cat([tokens, found[:, -1:].argmax(-1)], dim=1)
    assert len(programs) == 1 and not leftovers()


def test_tf32_follows_pytorchs_setting_on_a_gpu(request):
    graph, gpu = torch.fx.Graph(), torch.device("cuda")
    matmul, convolution = map(
        graph.call_function, (torch.ops.aten.mm.default, torch.ops.aten.convolution.default)
    )
    assert not compiler.allows_tf32([matmul], gpu)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert compiler.allows_tf32([matmul], gpu)
    assert not compiler.allows_tf32([matmul, convolution], gpu) and not compiler.allows_tf32(
        [matmul], torch.device("cpu")
    )


def test_a_program_suits_the_traced_sizes_and_serves_any(programs):
    def centred(x):
        return x - x.amax(1, keepdim=True)

    compiled = torch.compile(centred, backend=backend, dynamic=True)
    for shape in [(300, 50), (3, 5000), (2, 3)]:
        agree(centred, torch.randn(shape), compiled=compiled)
    (program,) = programs
    assert "likely_extents = array<i64: 300, 50>" in program.ir("graph")
    assert program.launches(torch.empty(300, 50))[0].name != program.launches(torch.empty(3, 5000))[0].name


def test_small_traced_sizes_are_scheduled_as_larger_ones(programs):
    torch.compile(lambda x: x.sum(1), backend=backend, dynamic=True)(torch.ones(2, 3))
    assert "likely_extents = array<i64: 64, 64>" in programs[0].ir("graph")


@anywhere
def test_a_float_that_changes_is_passed_by_value(device, programs, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(regions.Partition, "_is_float", lambda _, node: not node.meta["val"].ndim)
    compiled = torch.compile(operator.mul, backend=backend, dynamic=True)
    for factor in (0.1, 0.1, 3.0, -2.5, 1e-3):
        agree(operator.mul, torch.randn(9, device=device), factor, compiled=compiled)
    torch.testing.assert_close(compiled(x := torch.randn(9, device=device), torch.tensor(0.3)), x * 0.3)
    assert [[x.shape for x in each.parameters].count(None) for each in programs] == [1, 1]


@pytest.mark.parametrize("trains", [False, True])
def test_a_frozen_batch_norm(trains, programs):
    x, mean, variance, weight = torch.randn(4, 3, 5), torch.randn(3), torch.rand(3), torch.randn(3)

    def normalised(x, weight):
        return F.batch_norm(x, mean, variance, weight) + F.batch_norm(x, mean, variance, None, weight)

    compiled = torch.compile(normalised, backend=backend)
    ours, theirs = (function(x, weight.requires_grad_(trains)) for function in (compiled, normalised))
    torch.testing.assert_close(ours, theirs)
    if trains:
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), weight) for y in (ours, theirs)))
    assert not leftovers()


def test_a_trial_is_not_shared_by_shapes_that_only_hash_alike():
    from torch.fx.experimental.proxy_tensor import make_fx

    def shortened(x):  # The hash of -1 is that of -2.
        return [x.new_ones(x.shape[0] - k).exp() for k in (1, 2)]

    first, second = make_fx(shortened, tracing_mode="symbolic")(torch.ones(9)).graph.output_node().args[0]
    assert regions._signature([first]) != regions._signature([second])
