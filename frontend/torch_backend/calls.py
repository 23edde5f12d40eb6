"""What runs in place of a region's nodes: its program, between PyTorch's tensors and numbers."""

import logging
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import sympy
import torch
from torch._prims_common import make_contiguous_strides_for

from ...errors import ArgumentError, CheckError, CompileError
from ...runtime.schedule import capacity_for
from ...runtime.shortcuts import MISSED, Shortcuts, TracedCall
from ..capture import is_captured
from ..program import known_call, launcher_of
from .inspection import RecordedProgram
from .random import draw_seed
from .regions import FxRegion, computations
from .report import leave, reason_for
from .symbols import (
    example,
    expression,
    fills_storage,
    formula_source,
    function_from,
    inverse,
    memory_order,
    python_for,
)
from .translate import SymbolicScalar


def boxed(function: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    """Mark a function as following AOTAutograd's calling convention: its arguments come as one list."""
    call = partial(function)
    vars(call)["_boxed_call"] = True
    return call


def _passable(tensor: Any, order: list[int] | None, written: bool, device: torch.device) -> Any:
    if not isinstance(tensor, torch.Tensor):
        return tensor
    if written:  # This has a version counter of its own. AOTAutograd bumps the tensor's, where eager would.
        return tensor.data if order is None else tensor.data.permute(order)
    if not tensor.ndim and tensor.device != device:  # A number. Copying it over would wait for the GPU.
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
    tensor = tensor.detach() if tensor.requires_grad and torch.is_grad_enabled() else tensor
    # Weights that are mapped from a file can lie at any address, and a program takes only aligned ones.
    tensor = tensor.clone() if tensor.is_neg() or tensor.data_ptr() % tensor.itemsize else tensor
    return tensor if order is None else tensor.permute(order)


def _stands_for(value: Any, argument: Any) -> bool:
    """Whether a program's argument is the region's own value, or a view of it at the same address."""
    if isinstance(value, torch.Tensor) and isinstance(argument, torch.Tensor):
        return value.device == argument.device and value.data_ptr() == argument.data_ptr()
    return value is argument


def _layout(tensor: torch.Tensor, known: set[sympy.Symbol]) -> list[Any]:
    """The shape and strides to give a program's result, which is dense in the tensor's memory order."""
    order, strides = memory_order(tensor), list(map(expression, tensor.stride()))
    if not fills_storage(tensor) or not all(stride.free_symbols <= known for stride in strides):
        dense = make_contiguous_strides_for([tensor.shape[axis] for axis in order])
        strides = [expression(dense[axis]) for axis in inverse(order)]
    return [list(map(expression, tensor.shape)), strides]


def _eager_source(part: FxRegion) -> str:
    """The source of a function that runs the region's ops in PyTorch, given its symbols and its inputs."""
    known = {*part.inputs, *part.nodes}
    numbers = dict.fromkeys(x for node in part.nodes for x in node.all_input_nodes if x not in known)
    lines = [f"def region({', '.join(map(str, [*part.symbols, *part.inputs]))}):"]
    lines += [f"{node} = {python_for(expression(example(node)))}" for node in numbers]
    for node in part.nodes:
        if node.target is operator.getitem:
            lines.append(f"{node} = {node.args[0]}[{node.args[1]}]")
        else:
            lines.append(f"{node} = torch.ops.{node.target}(*{node.args!r}, **{dict(node.kwargs)!r})")
    return "\n    ".join([*lines, f"return {part.outputs}"])


def in_pytorch(part: FxRegion, values: Sequence[int], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return function_from(_eager_source(part))(*values, *tensors)


class Binding(NamedTuple):
    """All that a call needs to know about its region, as plain data."""

    device: str
    orders: list[list[int] | None]
    """For each input, its axes in the order of its memory, unless they are so already."""
    written: list[bool]
    by_value: list[int]
    are_extents: list[bool]
    seeds: list[int]
    scalars: str
    """This and `layouts` are sources of functions of the symbols."""
    layouts: str
    eager: str
    ops: list[str]

    @classmethod
    def of(cls, part: FxRegion, numbers: Sequence[SymbolicScalar], device: torch.device) -> "Binding":
        return cls(
            str(device),
            [None if (x := memory_order(example(node))) == sorted(x) else x for node in part.inputs],
            list(map(part.written.__contains__, part.inputs)),
            [position for position, node in enumerate(part.inputs) if node in part.by_value],
            [number.is_extent for number in numbers],
            [position for position, number in enumerate(numbers) if number.is_seed],
            formula_source(part.symbols, [number.formula for number in numbers]),
            formula_source(part.symbols, [_layout(example(x), set(part.symbols)) for x in part.outputs]),
            _eager_source(part),
            list(map(str, dict.fromkeys(node.target for node in computations(part.nodes)))),
        )


def caller(program: RecordedProgram, binding: Binding) -> Callable[..., Sequence[torch.Tensor]]:
    """A function of the values of the region's symbols, and of its inputs."""
    device, (orders, written, by_value, are_extents, seeds) = torch.device(binding.device), binding[1:6]
    scalars_for, layouts_for = function_from(binding.scalars), function_from(binding.layouts)
    eager, on_cpu, reported = cache(lambda: function_from(binding.eager)), device.type == "cpu", set()
    shortcuts = Shortcuts(capacity_for(launcher_of(program.program).plan))

    def general(values: Sequence[int], tensors: Sequence[Any], scalars: Sequence[Any]) -> Any:
        layouts, given = layouts_for(*values), (*tensors, *scalars)
        arguments = [_passable(*each, device) for each in zip(tensors, orders, written)]
        arguments += [
            torch.empty((x, 0), dtype=torch.bool, device=device) if is_extent else x
            for x, is_extent in zip(scalars, are_extents)
        ]
        if not is_captured() and (ready := known_call(program.program, arguments)):
            places = [n if _stands_for(*pair) else None for n, pair in enumerate(zip(given, arguments))]
            traced = TracedCall(layouts, program.recorder(arguments))
            shortcuts.add(ready._replace(places=places), given, traced=traced)
        results = program(*arguments)
        results = results if isinstance(results, tuple) else () if results is None else (results,)
        if on_cpu:  # The interpreter's results lie in NumPy's memory, which PyTorch cannot resize.
            results = [result.clone(memory_format=torch.contiguous_format) for result in results]
        for result, (shape, strides) in zip(results, layouts):
            if result.stride() != tuple(strides) or result.shape != tuple(shape):
                result.as_strided_(shape, strides)
        return results

    def warploom_region(values: Sequence[int], *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        scalars = None
        try:
            scalars = scalars_for(*values)
            for position in seeds:
                scalars[position] = draw_seed(device)
            inputs: Any = list(tensors) if by_value else tensors
            for position in by_value:
                inputs[position] = inputs[position].item()
            if not is_captured() and (results := shortcuts.run((*inputs, *scalars), None)) is not MISSED:
                return results
            return general(values, inputs, scalars)
        except (CheckError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            # PyTorch can start over only if no input has been written. A refusal comes before any launch.
            if any(written) and scalars is not None and not isinstance(error, ArgumentError | CompileError):
                raise
            if type(error) not in reported:
                reported.add(type(error))
                for op in binding.ops:
                    leave(op, f"in a call, {reason_for(error)}", logging.WARNING)
            results = zip(eager()(*values, *tensors), layouts_for(*values))
            return [
                x if x.stride() == tuple(strides) else x.new_empty_strided(shape, strides).copy_(x)
                for x, (shape, strides) in results
            ]

    return warploom_region
