"""The `serving` suite: calls whose shapes keep changing, as a server's do."""

import gc
import random
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import median

import torch

from ... import kernels
from ...runtime.device import device
from .contest import close_to, normal
from .isolated import megabytes
from .report import Row

WIDTH, TALLEST, HEIGHTS = 4096, 16384, 200
QUICK_CALLS, CALLS = 20_000, 100_000


def _host_seconds(
    matmul: Callable[..., object], lefts: Sequence[torch.Tensor], b: torch.Tensor
) -> list[float]:
    times: list[float] = []
    for a in lefts:
        torch.cuda.synchronize()
        start = time.perf_counter()
        matmul(a, b)
        times.append(time.perf_counter() - start)
    return times


def _new_heights() -> Row:
    a, b, gpu = normal(TALLEST, WIDTH), normal(WIDTH, WIDTH), device(torch.cuda.current_device())
    heights = sorted({round(TALLEST ** (n / (HEIGHTS - 1))) + n for n in range(HEIGHTS - 1)} | {TALLEST})
    random.Random(0).shuffle(heights)
    first, later = [a[:x] for x in heights], [a[:x] for x in range(9, TALLEST, 83) if x not in heights]
    loaded, row = gpu.kernel_count, Row({"case": f"{HEIGHTS} heights"})
    for name, matmul in {"warploom": kernels.matmul, "cuBLAS": torch.matmul}.items():
        row[f"{name} s"] = sum(_host_seconds(matmul, first, b))
        row[f"{name} us for another"] = median(_host_seconds(matmul, later, b)) * 1e6
    row["kernels"] = str(gpu.kernel_count - loaded)
    for x in first[::10]:
        if failure := close_to(x.float() @ b.float())(kernels.matmul(x, b)):
            return row | {"failure": f"at a height of {len(x)}, {failure}"}
    return row


def _endurance(calls: int) -> Row:
    """Memory is read after a quarter of the calls, when the caches are full, and at the end."""
    a, b, draw = normal(TALLEST, 256), normal(256, 256), random.Random(0).randrange
    readings: list[tuple[float, float]] = []
    for call in range(1, calls + 1):
        start = draw(TALLEST // 2)
        kernels.softmax(kernels.matmul(a[start : start + 1 + draw(TALLEST // 2)], b))
        if call in (calls // 4, calls):
            gc.collect()
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info()
            readings.append((megabytes("VmRSS"), (total - free) / 2**20))
    (host, gpu), (last_host, last_gpu) = readings
    growth = {"host MB gained": last_host - host, "GPU MB gained": last_gpu - gpu}
    return {"case": f"{calls} new shapes", "host MB": host, "GPU MB": gpu, **growth}


def rows(quick: bool) -> Iterator[Row]:
    yield _new_heights()
    yield _endurance(QUICK_CALLS if quick else CALLS)
