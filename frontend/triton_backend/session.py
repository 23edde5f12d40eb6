"""`enabled()`, which takes over Triton's launches, and leaves Triton as it was afterwards."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from ...errors import CompileError
from ...hardware.architectures import DEFAULT_ARCHITECTURE, LANES, architecture
from ...passes.options import Options
from ..compile import options_from
from .kernels import LEVELS
from .report import FALLBACKS, Fallback


class _ById(dict[int, Any]):
    """Values that are kept for as long as one of Triton's objects lives. Hashing those is slow."""

    def keep(self, owner: Any, value: Any) -> Any:
        weakref.finalize(owner, self.pop, id(owner), None).atexit = False
        return self.setdefault(id(owner), value)


class _Session:
    """What is kept for one set of options. A later `enabled()` with the same ones compiles nothing again."""

    def __init__(self, level: str, keywords: dict[str, Any]) -> None:
        self.level, self.keywords = level, keywords
        self.launchers, self.choices = _ById(), {is_gpu: _ById() for is_gpu in (False, True)}


_SESSIONS: dict[tuple[str, Options], _Session] = {}
_ACTIVE: list[_Session] = []
_PATCHES, _LOCK = ExitStack(), threading.Lock()


def _stand_in_driver(arch: str | None) -> Any:
    """Answers what libraries ask of Triton's driver on a machine with no GPU.

    Its target is not "cuda", since they would go on to ask PyTorch about a GPU.
    """
    import torch
    from triton.backends.compiler import GPUTarget

    from .tracing import capability_of

    target = architecture(arch or DEFAULT_ARCHITECTURE)
    properties = {"multiprocessor_count": target.processors, "max_shared_mem": target.shared_bytes}
    properties |= {"max_num_regs": target.registers, "warpSize": LANES}
    return SimpleNamespace(
        get_current_target=lambda: GPUTarget("cpu", capability_of(arch), LANES),
        get_active_torch_device=lambda: torch.device("cpu"),
        get_current_device=lambda: 0,
        utils=SimpleNamespace(get_device_properties=lambda _: dict(properties)),
    )


def _take_over(arch: str | None) -> None:
    from triton.runtime import Autotuner, JITFunction, driver

    from .autotuning import Choices
    from .launching import TritonLauncher, on_gpu

    launch, tune, has_gpu = JITFunction.run, Autotuner.run, True

    def run(function: Any, /, *given: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
        if warmup:
            if not has_gpu:
                return None  # There is nothing to load a kernel on.
            reason = "`warmup` gives Triton's own compiled kernel; launch it as kernel[grid](...) instead"
            FALLBACKS[Fallback(function.__name__, reason)] = None
            return launch(function, *given, grid=grid, warmup=True, **keywords)
        try:
            session = _ACTIVE[-1]
        except IndexError:  # Another thread has just left `enabled()`.
            return launch(function, *given, grid=grid, warmup=False, **keywords)
        if (launcher := session.launchers.get(id(function))) is None:
            launcher = TritonLauncher(function, session.level, session.keywords, launch)
            launcher = session.launchers.keep(function, launcher)
        return launcher.launch(function, given, keywords, grid)

    def run_autotuner(tuner: Any, /, *given: Any, **keywords: Any) -> Any:
        if not (active := _ACTIVE[-1:]):
            return tune(tuner, *given, **keywords)
        kept = active[0].choices[is_gpu := on_gpu((*given, *keywords.values()))]
        choices = kept.get(id(tuner)) or kept.keep(tuner, Choices(tune, is_gpu))
        return choices.launch(tuner, given, keywords)

    for owner, replacement in ((JITFunction, run), (Autotuner, run_autotuner)):
        _PATCHES.callback(setattr, owner, "run", owner.run)
        owner.run = replacement  # pyright: ignore[reportAttributeAccessIssue]
    try:
        _ = driver.active
    except RuntimeError:
        has_gpu = False
        _PATCHES.callback(driver.set_active, None)  # pyright: ignore[reportArgumentType]
        driver.set_active(_stand_in_driver(arch))


@contextmanager
def enabled(level: str = "tile", **options: Any) -> Iterator[None]:
    """Run every launch of a `@triton.jit` function on warploom, in all the threads of the process.

    The options are those of `wl.compile`. A launch on CPU tensors is interpreted at `level`, which may also
    be "async" or "ptx". A kernel that warploom cannot compile raises `CompileError` on the CPU. On a GPU it
    runs on Triton's own back end, and `fallbacks()` lists it. Of nested calls, the latest one's options hold.
    """
    if level not in LEVELS:
        raise CompileError(
            f"there is no level {level!r} for a Triton kernel; choose from {', '.join(LEVELS)}"
        )
    checked = options_from(options)
    try:
        from .tracing import version_blamed
    except ImportError as error:
        raise CompileError(
            f'Triton cannot be imported ({error}); install it with `pip install "warploom[triton]"`'
        ) from None
    with _LOCK:
        session = _SESSIONS.setdefault((level, checked), _Session(level, options))
        if not _ACTIVE:
            with version_blamed():
                _take_over(checked.arch)
        _ACTIVE.append(session)
    try:
        yield
    finally:
        with _LOCK:
            del _ACTIVE[max(n for n, x in enumerate(_ACTIVE) if x is session)]
            if not _ACTIVE:
                _PATCHES.close()
