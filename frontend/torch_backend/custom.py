"""A `@wl.kernel` as an op that PyTorch knows, and that `torch.compile` can have in a graph."""

from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef

from ...dialects.levels import entry_of
from ...errors import ArgumentError
from ...hardware.dtypes import DTYPES
from ..language.calls import JitKernel

_SCALARS = {"float": "float", "signed": "SymInt", "unsigned": "SymInt", "bool": "bool"}


def custom_op(name: str, kernel: JitKernel, *examples: Any, **constants: Any) -> CustomOpDef:
    """Register a kernel as `torch.ops.NAMESPACE.NAME`, given as "namespace::name".

    The op takes arguments like the `examples`, of any sizes; `constants` and options go to every call. To be
    compiled, one that returns arrays also needs its result's `register_fake`, to say what their shapes are.
    """
    parameters = kernel.compile(*examples, **constants).parameters
    if len(parameters) != len(examples):
        raise ArgumentError(f"{name}: give each of the kernel's constants by keyword, and nothing else")
    count = len(entry_of(kernel.trace(*examples, **constants)[0]).function_type.outputs)
    names = list(kernel.signature.parameters)
    written = [name for name, parameter in zip(names, parameters) if parameter.written]
    types = [
        _SCALARS[DTYPES[x.format].kind] if x.shape is None else f"Tensor(a{k}!)" if x.written else "Tensor"
        for k, x in enumerate(parameters)
    ]
    listed = ", ".join(f"{type} {name}" for type, name in zip(types, names))
    schema = f"({listed}) -> {'Tensor' if count == 1 else '(' + ', '.join(['Tensor'] * count) + ')'}"

    def call(*arguments: Any) -> Any:
        return kernel(*(x.detach() if isinstance(x, torch.Tensor) else x for x in arguments), **constants)

    return torch.library.custom_op(name, call, mutates_args=written, schema=schema)
