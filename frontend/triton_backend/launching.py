"""Launches a `@triton.jit` function: on the CPU by the interpreter, and on a GPU by warploom's runtime."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import index
from typing import Any, cast

from torch import Tensor
from triton import knobs

from ... import interpreter
from ...errors import ArgumentError, CompileError
from ...hardware.architectures import MAX_EXTENT
from ...runtime import arrays
from ...runtime.arguments import CheckedArguments
from ...runtime.launcher import GpuCall
from ...runtime.libraries import torch_dtype
from ...runtime.memo import Memo, Ready
from ...runtime.scalars import as_numpy_scalar
from ...runtime.shortcuts import MISSED, Shortcuts
from ..compile import for_arrays, options_from
from ..program import launcher_of
from . import tracing
from .arguments import LaunchKey, TritonSignature, tensor_of, whole_storage
from .kernels import TritonKernel, TritonLaunch, TritonSource
from .report import FALLBACKS, Fallback
from .shortcuts import LaunchWriter, spread


class Tuning(threading.local):
    is_probing = False
    """A launch only compiles, and raises the `CompileError` that would make it fall back."""
    is_timing = False
    """A launch that falls back is not reported, since its configuration may not be chosen."""


TUNING = Tuning()


class _Untracked(CheckedArguments):
    """Arguments whose gradients and versions the runtime leaves alone, as Triton does."""

    def tensors(self) -> dict[int, int]:
        return {}


@dataclass
class _Specialisation:
    signature: TritonSignature
    texts: dict[str | None, str] = field(default_factory=dict)
    calls: Memo = field(default_factory=Memo)


def _grid(grid: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(index, grid))
    except TypeError:
        extents: Any = ()
    if not 1 <= len(extents) <= 3 or min(extents) < 0 or max(extents) > MAX_EXTENT:
        raise ArgumentError(f"the grid is {grid!r}; give one to three whole numbers from 0 to {MAX_EXTENT}")
    return extents


def _is_on_gpu(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_on_gpu, value))
    return arrays.gpu_of(value) is not None or arrays.gpu_of(getattr(value, "base", None)) is not None


def on_gpu(values: Sequence[Any]) -> bool:
    for value in values:  # This is the quickest way to the usual answer.
        if isinstance(value, Tensor) and arrays.gpu_of(value) is not None:
            return True
    return _is_on_gpu(tuple(values))


class TritonLauncher:
    """The launches of one function, with one set of options. It must not keep the function alive."""

    def __init__(
        self, function: Any, level: str, keywords: dict[str, Any], fall_back: Callable[..., Any]
    ) -> None:
        self.level, self.keywords, self.fall_back = level, keywords, fall_back
        self.binder = tracing.binder_of(function)
        self.defaults = {x.name: x.default for x in function.params if x.has_default}
        self.shortcuts, self.spreads = Shortcuts(), False
        """Once a launch has had a descriptor, the shortcuts take the parts of each."""
        self.specialisations: dict[Hashable, _Specialisation] = {}
        self.sources: dict[Hashable, TritonSource | str] = {}
        """A string says why the kernel cannot be lowered."""

    def launch(self, function: Any, given: Sequence[Any], keywords: dict[str, Any], grid: Any) -> Any:
        """This is the hot path, where every line adds to the launch time."""
        for (variable, _), (value, scope) in function.used_global_vals.items():
            if (now := scope.get(variable)) is not value and now != value:
                raise RuntimeError(
                    f"the global {variable} has changed from {value} to {now} since the kernel was compiled"
                )
        extents: Any = grid
        if type(grid) is not tuple:
            if callable(grid):
                (named := self.defaults.copy()).update(zip(function.arg_names, given), **keywords)
                extents = grid(named)
            extents = tuple(extents) if type(extents) is list else extents
        is_usual = not (function.debug or knobs.runtime.debug or function.pre_run_hooks)
        if is_usual:
            if self.spreads:
                launch = self.shortcuts.run(spread(given, keywords), {}, extents)
            else:
                launch = self.shortcuts.run(given, keywords, extents)
            if launch is not MISSED:
                return launch
        values = *given, *keywords.values()
        debug = keywords.get("debug", function.debug) or knobs.runtime.debug
        try:
            ready, key, is_new = self._find(function, given, keywords, _grid(extents), debug)
        except (CompileError, ArgumentError) as refusal:
            if TUNING.is_probing or not on_gpu(values):
                raise
            if not TUNING.is_timing:
                FALLBACKS[Fallback(function.__name__, str(refusal))] = None
            return self.fall_back(function, *given, grid=grid, warmup=False, **keywords)
        kernel = cast(TritonKernel, ready.holds())
        if not TUNING.is_probing:
            self.spreads |= kernel.signature.has_descriptors
            is_usual &= not (debug or TUNING.is_timing or kernel.signature.has_tuples)
            if is_usual and isinstance(ready.call, GpuCall):
                names = function.arg_names
                writer = LaunchWriter(ready, kernel, key, given, keywords, names, is_new, self.spreads)
                self.shortcuts.add_written(writer)
            for hook in function.pre_run_hooks:
                hook(*given, **keywords)
            ready.call()
        return TritonLaunch(kernel, key.values, [storage.size for storage in key.form.storages])

    def _find(
        self,
        function: Any,
        given: Sequence[Any],
        keywords: dict[str, Any],
        grid: tuple[int, ...],
        debug: bool,
    ) -> tuple[Ready, LaunchKey, bool]:
        """Specialise as Triton does. The flag says whether the call's form is new."""
        binding = arguments, specialisation, options = self.binder(*given, **keywords)
        name = (*specialisation, *map(type, arguments.values()), str(options), debug)  # 1 equals 1.0.
        if (known := self.specialisations.get(name)) is None:
            known = self.specialisations[name] = _Specialisation(TritonSignature(arguments, specialisation))
        key = known.signature.key(arguments, grid)
        ready = (kept := known.calls[key]) or self._prepare(function, known, binding, key, debug)
        return ready, key, kept is None

    def _kernel(
        self, function: Any, known: _Specialisation, binding: Any, key: LaunchKey, debug: bool
    ) -> TritonKernel:
        """Launches that differ only in hints, such as `num_stages`, have the same IR and share a kernel."""
        if function.is_gluon():
            raise CompileError(
                f"{function.fn.__code__.co_filename}:{function.starting_line_number}: Gluon is not supported"
            )
        signature = known.signature
        flat = signature.slots(binding[0])
        tensors = [tensor_of(flat[place].value) for place in signature.pointers]
        options, is_gpu = options_from(for_arrays(self.keywords, tensors)), on_gpu(tensors)
        if options.arch not in known.texts:
            known.texts[options.arch] = tracing.trace(function, binding, debug, options.arch)
        text = known.texts[options.arch]
        keywords = binding[2] | binding[0]
        unfused = not keywords.get("enable_fp_fusion", knobs.language.default_fp_fusion)
        name = text, signature.layout(key.form), options, is_gpu, debug, unfused
        if name not in self.sources:
            try:
                self.sources[name] = TritonSource(text, signature, *name[1:])
            except CompileError as refusal:
                self.sources[name] = str(refusal)
        if isinstance(source := self.sources[name], str):
            raise CompileError(source)
        return source.kernel(keywords.get("num_warps"))

    def _prepare(
        self, function: Any, known: _Specialisation, binding: Any, key: LaunchKey, debug: bool
    ) -> Ready:
        kernel, signature = self._kernel(function, known, binding, key, debug), known.signature
        flat, values = signature.slots(binding[0]), []
        for dtype, pointer, value in kernel.parameters(key.values):
            if pointer is not None:
                value = whole_storage(flat[signature.pointers[pointer]], torch_dtype(dtype.name))
            values.append(value)
        is_gpu = on_gpu(values)
        if not is_gpu and self.level == "tile":  # Nothing need be compiled for this.
            return _ready(partial(_interpret, kernel, values), kernel)
        checked = _Untracked(*kernel.checked(values))
        if not is_gpu:
            return _ready(partial(kernel.program.interpret, *values, level=self.level), kernel)
        ready = _ready(launcher_of(kernel.program).bind(checked), kernel)
        return known.calls.remember(key, ready, range(len(key.values)))


def _ready(call: Any, kernel: TritonKernel) -> Ready:
    """The memo returns `holds` with each call, and here it gives the call's kernel."""
    return Ready(call, lambda: kernel, names=kernel.places)  # pyright: ignore[reportArgumentType]


def _interpret(kernel: TritonKernel, values: Sequence[Any]) -> None:
    described = zip(map(arrays.describe, values), values, kernel.dtypes)
    arguments = [
        arrays.as_numpy(array) if array else as_numpy_scalar(x, dtype) for array, x, dtype in described
    ]
    interpreter.run(kernel.levels.at("tile"), arguments)
