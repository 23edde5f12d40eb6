"""The `convolutions` suite: seeded random convolutions of every kind, and a block of a diffusion U-Net."""

# pyright: reportPrivateImportUsage=false

from functools import partial
from math import prod
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .workloads import BenchWorkload, Case

GIGABYTES = 5
COUNT = 40
KINDS = ("dense", "dense", "strided", "dilated", "first", "grouped", "depthwise", "transposed")
_SIDES = {1: (500, 1024, 3000, 8192), 2: (7, 14, 28, 33, 56, 64, 75, 112, 160), 3: (8, 12, 16, 24, 32)}
_CHANNELS = (24, 32, 48, 64, 96, 100, 128, 192, 256, 320, 512)
_ELEMENTS = (2**22, 2**23, 2**24, 2**25)  # Of the larger of the input and the result.
_MAX_MULTIPLY_ADDS = 2**37


class Layer(NamedTuple):
    kind: str
    batch: int
    channels: int
    filters: int
    sides: tuple[int, ...]
    taps: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1
    channels_last: bool = False
    activated: bool = False
    """Whether a bias and a ReLU follow."""

    def workload(self) -> BenchWorkload:
        rank, transposed = len(self.sides), self.kind == "transposed"
        first, second = (self.channels, self.filters) if transposed else (self.filters, self.channels)
        x = torch.randn(self.batch, self.channels, *self.sides, dtype=torch.bfloat16)
        weight = torch.randn(first, second // self.groups, *[self.taps] * rank, dtype=torch.bfloat16)
        weight /= (self.channels // self.groups * self.taps**rank) ** 0.5
        if self.channels_last:
            x, weight = (t.movedim(1, -1).contiguous().movedim(-1, 1) for t in (x, weight))
        steps = {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}
        convolve = partial(getattr(functional, f"conv{'_transpose' * transposed}{rank}d"), **steps)
        if not self.activated:
            return BenchWorkload(lambda x, weight: convolve(x, weight), (x, weight))
        bias = torch.randn(self.filters, dtype=torch.bfloat16)
        return BenchWorkload(lambda *inputs: convolve(*inputs).relu(), (x, weight, bias))


def drawn(seed: int, number: int) -> Layer:
    choose, kind = Random(f"{seed} {number}").choice, KINDS[number % len(KINDS)]
    rank = choose((1, 2, 2, 2, 2, 3))
    sides, channels, filters = (choose(_SIDES[rank]),) * rank, choose(_CHANNELS), choose(_CHANNELS)
    taps = choose((3, 3, 5, 7) if rank < 3 else (3,))
    own: dict[str, Any] = {}
    match kind:
        case "dense":
            taps = choose((1, 3, taps))
        case "strided":
            own = {"stride": 2}
        case "dilated":
            own = {"dilation": choose((2, 3, 4))}
        case "first":
            sides, channels, filters = tuple(4 * x for x in sides), 3, choose((16, 32, 64, 96))
            own = {"stride": choose((1, 2, 2))}
        case "grouped":
            own = {"groups": (groups := choose((2, 4, 8, 32)))}
            channels = filters = groups * choose((8, 16, 32, 64))
        case "depthwise":
            own, filters = {"groups": channels, "stride": choose((1, 1, 2))}, channels
        case _:
            own, taps = {"stride": 2}, choose((2, 3, 4))
    reach = (taps - 1) * own.get("dilation", 1)
    padding = reach // 2 if reach >= sides[0] else choose((0, reach // 2, reach // 2, reach // 2))
    pixels = prod(sides) * (2**rank if kind == "transposed" else 1)
    work = pixels * filters * channels // own.get("groups", 1) * taps**rank
    batch = max(
        min(choose(_ELEMENTS) // (pixels * max(channels, filters)), _MAX_MULTIPLY_ADDS // work, 256), 1
    )
    own |= {
        "padding": padding,
        "channels_last": choose((False, True, True)),
        "activated": choose((False, True)),
    }
    return Layer(kind, batch, channels, filters, sides, taps, **own)


class UNetBlock(torch.nn.Module):
    """A residual block of a diffusion model: two rounds of group norm, SiLU and convolution."""

    def __init__(self, channels: int, filters: int, time: int, groups: int = 32) -> None:
        super().__init__()
        nn = torch.nn
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(groups, width), nn.SiLU(), nn.Conv2d(width, filters, 3, padding=1))
            for width in (channels, filters)
        )
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(time, filters))
        self.skip = nn.Conv2d(channels, filters, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


def unet_block(batch: int = 8, channels: int = 320, filters: int = 640, side: int = 64) -> BenchWorkload:
    block = UNetBlock(channels, filters, time := 2 * filters).bfloat16()
    names, weights = zip(*((name, weight.detach()) for name, weight in block.named_parameters()))
    inputs = torch.randn(batch, channels, side, side).bfloat16(), torch.randn(batch, time).bfloat16()

    def forward(x: Tensor, time: Tensor, *weights: Tensor) -> Tensor:
        return torch.func.functional_call(block, dict(zip(names, weights)), (x, time))

    return BenchWorkload(forward, (*inputs, *weights))


def cases(seed: int) -> dict[str, Case]:
    layers = [drawn(seed, number) for number in range(COUNT)]
    named = {f"{x.kind}_{len(x.sides)}d_{number}": x.workload for number, x in enumerate(layers)}
    return {**named, "unet_block": unet_block}
