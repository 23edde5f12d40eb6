"""A kernel that is called inside torch.compile or make_fx is one op of the graph."""

import dataclasses
import functools
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

import warploom as wl
from warploom import kernels

torch = pytest.importorskip("torch")

from torch._dynamo.eval_frame import _debug_get_cache_entry_list  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from warploom.frontend.torch_backend import backend  # noqa: E402

gpu = pytest.mark.gpu
anywhere = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def agree(function, *calls, backend="aot_eager", dynamic=True, graphs=1, reference=None):
    """Compare results and arguments with eager's. The compiled call comes first, so it finds no cache."""
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    for arguments in calls:
        copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in arguments]
        found, wanted = compiled(*arguments), (reference or function)(*copies)
        torch.testing.assert_close(found, wanted, check_stride=reference is None)
        for argument, copy in zip(arguments, copies):
            if isinstance(argument, torch.Tensor):
                torch.testing.assert_close(argument, copy)
    assert len(_debug_get_cache_entry_list(function)) == graphs


def ops_of(module):
    return [str(node.target).split(".")[0] for node in module.graph.nodes if node.op == "call_function"]


@wl.kernel
def affine_(x, factor=2, bias=None, BLOCK: wl.Const = 64, f: wl.Const = None):
    for i in wl.grid(x.shape[0], step=BLOCK):
        y = x.load(i, BLOCK) * factor + (0 if bias is None else bias.load(i, BLOCK))
        x.store(i, y if f is None else f(y))


@wl.kernel
def add_one(x, out, n, BLOCK: wl.Const):
    at = wl.program_id(0) * BLOCK + wl.arange(BLOCK)
    out.scatter(at, x.gather(at, mask=at < n) + 1, mask=at < n)


@wl.kernel
def block_sums(x, extra, DTYPE: wl.Const = wl.f32):
    out = wl.empty((wl.cdiv(x.shape[0], 16) + extra,), DTYPE, zeroed=True)
    for i in wl.grid(x.shape[0], step=16):
        out[i // 16] = x.load(i, 16).sum()
    return out


@pytest.mark.parametrize(
    ("device", "compiler"),
    [
        *(("cpu", compiler) for compiler in ("eager", "aot_eager", backend)),
        *(pytest.param("cuda", x, marks=gpu) for x in ("eager", "aot_eager", "inductor", backend)),
    ],
)
def test_results_and_writes_with_dynamic_shapes(device, compiler):
    def function(x, v, factor):
        y = kernels.softmax(x) + 1
        before = v * 1
        affine_(v, factor)
        affine_(y[0], bias=y[1], BLOCK=32, warps=1)
        return y, before + v, block_sums(v, factor, wl.f64) * 2

    def reference(x, v, factor):
        y, before = x.softmax(-1) + 1, v.clone()
        y[0] = 2 * y[0] + y[1]
        sums = torch.stack([part.sum() for part in v.mul_(factor).split(16)]).double()
        return y, before + v, torch.nn.functional.pad(sums, (0, factor)) * 2

    calls = [
        (torch.randn(m, n, device=device), torch.randint(9, (k,), device=device).float(), factor)
        for m, n, k, factor in [(4, 8, 40, 3), (5, 70, 100, 7)]
    ]
    agree(function, *calls, backend=compiler, reference=reference)


@anywhere
def test_grids(device):
    def function(x):
        a, b, n = torch.empty_like(x), torch.empty_like(x), x.shape[0]
        add_one[wl.cdiv(n, 32),](x, a, n, BLOCK=32)
        add_one[lambda given: (wl.cdiv(x.numel(), given["BLOCK"]),)](a, b, n, 64)
        return b

    agree(function, *[[torch.randn(n, device=device)] for n in (40, 300)], reference=lambda x: x + 2)


def test_a_symbol_that_is_a_constant_is_specialised():
    def function(x):
        out = torch.empty_like(x)
        add_one[1](x, out, x.shape[0], BLOCK=wl.next_power_of_2(x.shape[0]))
        return out

    agree(function, *[[torch.randn(n)] for n in (20, 70, 20)], graphs=2, reference=lambda x: x + 1)


class Shift(NamedTuple):
    amount: float

    def __call__(self, y):
        return y + self.amount


@dataclasses.dataclass(frozen=True)
class Scale:
    amount: float

    def __call__(self, y):
        return y * self.amount


def test_constants_that_the_traced_code_makes():
    def function(x, k):
        for f in (lambda y: y - k, functools.partial(wl.maximum, 0.5), Shift(1.5), Scale(k), wl.abs):
            affine_(x, 1.25, f=f)
        return x

    agree(function, [torch.randn(9), 3], [torch.randn(9), 4], graphs=2)


FACTOR = 1


@pytest.mark.parametrize("place", ["global", "attribute", "list", "cell", "elsewhere"])
def test_state_that_the_traced_code_changes_is_never_stale(place):
    class Settings:
        def scale(self, y):
            return y * FACTOR * self.factor * items[0] * cell

    settings, items, cell = Settings(), [1], 1
    settings.factor = 1

    def function(x):
        global FACTOR
        nonlocal cell
        if place == "global":
            FACTOR = 2
        elif place == "attribute":
            settings.factor = 2
        elif place == "list":
            items[0] = 2
        elif place == "cell":
            cell = 2
        settings.calls = 1
        affine_(x, f=settings.scale)

    if place == "elsewhere":
        return agree(function, [torch.ones(4)], reference=lambda x: [x.mul_(2), None][1])
    with pytest.raises(Exception, match="changes before the call"):
        torch.compile(function, backend="eager", fullgraph=True)(torch.ones(4))


def test_floats_and_scalar_results():
    program = wl.compile("""func.func @f(%x: tensor<?xf32>, %a: f32) -> (tensor<?xf32>, index) {
      %c0 = arith.constant 0 : index
      %n = tensor.dim %x, %c0 : tensor<?xf32>
      %all = tensor.splat %a[%n] : tensor<?xf32>
      %y = arith.mulf %x, %all : tensor<?xf32>
      return %y, %n : tensor<?xf32>, index
    }""")

    def function(x, factor):
        y, n = program(x, factor)
        return y + n

    agree(function, [torch.randn(4), 0.5], [torch.randn(6), 0.5], [torch.randn(6), 1.5], graphs=2)
    torch.compiler.reset()
    agree(function, [torch.randn(4), 0.5], dynamic=False)


def test_numpy_scalars():
    def function(x, factor):
        affine_(x, factor)
        affine_(x, np.float16(0.1))

    agree(function, *[[torch.randn(4), np.float32(factor)] for factor in (2, 3, 2)], graphs=2)


def test_constants_from_outside_are_guarded():
    def shifter(amount):
        return lambda y: y + amount

    compiled = torch.compile(lambda x, f: affine_(x, 1, f=f), backend="aot_eager", fullgraph=True)
    x = torch.zeros(4)
    for f in (shifter(1), shifter(10), Scale(2), Scale(3)):
        compiled(x, f)
    assert x.tolist() == [66] * 4


@anywhere
def test_an_autotuned_kernel(device):
    tuned = wl.autotune([{"BLOCK": 32}, {"BLOCK": 128, "warps": 2}], key=["n"], quiet=True)(add_one)

    def function(x):
        out, n = torch.empty_like(x), x.shape[0]
        tuned[lambda given: wl.cdiv(n, given["BLOCK"])](x, out, n)
        return out

    agree(function, *[[torch.randn(n, device=device)] for n in (40, 300)], reference=lambda x: x + 1)


@anywhere
def test_programs(device, tmp_path):
    block_sums.compile(torch.ones(4), 1).save(tmp_path / "sums")
    sums, scale = wl.load(tmp_path / "sums"), affine_.compile(torch.ones(4), 1.5)

    def function(x):
        scale(x, 0.5)
        return sums(x, x.shape[0]) + 1

    agree(function, *[[torch.randn(n, device=device)] for n in (40, 70)])


@anywhere
def test_results_that_are_views(device):
    @wl.kernel
    def views(x):
        out = wl.empty(x.shape, x.dtype)
        for i in wl.grid(x.shape[0]):
            out[i].store(0, x[i].load(0, 16) + 1)
        return out.T, out[1:], x, x[1]

    def function(x):
        a, b, same, row = views(x)
        row.mul_(2)
        return a * 1, b * 1, same + 0

    agree(function, *[[torch.randn(m, n, device=device)] for m, n in ((3, 5), (4, 9))])


def shipped_arguments(name, n, device):
    def half(*shape):
        return torch.randn(shape, device=device).half()

    a, b, one = half(n, 64), half(64, 2 * n), torch.ones(1, 1, device=device)

    def differentiated():
        q, k, v = (half(2, 2, n, 32) for _ in range(3))
        return half(2, 2, n, 32), q, k, v, *kernels.attention(q, k, v, lse=True)

    def paged():
        table, lengths = torch.arange(6, device=device).view(2, 3), torch.tensor([n, 7], device=device)
        return half(2, 4, 1, 32), half(6, 16, 2, 32), half(6, 16, 2, 32), table, lengths

    return {
        "add": lambda: (a, half(64)),
        "attention": lambda: (half(2, 4, n, 32), half(2, 2, n + 9, 32), half(2, 2, n + 9, 32), True),
        "attention_backward": differentiated,
        "compress": lambda: (a * (torch.arange(64, device=device) % 2),),
        "conv2d": lambda: (half(2, 8, n // 2, 9), half(16, 8, 3, 3), 2, (1, 1)),
        "cross_entropy": lambda: (a, torch.arange(n, device=device)),
        "grouped_matmul": lambda: (a, half(2, 64, 16), torch.tensor([0, 5, n], device=device)),
        "lay_out_scales": lambda: (torch.randint(99, (n, 2), dtype=torch.uint8, device=device),),
        "layer_norm": lambda: (a, half(64), None, 1e-3),
        "matmul": lambda: (a, b, torch.float32),
        "paged_attention": paged,
        "quantize": lambda: (b, 4, 32),
        "quantize_blocks": lambda: (a, "mxfp8"),
        "quantized_matmul": lambda: (a, *kernels.quantize(b, 4, 32)),
        "saxpy": lambda: (0.5, a, half(n, 64)),
        "scaled_matmul": lambda: (a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), one, one + 1),
        "sparse_matmul": lambda: (*kernels.compress(kernels.prune(a)), b),
    }.get(name, lambda: (a,))()


# Compiling them all takes a minute, so without a GPU only those whose results are unusual are tried.
@pytest.mark.parametrize(
    ("device", "name"),
    [
        *(("cpu", name) for name in ("compress", "quantize", "saxpy")),
        *(pytest.param("cuda", name, marks=gpu) for name in kernels.__all__),
    ],
)
def test_shipped_functions(device, name):
    function = getattr(kernels, name)
    agree(lambda *arguments: function(*arguments), *[shipped_arguments(name, n, device) for n in (24, 40)])


@anywhere
def test_an_extent_that_becomes_a_constant_is_guarded(device):
    def function(q, seed):
        return kernels.attention(q, q, q, dropout=0.5, seed=seed) + 1

    shapes = [((1, 2, 20, 16), 5), ((1, 3, 24, 16), 6), ((1, 2, 20, 32), 7)]
    agree(function, *[(torch.randn(x, device=device).half(), seed) for x, seed in shapes], graphs=2)


@anywhere
@pytest.mark.parametrize(
    "mode", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}, {"tracing_mode": "symbolic"}]
)
def test_make_fx(device, mode):
    def function(x):
        y = kernels.softmax(x)
        add_one[lambda given: wl.cdiv(x.shape[0], 64)](y, x, 5, 64)
        return y

    x = torch.randn(5, device=device)
    function(x)
    module = make_fx(function, **mode)(x)
    assert [op for op in ops_of(module) if op != "aten"] == ["warploom"] * 2
    wanted = (x := torch.randn(5, device=device)).softmax(0)
    torch.testing.assert_close((module(x), x), (wanted, wanted + 1))


def test_export():
    class Model(torch.nn.Module):
        def forward(self, x):
            return kernels.softmax(x) + 1

    exported = torch.export.export(Model(), (torch.randn(4, 8),), dynamic_shapes=[{0: torch.export.Dim("n")}])
    torch.testing.assert_close(exported.module()(x := torch.randn(7, 8)), x.softmax(-1) + 1)


def test_a_gradient_is_never_dropped():
    def function(x):
        return x + kernels.add(x * 2, x)

    x = torch.randn(4, 8, requires_grad=True)
    with pytest.raises(wl.ArgumentError, match="grad"):
        make_fx(function)(x)
    with pytest.raises(Exception, match="no gradient"):
        torch.compile(function, backend="aot_eager", fullgraph=True)(x)
    with torch.no_grad():
        agree(function, [x])
    with pytest.raises(wl.ArgumentError, match="grad"):
        torch.compile(function, backend="aot_eager")(x)


@pytest.mark.parametrize(
    ("device", "compiler"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=gpu)]
)
def test_inside_an_autograd_function(device, compiler):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return kernels.saxpy(2, x, x)

        @staticmethod
        def backward(_, gradient):
            affine_(gradient := gradient.clone(), 3)
            return gradient

    x = torch.randn(9, device=device, requires_grad=True)
    torch.compile(lambda x: Triple.apply(x.sin()).sum(), backend=compiler, fullgraph=True)(x).backward()
    torch.testing.assert_close(x.grad, 3 * x.cos())


def test_a_write_to_a_saved_tensor_is_noticed():
    loss = (torch.ones(4, requires_grad=True) * (saved := torch.ones(4))).sum()
    torch.compile(lambda x: affine_(x), backend="aot_eager", fullgraph=True)(saved)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_kernel_that_only_checks_is_kept():
    @wl.kernel
    def check(x):
        for _ in wl.grid(1):
            assert x[0] > 0, "not positive"

    compiled = torch.compile(lambda x: check(x) or x + 1, backend="aot_eager", fullgraph=True)
    assert compiled(torch.ones(1)) == 2
    with pytest.raises(wl.CheckError, match="not positive"):
        compiled(-torch.ones(1))


def test_a_result_that_changes_its_shape_is_refused():
    size = [4]

    @wl.kernel
    def made(x):
        return wl.empty((size[0],), zeroed=True)

    compiled = torch.compile(lambda x: made(x) + 1, backend="aot_eager", fullgraph=True)
    assert compiled(torch.ones(1)).tolist() == [1] * 4
    size[0] = 5
    with pytest.raises(wl.ArgumentError, match="when PyTorch traced"):
        compiled(torch.ones(1))


def test_other_arrays_and_compiling_break_the_graph():
    def function(x, array):
        affine_(array)
        return kernels.softmax.compile(x)(x + 1) * 2

    compiled, array = torch.compile(function, backend="aot_eager"), np.ones(4, np.float32)
    for x in torch.randn(2, 3, 8):
        torch.testing.assert_close(compiled(x, array), x.softmax(-1) * 2)
    assert array.tolist() == [4] * 4


@gpu
def test_cuda_graphs():
    compiled = torch.compile(lambda x: kernels.softmax(x * 2) + 1, mode="reduce-overhead", fullgraph=True)
    for x in torch.randn(4, 64, 256, device="cuda"):
        torch.testing.assert_close(compiled(x), (x * 2).softmax(-1) + 1)


def test_the_first_call_of_a_process_that_imports_torch_last():
    script = """
import sys
import warploom as wl
wl.kernel, wl.Program
assert "torch" not in sys.modules
import torch
compiled = torch.compile(lambda x: wl.kernels.softmax(x) + 1, backend="aot_eager", fullgraph=True)
for x in torch.randn(2, 4, 8):
    torch.testing.assert_close(compiled(x), x.softmax(-1) + 1)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
