"""Keeps a compiled inference graph in the disk cache, so that a later process need not trace it again.

An entry is found by TorchDynamo's graph, and replaces all of AOTAutograd's work and the back end's. So a
graph is kept only if all its ops are PyTorch's own, and if AOTAutograd would do nothing around a call but
turn off gradients and autocast, and count the writes to inputs.
"""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache, check_cacheable
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node

from ...runtime import cache
from ...runtime.device import card_name
from ..compile import described, restored
from .calls import Binding, caller
from .inspection import RecordedProgram
from .report import LOG, leave
from .streams import stream_of
from .symbols import function_from, hint
from .translate import location_of

MAX_CONSTANT_ELEMENTS = 4096
_MODULES = ("_operator", "math", "torch", "torch._C._dynamo.guards", "builtins")


class NotCacheableError(Exception):
    pass


class BoundRegion(NamedTuple):
    program: Any
    binding: Binding


def _require(condition: object, what: object) -> None:
    if not condition:
        raise NotCacheableError(what)


def _require_known_ops(graph: Graph) -> None:
    """Another process may define any other op differently."""
    for node in graph.nodes:
        _require(not isinstance(node.target, HigherOrderOperator) and stream_of(node) is None, node)
        if isinstance(node.target, OpOverload | OpOverloadPacket):
            _require(str(node.target).startswith(("aten.", "prims.")), node.target)


def _settings() -> Iterator[object]:
    """Whatever tracing depends on, besides the graph and its inputs."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    yield torch.__version__, torch.version.git_version, card_name(), functorch_config.save_config_portable()
    yield torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
    yield torch.get_default_device(), torch.are_deterministic_algorithms_enabled()
    yield [(torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in ("cpu", "cuda")]
    yield cudnn.enabled, cudnn.conv.fp32_precision, cuda.matmul.fp32_precision  # pyright: ignore
    yield cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    yield (
        cuda.math_sdp_enabled(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
        torch._C._get_sdp_priority_order(),
    )
    yield torch._C._get_mkldnn_enabled()


def _input(value: Any, storages: dict[int, int]) -> object:
    if isinstance(value, torch.SymInt):
        return value, hint(value)
    _require(
        type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested, "a subclass"
    )
    storage = value.untyped_storage()
    sizes = *value.shape, *value.stride(), value.storage_offset(), storage.nbytes()
    flags = value.requires_grad, value.is_conj(), value.is_neg(), value.is_inference()
    return value.dtype, value.device, sizes, flags, storages.setdefault(storage._cdata, len(storages))


def _constant(tensor: Any) -> list[Any]:
    is_plain = type(tensor) is torch.Tensor and tensor.is_contiguous() and not tensor.is_complex()
    _require(is_plain and 0 < tensor.numel() <= MAX_CONSTANT_ELEMENTS, "a large or unusual constant")
    with unset_fake_temporarily():
        return [tensor.cpu().tolist(), str(tensor.dtype).removeprefix("torch."), str(tensor.device)]


def _imported(module: str, name: str) -> Any:
    return reduce(getattr, name.split("."), import_module(module))


def _path(function: Any) -> list[str]:
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__qualname__", "")
    _require(module in _MODULES and _imported(module, name) is function, function)
    return [module, name]


def _builtins() -> dict[str, Any]:
    """The globals that FX gives to the code of any graph."""
    return Graph().python_code("self").globals


class GraphEntry:
    """The place in the cache of one of TorchDynamo's graphs."""

    def __init__(self, module: GraphModule, options: object) -> None:
        check_cacheable(module)
        _require_known_ops(graph := module.graph)
        _require(not any(node.op in ("get_attr", "call_module") for node in graph.nodes), "an attribute")
        values = [node.meta.get("example_value") for node in graph.find_nodes(op="placeholder")]
        storages: dict[int, int] = {}
        inputs = [_input(value, storages) for value in values]
        self._numbers = [value for value in values if isinstance(value, torch.SymInt)]
        self._shares_memory = len(storages) < len(values) - len(self._numbers)
        self._context = TracingContext.get()
        self._shapes: Any = self._context.fake_mode and self._context.fake_mode.shape_env
        self._earlier_guards = len(self._shapes.guards)
        texts = (
            module.code,
            repr(inputs),
            repr([options, *_settings()]),
            repr(list(map(_origin, graph.nodes))),
        )
        self._key = cache.key("graph", *texts, str(location_of(graph.output_node())))

    @classmethod
    def of(cls, module: GraphModule, options: object) -> "GraphEntry | None":
        if cache.capacity() and TracingContext.try_get() and not torch.compiler.config.force_disable_caches:
            try:
                return cls(module, options)
            except Exception as error:
                _explain(error)
        return None

    def store(
        self, module: GraphModule, regions: dict[Any, BoundRegion], left: Sequence[tuple[str, str]]
    ) -> None:
        """`module` is what AOTAutograd will call, and `regions` describes the functions that run programs."""
        try:
            _require(not any("internal error" in reason for _, reason in left), "an error that may pass")
            entry = self._wrapping() | _code(module, regions) | {"left": left, "guards": self._guards()}
            cache.store(self._key, zlib.compress(json.dumps(entry).encode(), 1))
        except Exception as error:
            _explain(error)

    def _wrapping(self) -> dict[str, Any]:
        facts: Any = self._context.fw_metadata
        _require(not facts.num_outputs_aliased and not facts.num_intermediate_bases, "an output is a view")
        _require(not facts.num_mutated_inp_runtime_indices, "an input is written after the call")
        _require(facts.grad_enabled_mutation is None and not facts.tokens, "an effect")
        _require(not facts.is_rng_op_functionalized, "a generator's state")
        _require(not any(x.mutates_metadata for x in facts.input_info), "an input changes its shape")
        writes = any(x.mutates_data for x in facts.input_info)
        _require(not (writes and self._shares_memory), "an input that is written may overlap another")
        dynamic = [(n, sorted(x.dynamic_dims)) for n, x in enumerate(facts.output_info) if x.dynamic_dims]
        return {"written": facts.mutated_graph_handled_indices_seen_by_autograd, "dynamic": dynamic}

    def _guards(self) -> str | None:
        """What compiling has assumed about the symbolic integers."""
        known = {symbol for x in self._numbers for symbol in x.node._expr.free_symbols}
        new = self._shapes.guards[self._earlier_guards :]
        _require(all(x.expr.free_symbols <= known for x in new), "a guard on a float")
        guards = [x for x in self._shapes.guards if x.expr.free_symbols <= known]
        return self._shapes.produce_guards_expression(self._numbers, guards=guards) if known else None

    def fetch(self, level: str | None) -> Callable[..., Any] | None:
        try:
            entry = json.loads(zlib.decompress(cache.fetch(self._key) or b""))
        except (zlib.error, ValueError):
            return None
        # Evaluating the guards on symbols also installs them.
        if entry["guards"] and not self._shapes.evaluate_guards_expression(entry["guards"], self._numbers):
            return None
        for op, reason in entry["left"]:
            leave(op, reason)
        return _wrapped(_function(entry, level), entry["written"], entry["dynamic"])


def _explain(error: Exception) -> None:
    is_expected = isinstance(error, NotCacheableError | BypassAOTAutogradCache)
    LOG.debug("the graph is not kept in the disk cache: %s", error, exc_info=not is_expected)


def _origin(node: Node) -> object:
    """What gives kernels their names and their source locations."""
    return node.stack_trace, [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]


def _code(module: GraphModule, regions: dict[Any, BoundRegion]) -> dict[str, Any]:
    _require_known_ops(module.graph)
    code, builtins = module.graph.python_code("self"), _builtins()
    programs = list(dict.fromkeys(program for program, _ in regions.values()))
    functions: dict[str, Any] = {}
    for name, function in code.globals.items():
        if function in regions:
            functions[name] = {
                "program": programs.index(regions[function][0]),
                "binding": regions[function][1],
            }
        elif name not in builtins:
            functions[name] = getattr(function, "source", None) or _path(function)
    attributes: list[Any] = [node.target for node in module.graph.find_nodes(op="get_attr")]
    return {
        "source": code.src,
        "functions": functions,
        "constants": {name: _constant(getattr(module, name)) for name in attributes},
        "programs": [(described(x.program), x.level is not None) for x in programs],
    }


def _function(entry: dict[str, Any], level: str | None) -> Callable[[list[Any]], Any]:
    programs = [RecordedProgram(restored(x), level if own else None) for x, own in entry["programs"]]
    names = _builtins()
    for name, stored in entry["functions"].items():
        if isinstance(stored, dict):
            names[name] = caller(programs[stored["program"]], Binding(*stored["binding"]))
        else:
            names[name] = function_from(stored) if isinstance(stored, str) else _imported(*stored)
    exec(entry["source"], names)
    constants = {
        name: torch.tensor(values, dtype=getattr(torch, dtype), device=device)
        for name, (values, dtype, device) in entry["constants"].items()
    }
    return names["forward"].__get__(SimpleNamespace(**constants))


def _wrapped(
    function: Callable[[list[Any]], Any], written: Sequence[int], dynamic: Sequence[tuple[int, list[int]]]
) -> Callable[..., Any]:
    """What AOTAutograd's wrapper does for such a graph."""

    def warploom_graph(*inputs: Any) -> Any:
        if written:
            torch.autograd.graph.increment_version([inputs[position] for position in written])
        with torch.no_grad(), torch._C._DisableAutocast():
            outputs = function(list(inputs))
        for position, axes in dynamic:
            torch._dynamo.maybe_mark_dynamic(outputs[position], axes)
        return outputs

    return warploom_graph
