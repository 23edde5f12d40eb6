"""Depthwise convolutions, pooling, resizing and stencils, with a patch of the result in each thread."""

import importlib
import random

import numpy as np
import pytest

import warploom as wl
from warploom.passes.graph.algebra.build import apply, constant, convert
from warploom.passes.graph.algebra.integers import bounds
from warploom.passes.graph.algebra.nodes import F32, INT, axis, index, known
from warploom.passes.graph.algebra.rewrite import substitute
from warploom.passes.graph.scheduling import patches
from warploom.passes.graph.scheduling.steps import Schedule

from ..support.graphs import THOROUGH

torch = pytest.importorskip("torch")
F = torch.nn.functional

scheduling = importlib.import_module("warploom.passes.graph.scheduling.schedule")
KINDS = ["depthwise", "max", "indices", "average", "adaptive", "resize", "stencil"]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.fixture
def patched(monkeypatch):
    """Use patches wherever they can be, whatever they cost. Gives the kernels that got them."""
    monkeypatch.setenv("WARPLOOM_CACHE_MB", "0")
    applied = []

    def choose(kernel, search, _):
        search, staged = search.cautious(), patches.with_tables_transposed(kernel, search.temporaries)
        earlier, last, *_ = staged or ([], kernel)
        found = tuple(patches.tilings(last, search.sample, search.target))
        applied.extend(found)
        own = Schedule(found) if found else search.best(last)
        return Schedule.joining([*map(search.best, earlier), own])

    monkeypatch.setattr(scheduling, "for_any_size", choose)
    return applied


def drawn(seed):
    """A function of one of the kinds, and its inputs."""
    draw, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    rank, dtype = draw.choice([1, 2, 2, 3]), draw.choice([torch.float32, torch.bfloat16, torch.float16])
    rank = max(rank, 2) if kind in ("adaptive", "indices") else rank
    channels = draw.choice([3, 4, 8, 12])
    sizes = [draw.choice([6, 7, 8, 11, 16][: 8 - 2 * rank + 1]) for _ in range(rank)]
    taps, stride = draw.randint(2, 5 if rank < 3 else 3), draw.randint(1, 2)
    padding, ceil_mode, flag = draw.randint(0, taps // 2), draw.random() < 0.5, draw.random() < 0.5
    torch.manual_seed(seed)
    x = torch.randn(2, channels, *sizes).to(dtype)
    if draw.random() < 0.5:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    if kind == "depthwise":
        convolve, dilation = getattr(F, f"conv{rank}d"), 1 + (flag and taps < 4)
        weight = torch.randn(channels, 1, *[taps] * rank).to(dtype)
        return lambda x, w: convolve(x, w, None, stride, padding, dilation, channels).relu(), (x, weight)
    if kind in ("max", "indices"):
        pool = getattr(F, f"max_pool{rank}d")
        return lambda x: pool(x, taps, stride, padding, 1, ceil_mode, kind == "indices"), (x,)
    if kind == "average":
        pool = getattr(F, f"avg_pool{rank}d")
        return lambda x: pool(x.float(), taps, stride, padding, ceil_mode, flag), (x,)
    if kind == "adaptive":
        return lambda x: getattr(F, f"adaptive_avg_pool{rank}d")(x.float(), taps), (x,)
    if kind == "resize":
        mode = draw.choice(["nearest", ["linear", "bilinear", "trilinear"][rank - 1]])
        scale = draw.choice([2.0, 2.0, 1.5, 0.5])
        corners = None if mode == "nearest" else flag
        return lambda x: F.interpolate(x.float(), None, scale, mode, corners).to(dtype), (x,)
    return lambda x: x[..., 2:] - 2 * x[..., 1:-1] + F.pad(x, (1, 0), value=3.0)[..., :-3], (x,)


def assert_agrees(found, function, inputs):
    """Eager PyTorch rounds after every op, so it is given the inputs in f32."""
    wanted = function(*(x.float() for x in inputs))
    for ours, theirs in zip(*(x if isinstance(x, tuple) else (x,) for x in (found, wanted)), strict=True):
        tolerance = 4 * torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
        limit = tolerance * theirs.abs().max().item()
        torch.testing.assert_close(ours.cpu().to(theirs.dtype), theirs, rtol=0, atol=limit)


@pytest.mark.parametrize(
    ("place", "seed"),
    [("ptx", seed) for seed in range(210 if THOROUGH else 7)]
    + [pytest.param("gpu", seed, marks=pytest.mark.gpu) for seed in range(70)],
)
def test_a_random_window(place, seed, patched):
    function, inputs = drawn(seed)
    given = tuple(x.cuda() for x in inputs) if place == "gpu" else inputs
    program = wl.compile(torch.export.export(Function(function), given))
    found = program(*given) if place == "gpu" else program.interpret(*given, level=place)
    assert_agrees(found, function, inputs)
    assert patched or seed >= len(KINDS)


def test_unknown_extents(patched):
    def blur(x):
        x = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
        return x[:, 2:, 1:-1] + x[:, :-2, 1:-1] + x[:, 1:-1, 2:] * x[:, 1:-1, :-2]

    program = wl.compile(wl.trace(blur, wl.TensorSpec((None, None, None, 4), np.float32)))
    for shape in [(2, 5, 3, 4), (1, 1, 1, 4), (0, 3, 3, 4), (2, 0, 3, 4)]:
        x = np.random.default_rng(0).integers(9, size=shape).astype(np.float32)
        np.testing.assert_array_equal(program.interpret(x, level="ptx"), blur(x))
    assert patched


def test_a_flipped_filter_is_transposed_too(patched):
    """The gradient by a depthwise convolution's image is such a convolution."""

    def function(x, weight):
        return F.conv_transpose2d(x, weight, padding=1, groups=8)

    inputs = torch.randn(2, 8, 9, 9).contiguous(memory_format=torch.channels_last), torch.randn(8, 1, 3, 3)
    program = wl.compile(torch.export.export(Function(function), inputs))
    assert_agrees(program.interpret(*inputs), function, inputs)
    assert patched and len(program.launches(*inputs)) == 2


def test_neighbouring_taps_share_their_vectors():
    """Each row of results needs two more rows of the input, and each of those is three vectors."""
    x = torch.empty(64, 64, 112, 112, dtype=torch.bfloat16, device="meta")
    program = wl.compile(torch.export.export(Function(lambda x: F.max_pool2d(x, 3, 2, 1)), (x,)))
    fast = next(x for x in program.ptx.split(".entry")[1:] if "strided" not in x.partition("(")[0])
    rows = fast.count("st.global.v4")
    assert fast.count("ld.global") == fast.count("ld.global.v4") == 3 * (2 * rows + 1)


@pytest.mark.parametrize("scale", [0.5, 0.25, 1.5, 1 / 3, 127 / 255])
@pytest.mark.parametrize("clamped", [False, True])
def test_a_coordinate_in_floats_keeps_its_value(scale, clamped):
    half, position = constant(0.5, F32), axis("p0", index(256))
    node = apply("sub", apply("mul", apply("add", convert(position, F32), half), constant(scale, F32)), half)
    node = convert(apply("max", node, constant(0, F32)) if clamped else node, INT)
    wanted = (np.arange(256, dtype=np.float32) + 0.5) * np.float32(scale) - np.float32(0.5)
    wanted = wanted.astype(np.int64)
    assert bounds(node)[0] <= wanted.min() and wanted.max() <= bounds(node)[1] <= wanted.max() + 1
    if scale == 1.5 or (clamped and scale in (0.5, 0.25)):
        assert [known(substitute([node], {position: index(x)})[0]) for x in range(256)] == list(wanted)
    else:
        assert "convert" in node.kinds
