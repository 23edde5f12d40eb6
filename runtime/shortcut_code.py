"""Writes a *shortcut*: one straight-line Python function that makes calls of one form on torch tensors.

It tests that the arguments have that form, repeats the checks that depend on addresses, scalars and sizes,
allocates, and launches. It raises no `ArgumentError`. If anything is amiss it returns `MISSED` before it has
any effect, and the caller takes the general path, which knows what to say. For `saxpy(alpha, x, y, out)`:

    a0, a1, a2, a3 = given
    if not (type(a0) is float and same_layouts(a1, a2, a3) and holds()): return MISSED
    w1 = a1.data_ptr()
    if not (w1 == first1 or w1 % 16 == 0 and ... <= a1.untyped_storage().nbytes()): return MISSED
    ...
    if not (not lowest <= w3 - w1 < highest and ...): return MISSED
    pack(frame, single_word(a0), w1, w2, w3, 4096)
    cuLaunchKernelEx(frame.config, kernel, frame.pointers, None)
    bump_versions((a3,))

Sizes and other values are its globals, so calls that differ only in those share its code.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice
from math import prod
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from ..errors import ArgumentError
from ..hardware.architectures import MAX_EXTENT, VECTOR_BYTES
from ..hardware.dtypes import DTYPES
from ..interpreter.views import MAX_STRIDE, bounds, is_nested
from . import faults, scalars, workspace
from .arguments import checked_scalar
from .arrays import library_of
from .launcher import GpuCall
from .libraries import like, torch_dtype
from .memo import CAPACITY, Ready, fingerprint
from .packing import arguments_of
from .schedule import BufferView, DeviceBuffer, Map, Passed, Run
from .symbolic import Source, Symbol, SymbolicEvaluation, listed
from .tensor_maps import layout_of
from .tensors import forward_mode, version_bumper

MISSED: Any = object()
"""What a shortcut returns when it has not made the call."""
FREQUENT: Any = object()
"""What a shortcut for any sizes returns instead, if it has been given these sizes many times."""

FREQUENT_CALLS, RECENT_SIZES = 8, 256  # Sizes are frequent if they come so often before so many others have.
MAX_INLINE_CLASHES = 40  # With more pairs of arrays to keep apart, it is quicker to sort them.

Shortcut = Callable[[Sequence[Any], Mapping[str, Any] | None, Any], Any]
"""It takes all the arguments' values, the keywords and the grid."""
Layout = tuple[Sequence[int], Sequence[int]]
"""A shape and its strides."""


class TracedCall(NamedTuple):
    """A call from a graph that autograd has traced, and which takes care of gradients and versions itself."""

    layouts: Sequence[Layout]
    """The graph takes a tuple of results, in these layouts."""
    after: Callable[[], object]
    """It is called after each launch."""


@lru_cache(CAPACITY // 4)
def _compiled(body: str) -> CodeType:
    """Compile a shortcut's code. It has no text of the user's, since every value is one of its constants."""
    module = compile(f"def shortcut(given, keywords, grid):\n  {body}", "<warploom shortcut>", "exec")
    return next(x for x in module.co_consts if isinstance(x, CodeType))


@lru_cache(FREQUENT_CALLS)
def _are_apart(addresses: tuple[int, ...], reaches: tuple[int, ...], written: tuple[bool, ...]) -> bool:
    """Whether no written array overlaps another."""
    end = written_end = 0
    for start, reach, is_written in sorted(zip(addresses, reaches, written)):
        if reach and start < (end if is_written else written_end):
            return False
        if start + reach > end:
            end = start + reach
            if is_written:
                written_end = end
    return True


def _reach(shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    """The number of elements that a tensor spans. Its strides are never negative."""
    return 0 if 0 in shape else bounds(0, shape, strides)[1] + 1


class ShortcutWriter(Source):
    """In the code, `aN` is the caller's N-th value, `wN` the call's N-th word, and `cN` a constant."""

    def __init__(
        self,
        ready: Ready,
        call: GpuCall,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        grid: Any,
        traced: TracedCall | None,
        any_size: bool,
    ) -> None:
        super().__init__()
        self.ready, self.call, self.traced, self.any_size = ready, call, traced, any_size
        self.given, self.keywords, self.grid = (*arguments, *keywords.values()), list(keywords), grid
        self.prepared = prepared = call.prepared
        self.parameters, self.torch = prepared.plan.parameters, sys.modules["torch"]
        known = [(n, place) for n, place in enumerate(ready.places) if place is not None]
        # These map the program's arguments that may vary to their indices among the caller's values.
        self.arrays = {n: place for n, place in known if n in prepared.reaches}
        self.scalars = {n: place for n, place in known if prepared.passed[n]}
        self.sizes = {
            n: place
            for n, place in known
            if any_size and not prepared.passed[n] and self.is_size(n, self.given[place])
        }
        free = {*self.scalars.values(), *self.sizes.values()}
        self.fixed = [n for n, x in enumerate(self.given) if n not in free and not library_of(type(x))]
        self.schedule, self.memory, self.actions = prepared.schedule, prepared.memory, prepared.actions
        self.buffers: dict[int, DeviceBuffer] = {}
        self.symbols: list[Symbol] = []
        self.words: dict[int, str] = {}
        """The expressions of the words that may differ from the first call's."""

    def is_size(self, position: int, value: Any) -> bool:
        dtype = DTYPES[self.parameters[position].format]
        is_wide = not dtype.is_float and dtype.wrap(MAX_EXTENT) == MAX_EXTENT
        return type(value) is int and 0 <= value <= MAX_EXTENT and is_wide

    def is_possible(self) -> bool:
        reaches, results = self.prepared.reaches, self.prepared.results
        if self.any_size:
            return len(self.arrays) == len(reaches) > 0 and all(type(x) is BufferView for x in results)
        return bool(self.arrays) and all(n in self.arrays for n, reach in reaches.items() if reach)

    def features(self) -> dict[str, Any]:
        """Expressions whose values may tell this shortcut from others, the likeliest first."""
        found = {f"given[{n}]": self.given[n] for n in self.fixed}
        tensors = {f"given[{n}]": self.given[n] for n in self.arrays.values()}
        if not self.any_size:
            found = {f"{a}.shape": x.shape for a, x in tensors.items()} | found
            found |= {f"{a}.stride()": x.stride() for a, x in tensors.items()}
            found |= {} if callable(self.grid) else {"grid": self.grid}
        return found | {f"{a}.dtype": x.dtype for a, x in tensors.items()}

    def shortcut(self, counts: dict[int, int]) -> Shortcut:
        """`counts` says how often recent sizes have come. All the shortcuts of a callable share it."""
        self.test_form()
        if self.any_size:
            self.trace_plan()
        self.test_state()
        self.read_addresses()
        self.read_scalars()
        self.launch(counts)
        scope = {"MISSED": MISSED, "FREQUENT": FREQUENT, "ArgumentError": ArgumentError, "faults": faults}
        scope |= {f"c{n}": value for n, value in enumerate(self.constants)}
        # Python adapts code to the globals that it runs with, so each function gets a copy.
        return FunctionType(_compiled("\n  ".join(self.lines)).replace(), scope | {"__name__": __name__})

    def test_form(self) -> None:
        name, given, grid = self.name, self.given, self.grid
        if callable(grid):
            same_grid = "callable(grid)"
        elif grid and self.any_size:
            same_grid = f"type(grid) is tuple and len(grid) == {len(grid)}"
        else:
            same_grid = "grid is None" if grid is None else f"grid == {name(grid)}"
        same_names = f"keywords and [*keywords] == {name(self.keywords)}" if self.keywords else "not keywords"
        self.require(f"len(given) == {len(given)}", same_names, same_grid)
        self.lines.append(f"{listed(f'a{place}' for place in range(len(given)))} = given")
        tensors, tests = dict[int, int](), [self.same_value(place) for place in self.fixed]
        for place, value in enumerate(given):
            if library_of(type(value)):
                if (first := tensors.setdefault(id(value), place)) != place:
                    tests.append(f"a{place} is a{first}")  # PyTorch's guard refuses a tensor twice.
            elif place not in self.fixed:
                tests.append(f"type(a{place}) is {name(type(value))}")
        # This compares types, dtypes, devices, shapes, strides and flags, such as `requires_grad`, in C++.
        shapes, strides = zip(*map(self.pattern, tensors.values()))
        guard = self.torch._C._dynamo.guards.TensorGuards(
            *(given[place] for place in tensors.values()),
            dynamic_dims_sizes=[*shapes],
            dynamic_dims_strides=[*strides],
        )
        self.require(f"{name(guard.check)}{listed(f'a{place}' for place in tensors.values())}", *tests)

    def same_value(self, place: int) -> str:
        name, value, a = self.name, self.given[place], f"a{place}"
        if value is None or type(value) is bool:
            return f"{a} is {value}"
        same_type = f"type({a}) is {name(type(value))}"
        if type(value) in (int, str) or (type(value) is float and value):
            return f"({a} is {name(value)} or {same_type} and {a} == {name(value)})"
        if isinstance(value, tuple) and {*map(type, value)} <= {int, str, bool}:
            return (
                f"{same_type} and [*map(type, {a})] == {name([*map(type, value)])} and {a} == {name(value)}"
            )
        same = f"{name(fingerprint)}(({a},)) == {name(fingerprint((value,)))}"
        return same if isinstance(value, tuple) else f"({a} is {name(value)} or {same})"

    def pattern(self, place: int) -> tuple[list[int | None], list[int | None]]:
        """A tensor's shape and strides, with None for each that may vary. Those of 0 and 1 never do."""
        tensor = self.given[place]
        uses = (n for n, x in self.arrays.items() if self.given[x] is tensor) if self.any_size else ()
        declared = [self.parameters[n].shape or () for n in uses]
        varies = [bool(declared) and all(x[axis] is None for x in declared) for axis in range(tensor.ndim)]
        shape = [None if free and n > 1 else n for n, free in zip(tensor.shape, varies)]
        return shape, [None if any(varies) and 1 < n <= MAX_STRIDE else n for n in tensor.stride()]

    def symbol(self, text: str, value: int, low: int, high: int, multiple: int = 1) -> Any:
        self.symbols.append(self.input(text, value, low, high, multiple))
        return self.symbols[-1]

    def trace_plan(self) -> None:
        """Run the host plan and the layouts' checks on symbols, which writes their arithmetic and guards."""
        prepared, specialise, inputs = self.prepared, self.ready.specialise, list[Any]()
        assert specialise is not None
        for n, (parameter, value) in enumerate(zip(self.parameters, self.call.numbers.values)):
            if n in self.arrays:
                buffer = self.buffers[n] = self.read_layout(n)
                specialise(buffer.format, buffer.shape, buffer.strides, buffer.misalignment)
                if (
                    parameter.written
                    and 0 not in buffer.shape
                    and not is_nested(buffer.shape, buffer.strides)
                ):
                    self.require("False")  # The general path has to search for elements that overlap.
                value = buffer.whole()
            elif self.grid and n >= len(self.ready.places):
                text = f"grid[{n - len(self.ready.places)}]"
                if prepared.passed[n]:
                    self.require(f"{text} == {self.name(value)}")
                else:
                    value = self.symbol(text, value, 0, MAX_EXTENT)
            elif n in self.sizes:
                value = self.symbol(f"a{self.sizes[n]}", value, 0, MAX_EXTENT)
            inputs.append(Passed(n) if prepared.passed[n] else value)
        self.evaluate(inputs)

    def evaluate(self, inputs: Sequence[Any]) -> None:
        scheduler = (prepared := self.prepared).scheduler
        evaluation = SymbolicEvaluation(scheduler.plan, prepared.device.processors, scheduler.inspected)
        self.schedule = evaluation.sequence(inputs)
        self.actions = self.schedule.effective()
        self.memory = workspace.arrange(self.schedule, len(inputs), lambda n: prepared.constants[n].address)

    def read_layout(self, position: int) -> DeviceBuffer:
        place = self.arrays[position]
        tensor, (extents, steps), a = self.given[place], self.pattern(place), f"a{place}"
        if None in (*extents, *steps):
            self.lines.append(f"shape, strides = {a}.shape, {a}.stride()")
        shape = tuple(
            self.symbol(f"shape[{axis}]", tensor.shape[axis], 2, MAX_EXTENT) if n is None else n
            for axis, n in enumerate(extents)
        )
        strides = tuple(
            self.symbol(f"strides[{axis}]", tensor.stride(axis), 2, MAX_STRIDE) if n is None else n
            for axis, n in enumerate(steps)
        )
        misalignment = self.call.words[position] % VECTOR_BYTES
        return DeviceBuffer(self.prepared.formats[position], shape, strides, position, None, misalignment)

    def test_device(self) -> None:
        """PyTorch's quickest allocator uses its current device, which is also quicker to ask for."""
        name, prepared = self.name, self.prepared
        self.require(f"{name(self.torch._C._cuda_getDevice)}() == {prepared.number}")
        if prepared.constants or not prepared.packer.only_launches:
            self.require(f"{name(prepared.is_current)}()")

    def test_state(self) -> None:
        name, ready = self.name, self.ready
        self.test_device()
        state = [f"{name(forward_mode())}._current_level < 0"]
        if not self.traced and any(self.given[place].requires_grad for place in self.arrays.values()):
            state.append(f"not {name(self.torch.is_grad_enabled)}()")
        same = [f"{name(get.func)}({', '.join(map(name, get.args))}) is {name(x)}" for get, x in ready.reads]
        holds = f"{name(ready.holds)}()"
        state.append(f"({' and '.join(same)} or {holds})" if same else holds)
        if callable(self.grid):
            positional = f"given[:{len(self.given) - len(self.keywords)}]"
            state.append(f"{name(ready.same_grid)}(grid, {positional}, keywords)")
        self.require(*state)

    def read_addresses(self) -> None:
        name, reaches = self.name, dict[int, Any](self.prepared.reaches)
        reaches |= {n: _reach(x.shape, x.strides) * x.itemsize for n, x in self.buffers.items()}
        for n, place in self.arrays.items():
            self.words[n], first = f"w{n}", self.call.words[n]
            self.lines.append(f"w{n} = a{place}.data_ptr()")
            test = f"w{n} % {VECTOR_BYTES} == {first % VECTOR_BYTES}"
            if reaches[n]:
                start = f"a{place}.storage_offset() * {self.given[place].itemsize}"
                test += f" and {start} + {name(reaches[n])} <= a{place}.untyped_storage().nbytes()"
            # Freeing or shrinking a storage gives it another address.
            self.require(test if type(reaches[n]) is Symbol else f"w{n} == {name(first)} or {test}")
        self.keep_apart(reaches)

    def keep_apart(self, reaches: Mapping[int, Any]) -> None:
        """Test that no written array overlaps another. So far, `words` holds only the arrays' addresses."""
        name, words = self.name, self.words
        written = {n: self.parameters[n].written for n in words}
        pairs = ((x, y) for x in words if written[x] for y in words if y > x or not written[y])
        if len(clashes := [*islice(pairs, MAX_INLINE_CLASHES + 1)]) > MAX_INLINE_CLASHES:
            lists = (
                listed(words.values()),
                self.listed([reaches[n] for n in words]),
                name((*written.values(),)),
            )
            self.require(f"{name(_are_apart)}{listed(lists)}")
        elif clashes:
            self.require(
                *(
                    f"not {name(-reaches[x])} < {words[x]} - {words[y]} < {name(reaches[y])}"
                    for x, y in clashes
                )
            )

    def read_scalars(self) -> None:
        """Check the scalars, and redo the arithmetic that depends on them. `vN` is the value of a word."""
        name, start, deferred = self.name, len(self.lines), self.schedule.deferred
        self.numbers = [*self.call.numbers.values[: len(self.parameters)]]
        values, words = dict[int, str](), dict[int, str]()
        operands = {position for step in deferred for position in step.positions}
        for n, place in self.scalars.items():
            parameter, kind, values[n] = self.parameters[n], type(self.given[place]), f"a{place}"
            if kind is float and parameter.format == "f32" and n not in operands:
                words[n] = f"{name(scalars.single_word)}(a{place})"
                continue
            if kind is int and (dtype := DTYPES[parameter.format]).kind == "signed":
                end, words[n] = 1 << 8 * dtype.bytes - 1, f"a{place}"
                self.require(f"{-end} <= a{place} < {end}")
                continue
            if kind is not float or parameter.format != "f64":
                values[n] = f"v{n}"
                self.lines.append(f"try: v{n} = {name(partial(checked_scalar, parameter))}(a{place})")
                self.lines.append("except ArgumentError: return MISSED")
            words[n] = f"{name(scalars.word_of)}({values[n]})"
        for n, step in enumerate(deferred, len(self.parameters)):
            is_fixed = values.keys().isdisjoint(step.positions) and Symbol not in map(type, step.operands)
            self.numbers.append(step.evaluate(self.numbers) if is_fixed else None)
            if is_fixed:
                continue
            inputs = listed(
                values.get(x.position) or name(self.numbers[x.position]) if type(x) is Passed else name(x)
                for x in step.operands
            )
            if step.function is scalars.evaluator("convert", "f64", "f32") and n not in operands:
                words[n] = f"{name(scalars.single_word)}{inputs}"
            else:
                values[n], words[n] = f"v{n}", f"{name(scalars.word_of)}(v{n})"
                self.lines.append(f"v{n} = {name(step.function)}{inputs}")
        needed = {
            x.position for run in self.actions if type(run) is Run for x in run.arguments if type(x) is Passed
        }
        words = {n: word for n, word in words.items() if n in needed}
        calls = {*values.values(), *words.values()} - {f"a{place}" for place in self.scalars.values()}
        if len(calls) > 1 and not any(Symbol in map(type, step.operands) for step in deferred):
            self.unless_repeated(start, words)
        else:
            self.words |= words

    def unless_repeated(self, start: int, words: Mapping[int, str]) -> None:
        """Skip the lines from `start` on if the scalars are the latest call's. 0.0 equals -0.0."""
        places, latest = [*self.scalars.values()], self.name([(None,) * (len(self.scalars) + len(words))])
        same = " and ".join(f"(a{x} is b{x} or a{x} == b{x} != 0)" for x in places)
        found = [f"w{n}" for n in words]
        self.lines[start:] = [
            f"{listed([*(f'b{x}' for x in places), *found])} = {latest}[0]",
            f"if not ({same}):",
            *(f" {line}" for line in self.lines[start:]),
            *(f" w{n} = {word}" for n, word in words.items()),
            f" {latest}[0] = {listed([*(f'a{x}' for x in places), *found])}",
        ]
        self.words |= dict(zip(words, found))

    def word(self, index: int) -> str:
        if index not in self.words:
            is_array = index in self.prepared.reaches
            return self.name(self.call.words[index] if is_array else scalars.word_of(self.numbers[index]))
        return self.words[index]

    def launch(self, counts: dict[int, int]) -> None:
        """Every expression is written before the first line that has an effect, since it may add guards."""
        name, prepared, count = self.name, self.prepared, len(self.numbers)
        allocations, results = self.allocations()
        self.words |= {count + k: f"w{count + k}" for k in range(len(allocations))}
        if prepared.packer.may_replay and not self.any_size:
            needs = prepared.packer.needs
            words = (self.word(n) if n in needs else "0" for n in range(count + len(allocations)))
            launch = [f"{name(prepared.packer.run)}({listed(words)}, stream, {name([])})"]
        else:
            sizes = [x.blocks if isinstance(x, Run) else x.buffer.bytes for x in self.actions]
            varying = {n: name(size) for n, size in enumerate(sizes) if self.any_size}
            launch = prepared.packer.code(name, self.packed(), varying)
        if self.any_size:
            self.count_sizes(name(counts))
        self.lines += ["if faults.PAGES: faults.raise_pending()", f"stream = {name(prepared.stream)}()"]
        for k, allocation in enumerate(allocations):
            self.lines += [f"r{k} = {allocation}", f"w{count + k} = r{k}.data_ptr()"]
        if prepared.constants:
            self.lines.append(f"{name(prepared.keep_if_captured)}(stream, None)")
        self.lines += launch
        if self.traced:
            self.lines.append(f"{name(self.traced.after)}()")
        elif written := [f"a{place}" for n, place in self.arrays.items() if self.parameters[n].written]:
            self.lines.append(f"{name(version_bumper())}({listed(written)})")
        self.lines.append(f"return {self.returned(results)}")

    def count_sizes(self, counts: str) -> None:
        self.lines += [
            f"sizes = hash({self.listed(self.symbols)})",
            f"if len({counts}) > {RECENT_SIZES}: {counts}.clear()",
            f"{counts}[sizes] = count = {counts}.get(sizes, 0) + 1",
            f"if count > {FREQUENT_CALLS}: return FREQUENT",
        ]

    def returned(self, results: Sequence[str]) -> str:
        return listed(results) if self.traced else ", ".join(results)

    def packed(self) -> list[str]:
        """The expressions of what a frame holds."""
        name, maps, others = self.name, list[str](), list[str]()

        def address(view: BufferView, shift: Any = 0) -> str:
            index, start = self.memory.places[view.buffer]
            offset = start + view.byte_offset + shift
            if index == workspace.FIXED:
                return name(offset)
            return (
                f"{self.word(index)} + {name(offset)}"
                if type(offset) is Symbol or offset
                else self.word(index)
            )

        for action, kernel in zip(self.actions, self.prepared.packer.kernels, strict=True):
            for x in arguments_of(action, kernel):
                if isinstance(x, Map):
                    layout, shift = layout_of(x)
                    key = f"{self.listed(layout)}, {address(x.view, shift)}"
                    maps.append(f"{name(self.prepared.device.tensor_maps)}[{key}]")
                elif isinstance(x, BufferView):
                    others.append(address(x))
                elif isinstance(x, Passed):
                    others.append(self.word(x.position))
                else:
                    others.append(name(x if type(x) is Symbol else scalars.word_of(x)))
        return maps + others

    def allocations(self) -> tuple[list[str], list[str]]:
        """The expressions of the arrays `rN` and of the results. A result is a view only if it has to be."""
        name, outputs, views = self.name, self.memory.outputs, self.schedule.results
        layouts, results = list[Layout]((x.shape, x.strides) for x in outputs), list[str]()
        for position, view in enumerate(views):
            if type(view) is not BufferView:
                results.append(name(like(view, None)))
                continue
            k, is_alone = outputs.index(view.buffer), len(views) == len(outputs)
            shape, strides = self.traced.layouts[position] if self.traced else view[2:]
            if any(stride < 0 for stride in strides):
                numbers = name(view.offset), self.listed(shape), self.listed(strides)
                results.append(f"{name(self.prepared.library.view)}(r{k}, {', '.join(numbers)})")
            elif (shape, strides) == layouts[k] and not view.offset and not self.traced:
                results.append(f"r{k}")
            elif is_alone and not view.offset and _reach(shape, strides) == prod(view.buffer.shape):
                layouts[k] = shape, strides
                results.append(f"r{k}")
            else:
                numbers = self.listed(shape), self.listed(strides), name(view.offset)
                results.append(f"r{k}.as_strided({', '.join(numbers)})")
        dtypes = [torch_dtype(buffer.format) for buffer in outputs]
        if (size := self.memory.workspace_bytes) is not None:
            layouts.append(((size,), (1,)))
            dtypes.append(self.torch.uint8)
        allocate = name(self.torch._C._dynamo.guards._empty_strided_cuda)
        arguments = (
            (self.listed(shape), self.listed(strides), name(x))
            for (shape, strides), x in zip(layouts, dtypes)
        )
        return [f"{allocate}{listed(x)}" for x in arguments], results
