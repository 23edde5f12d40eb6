"""Keeps a compiled graph in the disk cache, so that a later process need not trace it again.

An entry is found by TorchDynamo's graph, and replaces all of AOTAutograd's work and the back end's. It holds
the forward and the backward function, and the metadata from which AOTAutograd builds its wrapper of them.
"""

import inspect
import pickle
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BytesIO
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch._dynamo import compiled_autograd
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd import graph_compile
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache, check_cacheable
from torch._functorch._aot_autograd.schemas import AOTConfig
from torch._functorch.aot_autograd import AOT_COUNTER
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node

from ...runtime import cache
from ...runtime.device import card_name
from ..compile import described, restored
from ..torch_op.calls import CALLS, RecordedCall, register
from ..torch_op.ops import implementation
from .calls import Binding, boxed, caller
from .inspection import RecordedProgram
from .report import LOG, leave
from .streams import stream_of
from .symbols import function_from, hint
from .translate import location_of

MAX_CONSTANT_ELEMENTS = 4096
_AUTOCAST = {f"torch.amp.autocast_mode._{step}_autocast": "" for step in ("enter", "exit")}


class NotCacheableError(Exception):
    pass


class BoundRegion(NamedTuple):
    program: RecordedProgram
    binding: Binding


def _require(condition: object, what: object) -> None:
    if not condition:
        raise NotCacheableError(what)


@contextmanager
def _if_cacheable() -> Iterator[None]:
    """If anything goes wrong, the graph is compiled as though there were no cache."""
    try:
        yield
    except Exception as error:
        is_expected = isinstance(error, NotCacheableError | BypassAOTAutogradCache)
        LOG.debug("the disk cache is not used for this graph: %s", error, exc_info=not is_expected)


def _require_known_ops(graph: Graph) -> None:
    """Another process may define any other op differently."""
    for node in graph.nodes:
        _require(stream_of(node) is None, "a stream")
        if isinstance(node.target, HigherOrderOperator):
            _require(node.target.name() == "tag_activation_checkpoint", node.target)
        if isinstance(node.target, OpOverload | OpOverloadPacket):
            _require(str(node.target).startswith(("aten.", "prims.")), node.target)


def _source(module: Any) -> str:
    """TorchDynamo's graph or a checkpointed part of it, with what gives kernels their names and locations."""
    _require(isinstance(module, GraphModule) and "_checkpoint_context_fn" not in module.meta, "a module")
    _require(not hasattr(module, "saved_tensors_hooks_pack_0"), "hooks on saved tensors")
    with inductor_config.patch(unsafe_marked_cacheable_functions=_AUTOCAST):
        check_cacheable(module)
    _require_known_ops(module.graph)
    parts: list[object] = [module.code]
    for node in module.graph.nodes:
        value = node.meta.get("example_value")
        _require(not isinstance(value, torch.Tensor) or type(value) is FakeTensor, "a subclass of Tensor")
        parts.append(getattr(value, "device", None))  # The code may say just "cuda".
        parts += node.stack_trace, [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        if node.op in ("get_attr", "call_module"):
            parts.append(_source(getattr(module, str(node.target), None)))
    return repr(parts)


def _arithmetic() -> object:
    """The settings that compiling reads. They may change between a forward pass and its backward pass."""
    backends: Any = torch.backends
    precisions = backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision
    return torch.are_deterministic_algorithms_enabled(), backends.cudnn.enabled, precisions


def _settings() -> Iterator[object]:
    """Whatever tracing depends on, besides the graph and its inputs."""
    cuda = torch.backends.cuda
    yield torch.__version__, torch.version.git_version, card_name(), functorch_config.save_config_portable()
    yield torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
    yield torch.get_default_device(), _arithmetic()
    yield [(torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in ("cpu", "cuda")]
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
    _require(type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested, "an input")
    storage = value.untyped_storage()
    sizes = *value.shape, *value.stride(), value.storage_offset(), storage.nbytes()
    flags = value.is_conj(), value.is_neg(), value.is_inference()
    history = value.requires_grad, value.is_leaf, value._is_view()
    return (
        value.dtype,
        value.device,
        sizes,
        flags,
        history,
        storages.setdefault(storage._cdata, len(storages)),
    )


class GraphEntry:
    """The place in the cache of one of TorchDynamo's graphs.

    It is stored once AOTAutograd has returned, and any backward graph has been compiled. They come in either
    order, since PyTorch usually puts the backward graph off until it is first run.
    """

    def __init__(self, module: GraphModule, options: object) -> None:
        values = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
        storages: dict[int, int] = {}
        inputs = [_input(value, storages) for value in values]
        self._numbers = [value for value in values if isinstance(value, torch.SymInt)]
        self._shares_memory = len(storages) < len(values) - len(self._numbers)
        self._context = TracingContext.get()
        self._shapes: Any = self._context.fake_mode and self._context.fake_mode.shape_env
        self._earlier_guards = len(self._shapes.guards)
        caller_line = location_of(module.graph.output_node())
        self._key = cache.key("graph", _source(module), repr([inputs, options, caller_line, *_settings()]))
        self._arithmetic = _arithmetic()
        self._functions: dict[str, bytes] = {}
        self._metadata: Any = None
        self._left: list[tuple[str, str]] = []
        self._without_gradient: list[int] = []
        self._guards: str | None = None

    @classmethod
    def of(cls, module: GraphModule, options: object) -> "GraphEntry | None":
        # Compiled autograd traces the backward graph, of which an entry has only the compiled form.
        is_traced = torch._dynamo.config.compiled_autograd or compiled_autograd.compiled_autograd_enabled
        if cache.capacity() and TracingContext.try_get() and not torch.compiler.config.force_disable_caches:
            with _if_cacheable():
                _require(not is_traced, "compiled autograd")
                return cls(module, options)
        return None

    def add(
        self, kind: str, module: GraphModule, regions: Mapping[Any, BoundRegion], left: list[tuple[str, str]]
    ) -> None:
        """Take the "inference", "forward" or "backward" graph, in which `regions` run the programs."""
        with _if_cacheable():
            _require(not any("internal error" in reason for _, reason in left), "an error that may pass")
            _require(_arithmetic() == self._arithmetic, "settings that have changed since the forward pass")
            self._functions[kind] = _pickled(module, regions)
            self._left += left
            if kind == "backward":
                gradients: Any = module.graph.output_node().args[0]
                self._without_gradient = [number for number, x in enumerate(gradients) if x is None]
            self._store_if_whole()

    def traced(self) -> None:
        """AOTAutograd has returned."""
        with _if_cacheable():
            metadata: Any = self._context.fw_metadata
            _require(not metadata.tokens and not metadata.num_backward_tokens, "an effect")
            _require(not metadata.is_rng_op_functionalized, "a generator's state")
            _require(not any(x.mutates_metadata for x in metadata.input_info), "an input changes its shape")
            writes = any(x.mutates_data for x in metadata.input_info)
            _require(not (writes and self._shares_memory), "an input that is written may overlap another")
            self._guards, self._metadata = self._assumed(), metadata
            self._store_if_whole()

    def _assumed(self) -> str | None:
        """What compiling has assumed about the symbolic integers."""
        known = {symbol for x in self._numbers for symbol in x.node._expr.free_symbols}
        new = self._shapes.guards[self._earlier_guards :]
        _require(all(x.expr.free_symbols <= known for x in new), "a guard on a float")
        guards = [x for x in self._shapes.guards if x.expr.free_symbols <= known]
        return self._shapes.produce_guards_expression(self._numbers, guards=guards) if known else None

    def _store_if_whole(self) -> None:
        if self._metadata and self._functions.keys() in ({"inference"}, {"forward", "backward"}):
            stored = self._guards, self._left, self._metadata, self._without_gradient, self._functions
            cache.store(self._key, zlib.compress(pickle.dumps(stored), 1))
            self._functions = {}

    def fetch(self) -> Callable[..., Any] | None:
        if (data := cache.fetch(self._key)) is None:
            return None
        with _if_cacheable():
            guards, left, metadata, without_gradient, functions = pickle.loads(zlib.decompress(data))
            # Evaluating the guards on symbols also installs them.
            _require(not guards or self._shapes.evaluate_guards_expression(guards, self._numbers), guards)
            functions = {kind: pickle.loads(function) for kind, function in functions.items()}
            function = _wrapped(metadata, without_gradient, functions)
            for op, reason in left:
                leave(op, reason)
            return lambda *inputs: function(list(inputs))
        return None


class _Pickler(pickle.Pickler):
    """Writes, for each object that the back end has made, a call that makes it again."""

    def __init__(self, file: BytesIO, recipes: Mapping[int, Any]) -> None:
        super().__init__(file)
        self._recipes = recipes

    def reducer_override(self, value: Any, /) -> Any:
        if id(value) in self._recipes:
            return self._recipes[id(value)]
        if isinstance(value, RecordedProgram):
            return _program, (described(value.program), value.level)
        if isinstance(value, FunctionType) and hasattr(value, "source"):
            return function_from, (vars(value)["source"],)
        if isinstance(value, FunctionType) and hasattr(value, "signature"):
            return implementation, vars(value)["signature"]
        if hasattr(type(value), "_outline"):  # A kernel of the library, which is found by its name.
            return value.__qualname__
        return NotImplemented


def _builtins() -> dict[str, Any]:
    """The globals that FX gives to the code of any graph."""
    return Graph().python_code("self").globals


def _pickled(module: GraphModule, regions: Mapping[Any, BoundRegion]) -> bytes:
    """Return a pickle that gives the module's function when it is loaded."""
    _require_known_ops(graph := module.graph)
    code, builtins = graph.python_code("self"), _builtins()
    names = {name: value for name, value in code.globals.items() if name not in builtins}
    constants = {node.target: getattr(module, str(node.target)) for node in graph.find_nodes(op="get_attr")}
    for x in constants.values():
        _require(type(x) is torch.Tensor and x.numel() <= MAX_CONSTANT_ELEMENTS, "a large constant")
    calls = {node.args[0]: CALLS[str(node.args[0])] for node in filter(_calls_kernel, graph.nodes)}
    recipes: dict[int, Any] = {id(function): (caller, tuple(region)) for function, region in regions.items()}
    recipes[id(module)] = _function, (code.src, names, constants, calls)
    with unset_fake_temporarily():
        _Pickler(file := BytesIO(), recipes).dump(module)
    return file.getvalue()


def _calls_kernel(node: Node) -> bool:
    return isinstance(node.target, FunctionType) and hasattr(node.target, "signature")


def _program(notes: dict[str, Any], level: str | None) -> RecordedProgram:
    return RecordedProgram(restored(notes), level)


def _function(
    source: str, names: dict[str, Any], constants: dict[str, Any], calls: dict[str, RecordedCall]
) -> Callable[..., Any]:
    keys = {repr(key): repr(register(call)) for key, call in calls.items()}  # Each process has its own.
    source = re.sub("|".join(keys), lambda match: keys[match[0]], source) if keys else source
    exec(source, names := _builtins() | names)
    return boxed(names["forward"].__get__(SimpleNamespace(**constants)))


def _wrapped(
    metadata: Any, without_gradient: Sequence[int], functions: Mapping[str, Any]
) -> Callable[[list[Any]], Any]:
    """Have AOTAutograd wrap the functions, as it did when it compiled them."""
    config = AOTConfig(None, None, None, None, 0, next(AOT_COUNTER), metadata.keep_input_mutations)  # pyright: ignore
    if "inference" in functions:
        make = graph_compile._aot_stage2c_make_inference_function
        return make(config, metadata, functions["inference"], [], None)[0]
    make = graph_compile._aot_stage2c_make_autograd_function
    inputs = metadata.input_info
    # The other parameters are for subclasses of Tensor, and for a backward graph that is not yet compiled.
    arguments: dict[str, Any] = dict.fromkeys(inspect.signature(make).parameters) | {
        "aot_config": config,
        "flat_args": [],
        "wrappers": [],
        "fw_metadata": metadata,
        "compiled_fw_func": functions["forward"],
        "compiled_bw_func": torch.compiler.disable(functions["backward"]),
        "num_symints_saved_for_bw": metadata.num_symints_saved_for_bw,
        "_indices_of_inps_to_detach": [n for n in without_gradient if not inputs[n].is_leaf],
    }
    return make(**arguments)[0]
