"""The custom op that represents a call in PyTorch's graph.

Its arguments are the call's key, the graph's values, and the sizes and strides of its results. The graph
therefore records everything that a compiler assumes about the op, and the real implementation can check the
kernel's results against that.
"""

import inspect
import re
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch._library.effects import EffectType
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes

from ...errors import ArgumentError
from ...hardware.architectures import VECTOR_BYTES, architecture, best_for
from ...hardware.dtypes import DTYPES
from ...runtime import arrays
from ...runtime.arguments import checked_scalar
from ...runtime.launcher import as_returned
from ...runtime.schedule import BufferView, DeviceBuffer
from ...runtime.shortcuts import MISSED, Shortcuts
from ...runtime.tensors import drops_gradient
from ..outline import Outline, is_captured
from .calls import CALLS, GraphValueRef, RecordedCall, references_in
from .shapes import results_of

SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
UNKNOWN_EXTENT = 128  # A data-dependent extent is assumed to have this value when a kernel is chosen.

_LIBRARY = torch.library.Library("warploom", "FRAGMENT")
_IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}


class Result(NamedTuple):
    """One of the op's results."""

    position: int
    """Its index among the call's results, which may also include scalars and views of the arguments."""
    dtype: torch.dtype
    rank: int


def is_differentiable(target: Any) -> bool:
    return getattr(target, "_derivative", None) is not None


@torch.compiler.allow_in_graph
def record(key: str, *values: Any) -> Any:
    """Apply the op of a call to a graph's values. With real tensors and no tracer, just make the call."""
    call, tensors = CALLS[key], [x for x in values if isinstance(x, torch.Tensor)]
    if not (get_proxy_mode() or any(map(is_fake, tensors))):
        with _disable_current_modes():
            return call.runner()(values)
    if is_differentiable(call.target) and any(map(drops_gradient, tensors)):
        return call.target._differentiated(*call.inputs(values))
    examples = [_example(value) for value in values]
    outline = _outline(call, examples, tensors[0].device)
    plan, slots = outline.plan, _value_indices(call, outline, examples)
    if any(map(drops_gradient, tensors)):
        raise ArgumentError(
            f"{plan.name}: a tensor requires a gradient, which a kernel does not compute; "
            "detach it, or make the call under torch.no_grad()"
        )
    if not call.assigned.isdisjoint(outline.reads):
        raise ArgumentError(
            f"{plan.name} reads a global, an attribute or a container that the compiled function changes "
            "before the call. PyTorch makes such changes after its graph has run; pass it as an argument"
        )
    constants = _constant_indices(call, outline)
    values = tuple(_specialised(x) if number in constants else x for number, x in enumerate(values))
    written = {slot for slot, parameter in zip(slots, plan.parameters) if parameter.written}
    results = _symbolic_results(outline, slots, values, tensors[0].device)

    fresh, layouts = _new_results(results)
    types = tuple(_schema_type(value, number, number in written) for number, value in enumerate(values))
    op = _op(getattr(call.target, "__name__", plan.name), types, tuple(fresh))
    made = dict(zip((result.position for result in fresh), _listed(op(key, layouts, *values))))
    return as_returned([made[n] if n in made else _alias(x, values) for n, x in enumerate(results)])


def _outline(call: RecordedCall, examples: Sequence[Any], device: torch.device) -> Outline:
    """Outline the call for the real device.

    The example tensors are on the CPU, so nothing can be launched.
    """
    arguments, keywords = call.inputs(examples)
    is_option = "arch" not in inspect.signature(call.target).parameters
    if device.type == "cuda" and is_option and keywords.get("arch") is None:
        target = best_for(torch.cuda.get_device_capability(device))
        keywords["arch"] = target and target.name
    with _disable_current_modes():
        return call.callee(examples)._outline(arguments, keywords)


def _new_results(results: Sequence[Any]) -> tuple[list[Result], list[Any]]:
    """Return the results that the op allocates, and all their sizes and strides in one flat list."""
    fresh, layouts, buffers = [], [], set()
    for position, view in enumerate(results):
        if isinstance(view, BufferView) and not _is_view_of_argument(view):
            fresh.append(Result(position, _dtype(view.buffer.format), len(view.shape)))
            # An op's results may not alias each other, and PyTorch assumes that they are aligned.
            kept = view.buffer not in buffers and _hint(view.offset) == 0 and _has_positive_strides(view)
            layouts += *view.shape, *(view.strides if kept else make_contiguous_strides_for(view.shape))
            buffers.add(view.buffer)
    return fresh, layouts


def _hint(number: Any) -> Any:
    """Return the concrete value that a symbolic number has in the call being traced."""
    if not isinstance(number, SYMBOLS):
        return number
    return UNKNOWN_EXTENT if number.node.hint is None else number.node.pytype(number.node.hint)


def _specialised(value: Any) -> Any:
    """Return a symbolic number's current value, and add a guard that it stays the same."""
    return value.node.pytype(value) if isinstance(value, SYMBOLS) else value


def _example(value: Any) -> Any:
    """Return a stand-in for a value: a number, or an uninitialised CPU tensor with the same layout."""
    if not isinstance(value, torch.Tensor):
        return _hint(value)
    shape, strides = ([_hint(x) for x in part] for part in (value.shape, value.stride()))
    offset = _hint(value.storage_offset()) % VECTOR_BYTES
    size = offset + 1 + sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides))
    dtype = value.dtype
    with _disable_current_modes():
        return torch.empty(size, dtype=dtype, device="cpu").as_strided(shape, strides, offset)


def _named(call: RecordedCall, outline: Outline) -> dict[Any, Any]:
    return dict(zip(outline.positional, call.arguments)) | call.keywords


def _value_indices(call: RecordedCall, outline: Outline, examples: Sequence[Any]) -> list[int | None]:
    """For each program argument, return its index among the graph's values, or None if it is not one."""
    tensors = {id(x): number for number, x in enumerate(examples) if isinstance(x, torch.Tensor)}
    named = {name: x.number for name, x in _named(call, outline).items() if type(x) is GraphValueRef}
    return [tensors.get(id(value), named.get(name)) for name, value in outline.arguments.items()]


def _constant_indices(call: RecordedCall, outline: Outline) -> set[int]:
    """Return the indices of the graph values that are constants of the kernel, or that may decide them."""
    varying = {*outline.arguments, *outline.unused}
    return references_in([value for name, value in _named(call, outline).items() if name not in varying])


def _symbolic_results(
    outline: Outline, slots: Sequence[int | None], values: Sequence[Any], device: torch.device
) -> list[Any]:
    plan, inputs = outline.plan, []
    for parameter, slot, example in zip(plan.parameters, slots, outline.arguments.values()):
        value = example if slot is None else values[slot]
        if parameter.shape is None:
            stays = isinstance(value, torch.SymInt) and not DTYPES[parameter.format].is_float
            inputs.append(value if stays else checked_scalar(parameter, _specialised(value)))
        elif slot is None:
            raise ArgumentError(
                f"{plan.name}: PyTorch can trace only its own tensors, and `{parameter.name}` is of the type "
                f"{type(value).__name__}; pass a torch tensor"
            )
        else:
            inputs.append(DeviceBuffer(parameter.format, tuple(value.shape), value.stride(), slot).whole())
    if device.type == "cuda":
        return results_of(plan, inputs, torch.cuda.get_device_properties(device).multi_processor_count)
    return results_of(plan, inputs, architecture(plan.arch).processors)


def _has_positive_strides(view: BufferView) -> bool:
    return all(_hint(stride) > 0 for stride in view.strides)


def _is_view_of_argument(view: BufferView) -> bool:
    """torch has no negative strides, so a reversed view is returned as a copy."""
    return view.buffer.argument is not None and all(_hint(stride) >= 0 for stride in view.strides)


def _alias(result: Any, values: Sequence[Any]) -> Any:
    """Build a result that the op does not allocate: a scalar, or a view of an argument."""
    if not isinstance(result, BufferView):
        return result.item() if hasattr(result, "item") else result
    assert result.buffer.argument is not None
    base = values[result.buffer.argument]
    if result.shape is result.buffer.shape:
        return base
    return base.as_strided(result.shape, result.strides, base.storage_offset() + result.offset)


def _dtype(dtype: str) -> torch.dtype:
    return getattr(torch, DTYPES[dtype].numpy)


def _listed(returned: Any) -> Sequence[Any]:
    return () if returned is None else returned if isinstance(returned, tuple | list) else (returned,)


def _schema_type(value: Any, number: int, written: bool) -> str:
    if isinstance(value, torch.Tensor):
        return f"Tensor(a{number}!)" if written else "Tensor"
    if isinstance(value, bool | torch.SymBool):
        return "bool"
    return "float" if isinstance(value, float | torch.SymFloat) else "SymInt"


@cache
def _op(kernel: str, types: tuple[str, ...], results: tuple[Result, ...]) -> Any:
    """Define the op for calls whose arguments have these schema types. It is named after the kernel."""
    name = f"{re.sub('[^0-9A-Za-z]+', '_', kernel).strip('_0123456789') or 'kernel'}"
    name += f"_{zlib.crc32(repr((kernel, types, results)).encode()):08x}"
    parameters = ", ".join(f"{type} value{number}" for number, type in enumerate(types))
    returned = "Tensor" if len(results) == 1 else f"({', '.join(['Tensor'] * len(results))})"
    first_tensor = next(number for number, type in enumerate(types) if type.startswith("Tensor"))
    starts = accumulate((2 * result.rank for result in results), initial=0)
    slices = [(slice(n, n + x.rank), slice(n + x.rank, n + 2 * x.rank)) for n, x in zip(starts, results)]

    def split(layouts: Sequence[Any]) -> list[tuple[tuple[Any, ...], tuple[Any, ...]]]:
        numbers = tuple(layouts)
        return [(numbers[shape], numbers[strides]) for shape, strides in slices]

    def fake(key: str, layouts: Sequence[Any], *values: Any) -> Any:
        like = values[first_tensor]
        made = zip(results, split(layouts))
        return as_returned([like.new_empty_strided(*layout, dtype=result.dtype) for result, layout in made])

    def real(key: str, layouts: Sequence[int], *values: Any) -> Any:
        (run, shortcuts), sizes = _runner(kernel, key), tuple(layouts)
        if not is_captured() and (returned := shortcuts.run(values, None, sizes)) is not MISSED:
            return returned
        made, tensors = _listed(run(values)), []
        for result, layout in zip(results, split(layouts)):
            tensors.append(_as_traced(kernel, made[result.position], result.dtype, *layout, tensors))
        # If the kernel's results need no change, a shortcut can give them. Its grid stands for their layouts.
        is_plain = [*map(id, made)] == [*map(id, tensors)] and arrays.gpu_of(values[first_tensor]) is not None
        if is_plain and not is_captured() and (ready := CALLS[key].known(values)):
            shortcuts.add(ready, values, grid=sizes)
        return as_returned(tensors)

    _LIBRARY.define(f"{name}(str key, SymInt[] layouts, {parameters}) -> {returned}")
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"warploom::{name}", fake, lib=_LIBRARY)
    # A kernel with no outputs may still print or check an assertion.
    if not results and not any("!" in type for type in types):
        torch.library._register_effectful_op(f"warploom::{name}", EffectType.ORDERED, lib=_LIBRARY)
    op, real.__name__ = getattr(torch.ops.warploom, name).default, name
    _IMPLEMENTATIONS[op], vars(real)["signature"] = real, (kernel, types, results)
    return op


def implementation(*signature: Any) -> Callable[..., Any]:
    """The function that `undispatched` gave, in this process or another, with this attribute `signature`."""
    return _IMPLEMENTATIONS[_op(*signature)]


def undispatched(target: Any) -> Any:
    """A node's function or, for a kernel's op, its implementation, which saves the dispatcher's time."""
    return _IMPLEMENTATIONS.get(target, target)


@cache
def _runner(kernel: str, key: str) -> tuple[Callable[[Sequence[Any]], Any], Shortcuts]:
    if key not in CALLS:
        raise ArgumentError(f"{kernel}: this graph was traced by another process; trace it again here")
    return CALLS[key].runner(), Shortcuts()


def _as_traced(
    kernel: str,
    tensor: torch.Tensor,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    others: Sequence[torch.Tensor],
) -> torch.Tensor:
    """Return a real result in the layout that the graph expects, sharing no memory with `others`."""
    if tensor.shape != shape or tensor.dtype != dtype:
        raise ArgumentError(
            f"{kernel}: a result is {tensor.dtype}{list(tensor.shape)}, but was {dtype}{list(shape)} when "
            "PyTorch traced the call. Results may not depend on an autotuned config, nor on a global that "
            "changes; pass what decides them as an argument"
        )
    shares = others and tensor.data_ptr() in map(torch.Tensor.data_ptr, others)
    if tensor.stride() == strides and not tensor.storage_offset() and not shares:
        return tensor
    return tensor.new_empty_strided(shape, strides).copy_(tensor)
