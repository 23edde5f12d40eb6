"""warploom: a tensor compiler for NVIDIA GPUs whose every stage also runs, checked, on a CPU.

Names load on first use, so that the compiler alone imports neither NumPy nor CuPy.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from .runtime.version import __version__ as __version__

if TYPE_CHECKING:
    from . import expert as expert
    from . import kernels as kernels
    from .errors import ArgumentError, CheckError, CompileError, DeadlockError, DeviceError, RaceError
    from .frontend.autotune import autotune
    from .frontend.compile import load
    from .frontend.graph_builder import TensorSpec, trace
    from .frontend.language import *  # noqa: F403
    from .frontend.program import Program
    from .frontend.sources import compile
    from .runtime.device import synchronize

# `warploom.kernels` is found in this folder, whose docstring says why.
__path__.append(os.path.join(__path__[0], "kernel_library", "alias"))  # noqa: F405

_HOMES = {
    ".errors": "ArgumentError CheckError CompileError DeadlockError DeviceError RaceError",
    ".frontend.graph_builder": "TensorSpec trace",
    ".frontend.autotune": "autotune",
    ".frontend.compile": "load",
    ".frontend.sources": "compile",
    ".frontend.language": """
        Const abs acos acosh all any arange argmax argmin argsort asin asinh atan atan2 atanh bf16 bool
        broadcast_to cbrt cdiv ceil clip clz concatenate copysign cos cosh ctz cumprod cumsum decompress
        dequantize dot empty erf erfc erfinv exp exp2 expand_dims expm1 f16 f32 f64 f8e4m3 f8e5m2 flip floor
        fma fmax fmin full full_like grid histogram hypot i16 i32 i64 i8 isfinite isinf isnan kernel lgamma
        log log10 log1p log2 max maximum mean min minimum mulhi multiple_of next_power_of_2 num_programs ones
        ones_like popcount print prod program_id rand randint randn reduce reshape round rsqrt scan sigmoid
        sign signbit sin sinh sort sqrt stack static_range sum take_along_axis tan tanh topk transpose trunc
        u16 u32 u64 u8 where zeros zeros_like
    """,
    ".frontend.program": "Program",
    ".runtime.device": "synchronize",
}
_HOME = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = [
    "ArgumentError",
    "CheckError",
    "CompileError",
    "DeadlockError",
    "DeviceError",
    "Program",
    "RaceError",
    "TensorSpec",
    "autotune",
    "compile",
    "load",
    "synchronize",
    "trace",
]

if not TYPE_CHECKING:
    __all__ += _HOMES[".frontend.language"].split()

    def __getattr__(name: str) -> object:
        if name in ("expert", "kernels"):
            return import_module(f".{name}", __name__)
        if name not in _HOME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_HOME[name], __name__), name)
        return value
