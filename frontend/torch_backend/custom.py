"""A kernel as an op that PyTorch knows by name, and can differentiate."""

import inspect
from collections.abc import Callable
from numbers import Number
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef

from ...dialects.levels import entry_of
from ...errors import ArgumentError
from ...runtime.launcher import as_returned
from ..autograd import gradients, needs_of, save
from ..language.calls import Const, GridKernel


def _schema_type(name: str, example: Any) -> str:
    if example is None or hasattr(example, "__dlpack__") or hasattr(example, "__cuda_array_interface__"):
        return "Tensor?"
    for kind, type in (Number, "Scalar"), (str, "str"), (torch.dtype, "ScalarType"):
        if isinstance(example, kind):
            return type
    raise ArgumentError(
        f"{name} cannot take {example!r} in a call; give that constant to custom_op by keyword"
    )


def custom_op(
    name: str, kernel: Any, *examples: Any, backward: Callable[..., Any] | None = None, **constants: Any
) -> CustomOpDef:
    """Register a kernel, a `kernel[grid]` or a library function as the op "namespace::name" in `torch.ops`.

    The op takes arguments like the `examples`, in any shapes and dtypes, and then the kernel's other arrays
    and scalars. `constants` and options go to every call.

    `backward` takes the result's gradient. Its other parameters name the arguments it needs, or `result`.
    It returns a gradient or None for each array of the op in turn, and may leave out the last ones.
    """
    target = kernel._kernel if isinstance(kernel, GridKernel) else kernel
    declared, roles = inspect.signature(target).parameters, getattr(target, "_roles", {})
    outline = kernel._outline(examples, constants)
    written = [x for x, parameter in zip(outline.arguments, outline.plan.parameters) if parameter.written]
    count = len(entry_of(kernel.trace(*examples, **constants)[0]).function_type.outputs)
    types = {x: _schema_type(name, example) for x, example in zip(declared, examples)}
    types |= {x: f"Tensor(a{k}!)" for k, x in enumerate(written)}
    listed = [f"{type} {x}" for x, type in types.items()]
    defaults = {x: parameter.default for x, parameter in declared.items() if x not in types}
    for x in (x for x in defaults if x not in constants and roles and roles[x] is not Const):
        types[x] = "Tensor?" if defaults[x] is None and roles[x] is None else "Scalar?"
        listed.append(f"{types[x]} {x}=None")
    returned = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"

    def bound(arguments: Any) -> dict[str, Any]:
        return {x: value for x, value in zip(types, arguments) if value is not None or x not in defaults}

    def call(*arguments: Any) -> Any:
        with torch.no_grad():
            found = kernel(**bound(arguments), **constants)
        results, seen = [], [x for x in arguments if isinstance(x, torch.Tensor)]
        for x in found if count > 1 else [found] * count:  # An op's results may alias nothing.
            results.append(
                x.clone() if any(x.untyped_storage() is other.untyped_storage() for other in seen) else x
            )
            seen.append(results[-1])
        return as_returned(results)

    schema = f"({', '.join(listed)}) -> {returned}"
    op = torch.library.custom_op(name, call, mutates_args=written, schema=schema)
    op.register_fake(call)  # On fake tensors, a kernel's host plan gives the shapes.
    if backward is None:
        return op
    if unknown := set(needs_of(backward, declared)) - {*declared, "result", "wanted"}:
        raise ArgumentError(
            f"the backward function of {name} takes `{min(unknown)}`; after the gradient, choose "
            f"from {', '.join(declared)} and result"
        )
    arrays = [x for x, type in types.items() if type.startswith("Tensor")]

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        save(ctx, backward, defaults | constants | bound(inputs), output)

    def differentiate(context: Any, *given: Any) -> tuple[Any, ...]:
        found = dict(zip(arrays, own := gradients(context, name, backward, given)))
        missing = [x for x, needs in zip(types, context.needs_input_grad) if needs and x not in found]
        if missing or len(own) > len(arrays):
            raise ArgumentError(
                f"the backward function of {name} gave {len(own)} gradients; "
                f"give one, or None, for each of {', '.join(arrays)}"
            )
        return tuple(found.get(x) if needs else None for x, needs in zip(types, context.needs_input_grad))

    op.register_autograd(differentiate, setup_context=setup_context)
    return op
