"""What a kernel read from Python while it was translated, so that a change makes it translate again.

The translator reports each global, closure variable and attribute as it reads it. A call then asks
`Watch.holds`, which costs one comparison by identity for each, and a walk of each mutable container.
"""

import builtins
import operator
import sys
from collections.abc import Callable, Hashable, Mapping, MutableMapping, MutableSequence, Sequence
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

ABSENT: Any = object()
_MUTABLE = (MutableSequence, MutableMapping, set, np.ndarray)
_LIBRARIES = sys.stdlib_module_names | {"numpy", "ml_dtypes", "torch", "cupy", "xdsl"}
_LANGUAGE = __name__.rpartition(".")[0]
ROOT = __name__.partition(".")[0]
_PUBLIC = ROOT, f"{ROOT}.expert", f"{ROOT}.errors"
_INTERNAL = tuple(f"{ROOT}.{folder}." for folder in ("frontend", "runtime", "hardware", "dialects"))


def is_library(module: str | None) -> bool:
    """Whether a module's functions are simply called, and trusted never to change."""
    name = module or ""
    return name.partition(".")[0] in _LIBRARIES or name in _PUBLIC or name.startswith(_INTERNAL)


def is_installed(function: FunctionType) -> bool:
    """Whether a function comes from some other package, whose globals are not the user's to change."""
    return "site-packages" in function.__code__.co_filename and function.__module__ != "__main__"


def contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


class _Identity:
    """Stands for an object that cannot be hashed, and keeps its address from being reused."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def frozen(value: Any, within: tuple[int, ...] = ()) -> Hashable:
    """A key that is equal only for values that a kernel cannot tell apart: 1, 1.0 and True differ.

    Functions made by one `def` or `lambda` over equal values are equal, so a fresh lambda costs no compile.
    """
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is float:
        return kind, value.hex()
    if id(value) in within:
        return "cycle", within.index(id(value))
    within = (*within, id(value))
    if isinstance(value, tuple | MutableSequence | set):
        return kind, *(frozen(item, within) for item in value)
    if isinstance(value, Mapping):
        return kind, *(frozen(item, within) for item in value.items())
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        return kind, array.dtype, array.shape, array.tobytes()
    if kind is FunctionType:
        cells = [contents_of(cell) for cell in value.__closure__ or ()]
        bound = frozen([cells, value.__defaults__, value.__kwdefaults__], within)
        return value.__code__, _Identity(value.__globals__), bound
    if kind is partial:
        return kind, frozen([value.func, value.args, value.keywords], within)
    if kind is MethodType:
        return kind, value.__func__, _Identity(value.__self__)
    by_value = is_library(kind.__module__) and isinstance(value, Hashable) and not hasattr(value, "ndim")
    fields = getattr(kind, "__dataclass_fields__", None)
    if fields is not None:
        return kind, frozen([getattr(value, name, None) for name in fields], within)
    return (kind, value) if by_value else _Identity(value)


class Watch:
    def __init__(self) -> None:
        self._reads: dict[Hashable, tuple[Callable[[], Any], Any]] = {}
        self._containers: dict[int, Any] = {}
        self._outside: dict[int, Any] = {}
        self._scanned: dict[Hashable, Any] = {}
        self._checks: list[tuple[Callable[[], Any], Any]] = []
        self._frozen: list[tuple[Any, Hashable]] = []

    def is_outside(self, value: object) -> bool:
        """Whether an object outlives the translation."""
        return id(value) in self._outside

    def admit(self, value: Any) -> Any:
        """Note a value that comes from outside, and all that it contains."""
        if not self.is_outside(value) and not isinstance(value, int | float | str):
            self._outside[id(value)] = value
            if isinstance(value, _MUTABLE):
                self._containers[id(value)] = value
            if isinstance(value, tuple | list | dict):
                for item in value.values() if isinstance(value, dict) else value:
                    self.admit(item)
            elif isinstance(value, partial):
                self.admit((value.func, value.args, value.keywords))
            elif isinstance(value, MethodType):
                self.admit((value.__func__, value.__self__))
        return value

    def _read(self, key: Hashable, getter: Callable[[], Any]) -> Any:
        value = getter()
        self._reads.setdefault(key, (getter, value))
        return self.admit(value)

    def variable(self, function: FunctionType, name: str) -> Any:
        """A name that `function` does not define: from its closure, its module or the builtins."""
        if name in (free := function.__code__.co_freevars):
            cell = (function.__closure__ or ())[free.index(name)]
            return self._read(id(cell), partial(contents_of, cell))
        names = function.__globals__
        value = self._read((id(names), name), partial(names.get, name, ABSENT))
        return getattr(builtins, name, ABSENT) if value is ABSENT else value

    def attribute(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name)
        if isinstance(owner, ModuleType) and is_library(owner.__name__):
            return self.admit(value)
        if not self.is_outside(owner) or type(owner).__module__.startswith(_LANGUAGE):
            return value
        return self._read((id(owner), name), partial(getattr, owner, name, ABSENT))

    def item(self, owner: Any, key: Any) -> Any:
        if not self.is_outside(owner) or isinstance(owner, (tuple, *_MUTABLE)):
            return operator.getitem(owner, key)  # pyright: ignore[reportCallIssue, reportArgumentType]
        return self._read((id(owner), frozen([key])), partial(operator.getitem, owner, key))

    def function(self, function: FunctionType) -> None:
        """Note a function's own parts, which reloaders replace in place."""
        self.admit(function)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if name == "__code__" or getattr(function, name):
                self.attribute(function, name)

    def opaque(self, callee: Any, arguments: Sequence[Any] = ()) -> None:
        """Note all that Python may read when it runs `callee` unobserved, going by the names in its code."""
        names = self._scan(callee, set())
        for argument in arguments:
            self._scan(argument, names)

    def _scan(self, value: Any, names: set[str]) -> set[str]:
        """Note what a function reads; or an object's special methods, and its attributes with these names.

        The result is the names that the function's code mentions.
        """
        value = getattr(value, "__wrapped__", value)
        if isinstance(value, MethodType):
            return self._scan(value.__self__, self._scan(value.__func__, names))
        key = id(value), frozenset(() if isinstance(value, FunctionType) else names)
        is_new, self._scanned[key] = key not in self._scanned, value
        if isinstance(value, FunctionType):
            names = _names_in(value.__code__)
            if is_new and not is_library(value.__module__) and not is_installed(value):
                self.function(value)
                for name in (*names, *value.__code__.co_freevars):
                    self._scan(self.variable(value, name), names)
        elif is_new and self.is_outside(value) and not _is_foreign(value):
            own = [
                name for name, member in getattr(value, "__dict__", {}).items() if _is_special(name, member)
            ]
            for name in (*names, *own):
                # A library's own attributes may make new objects without end, as a path's `parent` does.
                plain = is_library(type(value).__module__) and not isinstance(value, type)
                if name in getattr(value, "__dict__", ()) if plain else hasattr(value, name):
                    inner = self._scan(self.attribute(value, name), names)
                    self._scan(value, names | inner)  # A method may call others.
        return names

    def close(self) -> None:
        """End the translation. Whatever it changed itself is no reason to repeat it."""
        self._checks = list(self._reads.values())
        self._outside.clear()
        self._scanned.clear()
        self._frozen = [(value, frozen(value)) for value in self._containers.values()]

    def holds(self) -> bool:
        for getter, value in self._checks:
            if getter() is not value and frozen(getter()) != frozen(value):
                return False
        return not self._frozen or all(frozen(value) == key for value, key in self._frozen)


def _is_foreign(value: Any) -> bool:
    """Whether a value is a library's class or module, or a container that is watched as a whole."""
    if isinstance(value, type | ModuleType):
        return is_library(value.__module__ if isinstance(value, type) else value.__name__)
    return isinstance(value, (tuple, *_MUTABLE))


def _is_special(name: str, member: Any) -> bool:
    return name.startswith("__") and isinstance(member, FunctionType)


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)
