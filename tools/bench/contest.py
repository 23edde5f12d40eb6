"""Times functions against each other on a GPU, so that run order, the cache and the host favour none of them.

    inputs = rotating(lambda: (normal(4096, 4096), normal(4096, 4096)))
    a, b = inputs[0]
    scores = contest({"cuBLAS": torch.matmul, "ours": program}, inputs, close_to(a.double() @ b.double()))
    print(standings(scores, 2 * 4096**3 / 1e12))

Each contestant is captured in a CUDA graph, so host time does not count. The output of that same graph is
checked, and the graphs are timed with events, in an order that is shuffled every round. A *burst* measurement
runs for a millisecond or two after idling. A *sustained* one runs at the power limit, where the clock falls
and rounds vary more.
"""

import ctypes
import random
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from statistics import median

import torch

from ...errors import WarploomError
from .report import Row

Inputs = tuple[torch.Tensor, ...]
Contestant = Callable[..., torch.Tensor]
"""Takes one set of inputs and returns its output."""
Check = Callable[[torch.Tensor], str | None]
"""Takes the output for the first set of inputs, and returns what is wrong with it, or None."""

IDLE_SECONDS = 0.02  # Lets the clock recover between bursts.
BURST_SECONDS = 1.5e-3
SUSTAINED_SECONDS = 0.15  # Timed after a warm-up of the same length.
QUICK_ROUNDS, BURST_ROUNDS, SUSTAINED_ROUNDS = 7, 15, 5
MAX_CALLS = 200  # In one graph.
CACHE_MULTIPLE = 3  # The inputs in rotation take this many times the L2 cache.


@dataclass
class Score:
    """Median seconds per call."""

    burst: float | None = None
    sustained: float | None = None
    failure: str | None = None

    def scaled(self, factor: float) -> "Score":
        return Score(
            self.burst and self.burst * factor, self.sustained and self.sustained * factor, self.failure
        )


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """Return random data. On zeros a GPU draws less power, and so would run faster."""
    return torch.randn(shape, device="cuda", dtype=dtype)


def rotating(make: Callable[[], Inputs]) -> list[Inputs]:
    """Make enough sets of inputs that each is evicted from the L2 cache before it is used again."""
    first = make()
    cache = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    count = min(ceil(CACHE_MULTIPLE * cache / sum(x.nbytes for x in first)), MAX_CALLS)
    return [first, *(make() for _ in range(count - 1))]


def close_to(expected: torch.Tensor, floor: float = 1e-3) -> Check:
    """Allow an error of one ULP of the output's dtype, plus `floor` times the typical magnitude."""
    slack = floor * expected.square().mean().sqrt()

    def check(output: torch.Tensor) -> str | None:
        if output.shape != expected.shape:
            return f"the shape is {tuple(output.shape)}, not {tuple(expected.shape)}"
        error = (output.to(expected.dtype) - expected).abs()
        wrong = ~(error <= torch.finfo(output.dtype).eps * expected.abs() + slack)
        if not wrong.any():
            return None
        at = tuple(int(x) for x in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape))
        return f"{int(wrong.sum())} elements are wrong; at {at} is {output[at]:.5g}, not {expected[at]:.5g}"

    return check


class CudaGraph:
    """A CUDA graph of `calls` calls of a contestant.

    They cycle through the inputs, ending with the first set.
    """

    def __init__(self, contestant: Contestant, inputs: Sequence[Inputs], calls: int) -> None:
        self.calls, self.graph = calls, torch.cuda.CUDAGraph(keep_graph=True)
        contestant(*inputs[0])  # Compiles, loads and tunes.
        # Keeping an output for each set makes the allocator rotate those too.
        self.outputs = deque[torch.Tensor](maxlen=len(inputs))
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # `torch.cuda.graph` would empty the allocator's cache each time.
            self.graph.capture_begin()
            try:
                for call in reversed(range(calls)):
                    self.outputs.append(contestant(*inputs[call % len(inputs)]))
            finally:
                self.graph.capture_end()

    def output(self) -> torch.Tensor:
        self.outputs[-1].fill_(float("nan") if self.outputs[-1].is_floating_point() else -1)
        self.graph.replay()
        return self.outputs[-1]

    def launches(self) -> int:
        """Return the number of kernels, copies and fills in one call."""
        count, handle = ctypes.c_size_t(), ctypes.c_void_p(self.graph.raw_cuda_graph())
        if status := ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(count)):
            raise RuntimeError(f"cuGraphGetNodes failed with status {status}")
        return count.value // self.calls

    def seconds(self, replays: int) -> float:
        """Return the time of one call."""
        return seconds_of(self.graph.replay, replays) / self.calls


def seconds_of(run: Callable[[], object], repeats: int) -> float:
    """Return the GPU time of one run.

    As many untimed runs come first, to let the host get ahead of the GPU.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for index in range(2 * repeats):
        if index == repeats:
            start.record()
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def contest(
    contestants: Mapping[str, Contestant],
    inputs: Sequence[Inputs],
    check: Check,
    quick: bool = True,
    yardsticks: Mapping[str, Contestant] | None = None,
) -> dict[str, Score]:
    """Check and time each contestant. Unless `quick` is set, also measure sustained speed.

    `yardsticks` compute something else, so they are timed but not checked. A contestant that is refused or
    wrong gets a `failure` and no time, and the others still run.
    """
    torch.cuda.empty_cache()  # Gives back the memory of earlier contests' graphs.
    everyone = {**(yardsticks or {}), **contestants}
    scores = {name: Score() for name in everyone}
    graphs: dict[str, CudaGraph] = {}
    calls = None
    for name, contestant in everyone.items():
        try:
            calls = calls or _calls_in_a_burst(contestant, inputs)
            graph = CudaGraph(contestant, inputs, calls)
            scores[name].failure = check(graph.output()) if name in contestants else None
        except WarploomError as error:
            scores[name].failure = str(error)
            continue
        if not scores[name].failure:
            graphs[name] = graph
    torch.cuda.synchronize()
    for name, seconds in _rounds(graphs, QUICK_ROUNDS if quick else BURST_ROUNDS, IDLE_SECONDS, 1).items():
        scores[name].burst = seconds
    if graphs and calls and not quick:
        replays = ceil(SUSTAINED_SECONDS / (calls * min(scores[name].burst or 0 for name in graphs)))
        for name, seconds in _rounds(graphs, SUSTAINED_ROUNDS, 0, replays).items():
            scores[name].sustained = seconds
    return scores


def _calls_in_a_burst(contestant: Contestant, inputs: Sequence[Inputs]) -> int:
    calls = min(BURST_SECONDS / seconds_of(lambda: contestant(*inputs[0]), 2), MAX_CALLS)
    return len(inputs) * max(round(calls / len(inputs)), 1)


def _rounds(graphs: Mapping[str, CudaGraph], rounds: int, idle: float, replays: int) -> dict[str, float]:
    def seconds(name: str) -> float:
        time.sleep(idle)
        return graphs[name].seconds(replays)

    return medians(list(graphs), seconds, rounds)


def medians(names: Sequence[str], seconds: Callable[[str], float], rounds: int) -> dict[str, float]:
    """Return the median of each contestant's times. Every round times them in a new order."""
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in random.sample(names, len(names)):
            times[name].append(seconds(name))
    return {name: median(samples) for name, samples in times.items()}


def compared(
    case: str, scores: Mapping[str, Score], work: float, unit: str, ratios: Mapping[str, tuple[str, str]]
) -> Row:
    """Build a row with each burst rate, and the speed ratio of each (ours, peer) pair in `ratios`."""
    row: Row = {"case": case}
    row |= {f"{name} {unit}": work / score.burst for name, score in scores.items() if score.burst}
    for mode, prefix in (("burst", ""), ("sustained", "sustained ")):
        for heading, names in ratios.items():
            ours, peer = (getattr(scores.get(name), mode, None) for name in names)
            if ours and peer:
                row[prefix + heading] = peer / ours
    if failures := [f"{name}: {score.failure}" for name, score in scores.items() if score.failure]:
        row["failure"] = "; ".join(failures)
    return row


def standings(scores: Mapping[str, Score], work: float) -> str:
    """Format one line per contestant: its time, its `work` per second, and its speed against the first."""
    first = next((score.burst for score in scores.values() if score.burst), 0.0)
    width, lines = max(map(len, scores)), []
    for name, score in scores.items():
        if score.burst is None:
            lines.append(f"{name:{width}}  FAILED: {score.failure}")
            continue
        microseconds, rate = score.burst * 1e6, work / score.burst
        line = f"{name:{width}}  {microseconds:8.1f} us  {rate:7.1f}  {first / score.burst:.3f}x"
        lines.append(line + (f"  sustained {work / score.sustained:7.1f}" if score.sustained else ""))
    return "\n".join(lines)
