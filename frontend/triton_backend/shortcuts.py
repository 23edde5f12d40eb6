"""Straight-line code for the launches that repeat, even with other addresses, scalars and sizes.

A shortcut tests all that Triton specialises on, so Triton's own binder need not run.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...hardware.architectures import MAX_EXTENT, VECTOR_BYTES
from ...hardware.dtypes import DTYPES
from ...runtime.launcher import GpuCall
from ...runtime.memo import Ready
from ...runtime.schedule import DeviceBuffer, Passed
from ...runtime.shortcut_code import ShortcutWriter
from ...runtime.symbolic import listed
from .arguments import LaunchKey
from .kernels import TritonKernel, TritonLaunch

DIVISOR = 16  # Triton specialises on whether an integer is a multiple of this, on 1, and on its width.
I32, I64 = range(-(2**31), 2**31), range(-(2**63), 2**63)


def spread(given: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    """A launch's values, with the parts of each descriptor in its place, and then the keywords' names."""
    flat: list[Any] = []
    for x in (*given, *keywords.values(), *keywords):
        if isinstance(x, TensorDescriptor):
            flat += x.base, *x.shape, *x.strides, *x.block_shape, x.padding
        else:
            flat.append(x)
    return flat


class LaunchWriter(ShortcutWriter):
    """The values `aN` are those of the launch's key, followed by the caller's.

    The storage of the N-th pointer starts at `pN`, and has `sN` bytes.
    """

    def __init__(
        self,
        ready: Ready,
        kernel: TritonKernel,
        key: LaunchKey,
        given: Sequence[Any],
        keywords: Mapping[str, Any],
        parameters: Sequence[str],
        any_size: bool,
        is_spread: bool,
    ) -> None:
        """If `is_spread`, the shortcut takes what `spread` gives, and no keywords."""
        assert isinstance(ready.call, GpuCall)
        self.kernel, self.signature = kernel, kernel.signature
        self.forms, self.axes, self.start = key.form.storages, key.form.axes, len(key.values)
        values, names = (*given, *keywords.values()), self.signature.names
        taken = spread(given, keywords) if is_spread else values
        super().__init__(ready, ready.call, (*key.values, *taken), {}, None, None, any_size)
        self.keywords = [] if is_spread else [*keywords]
        self.extents = key.values[self.signature.count + len(self.signature.pointers) :]
        passed = enumerate([*parameters[: len(given)], *keywords])
        places = {name: self.start + len(spread(values[:n], {})) for n, name in passed}
        self.sources = {n: places.get(x) and places[x] + n - names.index(x) for n, x in enumerate(names)}
        """For each argument of Triton IR, the place of the caller's value, or None for a default."""
        self.tensors = {n: self.sources[n] for n in self.signature.pointers}
        if any_size:  # Most integers are sizes, whose arithmetic is quickest as traced code.
            self.sizes |= {
                n: place for n, place in self.scalars.items() if self.is_size(n, self.given[place])
            }
            self.scalars = {n: place for n, place in self.scalars.items() if n not in self.sizes}
        self.scalars, self.sizes = (
            {n: place for n, place in x.items() if self.may_vary(place)} for x in (self.scalars, self.sizes)
        )
        self.varying = {*self.scalars.values(), *self.sizes.values()}
        self.free = {source for n, source in self.sources.items() if n in self.varying}
        self.storages = {
            n: place - self.signature.count
            for n, place in enumerate(ready.places)
            if place is not None and self.parameters[n].shape is not None
        }
        """For each of the program's arrays, the number of its first pointer."""
        self.reaches: dict[int, Any] = {n: self.forms[number].size for n, number in self.storages.items()}

    def may_vary(self, place: int) -> bool:
        value = self.given[place]
        if place in self.tensors:  # Most tensors always have an offset of 0, which is quickest to test for.
            return value != 0
        if place not in self.sources:  # It is an extent of the grid.
            return self.any_size
        is_number = type(value) is float or (type(value) is int and value in I64 and value != 1)
        return is_number and self.sources[place] is not None

    def is_possible(self) -> bool:
        tensors = {n for n, x in enumerate(self.given) if isinstance(x, Tensor)}
        return tensors == {*self.tensors.values()} and self.prepared.is_current()

    def features(self) -> dict[str, Any]:
        found, sizes = dict[str, Any](), dict[str, Any]({} if self.any_size else {"grid": self.extents})
        for n, value in enumerate(self.given[self.start :]):
            a = f"given[{n}]"
            if isinstance(value, Tensor):
                found[f"{a}.dtype"] = value.dtype
                text, size = f"{a}.untyped_storage().nbytes()", value.untyped_storage().nbytes()
                sizes |= (
                    {f"not {text} % {VECTOR_BYTES}": not size % VECTOR_BYTES}
                    if self.any_size
                    else {text: size}
                )
            elif self.start + n not in self.free:
                found[a] = value
            elif type(value) is int:
                found[f"type({a}) is int and not {a} % {DIVISOR}"] = not value % DIVISOR
        return found | sizes if self.any_size else sizes | found

    def test_form(self) -> None:
        name, own = self.name, range(self.start, len(self.given))
        same_grid = f"grid == {name(self.extents)}"
        if self.any_size:
            same_grid = f"type(grid) is tuple and len(grid) == {len(self.extents)}"
        self.require(same_grid, f"len(given) == {len(own)}", f"[*keywords] == {name(self.keywords)}")
        self.lines.append(f"{listed(f'a{n}' for n in own)} = given")
        self.require(*map(self.same_specialisation, own))
        values = {n: name(value) for n, value in enumerate(self.given[: self.start])}
        values |= {n: f"a{source}" for n, source in self.sources.items() if n in self.varying}
        for number, (place, source) in enumerate(self.tensors.items()):
            self.test_storage(number, place, source or 0)
            values[self.signature.count + number] = (
                f"p{number}" if self.forms[number].first == number else "None"
            )
            del values[place]
        if self.any_size:
            axes = range(self.signature.count + len(self.tensors), self.start)
            values |= {n: f"grid[{axis}]" for axis, n in enumerate(axes)}
            tests = [f"type({values[n]}) is int" for n in axes]
            self.require(*tests, *(f"{values[n]} == 1" for n in axes[self.axes :]))
        self.lines += [f"a{n} = {value}" for n, value in values.items()]

    def test_storage(self, number: int, place: int, source: int) -> None:
        (first, size, rest, _), offset = self.forms[number], self.given[place]
        p, s = f"p{number}", f"s{number}"
        self.lines.append(f"storage = a{source}.untyped_storage()")
        self.lines.append(
            f"a{place}, {p}, {s} = a{source}.storage_offset(), storage.data_ptr(), storage.nbytes()"
        )
        if first != number:
            self.require(f"{p} == p{first} and {s} == s{first}")
        elif self.has_any_size(number):
            same_ending = f"{'' if size % VECTOR_BYTES else 'not '}{s} % {VECTOR_BYTES}"
            self.require(f"{p} % {VECTOR_BYTES} == {rest}", same_ending)
        else:
            self.require(f"{p} % {VECTOR_BYTES} == {rest} and {s} == {self.name(size)}")
        period = VECTOR_BYTES // self.given[source].itemsize
        same_alignment = f"a{place} % {period} == {offset % period}"
        self.require(same_alignment if place in self.varying else f"a{place} == {self.name(offset)}")

    def has_any_size(self, number: int) -> bool:
        """The plan may treat an array of one element differently."""
        return self.any_size and self.forms[number].size >= VECTOR_BYTES

    def trace_plan(self) -> None:
        inputs: list[Any] = []
        for n, value in enumerate(self.call.numbers.values[: len(self.parameters)]):
            if (number := self.storages.get(n)) is not None:
                (_, size, rest, _), format = self.forms[number], self.prepared.formats[n]
                itemsize = DTYPES[format].bytes
                if self.has_any_size(number):
                    multiple = 1 if size % VECTOR_BYTES else VECTOR_BYTES
                    size = self.symbol(f"s{number}", size, 2 * itemsize, MAX_EXTENT * itemsize, multiple)
                value = DeviceBuffer(format, (size // itemsize,), (1,), n, None, rest).whole()
                self.reaches[n] = size
            elif n in self.sizes:
                make = (
                    self.input if self.prepared.passed[n] else self.symbol
                )  # The second is counted as a size.
                is_specialised = (place := self.sizes[n]) in self.sources and place not in self.tensors
                multiple = DIVISOR if is_specialised and not value % DIVISOR else 1
                value = make(f"a{place}", value, min(value, multiple), MAX_EXTENT, multiple)
            inputs.append(Passed(n) if self.prepared.passed[n] and n not in self.sizes else value)
        self.evaluate(inputs)

    def same_specialisation(self, place: int) -> str:
        name, value, a = self.name, self.given[place], f"a{place}"
        same_type = f"type({a}) is {name(type(value))}"
        if isinstance(value, Tensor):
            same_device = f"{a}.get_device() == {value.get_device()}"
            return f"{same_type} and {a}.dtype is {name(value.dtype)} and {same_device}"
        if place not in self.free:
            return self.same_value(place)
        if type(value) is float:
            return same_type
        multiple = f"{a} % {DIVISOR} and {a} != 1" if value % DIVISOR else f"not {a} % {DIVISOR}"
        if place in map(self.sources.get, self.sizes.values()):  # Its symbol has narrower bounds.
            return f"{same_type} and {multiple}"
        return (
            f"{same_type} and {multiple} and {'' if value in I32 else 'not '}{I32.start} <= {a} < {I32.stop}"
        )

    def test_state(self) -> None:
        self.test_device()

    def read_addresses(self) -> None:
        self.words |= {n: f"p{number}" for n, number in self.storages.items()}
        self.keep_apart(self.reaches)

    def returned(self, results: Sequence[str]) -> str:
        values = listed(f"a{n}" for n in range(self.start))
        fields = self.name(self.kernel), values, listed(f"s{n}" for n in range(len(self.forms)))
        return f"{self.name(tuple.__new__)}({self.name(TritonLaunch)}, {listed(fields)})"
