"""`@wl.kernel`: from a call's arguments to the program that serves them.

A call passes through two caches. The first knows arguments of the very same shapes and strides, and holds
a launch that is ready to go. The second is keyed on what the code depends on: constants, formats, ranks, unit
axes and alignment. An entry of either serves only while nothing that the kernel read from Python has changed.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields
from types import FunctionType
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...errors import ArgumentError, CompileError
from ...hardware.architectures import MAX_EXTENT, VECTOR_BYTES
from ...interpreter.views import fits
from ...passes.options import Options
from ...runtime.arrays import describe
from ...runtime.memo import CAPACITY, Fingerprint, Memo, Ready, Recent, fingerprint
from ..compile import compile_own
from ..levels import collector_paused
from ..program import Program
from .dtypes import DTYPES, DType, Kind, as_dtype, boolean, f64, i64, u64
from .source import source_of
from .translate import ArraySpec, Constant, Extents, Spec, translate
from .watch import Watch, frozen

Const: TypeAlias = Annotated[Any, "known when compiling"]
"""Marks a parameter whose value is part of the kernel: each new value is compiled anew."""

OPTIONS = tuple(field.name for field in fields(Options) if field.name != "entry")
_TRITON_OPTIONS = {"num_warps": "warps", "num_stages": "stages", "num_ctas": "cluster"}
_BY_FORMAT = {dtype.format.name: dtype for dtype in DTYPES}
_SCALARS = {int: Kind(i64, weak=True), float: Kind(f64, weak=True), bool: Kind(boolean)}
_UNCHANGING = (int, float, str, DType, type(None))


class Request(NamedTuple):
    """A call's arguments, sorted by what they are for."""

    specs: dict[str, Spec]
    grid: Extents | None
    options: dict[str, Any]
    arguments: list[Any]
    values: dict[str, Any]
    """Every parameter's, by name."""

    def key(self) -> Hashable:
        specs = [frozen(x.value) if isinstance(x, Constant) else x for x in self.specs.values()]
        return *specs, self.grid, (self.options and frozen(self.options)) or None


class Kernel:
    """A function of the tile language. Call it with arrays, or as `kernel[grid](...)` to give it a grid."""

    __name__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, FunctionType):
            raise CompileError(f"@wl.kernel goes on a function written with def, not on {function!r}")
        functools.update_wrapper(self, function)
        self.signature = inspect.signature(function, follow_wrapped=False)
        self._function = function
        self._place = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
        self._source()
        self._roles = {name: self._role(parameter) for name, parameter in self.signature.parameters.items()}
        self._programs: Recent[tuple[Program, Watch]] = Recent()
        self._calls = Memo()

    def __repr__(self) -> str:
        return f"<warploom kernel {self.__name__}{self.signature}>"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Compile if need be, and run where the arrays are. Keywords may also be those of `wl.compile`."""
        key = fingerprint(arguments, keywords)
        known = self._calls[key]
        if known is not None and known.holds():
            return known.call()
        return self._prepare(key, arguments, keywords, None).call()

    def __getitem__(self, grid: Any) -> "GridKernel":
        return GridKernel(self, grid)

    def compile(self, *arguments: Any, **keywords: Any) -> Program:
        """The program for arguments like these. It takes those that are not constant, with any strides."""
        return self._program(self._request(arguments, keywords, None, general=True))[0]

    def prepare(self, *arguments: Any, **keywords: Any) -> Ready:
        """All of a call short of running it. Keep the arrays alive for it."""
        key = fingerprint(arguments, keywords)
        known = self._calls[key]
        return known if known and known.holds() else self._prepare(key, arguments, keywords, None)

    def trace(self, *arguments: Any, **keywords: Any) -> tuple[ModuleOp, dict[str, Any], list[Any]]:
        """All of a call short of compiling: its `tile` IR, the options, and the program's arguments."""
        return self._traced(self._request(arguments, keywords, None))

    def _traced(self, request: Request) -> tuple[ModuleOp, dict[str, Any], list[Any]]:
        return self._translate(request)[0], request.options, request.arguments

    def _source(self) -> Any:
        if source := source_of(self._function.__code__):
            return source
        raise CompileError(
            f"{self._place}: cannot find the source of {self.__name__}, which a kernel is translated from; "
            'Python keeps none for a pipe, so put it in a file or pipe it to `python -c "$(cat)"`'
        )

    def _role(self, parameter: inspect.Parameter) -> Any:
        """What a parameter's annotation says: `Const`, a format for a scalar, or nothing."""
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise CompileError(f"{self._place}: a kernel cannot take {parameter}; name each parameter")
        annotation = parameter.annotation
        if isinstance(annotation, str):  # It may name what only an enclosing function had.
            word = annotation.strip("'\"").rpartition(".")[2]
            own = {"Const": Const, "float": float} | {dtype.name: dtype for dtype in DTYPES}
            annotation = own.get(word) or self._function.__globals__.get(word)
        known = annotation is Const or annotation is float or isinstance(annotation, DType)
        return annotation if known else None

    def _prepare(
        self, key: Fingerprint | None, arguments: Sequence[Any], keywords: dict[str, Any], grid: Any
    ) -> Ready:
        request, parameters = self._request(arguments, keywords, grid), list(self._roles)
        program, watch = self._program(request)
        passed = [name for name, spec in request.specs.items() if not isinstance(spec, Constant)]
        ready = Ready(
            program.bind(*request.arguments),
            _validity(watch, request),
            _grid_test(request, parameters, len(arguments), keywords) if callable(grid) else None,
            [None if self._decides(name, request.values[name]) else name for name in passed],
        )
        return self._calls.remember(key, ready, [*parameters[: len(arguments)], *keywords])

    def _decides(self, name: str, value: Any) -> bool:
        """Whether another number of the same Python type might need another program."""
        return type(value) is int and self._roles[name] is None and not i64.holds(value)

    def _program(self, request: Request) -> tuple[Program, Watch]:
        key = request.key()
        known = self._programs.get(key)
        if known is not None and known[1].holds():
            return known
        with collector_paused():
            module, watch = self._translate(request)
            return self._programs.keep(key, (compile_own(module, request.options), watch))

    def _translate(self, request: Request) -> tuple[ModuleOp, Watch]:
        return translate(self._function, self._source(), request.specs, request.grid)

    def _request(
        self, arguments: Sequence[Any], keywords: dict[str, Any], grid: Any, general: bool = False
    ) -> Request:
        options = {name: value for name, value in keywords.items() if name not in self._roles}
        for name in options:
            if name not in OPTIONS:
                remedy = (
                    f"write {_TRITON_OPTIONS[name]}="
                    if name in _TRITON_OPTIONS
                    else f"the options are {', '.join(OPTIONS)}"
                )
                raise ArgumentError(f"{self.__name__} has no parameter or option `{name}`; {remedy}")
        values = self._bind(arguments, {name: keywords[name] for name in keywords if name not in options})
        specs, passed = {}, []
        for name, role in self._roles.items():
            try:
                specs[name] = spec = _spec(values[name], role, general)
            except ArgumentError as error:
                raise ArgumentError(f"{self.__name__}: `{name}` {error}") from None
            if not isinstance(spec, Constant):
                passed.append(values[name])
        if grid is None:
            return Request(specs, None, options, passed, values)
        extents = _extents(grid(values) if callable(grid) else grid)
        if general:
            return Request(specs, extents, options, passed, values)
        return Request(specs, (None,) * len(extents), options, [*passed, *extents], values)

    def _bind(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        """`Signature.bind`, which takes longer than a launch, only where something is amiss."""
        function, code = self._function, self._function.__code__
        names = code.co_varnames[: code.co_argcount]
        given = dict(zip(names, arguments), **keywords)
        defaults = dict(
            zip(reversed(names), reversed(function.__defaults__ or ())), **function.__kwdefaults__ or {}
        )
        values = defaults | given
        if len(given) != len(arguments) + len(keywords) or len(values) != len(self._roles):
            try:
                self.signature.bind(*arguments, **keywords)
            except TypeError as error:
                raise ArgumentError(f"{self.__name__}({', '.join(self._roles)}): {error}") from None
        return values


class GridKernel:
    """`kernel[grid]`: the whole function runs once for each point, which `wl.program_id` gives.

    The grid is an integer, a tuple of them, or a function that makes one from a dict of the arguments.
    """

    def __init__(self, kernel: Kernel, grid: Any) -> None:
        self._kernel, self._grid = kernel, () if grid is None else grid

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        kernel, grid = self._kernel, self._grid
        key = fingerprint(arguments, keywords, callable(grid) or _extents(grid))
        known = kernel._calls[key]
        if known and known.holds() and (not known.same_grid or known.same_grid(grid, arguments, keywords)):
            return known.call()
        return kernel._prepare(key, arguments, keywords, grid).call()

    def compile(self, *arguments: Any, **keywords: Any) -> Program:
        """As `Kernel.compile`. The program always launches this grid."""
        return self._kernel._program(self._kernel._request(arguments, keywords, self._grid, general=True))[0]

    def trace(self, *arguments: Any, **keywords: Any) -> tuple[ModuleOp, dict[str, Any], list[Any]]:
        return self._kernel._traced(self._kernel._request(arguments, keywords, self._grid))


def kernel(function: Callable[..., Any]) -> Kernel:
    """Make a function a kernel. It is translated at the first call with each kind of arguments."""
    return Kernel(function)


def _can_change(value: Any) -> bool:
    return any(map(_can_change, value)) if isinstance(value, tuple) else not isinstance(value, _UNCHANGING)


def _validity(watch: Watch, request: Request) -> Callable[[], bool]:
    """The test of a ready launch. A fingerprint knows a constant object by identity, not by what it holds."""
    values = [spec.value for spec in request.specs.values() if isinstance(spec, Constant)]
    objects = [value for value in values if _can_change(value)]
    if not objects:
        return watch.holds
    before = frozen(objects)
    return lambda: watch.holds() and frozen(objects) == before


def _grid_test(request: Request, names: list[str], count: int, given: dict[str, Any]) -> Callable[..., bool]:
    """A grid function may read anything, so each call asks it again. The test keeps no array alive."""
    extents = tuple(request.arguments[-len(request.grid or ()) :])
    named = [name for name in names[count:] if name in given]
    implied = {name: request.values[name] for name in names[count:] if name not in given}

    def test(grid: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> bool:
        values = dict(zip(names, arguments), **implied)
        for name in named:
            values[name] = keywords[name]
        return _extents(grid(values)) == extents

    return test


def _spec(value: Any, role: Any, general: bool) -> Spec:
    if role is Const or value is None:
        if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__") and not isinstance(value, type):
            raise ArgumentError("is a wl.Const, so it cannot be an array; drop the annotation")
        return Constant(value.item() if isinstance(value, np.integer) else value)
    if array := describe(value):
        return _array_spec(array.format, array.shape, array.strides, array.address % VECTOR_BYTES, general)
    if not isinstance(value, int | float | np.generic):
        raise ArgumentError(
            f"must be an array, a number or None, not {type(value).__name__}; "
            "annotate the parameter with wl.Const to pass any other Python value"
        )
    if role is not None:
        return _SCALARS[float] if role is float else Kind(role)
    if isinstance(value, np.generic):
        try:
            return Kind(as_dtype(value.dtype))
        except CompileError:
            raise ArgumentError(f"is a {value.dtype}, which kernels do not have; convert it") from None
    if isinstance(value, int) and not i64.holds(value):
        return Kind(u64)
    return _SCALARS.get(type(value)) or _SCALARS[int if isinstance(value, int) else float]


@functools.lru_cache(CAPACITY)
def _array_spec(
    format: str, shape: Sequence[int], strides: Sequence[int], offset: int, general: bool
) -> ArraySpec:
    size = _BY_FORMAT[format].format.bytes
    best = size, -1
    for axis in range(len(shape)):
        if strides[axis] == 1 or shape[axis] == 1 or 0 in shape:
            align = VECTOR_BYTES
            while not fits(offset, shape, strides, size, axis, align):
                align //= 2
            best = max(best, (align, axis))
    align, unit = best
    return ArraySpec(_BY_FORMAT[format], len(shape), None if unit < 0 else unit, align, general)


def _extents(grid: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, grid if isinstance(grid, tuple | list) else [grid]))
    except TypeError:
        extents = ()
    if not extents or not all(0 <= extent <= MAX_EXTENT for extent in extents):
        raise ArgumentError(f"the grid is {grid!r}; give one or more whole numbers from 0 to {MAX_EXTENT}")
    return extents
