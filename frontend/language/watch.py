"""Guards on the Python values that a kernel read while it was translated.

The translator reports each global, closure variable and attribute as it reads it. Every call then asks
`Watch.holds` whether they are unchanged, and translates the kernel again if not. That costs one comparison by
identity for each value, and a walk over each mutable container.
"""

import builtins
import dis
import math
import operator
import sys
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

ABSENT: Any = object()
_PARTS = "__code__", "__defaults__", "__kwdefaults__"
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
_IMPORT = dis.opmap["IMPORT_NAME"]
_MUTABLE = (MutableSequence, MutableMapping, set, np.ndarray)
_LIBRARIES = sys.stdlib_module_names | {"numpy", "ml_dtypes", "torch", "cupy", "xdsl"}
# These look only at an object's identity or its type, or at an array's shape.
_READS_NO_STATE = {"isinstance", "type", "callable", "partial", "size", "dim", "numel", "stride"}
_LANGUAGE = __name__.rpartition(".")[0]
ROOT = __name__.partition(".")[0]
_PUBLIC = ROOT, f"{ROOT}.expert", f"{ROOT}.errors"
_INTERNAL = tuple(f"{ROOT}.{folder}." for folder in ("frontend", "runtime", "hardware", "dialects"))


def is_library(module: str | None) -> bool:
    """Whether a module's functions are called without being inlined, and are assumed never to change."""
    name = module or ""
    return name.partition(".")[0] in _LIBRARIES or name in _PUBLIC or name.startswith(_INTERNAL)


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
    """Return a hashable key that is equal only for values that behave alike. 1, 1.0 and True all differ.

    Functions made by the same `def` or `lambda` over equal values are equal, so a new lambda needs no
    recompile.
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
        self._reads: dict[Hashable, tuple[partial[Any], Any]] = {}
        self._containers: dict[int, Any] = {}
        self._outside: dict[int, Any] = {}
        self._scanned: dict[Hashable, Any] = {}
        self._checks: list[tuple[partial[Any], Any]] = []
        self._frozen: list[tuple[Any, Hashable]] = []

    def is_outside(self, value: object) -> bool:
        """Whether an object was made outside the kernel, and so outlives the translation."""
        return id(value) in self._outside

    def admit(self, value: Any) -> Any:
        """Note a value that comes from outside, and all that it contains."""
        if not self.is_outside(value) and not isinstance(value, int | float | str):
            self._outside[id(value)] = value
            if isinstance(value, _MUTABLE):
                self._containers[id(value)] = value
            if isinstance(value, tuple | list | deque | set | dict):
                for item in value.values() if isinstance(value, dict) else value:
                    self.admit(item)
            elif isinstance(value, partial):
                self.admit((value.func, value.args, value.keywords))
            elif isinstance(value, MethodType):
                self.admit((value.__func__, value.__self__))
        return value

    def _read(self, key: Hashable, getter: partial[Any]) -> Any:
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

    def attribute(self, owner: Any, name: str, *default: Any) -> Any:
        value = getattr(owner, name, *default)
        if isinstance(owner, ModuleType) and is_library(owner.__name__):
            if owner is math or not isinstance(value, int | float | str):
                return self.admit(value)
        elif type(owner).__module__.startswith(_LANGUAGE):
            return value
        elif not self.is_outside(owner):
            member = getattr(type(owner), name, ABSENT)
            is_code_or_data = isinstance(member, property) or not hasattr(member, "__get__")
            if member is not ABSENT and is_code_or_data:  # The object is the kernel's, but its class is not.
                self._scan(self.admit(type(owner)), {name})
            return value
        self._reads.setdefault((id(owner), name), (partial(getattr, owner, name, ABSENT), value))
        return self.admit(value)

    def item(self, owner: Any, key: Any) -> Any:
        if not self.is_outside(owner) or isinstance(owner, (tuple, *_MUTABLE)):
            return operator.getitem(owner, key)  # pyright: ignore[reportCallIssue, reportArgumentType]
        return self._read((id(owner), frozen([key])), partial(operator.getitem, owner, key))

    def function(self, function: FunctionType) -> None:
        """Note a function's own parts, which reloaders replace in place."""
        self.admit(function)
        for name in _PARTS:
            if name == "__code__" or getattr(function, name):
                self.attribute(function, name)

    def opaque(self, callee: Any, arguments: Sequence[Any] = ()) -> None:
        """Guard all that a function which is not inlined may read, judging by the names in its code."""
        names = self._scan(callee, set())
        for argument in arguments:
            self._scan(argument, names)

    def library_call(self, callee: Any, arguments: Sequence[Any], result: Any) -> None:
        """Guard what a function of Python or of a library has read. Its code does not say what that is."""
        name, owner = getattr(callee, "__name__", ""), getattr(callee, "__self__", None)
        if callee is getattr or callee is hasattr:
            self.attribute(arguments[0], arguments[1], ABSENT)
        elif name.startswith(("get", "is_")) and isinstance(owner, ModuleType | None):
            if all(map(_is_setting, (*arguments, result))):  # As with `os.getenv`.
                self._reads[callee, *arguments] = partial(callee, *arguments), result
        elif name not in _READS_NO_STATE:
            used = [x for x in (owner, *arguments) if not (_is_setting(x) or isinstance(x, ModuleType))]
            if isinstance(result, int | float) and used and all(map(self._is_outside_tensor, used)):
                # As with `len`. To ask again is cheaper than to compare every element.
                self._reads[callee, *map(id, arguments)] = partial(callee, *arguments), result
            else:
                for value in used:
                    self.entire(value, every_attribute=True)

    def entire(self, value: Any, every_attribute: bool = False) -> Any:
        """Guard what an operator, a test or a loop may read of an object, and return it."""
        kind = type(value)
        if not self.is_outside(value) or isinstance(value, (tuple, type, ModuleType, *_MUTABLE)):
            return value
        if self._is_outside_tensor(value):
            self._reads.setdefault((id(value), "tolist"), (partial(kind.tolist, value), value.tolist()))
        elif kind is SimpleNamespace or not is_library(kind.__module__):
            own = (base for base in kind.__mro__ if not is_library(base.__module__))
            special = {name for base in own for name, x in vars(base).items() if _is_special(name, x)}
            every_attribute |= isinstance(value, Iterable | SimpleNamespace)  # A library may implement these.
            attributes = getattr(value, "__dict__", ()) if every_attribute else ()
            self._scan(value, special - _CONSTRUCTORS | {*attributes})
        return value

    def _is_outside_tensor(self, value: Any) -> bool:
        is_tensor = hasattr(type(value), "__dlpack__") and hasattr(type(value), "tolist")
        return is_tensor and self.is_outside(value) and not isinstance(value, np.ndarray)

    def _scan(self, value: Any, names: set[str]) -> set[str]:
        """Note what a function reads; or an object's special methods, and its attributes with these names.

        The result is the names that the function's code mentions.
        """
        value = value.fget if isinstance(value, property) else getattr(value, "__wrapped__", value)
        if isinstance(value, MethodType):
            return self._scan(value.__self__, self._scan(value.__func__, names))
        key = id(value), frozenset(() if isinstance(value, FunctionType) else names)
        is_new, self._scanned[key] = key not in self._scanned, value
        if isinstance(value, FunctionType):
            names = _names_in(value.__code__)
            if is_new and not is_library(value.__module__):
                self.function(value)
                for name in (*names, *value.__code__.co_freevars):
                    self._scan(self.variable(value, name), names)
                for module in _imported_by(value):
                    self._scan(self.admit(module), names)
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
        """End the translation. Containers are snapshotted now, so its own changes to them do not count."""
        self._checks = list(self._reads.values())
        self._outside.clear()
        self._scanned.clear()
        self._frozen = [(value, frozen(value)) for value in self._containers.values()]

    def places(self) -> set[Hashable]:
        """What was read: the id of each container and cell, and each other owner's id paired with a name."""
        return {*self._reads, *self._containers}

    def plain_reads(self) -> Sequence[tuple[partial[Any], Any]]:
        """Reads with their values, which together imply `holds`. There are none if a container is watched."""
        return [] if self._frozen else self._checks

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


def _is_setting(value: Any) -> bool:
    return isinstance(value, int | float | str | None) or type(value).__name__ == "dtype"


def _is_special(name: str, member: Any) -> bool:
    return name.startswith("__") and isinstance(member, FunctionType)


def _imported_by(function: FunctionType) -> Iterator[ModuleType]:
    """The modules that the function's own `import` statements name, of those that are loaded."""
    if _IMPORT not in function.__code__.co_code[::2]:
        return
    package = function.__globals__.get("__package__") or ""
    for name in function.__code__.co_names:
        for full_name in (name, name.partition(".")[0], f"{package}.{name}".rstrip(".")):
            if full_name in sys.modules:
                yield sys.modules[full_name]


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)
