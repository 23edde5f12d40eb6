"""Dense convolutions in graphs: their values against PyTorch's, and that TMA feeds their tensor cores."""

import re
from random import Random

import pytest

import warploom as wl

from ..support.graphs import THOROUGH
from ..support.ptxas import assemble

torch = pytest.importorskip("torch")
F = torch.nn.functional

from warploom.passes.graph.scheduling import gathering, staging  # noqa: E402
from warploom.tools.bench import convolutions, workloads  # noqa: E402

from .test_cliffs import estimate  # noqa: E402

BY_TMA = re.compile(r"cp\.async\.bulk\.tensor\.\dd\.shared")


def channels_last(function):
    """The same function of tensors that have their channels last. An exported program's are row-major."""

    def permuted(*tensors):
        return function(*(x.movedim(-1, 1) if x.ndim > 2 else x for x in tensors)).movedim(1, -1)

    return permuted


def weight_gradient(x, gradient):
    shape = (gradient.shape[1], x.shape[1], 3, 3)
    return torch.nn.grad.conv2d_weight(x, shape, gradient, stride=2, padding=1)


def branches(x, wide, narrow):
    return torch.cat([F.conv2d(x, wide, padding=1).relu(), F.conv2d(x, narrow)], 1)


CASES = {
    "bias_residual_relu": (
        channels_last(lambda x, w, b, y: (F.conv2d(x, w, b, padding=1) + y).relu()),
        [(3, 7, 7, 64), (40, 3, 3, 64), (40,), (3, 7, 7, 40)],
        (1, 1),
    ),
    "stride_2_in_place": (
        channels_last(lambda x, w: F.conv2d(x, w, stride=2, padding=1)),
        [(2, 12, 12, 64), (16, 3, 3, 64)],
        (1, 1),
    ),
    "stride_2_of_odd_sizes": (
        channels_last(lambda x, w: F.conv2d(x, w, stride=2, padding=1)),
        [(2, 11, 13, 32), (32, 3, 3, 32)],
        (1, 1),
    ),
    "channels_first_after_an_activation": (
        lambda x, w, t: F.conv2d(F.silu(x), w, padding=(2, 1), dilation=(2, 1)) + t[:, :, None, None],
        [(3, 40, 8, 8), (48, 40, 3, 3), (3, 48)],
        (2, 1),
    ),
    "three_channels": (
        lambda x, w: F.conv2d(x, w, stride=2, padding=5),
        [(1, 3, 30, 30), (32, 3, 11, 11)],
        (3, 1),
    ),
    "filler_taps": (
        channels_last(lambda x, w: F.conv2d(x, w, stride=2, padding=3)),
        [(4, 128, 128, 3), (16, 7, 7, 3)],
        (3, 1),
    ),
    "groups": (
        channels_last(lambda x, w: F.conv2d(x, w, padding=1, groups=2)),
        [(1, 8, 8, 64), (48, 3, 3, 32)],
        (1, 1),
    ),
    "three_dimensions": (
        channels_last(lambda x, w: F.conv3d(x, w, stride=(1, 2, 2), padding=(1, 0, 1))),
        [(2, 5, 8, 8, 32), (16, 2, 2, 3, 32)],
        (1, 1),
    ),
    "split_k_with_an_epilogue": (
        channels_last(lambda x, w, y, t: F.conv2d(x, w, padding=1) + y + t[:, :, None, None]),
        [(2, 4, 6, 512), (16, 3, 3, 512), (2, 4, 6, 16), (2, 16)],
        (2, 1),
    ),
    "transposed_with_an_epilogue": (
        channels_last(lambda x, w, b: F.conv_transpose1d(x, w, b, stride=2, padding=1).relu()),
        [(2, 40, 64), (64, 4, 32), (32,)],
        (2, 2),
    ),
    "transposed_to_an_odd_size": (
        channels_last(lambda x, w: F.conv_transpose1d(x, w, stride=2, padding=1)),
        [(2, 40, 64), (64, 3, 32)],
        (2, 2),
    ),
    "narrow_groups": (
        channels_last(lambda x, w, b: F.conv2d(x, w, b, padding=1, groups=32).tanh()),
        [(8, 14, 14, 256), (256, 3, 3, 8), (256,)],
        (3, 1),
    ),
    "least_of_the_channels": (
        channels_last(lambda x, w: F.conv2d(x, w, padding=1).amin(1, keepdim=True).tanh()),
        [(2, 7, 7, 32), (24, 3, 3, 32)],
        (1, 1),
    ),
    "softmax_over_the_channels": (
        channels_last(lambda x, w: F.conv2d(x, w, padding=1).softmax(1)),
        [(2, 7, 7, 32), (24, 3, 3, 32)],
        (1, 1),
    ),
    "weight_gradient": (channels_last(weight_gradient), [(8, 12, 12, 32), (8, 6, 6, 24)], (1, 1)),
    "an_intermediate_goes_channels_last": (
        channels_last(lambda x, v, w: F.conv2d(F.conv2d(x, v, padding=1).relu(), w, padding=1)),
        [(1, 8, 8, 32), (64, 3, 3, 32), (16, 3, 3, 64)],
        (2, 2),
    ),
    "into_a_concatenation": (
        channels_last(lambda x, u, v, w: F.conv2d(branches(x, u, v), w, padding=1)),
        [(1, 8, 8, 32), (48, 3, 3, 32), (16, 1, 1, 32), (16, 3, 3, 64)],
        (3, 3),
    ),
    "into_a_concatenated_result": (
        channels_last(lambda x, u, v: branches(x, u, v).tanh()),
        [(1, 8, 8, 32), (48, 3, 3, 32), (16, 1, 1, 32)],
        (2, 2),
    ),
}
"""Each with the shapes of its inputs, the number of its launches, and how many of those TMA feeds."""
REPAIRED = ("narrow_groups", "filler_taps")  # They are large, and the test of infinities runs them.
AT_PTX = ("bias_residual_relu", "stride_2_in_place", "channels_first_after_an_activation", "weight_gradient")


def inputs_of(shapes, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator) / 4).to(device, torch.bfloat16) for shape in shapes]


def compiled(function, inputs, **options):
    return wl.compile(workloads.exported(workloads.BenchWorkload(function, tuple(inputs))), **options)


def assert_close(found, function, inputs):
    wanted = function(*(x.cpu().float() for x in inputs))
    torch.testing.assert_close(found.cpu().float(), wanted, rtol=0, atol=float(wanted.abs().max()) / 100)


def code_of(launch):
    return launch.ptx.split(f".entry {launch.name}(")[1].split(".entry")[0]


@pytest.fixture
def by_tma(monkeypatch):
    """At these small sizes, several of the cases would be quicker to gather."""
    monkeypatch.setattr(gathering, "_with_one_k_axis", lambda *_: None)


@pytest.mark.parametrize("name", [x for x in CASES if THOROUGH or x not in REPAIRED])
def test_on_hopper(name, by_tma):
    function, shapes, counts = CASES[name]
    program = compiled(function, inputs := inputs_of(shapes), arch="sm_90a")
    kernels = list(map(code_of, program.launches(*inputs)))
    assert (len(kernels), sum(bool(BY_TMA.search(x)) for x in kernels)) == counts
    assert all(BY_TMA.search(x) for x in kernels if "wgmma" in x)
    at_ptx = THOROUGH or name in AT_PTX
    assert_close(program.interpret(*inputs, level="ptx" if at_ptx else "async"), function, inputs)
    if THOROUGH:
        assemble(program.ptx)


@pytest.mark.parametrize("arch", ["sm_80", *["sm_100a"] * THOROUGH])
@pytest.mark.parametrize("name", CASES if THOROUGH else ["stride_2_of_odd_sizes"])
def test_on_other_targets(name, arch, by_tma):
    function, shapes, _ = CASES[name]
    program = compiled(function, inputs := inputs_of(shapes), arch=arch)
    assert "cp.async" in program.ptx
    assert_close(program.interpret(*inputs, level="ptx"), function, inputs)
    assemble(program.ptx)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name, by_tma):
    function, shapes, _ = CASES[name]
    inputs = inputs_of(shapes, "cuda")
    assert_close(compiled(function, inputs)(*inputs), function, inputs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["three_channels", *REPAIRED])
def test_an_infinity_reaches_only_the_windows_that_hold_it(name, device, by_tma):
    """No filler, be it a channel, a tap or another group's weight, may multiply it by zero."""
    function, shapes, (launches, _) = CASES[name]
    inputs = inputs_of(shapes, device)
    inputs[0][0, 1, 12, -1] = inputs[0][0, 2, 4, 2] = torch.inf
    program = compiled(function, inputs, arch="sm_90a")
    assert len(program.launches(*inputs)) == launches
    found = program(*inputs) if device == "cuda" else program.interpret(*inputs)
    wanted = function(*(x.cpu().float() for x in inputs))
    torch.testing.assert_close(found.cpu().float(), wanted, rtol=0, atol=0.03, equal_nan=True)


GATHERED = {
    "channels_first": (
        lambda x, w: F.conv2d(x, w, stride=2, padding=2).relu(),
        [(2, 3, 9, 9), (24, 3, 5, 5)],
    ),
    "one_channel": (lambda x, w: F.conv2d(x, w, padding=(0, 3), dilation=2), [(2, 1, 9, 9), (16, 1, 3, 3)]),
    "several_steps": (
        channels_last(lambda x, w: F.conv3d(x, w, padding=1, stride=(1, 1, 2))),
        [(1, 4, 5, 9, 3), (16, 3, 5, 5, 3)],
    ),
    "in_vectors": (
        channels_last(lambda x, w: F.conv2d(x, w, padding=1, groups=8)),
        [(2, 9, 9, 64), (128, 3, 3, 8)],
    ),
}


@pytest.mark.parametrize(
    "place", ["sm_90a", *["sm_80", "sm_100a"] * THOROUGH, pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", GATHERED)
def test_a_gathered_image_needs_no_copy_and_spreads_no_infinity(name, place):
    function, shapes = GATHERED[name]
    inputs = inputs_of(shapes, "cuda" if place == "cuda" else "cpu")
    inputs[0][0, 0, 4, 2] = torch.inf
    program = compiled(function, inputs, **{} if place == "cuda" else {"arch": place})
    (code,) = map(code_of, program.launches(*inputs))
    assert "mma" in code and (name != "in_vectors" or "ld.global" not in code)
    found = program(*inputs) if place == "cuda" else program.interpret(*inputs, level="ptx")
    wanted = function(*(x.cpu().float() for x in inputs))
    torch.testing.assert_close(found.cpu().float(), wanted, rtol=0, atol=0.03, equal_nan=True)


IM2COL = {
    "across_images": ((3, 7, 9, 64), (64, 3, 3, 64), {"padding": 1}),
    "strided_groups": ((2, 5, 7, 6, 64), (32, 3, 3, 3, 32), {"padding": 1, "stride": 2, "groups": 2}),
    "dilated": ((3, 50, 128), (32, 3, 128), {"padding": 4, "stride": 2, "dilation": 3}),
}


@pytest.mark.parametrize("place", [*["async"] * THOROUGH, "ptx", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", IM2COL)
def test_im2col(name, place, monkeypatch):
    *shapes, steps = IM2COL[name]
    function = channels_last(lambda x, w: getattr(F, f"conv{x.ndim - 2}d")(x, w, **steps).relu())
    monkeypatch.setattr(gathering, "_IM2COL_DOUBT", 0.1)
    program = compiled(
        function, inputs := inputs_of(shapes, "cuda" if place == "cuda" else "cpu"), arch="sm_90a"
    )
    assert ".im2col." in code_of(program.launches(*inputs)[0])
    assert_close(
        program(*inputs) if place == "cuda" else program.interpret(*inputs, level=place), function, inputs
    )


def test_im2col_is_chosen_only_where_boxes_would_overhang():
    def is_gathered(batch, side):
        layer = convolutions.Layer("dense", batch, 512, 512, (side, side), 3, padding=1, channels_last=True)
        ((_, chosen, _),) = estimate(layer.workload)[2]
        return len(chosen.steps[-1].step.parts[0].tiling.sizes) == 3

    assert is_gathered(1, 75) and not is_gathered(4, 64)


def test_an_im2col_copy_survives_printing_and_leaves_unaligned_images_to_the_gather(monkeypatch):
    monkeypatch.setattr(gathering, "_IM2COL_DOUBT", 0.1)
    function = channels_last(lambda x, w: F.conv1d(x, w, padding=2))
    x, w = inputs_of([(2, 50, 64), (32, 3, 64)])
    program, shifted = compiled(function, [x, w], arch="sm_90a"), torch.cat([x.new_zeros(1), x.flatten()])[1:]
    assert "im2col [-2, 0, 1]" in wl.compile(program.ir("tile"), arch="sm_90a").ir("async")
    assert_close(program.interpret(shifted.view(x.shape), w, level="ptx"), function, [x, w])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1).relu(),
        lambda x, w: F.conv_transpose2d(x, w[..., :2, :2], stride=2),
        lambda x, w: F.leaky_relu(F.pixel_shuffle(F.conv2d(x, w, padding=2), 4)),
    ],
    ids=["phases", "no_overlap", "pixel_shuffle"],
)
def test_tensor_cores_never_scatter_an_interleaved_result(function, monkeypatch):
    monkeypatch.setattr(staging, "_MANY_ELEMENTS", 0)
    program = compiled(function, inputs := inputs_of([(1, 64, 8, 8), (64, 64, 4, 4)]), arch="sm_90a")
    assert "tile.matmul" not in program.ir("tile").split("tile.grid")[-1]
    assert_close(program.interpret(*inputs), function, inputs)


def test_a_part_that_is_computed_from_another_is_not_joined_to_it():
    """Its kernel would read the array that it writes, and so could not prefetch."""

    @channels_last
    def chain(x, w):
        first = F.conv2d(x, w, padding=1)
        return torch.cat([first, F.conv2d(first, w, padding=1)], 1)

    program = compiled(chain, inputs := inputs_of([(1, 8, 8, 32), (32, 3, 3, 32)]), arch="sm_90a")
    assert "does not run ahead" not in program.ir("async")
    assert_close(program.interpret(*inputs), chain, inputs)


def small_layer(seed):
    """Any geometry, at a size that the interpreter runs quickly."""
    choose = Random(seed).choice
    rank, groups, taps = choose((1, 2, 2, 3)), choose((1, 1, 2)), choose((1, 2, 3, 3, 4))
    dilation, padding = choose((1, 1, 2)), choose((0, 1, 2, 4))
    sides = tuple((taps - 1) * dilation + 2 * padding + choose((1, 2, 5, 6)) for _ in range(rank))
    channels, filters = (groups * choose((3, 8, 20, 32, 72)) for _ in range(2))
    shape = choose((1, 3)), channels, filters, sides, taps, choose((1, 2, 2, 3)), padding, dilation, groups
    return convolutions.Layer(
        choose(("dense", "dense", "transposed")), *shape, activated=choose((False, True))
    )


@pytest.mark.parametrize("seed", range(80 if THOROUGH else 6))
def test_a_random_layer(seed):
    function, inputs, *_ = workloads.built(small_layer(seed).workload, "cpu")
    if seed % 3:
        function = channels_last(function)
        inputs = [x.movedim(1, -1).contiguous() if x.ndim > 2 else x for x in inputs]
    assert_close(compiled(function, inputs, arch="sm_90a").interpret(*inputs), function, inputs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_depthwise_filters_gradient_is_summed_in_strips(device):
    @channels_last
    def gradient(x, y):
        return torch.nn.grad.conv2d_weight(x, (96, 1, 5, 5), y, padding=2, groups=96)

    program = compiled(gradient, inputs := inputs_of([(32, 12, 12, 96)] * 2, device), arch="sm_90a")
    assert re.search(r"view<32x\dx5x5x96xf32>", program.ir("tile"))
    assert_close(program(*inputs) if device == "cuda" else program.interpret(*inputs), gradient, inputs)
