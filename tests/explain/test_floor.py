"""The floor, and explaining with arguments that have no memory."""

import ml_dtypes
import numpy as np
import pytest

import warploom as wl
from warploom.explain import kernels, resources
from warploom.hardware.cards import CARDS
from warploom.passes.graph import to_tile
from warploom.tools.bench.sources import gemm

BF16, F32 = ml_dtypes.bfloat16, np.float32
RATES = CARDS["H100"].rates

SLICE_UPDATE = """
func.func @main(%cache: memref<4096x1024xf32>, %new: memref<2x1024xf32>) {
  %rows = memref.subview %cache[8, 0] [2, 1024] [1, 1]
    : memref<4096x1024xf32> to memref<2x1024xf32, strided<[1024, 1], offset: 8192>>
  memref.copy %new, %rows : memref<2x1024xf32> to memref<2x1024xf32, strided<[1024, 1], offset: 8192>>
  func.return
}
"""


@pytest.fixture(autouse=True)
def _without_ptxas(monkeypatch):
    monkeypatch.setattr(resources, "find_ptxas", lambda: None)


def spec(*shape, dtype=F32):
    return wl.TensorSpec(shape, dtype)


def figures(program, *arguments, card="H100"):
    data = program.explain(*arguments, card=card).data
    assert 0 < data["floor_seconds"] <= data["seconds"]
    return data


def traced(function, *specs, **options):
    return wl.compile(wl.trace(function, *specs), **options)


@pytest.mark.parametrize(
    ("function", "specs", "elements"),
    [
        (lambda x: x / x.sum(), [spec(4096, 4096)], 2 * 4096**2),  # Read twice, but counted once.
        (lambda x, unused: (x + 1)[:64] * 2, [spec(4096, 512), spec(99)], 2 * 64 * 512),
        (lambda x: x[:, :256] * x[:, 256:], [spec(64, 512)], 64 * 768),
        (lambda table, ids: table[ids], [spec(10**6, 128), spec(100, dtype=np.int32)], 100 * 257),
    ],
)
def test_only_the_elements_that_a_graph_touches_count(function, specs, elements):
    data = figures(traced(function, *specs))
    assert data["floor_bytes"] == 4 * elements
    assert data["floor_seconds"] == pytest.approx(RATES.launch + 4 * elements / RATES.memory)


def test_an_update_in_place_counts_its_slice():
    assert figures(wl.compile(SLICE_UPDATE))["floor_bytes"] == 2 * 4 * 2 * 1024


def test_the_floor_follows_the_card_and_the_shapes_but_not_the_schedule():
    program, big = wl.compile(gemm(None, None, None)), spec(4096, 4096, dtype=BF16)
    data = figures(program, big, big)
    assert data["floor_bound"] == "tensor cores"
    assert data["floor_seconds"] == pytest.approx(RATES.launch + 2 * 4096**3 / (132 * RATES.operations))
    thin = [figures(program, spec(8, 4096, dtype=BF16), big, card=card) for card in CARDS]
    assert [x["floor_bound"] for x in thin] == ["memory"] * 2 and not data["remarks"]
    assert thin[1]["floor_seconds"] < 0.8 * thin[0]["floor_seconds"]
    starved = wl.compile(gemm(4096, 4096, 4096), blocks=4).explain(card="H100")
    assert starved.data["floor_seconds"] == data["floor_seconds"]
    assert all(
        "times its floor" in text and "the floor is" in text for text in (repr(starved), starved.html())
    )


def test_an_f32_matmul_takes_three_times_as_long_as_with_tf32():
    """That is six products of bf16 parts, against one at half the rate."""
    plain, fast = (figures(traced(np.matmul, *[spec(8192, 8192)] * 2, tf32=x)) for x in (False, True))
    assert plain["floor_bound"] == fast["floor_bound"] == "tensor cores"
    assert plain["floor_seconds"] == pytest.approx(3 * fast["floor_seconds"], rel=0.01)


@pytest.mark.parametrize("level", ["tile", "ptx"])
def test_below_the_graph_level_temporaries_do_not_count(level):
    program = traced(lambda x: x / x.sum(), spec(4096, 4096))
    data = figures(wl.compile(program.ir(level)))
    assert data["floor_bytes"] == 2 * 4 * 4096**2 < 0.7 * data["bytes"]


def test_a_tiny_kernel_takes_what_it_does_in_a_cuda_graph():
    assert 1.3e-6 <= figures(traced(lambda x: x + 1, spec(128)))["seconds"] <= 1.45e-6


def test_arguments_need_no_memory():
    torch = pytest.importorskip("torch")
    program, shape = traced(lambda x: x * 2, spec(None, None)), (2**20, 2**18)  # A terabyte.
    with torch._subclasses.FakeTensorMode():
        fake = torch.empty(shape)
    for x in (spec(*shape), torch.empty(shape, device="meta"), fake):
        assert figures(program, x)["floor_bytes"] == 2 * 2**40
    assert "general variant" in repr(program.explain(torch.empty(64, 65, device="meta")[:, 1:]))
    with pytest.raises(wl.ArgumentError, match="a number for each extent"):
        program.explain(spec(None, 4))
    with pytest.raises(wl.ArgumentError, match="must be float32"):
        program.explain(spec(4, 4, dtype=BF16))


def test_repeated_kernels_are_one_entry_and_the_graph_is_fused_once(monkeypatch):
    def layers(x, *weights):
        for weight in weights:
            x = np.tanh(x @ weight)
        return x

    program, calls = traced(layers, *[spec(256, 256, dtype=BF16)] * 7), []
    for module, name in ((to_tile, "fuse"), (kernels, "predict")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real, name=name: calls.append(name) or real(*a))
    data = figures(program)
    assert sum(x["launches"] for x in data["kernels"]) == 6 and len(data["kernels"]) <= 3
    assert calls.count("fuse") <= 1 and calls.count("predict") == len(data["kernels"])
    chosen, *others = data["kernels"][0]["candidates"]
    assert chosen["chosen"] and chosen["schedule"].startswith("matmul tiles of")
    assert others and all(x["seconds"] >= chosen["seconds"] and not x["chosen"] for x in others)
