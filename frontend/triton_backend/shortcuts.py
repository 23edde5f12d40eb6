"""Straight-line code for the launches that repeat, with other addresses and scalars or with the same.

A shortcut tests all that Triton specialises on, so Triton's own binder need not run.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ...hardware.architectures import VECTOR_BYTES
from ...runtime.launcher import GpuCall
from ...runtime.memo import Picker, Ready, Recent, picker
from ...runtime.shortcut_code import MISSED, Shortcut, ShortcutWriter
from ...runtime.shortcuts import MAX_ALIKE
from ...runtime.symbolic import listed
from .kernels import TritonLaunch

DIVISOR = 16  # Triton specialises on whether an integer is a multiple of this, on 1, and on its width.
I32, I64 = range(-(2**31), 2**31), range(-(2**63), 2**63)


class _Writer(ShortcutWriter):
    """The values `aN` are those of the launch's fingerprint, followed by the caller's."""

    def __init__(
        self, ready: Ready, launch: TritonLaunch, given: Sequence[Any], names: Sequence[str]
    ) -> None:
        """`names` has the parameter that each of the caller's values is for."""
        assert isinstance(ready.call, GpuCall)
        self.result, self.signature, self.start = launch, launch.kernel.signature, len(launch.key[1])
        super().__init__(ready, ready.call, (*launch.key[1], *given), {}, None, None, any_size=False)
        places = {name: self.start + n for n, name in enumerate(names)}
        self.sources = [places.get(name) for name in self.signature.names or ()]
        """For each argument of Triton IR, the place of the caller's value, or None for a default."""
        passed = (self.sources[n] for n in self.scalars.values() if n < self.signature.count)
        self.free = {n for n in passed if n is not None and _may_vary(self.given[n])}
        self.tensors = {n: self.sources[n] for n in self.signature.pointers}
        # Most tensors always start at the start of their storage, and testing for that is the quickest.
        self.scalars = {n: x for n, x in self.scalars.items() if x not in self.tensors or self.given[x]}

    def is_possible(self) -> bool:
        tensors = {n for n, x in enumerate(self.given) if isinstance(x, Tensor)}
        return tensors == {*self.tensors.values()} and self.prepared.is_current()

    def test_form(self) -> None:
        name, own = self.name, range(self.start, len(self.given))
        self.require(f"[*keywords] == {name(self.keywords)}")
        self.lines.append(f"{listed(f'a{n}' for n in own)} = given")
        self.require(*map(self.same_specialisation, own))
        values = {n: name(value) for n, value in enumerate(self.given[: self.start])}
        values |= {n: f"a{source}" for n, source in enumerate(self.sources) if source in self.free}
        marks: Any = self.result.key[0][0]  # pyright: ignore[reportIndexIssue]
        for number, (place, source) in enumerate(self.tensors.items()):
            (first, size, rest, _), address = marks[number], self.signature.count + number
            self.lines.append(f"storage = a{source}.untyped_storage()")
            self.lines.append(f"a{place}, p{number} = a{source}.storage_offset(), storage.data_ptr()")
            period, offset = VECTOR_BYTES // self.given[source or 0].itemsize, self.given[place]
            self.require(
                f"storage.nbytes() == {name(size)}",
                f"p{number} % {VECTOR_BYTES} == {rest}" if first == number else f"p{number} == p{first}",
                f"a{place} % {period} == {offset % period}"
                if place in self.scalars.values()
                else f"a{place} == {name(offset)}",
            )
            del values[place]
            values[address] = f"p{number}" if first == number else "None"
        self.lines += [f"a{n} = {value}" for n, value in values.items()]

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
        return (
            f"{same_type} and {multiple} and {'' if value in I32 else 'not '}{I32.start} <= {a} < {I32.stop}"
        )

    def test_state(self) -> None:
        self.require(f"{self.name(self.prepared.is_current)}()")

    def read_addresses(self) -> None:
        sizes, marks = dict[int, int](), self.result.key[0][0]  # pyright: ignore[reportIndexIssue]
        for n, place in enumerate(self.ready.places):
            if place is not None and self.parameters[n].shape is not None:
                self.words[n], sizes[n] = f"a{place}", marks[place - self.signature.count][1]
        self.keep_apart(sizes)

    def returned(self, results: Sequence[str]) -> str:
        kernel, (form, _) = self.result
        key = self.name(form), listed(f"a{n}" for n in range(self.start))
        return f"{self.name(tuple.__new__)}({self.name(TritonLaunch)}, ({self.name(kernel)}, {listed(key)}))"


def _may_vary(value: Any) -> bool:
    return type(value) is float or (type(value) is int and value in I64 and value != 1)


class TritonShortcuts(Recent[Sequence[Shortcut]]):
    """The shortcuts of one function, by their grids and the integers that they fix."""

    def __init__(self) -> None:
        super().__init__()
        self._pickers: dict[int, Picker] = {}

    def run(self, given: Sequence[Any], keywords: Mapping[str, Any], grid: Hashable) -> Any:
        """Launch, or return `MISSED`. `given` has the values of the keywords too."""
        try:
            alike = self[grid, self._pickers[len(given)](given)]
        except (KeyError, TypeError):
            return MISSED
        for shortcut in alike:
            if (launch := shortcut(given, keywords, None)) is not MISSED:
                return launch
        return MISSED

    def add(
        self,
        ready: Ready,
        launch: TritonLaunch,
        given: Sequence[Any],
        keywords: Mapping[str, Any],
        grid: Hashable,
        parameters: Sequence[str],
    ) -> None:
        if launch.kernel.signature.names is None:  # Some argument is a descriptor or a tuple.
            return
        writer = _Writer(ready, launch, given, [*parameters[: len(given) - len(keywords)], *keywords])
        writer.keywords = list(keywords)
        fixed = [n for n, x in enumerate(given) if type(x) is int and writer.start + n not in writer.free]
        integers = self._pickers.setdefault(len(given), picker(fixed))(given)
        if not (writer.is_possible() and all(type(x) is int for x in integers)):
            return
        if len(alike := self.get((grid, integers), ())) < MAX_ALIKE:
            self.keep((grid, integers), (writer.shortcut(), *alike))
