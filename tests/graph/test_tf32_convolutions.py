"""f32 convolutions on the tensor cores, where PyTorch allows tf32."""

import pytest

from ..support.graphs import THOROUGH
from ..support.ptxas import assemble

torch = pytest.importorskip("torch")
F = torch.nn.functional

from warploom.frontend.torch_backend import gradients, layers  # noqa: E402

from .test_convolutions import BY_TMA, channels_last, compiled, weight_gradient  # noqa: E402

CASES = {
    "by_tma": (channels_last(lambda x, w: F.conv2d(x, w, padding=1) + x), [(2, 8, 8, 32), (32, 3, 3, 32)]),
    "one_tap_channels_first": (F.conv2d, [(1, 32, 16, 16), (64, 32, 1, 1)]),
    "unaligned": (channels_last(F.conv2d), [(1, 16, 16, 33), (32, 1, 1, 33)]),
}
RUNS = [("by_tma", "sm_90a"), ("one_tap_channels_first", "sm_90a"), ("by_tma", "sm_80")]
EVERY_RUN = [(name, arch) for name in CASES for arch in ("sm_90a", "sm_80", "sm_100a", "sm_120a")]


def inputs_of(shapes, device="cpu"):
    """They are positive, so that truncation would show as a bias."""
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(shape, generator=generator).to(device) / 8 for shape in shapes]


def assert_rounded(found, function, inputs):
    wanted = function(*(x.cpu().double() for x in inputs))
    errors = found.cpu() / wanted - 1
    assert abs(errors.mean()) < 3e-5 and 1e-5 < errors.abs().max() < 5e-4


@pytest.mark.parametrize(("name", "arch"), EVERY_RUN if THOROUGH else RUNS)
def test_operands_are_rounded_and_not_truncated(name, arch, monkeypatch):
    monkeypatch.setattr(layers, "rounds", lambda _: True)
    function, shapes = CASES[name]
    program = compiled(function, inputs := inputs_of(shapes), arch=arch)
    assert "tf32" in program.ptx and (arch != "sm_90a" or name != "by_tma" or BY_TMA.search(program.ptx))
    for level in ("tile", "async", "ptx") if THOROUGH else ("tile", "ptx"):
        assert_rounded(program.interpret(*inputs, level=level), function, inputs)
    if THOROUGH:
        assemble(program.ptx)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_weights_gradient_is_made_of_bf16_parts(device, monkeypatch):
    monkeypatch.setattr(gradients, "rounds", lambda _: True)
    program = compiled(
        weight_gradient, inputs := inputs_of([(16, 64, 28, 28), (16, 64, 14, 14)], device), arch="sm_90a"
    )
    assert "f32.bf16.bf16" in program.ptx
    found = program(*inputs) if device == "cuda" else program.interpret(*inputs)
    wanted = weight_gradient(*(x.cpu().double() for x in inputs))
    torch.testing.assert_close(found.cpu().double(), wanted, rtol=1e-4, atol=0)


def test_exact_keeps_f32(monkeypatch):
    monkeypatch.setattr(layers, "rounds", lambda _: True)
    function, shapes = CASES["by_tma"]
    assert "tf32" not in compiled(function, inputs_of(shapes), arch="sm_90a", exact=True).ir("tile")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("allowed", [False, True])
def test_it_follows_pytorchs_setting_on_a_gpu(device, allowed, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
    with torch._subclasses.FakeTensorMode():
        result = type("Result", (), {"traced": torch.empty(1, device=device)})
    assert gradients.rounds(result) == (allowed and device == "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    function, shapes = CASES[name]
    inputs = inputs_of(shapes, "cuda")
    assert_rounded(compiled(function, inputs)(*inputs), function, inputs)
