"""At full size, a convolution's predicted time stays within a stated multiple of its floor.

The floor counts each element once and no padding. TMA loads an image again for each tap, and a row at a time
however short that is, so layers with few channels in a group stay far above it. Hence two multiples.
"""

from statistics import geometric_mean

import pytest

import warploom as wl

from .test_cliffs import estimate, graphs, translated

pytest.importorskip("torch")

from warploom.tools.bench import convolutions

MULTIPLE, THIN_MULTIPLE, MEAN_MULTIPLE = 5, 20, 3
THIN = 32  # Channels or filters in a group, below which a layer is thin.
LAYERS = [convolutions.drawn(0, number) for number in range(convolutions.COUNT)]
LAUNCH_BOUND = 35e-6  # A transposed convolution is up to nine launches, which its floor does not count.


@pytest.fixture(scope="module")
def estimates():
    return [estimate(layer.workload)[:2] for layer in LAYERS]


@pytest.mark.parametrize("number", range(len(LAYERS)))
def test_a_random_convolution(number, estimates):
    layer, (seconds, floor) = LAYERS[number], estimates[number]
    is_thin = min(layer.channels, layer.filters) // layer.groups < THIN and layer.kind != "depthwise"
    least = LAUNCH_BOUND if layer.kind == "transposed" else 0
    assert seconds <= max((THIN_MULTIPLE if is_thin else MULTIPLE) * floor, least), layer


def test_random_convolutions_on_the_whole(estimates):
    assert geometric_mean(seconds / floor for seconds, floor in estimates) <= MEAN_MULTIPLE


@pytest.mark.parametrize(
    ("case", "multiple"),
    [
        (graphs.cases(0)["conv_3x3_padded"], 1.6),
        (graphs.cases(0)["conv_3x3_channels_first"], 2.5),
        (graphs.cases(0)["conv_depthwise_7x7_norm"], 3.6),
        (convolutions.unet_block, 1.8),
    ],
    ids=["padded", "channels_first", "depthwise", "unet_block"],
)
def test_a_common_layer(case, multiple):
    seconds, floor, _ = estimate(case)
    assert seconds <= multiple * floor


def test_a_transposed_layer_stores_whole_sectors_of_a_channels_first_result():
    program = wl.compile(translated(convolutions.cases(58)["transposed_2d_15"]), arch="sm_90a")
    accesses = [x for kernel in program.explain(card="H100").data["kernels"] for x in kernel["accesses"]]
    stores = [x for x in accesses if x["writes"]]
    assert 0 < sum(x["sectors"] for x in stores) <= 1.5 * sum(x["ideal_sectors"] for x in stores)
