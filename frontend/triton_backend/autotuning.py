"""`triton.autotune` inside `enabled()`.

Triton's autotuner does the work, on a copy of itself that has another cache. So a choice that was made for
one back end is never used for the other, in this process or from the disk. On a GPU the configurations are
timed as usual. Times on a CPU would mean nothing, so there the first one that compiles is taken.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import inf
from typing import Any

from ...errors import CompileError
from .launching import TUNING

# Added to the time of a configuration that falls back to Triton, which thus wins only if they all do.
FALLBACK_MILLISECONDS = 1e6


@contextmanager
def _set(flag: str) -> Iterator[None]:
    setattr(TUNING, flag, True)
    try:
        yield
    finally:
        setattr(TUNING, flag, False)


@_set("is_probing")
def _compiles(launch: Callable[[], None]) -> bool:
    try:
        launch()
    except CompileError:
        return False
    return True


class _Timer:
    """Takes the place of an autotuner's `do_bench`."""

    __slots__ = "found", "is_gpu", "tuner"

    def __init__(self, tuner: Any, is_gpu: bool) -> None:
        self.tuner, self.is_gpu, self.found = tuner, is_gpu, False

    def __call__(self, launch: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
        if self.is_gpu:
            penalty = 0 if _compiles(launch) else FALLBACK_MILLISECONDS
            with _set("is_timing"):
                return [x + penalty for x in self.tuner.do_bench(launch, quantiles=quantiles)]
        is_first = not self.found and _compiles(launch)
        self.found |= is_first
        return [0 if is_first else inf] * len(quantiles)


def twin_of(tuner: Any, choices: dict[Any, Any], is_gpu: bool) -> Any:
    """A copy of the tuner for one launch, with `choices` for its cache. This is on the hot path."""
    twin = object.__new__(type(tuner))
    twin.__dict__ = tuner.__dict__.copy()
    twin.cache, twin.cache_results, twin.do_bench = choices, False, _Timer(tuner, is_gpu)
    return twin
