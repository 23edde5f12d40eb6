"""The `operators` suite: grouped and quantized matmuls against cuBLAS, and convolution against cuDNN."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate, pairwise

import torch

from ... import kernels
from .contest import Inputs, close_to, compared, contest, normal, rotating
from .preparing import compile_ahead
from .report import Row, with_progress

K, COLUMNS = 4096, 14336
EXPERT_ROWS = (1411, 623, 2210, 187, 958, 1333, 402, 1068)
BORDERS = list(accumulate(EXPERT_ROWS, initial=0))
IMAGES, CHANNELS, SIDE, TAPS = 64, 256, 56, 3


def expert_inputs(k_size: int = K, columns: int = COLUMNS) -> Inputs:
    offsets = torch.tensor(BORDERS, device="cuda", dtype=torch.int32)
    return normal(BORDERS[-1], k_size), normal(len(EXPERT_ROWS), k_size, columns), offsets


def expert_loop(a: torch.Tensor, b: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    """Run one cuBLAS matmul per expert. The sizes are known on the host, so nothing waits for the GPU."""
    c = a.new_empty(len(a), b.shape[2])
    for matrix, (start, end) in zip(b, pairwise(BORDERS)):
        torch.matmul(a[start:end], matrix, out=c[start:end])
    return c


def _grouped(k_size: int, columns: int, quick: bool) -> Row:
    inputs = rotating(partial(expert_inputs, k_size, columns))
    a, b, _ = inputs[0]
    expected = torch.cat([x.double() @ matrix.double() for x, matrix in zip(a.split(list(EXPERT_ROWS)), b)])
    scores = contest({"peer": expert_loop, "ours": kernels.grouped_matmul}, inputs, close_to(expected), quick)
    case = f"{len(EXPERT_ROWS)} experts of {k_size}x{columns}, {len(a)} rows"
    return compared(
        case, scores, 2 * len(a) * k_size * columns / 1e12, "TFLOP/s", {"ratio": ("ours", "peer")}
    )


def quantized_inputs(rows: int, bits: int) -> list[Inputs]:
    """Return sets of activations, [N, K] weights that quantize exactly, and the packed weights.

    There are enough sets for the packed weights alone to overflow the L2 cache.
    """
    top = 2 ** (bits - 1) - 1

    def weights() -> torch.Tensor:
        integers = torch.randint(-top, top + 1, (COLUMNS, K), device="cuda")
        integers[:, ::32] = top
        return (integers * 2.0 ** -torch.randint(bits, bits + 3, (COLUMNS, 1), device="cuda")).bfloat16().T

    sets = [weights() for _ in rotating(lambda: kernels.quantize(weights(), bits))]
    return [(normal(rows, K), b, *kernels.quantize(b, bits)) for b in sets]


def _quantized(rows: int, bits: int, quick: bool) -> Row:
    inputs = quantized_inputs(rows, bits)
    a, b, *_ = inputs[0]
    contestants = {
        "peer": lambda a, b, *_: a @ b,
        "ours": lambda a, _, *packed: kernels.quantized_matmul(a, *packed),
    }
    scores = contest(contestants, inputs, close_to(a.double() @ b.double()), quick)
    case, work = f"int{bits} weights, {rows}x{COLUMNS}x{K}", 2 * rows * K * COLUMNS / 1e12
    return compared(case, scores, work, "TFLOP/s", {"ratio": ("ours", "peer")})


def image_inputs() -> Inputs:
    x, weight = normal(IMAGES, SIDE, SIDE, CHANNELS), normal(CHANNELS, TAPS, TAPS, CHANNELS)
    return x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2)


def _convolution(quick: bool) -> Row:
    inputs, cudnn = rotating(image_inputs), partial(torch.nn.functional.conv2d, padding=1)
    x, weight = inputs[0]
    check = close_to(cudnn(x.double(), weight.double()))
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        scores = contest({"peer": cudnn, "ours": partial(kernels.conv2d, padding=1)}, inputs, check, quick)
    case = f"conv {TAPS}x{TAPS}, {IMAGES}x{CHANNELS}x{SIDE}x{SIDE}"
    work = 2 * IMAGES * (SIDE * TAPS * CHANNELS) ** 2 / 1e12
    return compared(case, scores, work, "TFLOP/s", {"ratio": ("ours", "peer")})


def rows(quick: bool) -> Iterator[Row]:
    dtypes = [(1, 4), (16, 4)] if quick else [(1, 4), (16, 4), (1, 8), (16, 8)]
    calls = [(kernels.grouped_matmul, expert_inputs(), {}), (kernels.conv2d, image_inputs(), {"padding": 1})]
    for count, bits in dtypes:
        packed = kernels.quantize(normal(COLUMNS, K).T, bits)
        calls.append((kernels.quantized_matmul, (normal(count, K), *packed), {}))
    compile_ahead(calls)
    cases = {
        "experts, up": partial(_grouped, K, COLUMNS),
        "experts, down": partial(_grouped, COLUMNS, K),
    }
    cases["convolution"] = partial(_convolution)
    cases |= {f"int{bits}, {count} rows": partial(_quantized, count, bits) for count, bits in dtypes}
    for name in with_progress("operators", list(cases)):
        yield cases[name](quick)
