"""warploom: a tensor compiler for NVIDIA GPUs whose every stage also runs, checked, on a CPU.

Names load on first use, so that the compiler alone imports neither NumPy nor CuPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .errors import ArgumentError, CheckError, CompileError, DeadlockError, DeviceError, RaceError

__version__ = "0.1.0"

_HOMES = {
    ".errors": "ArgumentError CheckError CompileError DeadlockError DeviceError RaceError",
}
_HOME = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = ["ArgumentError", "CheckError", "CompileError", "DeadlockError", "DeviceError", "RaceError"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_HOME[name], __name__), name)
        return value
