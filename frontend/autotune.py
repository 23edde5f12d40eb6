"""`wl.autotune`: a kernel that finds the fastest of some configs, once for each kind of call.

It is a `Kernel` whose requests have the chosen config filled in, so a repeated call costs nothing extra.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ..errors import ArgumentError, CompileError, WarploomError
from ..runtime import cache, timing
from ..runtime.arguments import Arguments, check
from ..runtime.arrays import Array, describe
from ..runtime.device import device
from ..runtime.launcher import Launcher
from ..runtime.libraries import leader
from ..runtime.memo import Fingerprint, Ready, Recent
from .cached import Entry
from .compile import options_for
from .language.calls import OPTIONS, Const, Kernel, Request
from .language.watch import frozen
from .parallel import compile_all
from .program import launcher_of

Config = Mapping[str, Any]
_Job = tuple[ModuleOp, dict[str, Any]]


def autotune(
    configs: Iterable[Config], key: Iterable[str] = (), quiet: bool = False
) -> Callable[[Kernel], "Tuned"]:
    """Decorate a kernel so that it runs with the fastest config: a dict of `wl.Const` values and overrides.

    `key` names the parameters that the choice depends on. Progress goes to stderr, unless `quiet`.
    """
    if not isinstance(configs, Iterable) or isinstance(configs, Mapping):
        raise CompileError(
            "wl.autotune takes a list of configs, as in @wl.autotune([{'BLOCK': 256}], key=['x'])"
        )
    listed, names = list(configs), [key] if isinstance(key, str) else list(key)
    return lambda kernel: Tuned(kernel, listed, names, quiet)


class Tuned(Kernel):
    def __init__(self, kernel: Kernel, configs: Sequence[Config], key: Sequence[str], quiet: bool) -> None:
        if type(kernel) is not Kernel:
            raise CompileError(f"@wl.autotune goes once, above @wl.kernel, and not on {kernel!r}")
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
        """The config that this call would run with. Finding it leaves the arguments as they are."""
        return dict(self._choose(arguments, keywords, grid)[0])

    def _prepare(
        self, key: Fingerprint | None, arguments: Sequence[Any], keywords: dict[str, Any], grid: Any
    ) -> Ready:
        _, settled = self._choose(arguments, keywords, grid)
        return super()._prepare(key if settled else None, arguments, keywords, grid)

    def _decides(self, name: str, value: Any) -> bool:
        return super()._decides(name, value) or (name in self._key and describe(value) is None)

    def _request(
        self, arguments: Sequence[Any], keywords: dict[str, Any], grid: Any, general: bool = False
    ) -> Request:
        config, _ = self._choose(arguments, keywords, grid)
        return super()._request(arguments, {**keywords, **config}, grid, general)

    def _choose(self, arguments: Sequence[Any], keywords: dict[str, Any], grid: Any) -> tuple[Config, bool]:
        """The config, and whether it is for good rather than a stand-in until timing is possible."""
        if clash := self._tuned & {*keywords, *list(self._roles)[: len(arguments)]}:
            raise ArgumentError(f"{self.__name__}: `{min(clash)}` is chosen by wl.autotune; leave it out")
        request = Kernel._request(self, arguments, keywords | self._configs[0], grid)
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
                requests = [Kernel._request(self, arguments, keywords | x, grid) for x in self._configs]
                index, settled = _Search(self, requests, sizes).run(first)
                config = self._configs[index]
                if not settled:
                    return config, False
            return self._choices.keep(situation, config), True


def _size(value: Any) -> Any:
    array = describe(value)
    return value if array is None else (array.shape, array.strides)


class _Search:
    """One search among a kernel's configs, which it knows by their positions."""

    def __init__(self, kernel: Tuned, requests: Sequence[Request], sizes: Sequence[Any]) -> None:
        self.kernel, self.requests, self.sizes = kernel, requests, sizes
        self.refusals: dict[int, WarploomError] = {}

    def run(self, first: Array | None) -> tuple[int, bool]:
        """The best config, and whether that is settled. `first` is the call's leading array."""
        usable = self.first_usable(range(len(self.requests)))
        if first is None or first.device is None:
            return usable, True
        module, options = self.job(usable)
        # The IR of one config stands for the kernel, its types and its constants.
        parts = (
            Entry(module, options_for(module, options)).key,
            repr(self.kernel._configs),
            repr(self.sizes),
        )
        key = cache.key("choice", device(first.device).name, *parts)
        stored = {b"%s %d" % (key.encode(), index): index for index in range(len(self.requests))}
        remembered = stored.get(cache.fetch(key) or b"")
        if remembered is not None:
            return self.first_usable([remembered, usable]), True
        if timing.is_capturing(first):
            return usable, False
        best = self.fastest()
        cache.store(key, list(stored)[best])
        return best, True

    def job(self, index: int) -> _Job:
        module, options, _ = self.kernel._traced(self.requests[index])
        return module, options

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

    def fastest(self) -> int:
        jobs: dict[int, _Job] = {}
        for index in range(len(self.requests)):
            try:
                jobs[index] = self.job(index)
            except (ArgumentError, CompileError) as refusal:
                self.refusals[index] = refusal
        rivals: dict[int, tuple[Launcher, Arguments]] = {}
        programs = compile_all(list(jobs.values()), lambda done, total: self.say(f"compiled {done}/{total}"))
        for index, program in zip(jobs, programs):
            if isinstance(program, CompileError):
                self.refusals[index] = program
            else:
                launcher = launcher_of(program)
                rivals[index] = (launcher, check(launcher.plan, self.requests[index].arguments))
        with ThreadPoolExecutor() as threads:  # The driver compiles each kernel's PTX as it loads it.
            list(threads.map(self.load, rivals, rivals.values()))
        rivals = {index: rival for index, rival in rivals.items() if index not in self.refusals}
        if not rivals:
            raise self.failure()
        for index, refusal in sorted(self.refusals.items()):
            self.say(f"dropped {self.kernel._configs[index]}: {refusal}")
        self.say(f"timing {len(rivals)} of {len(self.requests)} configs")
        seconds, best = min(zip(timing.time_each(list(rivals.values())), rivals))
        self.say(f"chose {self.kernel._configs[best]}, at {seconds * 1e6:.1f} us")
        return best

    def load(self, index: int, rival: tuple[Launcher, Arguments]) -> None:
        try:
            rival[0].bind(rival[1])
        except WarploomError as refusal:
            self.refusals[index] = refusal

    def say(self, text: str) -> None:
        if not self.kernel._quiet:
            print(f"wl.autotune {self.kernel.__name__}: {text}", file=sys.stderr, flush=True)
