"""What the scheduler does to lower a program's peak memory."""

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

from warploom.passes.graph.scheduling import peaks  # noqa: E402
from warploom.tools.bench.convolutions import Layer  # noqa: E402
from warploom.tools.bench.workloads import BenchWorkload  # noqa: E402

from .test_cliffs import estimate  # noqa: E402
from .test_convolutions import assert_close, compiled, inputs_of  # noqa: E402


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("last", "buffers"),
    [(lambda y: F.layer_norm(y, [512]), 1), (lambda y: F.layer_norm(y, [512]) + y.flip(0), 2)],
    ids=["own_rows", "other_rows"],
)
def test_a_final_norm_works_in_place_unless_it_reads_other_rows(last, buffers, device):
    def function(x, weight):
        return last(x @ weight)

    program = compiled(function, inputs := inputs_of([(256, 64), (64, 512)], device), arch="sm_90a")
    assert program.ir("tile").count("host.alloc") == buffers
    assert_close(program(*inputs) if device == "cuda" else program.interpret(*inputs), function, inputs)


@pytest.mark.parametrize(("price", "kernels"), [(0, 4), (10, 5)])
def test_a_chain_at_the_peak_is_divided_if_that_is_cheap(price, kernels, monkeypatch):
    def block(x, filter, narrow, wide):
        first = F.conv2d(x, filter, padding=1)
        second = F.conv2d(first, filter, padding=1)
        return F.max_pool2d(F.conv2d(F.conv2d(second, narrow) + first, wide), 3, 2)

    shapes = (128, 16, 112, 112), (16, 16, 3, 3), (16, 16, 1, 1), (64, 16, 1, 1)
    inputs = [torch.empty(x, dtype=torch.bfloat16, device="meta") for x in shapes]
    monkeypatch.setattr(peaks, "PRICE", price)
    assert len(estimate(lambda: BenchWorkload(block, tuple(inputs)))[2]) == kernels


@pytest.mark.parametrize(
    "layer",
    [
        Layer("dense", 55, 48, 96, (56, 56), 3, padding=1, channels_last=True),
        Layer("dilated", 21, 48, 48, (32, 32, 32), 3, padding=2, dilation=2, channels_last=True),
        Layer("dilated", 256, 192, 24, (7, 7), 7, padding=9, dilation=3, channels_last=True),
        Layer("strided", 31, 192, 96, (75, 75), 5, stride=2, padding=2, channels_last=True),
        Layer("first", 167, 3, 16, (112, 112), 5, stride=2, padding=2),
    ],
    ids=["padded_channels", "three_dimensions", "split", "odd_size", "first"],
)
def test_neither_a_copy_of_an_image_nor_a_split_raises_the_peak(layer):
    ((kernel, chosen, search),) = estimate(layer.workload)[2]
    assert peaks._scratch_bytes(kernel, chosen, search.sample) < 2**20


def test_a_result_that_another_layer_reads_is_stored_once():
    def layers(x, weight):
        first = F.conv2d(x.movedim(-1, 1), weight := weight.movedim(-1, 1), padding=1)
        return [y.movedim(1, -1) for y in (first, F.conv2d(first, weight, padding=1))]

    program = compiled(layers, inputs := inputs_of([(1, 8, 8, 32), (32, 3, 3, 32)]), arch="sm_90a")
    assert program.ir("tile").count("host.alloc") == 2
    for number, found in enumerate(program.interpret(*inputs)):
        assert_close(found, lambda *xs, number=number: layers(*xs)[number], inputs)


def test_a_weights_gradient_runs_while_the_inputs_gradient_has_room_for_its_partial_sums():
    def gradients(gradient, x, weight):
        geometry = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
        return torch.ops.aten.convolution_backward(gradient, x, weight, None, *geometry, [True, True, False])[
            :2
        ]

    shapes = (64, 28, 28, 128), (64, 28, 28, 128), (128, 3, 3, 128)
    inputs = tuple(torch.empty(x, dtype=torch.bfloat16, device="meta").movedim(-1, 1) for x in shapes)
    first, last = (x.chosen.steps[-1].step for x in estimate(lambda: BenchWorkload(gradients, inputs))[2])
    assert [x.parts[0].tiling.overrides["split"] > 1 for x in (first, last)] == [True, False]


def test_reflection_padding_takes_one_copy():
    def layer(x, weight):
        return F.conv2d(F.pad(x, (1, 1, 1, 1), mode="reflect"), weight)

    shapes = (32, 56, 56, 64), (64, 3, 3, 64)
    inputs = tuple(torch.empty(x, dtype=torch.bfloat16, device="meta").movedim(-1, 1) for x in shapes)
    assert sum(len(x.chosen.steps) for x in estimate(lambda: BenchWorkload(layer, inputs))[2]) <= 2
