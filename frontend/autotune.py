"""`wl.autotune`: a kernel that times several configs and uses the fastest, once for each kind of call.

It is a `JitKernel` whose requests have the chosen config filled in, so a repeated call costs nothing extra.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ..errors import ArgumentError, CompileError, WarploomError
from ..runtime.arrays import Array, describe
from ..runtime.libraries import leader
from ..runtime.memo import Fingerprint, Ready, Recent
from .cached import Entry
from .compile import levels_for, options_for
from .language.calls import OPTIONS, CallRequest, Const, JitKernel
from .language.watch import frozen
from .levels import Levels
from .tuning import TimedSearch

Config = Mapping[str, Any]
_Job = tuple[ModuleOp, dict[str, Any]]


def autotune(
    configs: Iterable[Config], key: Iterable[str] = (), quiet: bool = False
) -> Callable[[JitKernel], "Tuned"]:
    """Decorate a kernel so that it runs with the fastest of `configs`.

    Each config is a dict of `wl.Const` values and compile options. `key` names the parameters that the choice
    depends on. Progress is printed to stderr unless `quiet` is set.
    """
    if not isinstance(configs, Iterable) or isinstance(configs, Mapping):
        raise CompileError(
            "wl.autotune takes a list of configs, as in @wl.autotune([{'BLOCK': 256}], key=['x'])"
        )
    listed, names = list(configs), [key] if isinstance(key, str) else list(key)
    return lambda kernel: Tuned(kernel, listed, names, quiet)


class Tuned(JitKernel):
    _takes_any_size = False

    def __init__(self, kernel: JitKernel, configs: Sequence[Config], key: Sequence[str], quiet: bool) -> None:
        if type(kernel) is not JitKernel:
            raise CompileError(f"@wl.autotune must be used once, above @wl.kernel, and not on {kernel!r}")
        super().__init__(kernel._function)
        if not configs or not all(isinstance(config, Mapping) for config in configs):
            raise CompileError(f"{self._place}: wl.autotune needs one or more configs, each a dict")
        self._configs, self._key, self._quiet = [dict(config) for config in configs], key, quiet
        self._tuned = {name for config in configs for name in config}
        constants = [name for name, role in self._roles.items() if role is Const]
        tunable = [*constants, *(name for name in OPTIONS if name not in self._roles)]
        self._require_among("a config sets", self._tuned, tunable)
        self._require_among("the key names", key, [name for name in self._roles if name not in self._tuned])
        self._choices, self._tuning = Recent[Config](), threading.Lock()

    def _require_among(self, what: str, names: Iterable[str], known: Sequence[str]) -> None:
        for name in names:
            if name not in known:
                raise CompileError(f"{self._place}: {what} `{name}`; choose from {', '.join(known)}")

    def choice(self, *arguments: Any, grid: Any = None, **keywords: Any) -> dict[str, Any]:
        """Return the config that this call would run with. Tuning does not modify the arguments."""
        return dict(self._choose(arguments, keywords, grid)[0])

    def _prepare(
        self, key: Fingerprint | None, arguments: Sequence[Any], keywords: dict[str, Any], grid: Any
    ) -> Ready:
        _, settled = self._choose(arguments, keywords, grid)
        return super()._prepare(key if settled else None, arguments, keywords, grid)

    def _may_need_other_program(self, name: str, value: Any) -> bool:
        return super()._may_need_other_program(name, value) or (name in self._key and describe(value) is None)

    def _request(
        self, arguments: Sequence[Any], keywords: dict[str, Any], grid: Any, general: bool = False
    ) -> CallRequest:
        config, _ = self._choose(arguments, keywords, grid)
        return super()._request(arguments, {**keywords, **config}, grid, general)

    def _choose(self, arguments: Sequence[Any], keywords: dict[str, Any], grid: Any) -> tuple[Config, bool]:
        """Return the config, and whether it is final. It is provisional while nothing can be timed."""
        if clash := self._tuned & {*keywords, *list(self._roles)[: len(arguments)]}:
            raise ArgumentError(f"{self.__name__}: `{min(clash)}` is chosen by wl.autotune; leave it out")
        request = JitKernel._request(self, arguments, keywords | self._configs[0], grid)
        values = self._bind(
            arguments, {x: value for x, value in (keywords | self._configs[0]).items() if x in self._roles}
        )
        sizes = [_size(values[name]) for name in self._key]
        first = leader([array for array in map(describe, request.arguments) if array])
        situation = (request.key(), frozen(sizes), first and first.device)
        if (config := self._choices.get(situation)) is not None:
            return config, True
        with self._tuning:
            if (config := self._choices.get(situation)) is None:
                requests = [JitKernel._request(self, arguments, keywords | x, grid) for x in self._configs]
                index, settled = _ConfigSearch(self, requests, sizes).run(first)
                config = self._configs[index]
                if not settled:
                    return config, False
            return self._choices.keep(situation, config), True


def _size(value: Any) -> Any:
    array = describe(value)
    return value if array is None else (array.shape, array.strides)


class _ConfigSearch(TimedSearch):
    """A search among a kernel's configs."""

    def __init__(self, kernel: Tuned, requests: Sequence[CallRequest], sizes: Sequence[Any]) -> None:
        super().__init__(f"wl.autotune {kernel.__name__}", len(requests), kernel._quiet)
        self.kernel, self.requests, self.sizes = kernel, requests, sizes

    def run(self, first: Array | None) -> tuple[int, bool]:
        """Return the best config's index, and whether it is final. `first` is the call's leading array."""
        usable = self.first_usable(range(len(self.requests)))
        if first is None or first.device is None:
            return usable, True
        module, options = self.job(usable)
        # The IR of one config stands for the kernel, its types and its constants.
        identity = Entry.of(module, options_for(module, options)).key
        best = self.winner(first, identity, repr(self.kernel._configs), repr(self.sizes))
        return (usable, False) if best is None else (self.first_usable([best, usable]), True)

    def job(self, index: int) -> _Job:
        module, options, _ = self.kernel._traced(self.requests[index])
        return module, options

    def levels(self, index: int) -> Levels:
        return levels_for(*self.job(index))

    def first_usable(self, indices: Iterable[int]) -> int:
        for index in indices:
            request = self.requests[index]
            try:
                self.kernel._program(request)[0].launches(*request.arguments)
                return index
            except (ArgumentError, CompileError) as refusal:
                self.refusals[index] = refusal
        raise self.failure()

    def failure(self) -> WarploomError:
        index = min(self.refusals)
        refusal, config = self.refusals[index], self.kernel._configs[index]
        return type(refusal)(f"{refusal} (with {config}; no other config of wl.autotune works either)")

    def arguments(self, index: int) -> Sequence[Any]:
        return self.requests[index].arguments

    def described(self, index: int) -> str:
        return str(self.kernel._configs[index])

    def say(self, text: str) -> None:
        if not self.quiet:
            print(f"{self.label}: {text}", file=sys.stderr, flush=True)
