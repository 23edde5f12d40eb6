"""A whole model as a program, with its weights bound, and with the model's own inputs and outputs.

The weights are arguments of the compiled function, so compiling reads none. Nothing here needs PyTorch.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import ArgumentError
from ..hardware.dtypes import DTYPES
from ..interpreter.elements import numpy_dtype
from ..runtime import archive
from ..runtime.arrays import as_numpy, describe, gpu_of, library_of
from ..runtime.driver import import_cupy
from ..runtime.files import replace_file
from ..runtime.libraries import like
from ..runtime.memo import Call
from ..runtime.plan import CompiledPlan, Parameter
from ..runtime.schedule import KernelLaunch
from .capture import never_captured
from .program import DeferredCall, Program

if TYPE_CHECKING:
    from ..explain.report import Report

SEED_WORDS, SEED_LIMIT = 2, 2**63 - 1

Tree = Sequence[Any]
"""How values nest: `["leaf", number]`, `["constant", value]`, `["tuple", trees]`, `["list", trees]` or
`["dict", trees, keys]`. A leaf's number is that of a parameter, or of a result."""


class Signature(NamedTuple):
    """How a model's inputs and results relate to those of its compiled function. It is stored as JSON."""

    names: Sequence[str]
    inputs: Sequence[Tree]
    results: Tree
    weights: Sequence[int]
    """The indices of the parameters that are bound to weights."""
    seed: int | None
    """The index of the parameter that receives a new random seed at each call."""


def _on_host(weight: Any) -> np.ndarray:
    if getattr(weight, "is_meta", False):
        raise ArgumentError(
            "the model's weights are on the device `meta`, so they have no values; load them and export again"
        )
    library = library_of(type(weight))
    array = describe(weight.cpu() if library == "torch" else weight.get() if library == "cupy" else weight)
    assert array is not None
    return as_numpy(array)


def _beside(host: np.ndarray, other: Any) -> Any:
    """Copy a NumPy array to the device of `other`, as a torch tensor if `other` is one."""
    if library_of(type(other)) == "torch":
        return like(host, describe(other)).to(other.device)
    if (number := gpu_of(other)) is None:
        return host
    with (cupy := import_cupy()).cuda.Device(number):
        return cupy.asarray(host)


def _seed(beside: Any) -> Any:
    """Draw a seed from PyTorch's generator if `beside` is a torch tensor, and otherwise from NumPy's."""
    if library_of(type(beside)) == "torch":
        return sys.modules["torch"].randint(SEED_LIMIT, [SEED_WORDS], device=beside.device)
    return _beside(np.random.randint(SEED_LIMIT, size=SEED_WORDS, dtype=np.int64), beside)


class _Weights:
    """A model's weights, which are copied to each device on its first call.

    Weights that the model writes are copied again whenever the calls move to another device.
    """

    def __init__(self, arrays: Sequence[Any], written: Sequence[bool]) -> None:
        self.latest, self._written, self._lock = arrays, written, threading.Lock()
        self._given, self._by_device = arrays, dict[int | None, Sequence[Any]]()

    def beside(self, other: Any) -> Sequence[Any]:
        device = gpu_of(other)
        with self._lock:
            if device not in self._by_device:
                self._by_device[device] = [
                    x
                    if gpu_of(x) == device and not getattr(x, "is_meta", False)
                    else _beside(_on_host(x), other)
                    for x in self._given
                ]
            if (here := self._by_device[device]) is not self.latest:
                for target, source, written in zip(here, self.latest, self._written):
                    if written and target is not source:
                        target[...] = _beside(_on_host(source), target)
                self.latest = here
            return here


def _parts(value: Any, tree: Tree) -> Sequence[Any] | None:
    """Return a container's items in the tree's order, or None if it does not match the tree."""
    if isinstance(value, Mapping) and tree[0] == "dict":
        return [value[key] for key in tree[2]] if value.keys() == set(tree[2]) else None
    if isinstance(value, tuple | list):
        return value
    registered = getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {}).get(type(value))
    return registered and registered.flatten_fn(value)[0]


def _leaves(value: Any, tree: Tree, name: str) -> Iterator[tuple[int, Any]]:
    kind, content, *keys = tree
    if kind == "leaf":
        yield content, value
    elif kind == "constant":
        if library_of(type(value)) or value != content:
            raise ArgumentError(
                f"forward: `{name}` was {content!r} when the model was exported, which fixed it; "
                "pass that, or export again"
            )
    elif (parts := _parts(value, tree)) is None or len(parts) != len(content):
        wanted = f"the keys {keys[0]}" if keys else f"{len(content)} items"
        raise ArgumentError(
            f"forward: `{name}` must be a {kind} with {wanted}, as when the model was exported"
        )
    else:
        for key, part, inner in zip(keys[0] if keys else range(len(content)), parts, content):
            yield from _leaves(part, inner, f"{name}[{key!r}]")


def _built(tree: Tree, leaves: Sequence[Any]) -> Any:
    kind, content, *keys = tree
    if kind in ("leaf", "constant"):
        return leaves[content] if kind == "leaf" else content
    parts = [_built(inner, leaves) for inner in content]
    return dict(zip(keys[0], parts)) if keys else tuple(parts) if kind == "tuple" else parts


class ModelProgram(Program):
    """The program that `wl.compile` returns for a model from `torch.export`."""

    def __init__(
        self,
        function: Program,
        signature: Signature,
        weights: Sequence[Any],
        results_of: Callable[[Sequence[Any]], Any] | None = None,
    ) -> None:
        """`results_of` wraps the function's results in the model's own classes, which are not saved."""
        super().__init__(function._plan, function._levels)
        self._function, self._signature = function, signature
        self._weights = _Weights(weights, [function.parameters[n].written for n in signature.weights])
        self._results_of = results_of or (lambda leaves: _built(signature.results, leaves))

    @never_captured
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """An input that the model took by keyword may also be given by position."""
        return self._results(self._function(*self._arguments(arguments, keywords)))

    def bind(self, *arguments: Any) -> Call:
        self._function.bind(*self._arguments(arguments, {}))
        return DeferredCall(lambda: self(*arguments))

    @never_captured
    def interpret(self, *arguments: Any, **options: Any) -> Any:
        return self._results(self._function.interpret(*self._arguments(arguments, {}), **options))

    def launches(self, *arguments: Any) -> list[KernelLaunch]:
        from ..explain.subject import placeholders

        return self._function.launches(*placeholders(self._plan, self._without_weights(arguments)))

    def explain(self, *arguments: Any, **options: Any) -> "Report":
        return self._function.explain(*(self._without_weights(arguments) if arguments else ()), **options)

    @property
    def parameters(self) -> Sequence[Parameter]:
        """The parameters for the model's inputs, without its weights and seed."""
        bound = {*self._signature.weights, self._signature.seed}
        return [x for number, x in enumerate(self._plan.parameters) if number not in bound]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the program with the weights' current values, which are stored after the plan's constants."""
        weights = (np.ravel(_on_host(x)).view(np.uint8).data for x in self._weights.latest)
        plan = self._plan.whole()._replace(constants=[*self._plan.constants, *weights])
        replace_file(path, archive.pack(plan, self._notes() | {archive.MODEL: self._signature._asdict()}))

    def _inputs(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[int, Any]:
        names = self._signature.names
        rest = names[len(arguments) :]
        if len(arguments) > len(names) or keywords.keys() != set(rest):
            given = ", ".join([f"{len(arguments)} by position", *(f"`{name}`" for name in keywords)])
            raise ArgumentError(f"forward takes the inputs ({', '.join(names)}), but was given {given}")
        values = (*arguments, *(keywords[name] for name in rest))
        return dict(pair for each in zip(values, self._signature.inputs, names) for pair in _leaves(*each))

    def _arguments(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        found, signature = self._inputs(arguments, keywords), self._signature
        first = next((x for x in (*found.values(), *self._weights.latest) if library_of(type(x))), None)
        found.update(zip(signature.weights, self._weights.beside(first)))
        if signature.seed is not None:
            found[signature.seed] = _seed(first)
        return [found[number] for number in range(len(found))]

    def _without_weights(self, arguments: Sequence[Any]) -> list[Any]:
        """Return the function's arguments, with only a shape and a dtype for each bound one."""
        found = self._inputs(arguments, {})
        specs = (SimpleNamespace(shape=x.shape, dtype=DTYPES[x.format].numpy) for x in self._plan.parameters)
        return [found.get(number, spec) for number, spec in enumerate(specs)]

    def _results(self, returned: Any) -> Any:
        return self._results_of(returned if isinstance(returned, tuple) else (returned,))


def saved_weights(plan: CompiledPlan, signature: Signature) -> tuple[CompiledPlan, list[np.ndarray]]:
    """Split a plan that `ModelProgram.save` wrote into the original plan and the weights."""
    own, weights = len(plan.constants) - len(signature.weights), []
    for number, data in zip(signature.weights, plan.constants[own:], strict=True):
        parameter = plan.parameters[number]
        flat = np.frombuffer(bytearray(data) if parameter.written else data, np.uint8)
        weights.append(flat.view(numpy_dtype(DTYPES[parameter.format])).reshape(parameter.shape))  # pyright: ignore
    return plan._replace(constants=plan.constants[:own]), weights
