"""`@wl.kernel`: choosing, compiling and caching the program for a call's arguments.

There are two caches. The launch cache is keyed on the arguments' exact shapes and strides, and holds a launch
that is ready to run. The program cache is keyed on what the code is specialised on: constants, dtypes, ranks,
contiguous axes and alignment. An entry of either is valid only while the Python values that the kernel read
during translation are unchanged.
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
from ...runtime.shortcuts import MISSED, Shortcuts
from ..capture import Outline, call_captured, is_captured, never_captured
from ..compile import compile_own, for_arrays
from ..levels import collector_paused
from ..program import Program, launcher_of
from .dtypes import KERNEL_DTYPES, KernelDType, ValueKind, as_dtype, boolean, f64, i64, u64
from .source import source_of
from .translate import ArraySpec, ConstantSpec, Extents, ListSpec, Spec, translate
from .watch import Watch, frozen

Const: TypeAlias = Annotated[Any, "known when compiling"]
"""Marks a parameter as a compile-time constant: each new value compiles a new kernel."""

OPTIONS = tuple(field.name for field in fields(Options) if field.name != "entry")
_TRITON_OPTIONS = {"num_warps": "warps", "num_stages": "stages", "num_ctas": "cluster"}
_BY_IR_NAME = {dtype.ir_dtype.name: dtype for dtype in KERNEL_DTYPES}
_SCALARS = {int: ValueKind(i64, weak=True), float: ValueKind(f64, weak=True), bool: ValueKind(boolean)}
_UNCHANGING = (int, float, str, KernelDType, type(None))


class CallRequest(NamedTuple):
    """A call's arguments, split into specialisation keys, the grid, compiler options and run-time values."""

    specs: dict[str, Spec]
    grid: Extents | None
    options: dict[str, Any]
    arguments: list[Any]
    values: dict[str, Any]
    """The value of every parameter, by name."""

    def passed(self) -> dict[str, Any]:
        """The run-time arguments other than the grid, by name."""
        lists = [name for name, spec in self.specs.items() if isinstance(spec, ListSpec)]
        names = (name for name, spec in self.specs.items() if not isinstance(spec, ConstantSpec))
        return _flattened({name: self.values[name] for name in names}, lists)

    def key(self) -> Hashable:
        specs = [frozen(x.value) if isinstance(x, ConstantSpec) else x for x in self.specs.values()]
        return *specs, self.grid, (self.options and frozen(self.options)) or None


class JitKernel:
    """A function in the tile language. Call it with arrays, or as `kernel[grid](...)` to give it a grid."""

    __name__: str
    _takes_any_size = True
    """Whether a call's program depends on its sizes only through `_array_spec`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, FunctionType):
            raise CompileError(f"@wl.kernel must decorate a function defined with def, not {function!r}")
        functools.update_wrapper(self, function)
        self.signature = inspect.signature(function, follow_wrapped=False)
        self._function = function
        self._place = f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"
        self._source()
        self._roles = {name: self._role(parameter) for name, parameter in self.signature.parameters.items()}
        self._programs: Recent[tuple[Program, Watch]] = Recent()
        self._calls, self._shortcuts = Memo(), Shortcuts()

    def __repr__(self) -> str:
        return f"<warploom kernel {self.__name__}{self.signature}>"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Compile if needed, and run on the arrays' device.

        The options of `wl.compile` may be keywords too.
        """
        if is_captured():
            return call_captured(self, arguments, keywords)
        if (result := self._shortcuts.run(arguments, keywords)) is not MISSED:
            return result
        key = fingerprint(arguments, keywords)
        known = self._calls[key]
        if known is not None and known.holds():
            self._shortcuts.add(known, arguments, keywords)
            return known.call(arguments, keywords)
        return self._prepare(key, arguments, keywords, None).call()

    def __getitem__(self, grid: Any) -> "GridKernel":
        return GridKernel(self, grid)

    @never_captured
    def compile(self, *arguments: Any, **keywords: Any) -> Program:
        """Compile a program for arguments like these. It takes the non-constant ones, with any strides."""
        return self._program(self._request(arguments, keywords, None, general=True))[0]

    @never_captured
    def prepare(self, *arguments: Any, **keywords: Any) -> Ready:
        """Compile and check a call, and return it without running it."""
        key = fingerprint(arguments, keywords)
        known = self._calls[key]
        if known is not None and known.holds():
            return known.bound(arguments, keywords)
        return self._prepare(key, arguments, keywords, None)

    @never_captured
    def trace(self, *arguments: Any, **keywords: Any) -> tuple[ModuleOp, dict[str, Any], list[Any]]:
        """Translate a call without compiling it. Return its `tile` IR, options and run-time arguments."""
        return self._traced(self._request(arguments, keywords, None))

    def _outline(self, arguments: Sequence[Any], keywords: dict[str, Any], grid: Any = None) -> Outline:
        request = self._request(arguments, keywords, grid)
        passed = dict(zip([*request.passed(), *range(len(request.grid or ()))], request.arguments))
        program, watch = self._program(request)
        return Outline(launcher_of(program).plan, passed, list(self._roles), reads=watch.places())

    def _traced(self, request: CallRequest) -> tuple[ModuleOp, dict[str, Any], list[Any]]:
        return self._translate(request)[0], request.options, request.arguments

    def _source(self) -> Any:
        if source := source_of(self._function.__code__):
            return source
        raise CompileError(
            f"{self._place}: cannot find the source of {self.__name__}, which a kernel is translated from; "
            'Python keeps none for a pipe, so put it in a file or pipe it to `python -c "$(cat)"`'
        )

    def _role(self, parameter: inspect.Parameter) -> Any:
        """Read a parameter's annotation as `Const`, as a scalar's dtype, or as None if it is neither."""
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise CompileError(f"{self._place}: a kernel cannot take {parameter}; name each parameter")
        annotation = parameter.annotation
        if isinstance(annotation, str):  # It cannot be evaluated, as it may name another scope's variable.
            word = annotation.strip("'\"").rpartition(".")[2]
            own = {"Const": Const, "float": float} | {dtype.name: dtype for dtype in KERNEL_DTYPES}
            annotation = own.get(word) or self._function.__globals__.get(word)
        known = annotation is Const or annotation is float or isinstance(annotation, KernelDType)
        return annotation if known else None

    def _prepare(
        self, key: Fingerprint | None, arguments: Sequence[Any], keywords: dict[str, Any], grid: Any
    ) -> Ready:
        parameters = list(self._roles)
        given = dict(zip(parameters, arguments), **keywords)
        if lists := [name for name in parameters if self._is_list(name, given.get(name))]:
            # The fingerprint must show each item, so that the same launch serves other addresses.
            given, lengths = _flattened(given, lists), tuple(len(given[name]) for name in lists)
            if callable(grid):
                grid = grid(
                    self._bind(arguments, {name: x for name, x in keywords.items() if name in parameters})
                )
            key = fingerprint(
                (), given, (len(arguments), *lists, lengths, None if grid is None else _extents(grid))
            )
            if (known := self._calls[key]) is not None and known.holds():
                return known.bound((), given)
        request = self._request(arguments, keywords, grid)
        program, watch = self._program(request)
        ready = Ready(
            program.bind(*request.arguments),
            holds := _validity(watch, request),
            _grid_test(request, parameters, len(arguments), keywords) if callable(grid) else None,
            [None if self._may_need_other_program(name, x) else name for name, x in request.passed().items()],
            _specialise if self._takes_any_size and not lists else None,
            watch.plain_reads() if holds == watch.holds else (),
        )
        ready = self._calls.remember(key, ready, list(given))
        extents = tuple(request.arguments[len(ready.names) :]) or None
        self._shortcuts.add(ready, arguments, keywords, extents, is_new=True)
        return ready

    def _is_list(self, name: str, value: Any) -> bool:
        return isinstance(value, list | tuple) and self._roles[name] is not Const

    def _may_need_other_program(self, name: str, value: Any) -> bool:
        """Whether another number of the same Python type might need another program."""
        return type(value) is int and self._roles.get(name) is None and not i64.holds(value)

    def _program(self, request: CallRequest) -> tuple[Program, Watch]:
        key = request.key()
        known = self._programs.get(key)
        if known is not None and known[1].holds():
            return known
        with collector_paused():
            module, watch = self._translate(request)
            return self._programs.keep(key, (compile_own(module, request.options), watch))

    def _translate(self, request: CallRequest) -> tuple[ModuleOp, Watch]:
        return translate(self._function, self._source(), request.specs, request.grid)

    def _request(
        self, arguments: Sequence[Any], keywords: dict[str, Any], grid: Any, general: bool = False
    ) -> CallRequest:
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
            if not isinstance(spec, ConstantSpec):
                passed += values[name] if isinstance(spec, ListSpec) else [values[name]]
        options = for_arrays(options, passed)
        if grid is None:
            return CallRequest(specs, None, options, passed, values)
        extents = _extents(grid(values) if callable(grid) else grid)
        if general:
            return CallRequest(specs, extents, options, passed, values)
        return CallRequest(specs, (None,) * len(extents), options, [*passed, *extents], values)

    def _bind(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        """Bind arguments to parameters. `Signature.bind` is slow, so it is used only to report errors."""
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
    """`kernel[grid]`: the whole function runs once for each block, and `wl.program_id` gives its index.

    The grid is an integer, a tuple of integers, or a function that computes one from a dict of the arguments.
    """

    def __init__(self, kernel: JitKernel, grid: Any) -> None:
        self._kernel, self._grid = kernel, () if grid is None else grid

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        kernel, grid = self._kernel, self._grid
        if is_captured():
            return call_captured(kernel, arguments, keywords, grid)
        grid = grid if callable(grid) else _extents(grid)
        if (result := kernel._shortcuts.run(arguments, keywords, grid)) is not MISSED:
            return result
        key = fingerprint(arguments, keywords, callable(grid) or grid)
        known = kernel._calls[key]
        if known and known.holds() and (not known.same_grid or known.same_grid(grid, arguments, keywords)):
            kernel._shortcuts.add(known, arguments, keywords, grid)
            return known.call(arguments, keywords)
        if callable(grid) and kernel._shortcuts.take_any_size:
            named = {name: value for name, value in keywords.items() if name in kernel._roles}
            extents = _extents(grid(kernel._bind(arguments, named)))
            if (result := kernel._shortcuts.run(arguments, keywords, extents)) is not MISSED:
                return result
        return kernel._prepare(key, arguments, keywords, grid).call()

    @never_captured
    def compile(self, *arguments: Any, **keywords: Any) -> Program:
        """Compile a program as `JitKernel.compile` does. The program always launches this grid."""
        return self._kernel._program(self._kernel._request(arguments, keywords, self._grid, general=True))[0]

    def trace(self, *arguments: Any, **keywords: Any) -> tuple[ModuleOp, dict[str, Any], list[Any]]:
        return self._kernel._traced(self._kernel._request(arguments, keywords, self._grid))

    def _outline(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Outline:
        return self._kernel._outline(arguments, keywords, self._grid)


def kernel(function: Callable[..., Any]) -> JitKernel:
    """Turn a Python function into a GPU kernel.

    It is compiled on its first call with each new combination of constants, dtypes, ranks and layouts.
    """
    return JitKernel(function)


def _flattened(values: dict[str, Any], lists: Sequence[str]) -> dict[str, Any]:
    """Replace each of the named lists by its items, under names such as `x[0]`."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= {f"{name}[{n}]": x for n, x in enumerate(value)} if name in lists else {name: value}
    return flat


def _can_change(value: Any) -> bool:
    return any(map(_can_change, value)) if isinstance(value, tuple) else not isinstance(value, _UNCHANGING)


def _validity(watch: Watch, request: CallRequest) -> Callable[[], bool]:
    """Make the test that a cached launch is still valid.

    A fingerprint identifies a constant object by its address, so changes to its contents are tested here.
    """
    values = [spec.value for spec in request.specs.values() if isinstance(spec, ConstantSpec)]
    objects = [value for value in values if _can_change(value)]
    if not objects:
        return watch.holds
    before = frozen(objects)
    return lambda: watch.holds() and frozen(objects) == before


def _grid_test(
    request: CallRequest, names: list[str], count: int, given: dict[str, Any]
) -> Callable[..., bool]:
    """Make the test that a grid function still gives the same grid. The test keeps no array alive."""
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
        return ConstantSpec(value.item() if isinstance(value, np.integer) else value)
    if isinstance(value, list | tuple):
        if not all(isinstance(x, int | float | np.generic) or describe(x) for x in value):
            raise ArgumentError(
                "is a list, so it can hold only arrays and numbers; "
                "annotate the parameter with wl.Const to pass any other Python value"
            )
        return ListSpec(tuple(_spec(x, role, general) for x in value))
    if array := describe(value):
        return _array_spec(array.format, array.shape, array.strides, array.address % VECTOR_BYTES, general)
    if not isinstance(value, int | float | np.generic):
        raise ArgumentError(
            f"must be an array, a number, a list of those or None, not {type(value).__name__}; "
            "annotate the parameter with wl.Const to pass any other Python value"
        )
    if role is not None:
        return _SCALARS[float] if role is float else ValueKind(role)
    if isinstance(value, np.generic):
        try:
            return ValueKind(as_dtype(value.dtype))
        except CompileError:
            raise ArgumentError(f"is a {value.dtype}, which kernels do not support; convert it") from None
    if isinstance(value, int) and not i64.holds(value):
        return ValueKind(u64)
    return _SCALARS.get(type(value)) or _SCALARS[int if isinstance(value, int) else float]


@functools.lru_cache(CAPACITY)
def _array_spec(
    dtype: str, shape: Sequence[int], strides: Sequence[int], offset: int, general: bool
) -> ArraySpec:
    size = _BY_IR_NAME[dtype].ir_dtype.bytes
    best = size, -1
    for axis in range(len(shape)):
        if strides[axis] == 1 or shape[axis] == 1 or 0 in shape:
            align = VECTOR_BYTES
            while not fits(offset, shape, strides, size, axis, align):
                align //= 2
            best = max(best, (align, axis))
    align, unit = best
    return ArraySpec(_BY_IR_NAME[dtype], len(shape), None if unit < 0 else unit, align, general)


_specialise = functools.partial(_array_spec.__wrapped__, general=False)


def _extents(grid: Any) -> tuple[int, ...]:
    if type(grid) is tuple and len(grid) == 1 and type(grid[0]) is int and 0 <= grid[0] <= MAX_EXTENT:
        return grid  # The usual case, in a quarter of the time.
    try:
        extents = tuple(map(operator.index, grid if isinstance(grid, tuple | list) else [grid]))
    except TypeError:
        extents = ()
    if not extents or not all(0 <= extent <= MAX_EXTENT for extent in extents):
        raise ArgumentError(f"the grid is {grid!r}; give one or more whole numbers from 0 to {MAX_EXTENT}")
    return extents
