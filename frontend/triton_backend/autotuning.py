"""`triton.autotune` inside `enabled()`.

Triton's autotuner does the work, on a copy of itself that has another cache. So a choice that was made for
one back end is never used for the other, in this process or from the disk. On a GPU the configurations are
timed as usual. Times on a CPU would mean nothing, so there the first one that compiles is taken.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import repeat
from math import inf
from typing import Any

from ...errors import CompileError
from ...runtime.memo import Recent
from .launching import TUNING

# Added to the time of a configuration that falls back to Triton, which thus wins only if they all do.
FALLBACK_MILLISECONDS = 1e6

_DTYPE, _NONE, _ABSENT = repeat("dtype"), repeat(None), repeat(object())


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


class Choices:
    """What one autotuner has chosen for one kind of device. It must not keep the autotuner alive."""

    def __init__(self, tune: Callable[..., Any], is_gpu: bool) -> None:
        self._tune, self._is_gpu, self._cache = tune, is_gpu, dict[Hashable, Any]()
        self._settled = Recent[tuple[Any, dict[str, Any]]]()
        """Configurations with their keywords. The key is at least as fine as Triton's, and cheaper."""

    def launch(self, tuner: Any, given: Sequence[Any], keywords: dict[str, Any]) -> Any:
        named = dict(zip(tuner.arg_names, given), **keywords)
        dtypes = map(getattr, named.values(), _DTYPE, _NONE)
        configs = tuner.configs
        key = (*map(named.get, tuner.keys, _ABSENT), *dtypes) if len(configs) > 1 else id(configs[0])
        if settled := self._settled.get(key):
            tuner.best_config, chosen = settled
            if hook := tuner.best_config.pre_hook:
                hook(named | chosen)
            return tuner.fn.run(*given, **keywords, **chosen)
        twin = copy(tuner)
        twin.cache, twin.cache_results, twin.do_bench = self._cache, False, _Timer(tuner, self._is_gpu)
        launched = self._tune(twin, *given, **keywords)
        tuner.best_config = config = twin.best_config
        self._settled.keep(key, (config, config.all_kwargs()))
        return launched
