"""The entry points of this package, and the code that reads a call out of TorchDynamo's symbolic state.

A kernel's constants can be any Python objects, which Dynamo cannot pass to a graph's node. So `_read_call`
runs while Dynamo traces, rebuilds those objects, and has the compiled code guard on them.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch._dynamo import variables
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes

from .calls import GraphValueRef, RecordedCall, closure, references_in, register, substitute
from .ops import SYMBOLS, is_differentiable, record

_REASON = (
    "warploom puts a call into a graph only if it runs a kernel or a program on torch tensors. A kernel has "
    "no gradient, so detach the tensors that require one, or call it under torch.no_grad()"
)


def call(target: Any, arguments: Sequence[Any], keywords: dict[str, Any], grid: Any) -> Any:
    """Make a call while PyTorch may be tracing."""
    if not torch.compiler.is_dynamo_compiling():
        return _call_outside_dynamo(target, arguments, keywords, grid)
    key, values = None, ()
    comptime(_read_call)  # It assigns both, if the call can be an op.
    if key is None:
        return _call_outside_dynamo(target, arguments, keywords, grid)
    return record(key, *values)


@torch.compiler.disable(reason=_REASON)
def call_eagerly(function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Call a function with every one of PyTorch's tracers switched off."""
    with _disable_current_modes():
        return function(*arguments, **keywords)


@torch.compiler.disable(reason=_REASON)
def _call_outside_dynamo(target: Any, arguments: Sequence[Any], keywords: dict[str, Any], grid: Any) -> Any:
    tensors = [x for x in (*arguments, *keywords.values()) if isinstance(x, torch.Tensor)]
    if not tensors or not (get_proxy_mode() or any(map(is_fake, tensors))):
        return call_eagerly(target if grid is None else target[grid], arguments, keywords)
    values: list[Any] = []

    def to_reference(leaf: Any) -> Any:
        return _reference_to(values, leaf) if isinstance(leaf, (torch.Tensor, *SYMBOLS)) else leaf

    return record(
        register(RecordedCall(target, *substitute((arguments, keywords, grid), to_reference))), *values
    )


def _reference_to(values: list[Any], value: Any) -> GraphValueRef:
    """Return a reference to `value`, and append it to `values` unless it is already there."""
    if all(value is not known for known in values):
        values.append(value)
    return GraphValueRef(next(number for number, known in enumerate(values) if known is value))


def _read_call(context: ComptimeContext) -> None:
    """Set `key` and `values` in the frame of `call`, unless the call has to run outside the graph."""
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    reader, frame = _VariableReader(tracer), tracer.symbolic_locals
    try:
        parts = [reader.read(frame[name]) for name in ("target", "arguments", "keywords", "grid")]
    except NotImplementedError:  # This is also how Dynamo says that a value is not a constant.
        return
    tensors = [value for value in reader.values if isinstance(value, variables.TensorVariable)]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if tensors and (not needs_gradient or is_differentiable(parts[0])):
        frame["key"] = variables.ConstantVariable.create(
            register(RecordedCall._make([*parts, _assigned(tracer)]))
        )
        frame["values"] = variables.TupleVariable(reader.values)


def _assigned(tracer: Any) -> frozenset[Hashable]:
    """Return the globals, attributes, cells and containers that the traced code has changed so far."""
    effects, places = tracer.output.side_effects, set()
    for value in effects.keepalive:
        variable = effects.id_to_variable.get(id(value))
        if variable is None or not effects.is_modified(variable):
            continue
        owners = [value, vars(value)] if isinstance(value, ModuleType) else [value]
        if isinstance(variable, variables.NewGlobalVariable):
            owners = [tracer.output.global_scope]
        names = effects.store_attr_mutations.get(variable, ())
        places |= {id(value), *((id(owner), name) for owner in owners for name in names)}
    return frozenset(places)


class _VariableReader:
    """Turns Dynamo's variables into Python values, with a `GraphValueRef` for each tensor and symbol."""

    def __init__(self, tracer: Any) -> None:
        self.tracer = tracer
        self.values: list[Any] = []
        self._open: list[Any] = []

    def read(self, variable: Any) -> Any:
        if variable is None:
            return None
        variable = variable.realize()
        if any(variable is x for x in self._open):
            raise NotImplementedError
        if isinstance(variable, variables.NumpyNdarrayVariable):
            return self._numpy_scalar(variable)
        if isinstance(variable, variables.TensorVariable | SymNodeVariable):
            return _reference_to(self.values, variable)
        self._open.append(variable)
        value = self._compound(variable)
        self._open.pop()
        return value

    def _compound(self, variable: Any) -> Any:
        tracer, read, kind = self.tracer, self.read, variable.python_type()
        if isinstance(variable, variables.NestedUserFunctionVariable):
            cells = variable.closure.unpack_var_sequence(tracer) if variable.closure else ()
            contents = [read(tracer.output.side_effects.load_cell(cell)) for cell in cells]
            defaults = read(variable.defaults), read(variable.kwdefaults)
            return closure(variable.get_code(), variable.f_globals, contents, *defaults)
        if isinstance(variable, variables.UserMethodVariable):
            return MethodType(variable.fn, read(variable.obj))
        if kind is partial:
            keywords = {name: read(value) for name, value in variable.keywords.items()}
            return partial(read(variable.func), *map(read, variable.args), **keywords)
        if issubclass(kind, tuple | list):
            build = getattr(kind, "_make", tuple if issubclass(kind, tuple) else list)
            return build([read(item) for item in variable.unpack_var_sequence(tracer)])
        if kind is dict:
            items = variable.call_method(tracer, "items", [], {}).unpack_var_sequence(tracer)
            return dict(map(read, items))
        if dataclasses.is_dataclass(kind) and variable.source is None:
            return self._dataclass(variable, kind)
        return self._constant(variable)

    def _numpy_scalar(self, variable: Any) -> Any:
        """Dynamo traces a NumPy scalar as an array. To a kernel it is a number, so it becomes a constant."""
        output, node = self.tracer.output, variable.as_proxy().node
        if source := variable.source:
            value = eval(
                source.name, {"L": output.local_scope, "G": output.global_scope, **_get_closure_vars()}
            )
            if isinstance(value, np.integer | np.floating):
                install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
                return value
        elif variable.ndim == 0 and node.op == "call_function" and not node.all_input_nodes:
            with _disable_current_modes():
                return node.target(*node.args, **node.kwargs).numpy()[()]
        raise NotImplementedError

    def _dataclass(self, variable: Any, kind: Any) -> Any:
        """Rebuild a dataclass that the traced code created.

        Symbolic numbers in its fields become constants.
        """
        instance = object.__new__(kind)
        for field in dataclasses.fields(kind):
            value = variable.var_getattr(self.tracer, field.name).realize()
            symbolic = isinstance(value, SymNodeVariable)
            value = value.evaluate_expr() if symbolic else self.read(value)
            if references_in(value):
                raise NotImplementedError
            object.__setattr__(instance, field.name, value)
        return instance

    def _constant(self, variable: Any) -> Any:
        if variable.source is None or isinstance(variable, variables.ConstantVariable):
            return variable.as_python_constant()
        is_object = isinstance(variable, variables.UserDefinedObjectVariable)
        value = variable.value if is_object else variable.as_python_constant()
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        return value
