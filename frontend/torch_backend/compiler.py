"""The back end that `torch.compile` calls."""

import logging
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._inductor import config as inductor_config
from torch._inductor import list_mode_options
from torch.fx import Graph, GraphModule, Node
from xdsl.dialects.builtin import ModuleOp

from ...dialects.levels import LEVELS
from ...dialects.location import NAME
from ...errors import CompileError
from ...lowering.frames import with_room_for_frames
from ...passes.analysis.flow import ops_of
from ...passes.analysis.structure import structure_of
from ..compile import compile_built as compile
from ..compile import options_from
from ..levels import collector_paused
from ..progress import Progress
from ..torch_op.ops import undispatched
from .attention import share_repeated_heads
from .caching import BoundRegion, GraphEntry
from .calls import Binding, boxed, caller
from .comparison import RegionCall, compared
from .decompositions import decompositions, guarded
from .grouped import grouped_by_kernel
from .inspection import RecordedProgram
from .lifetimes import REUSED, reuse_saved, unless_retained
from .prepare import prepare, trace_offsets
from .regions import FxRegion, Partition, computations
from .report import LOG, leave, reason_for
from .streams import lost_synchronisation, on_stream, stream_of, uncompiled, with_events_kept
from .symbols import direct_view, tensors_of
from .training import divide, training_composites, training_decompositions
from .translate import Translation

_REINTERPRET = torch._C._dynamo.guards._reinterpret_tensor  # pyright: ignore[reportAttributeAccessIssue]


def _identity(module: ModuleOp) -> Hashable:
    """A key that is equal for programs that differ only in the names that their kernels will get."""
    ops = ops_of(module)
    parts = (x for x in structure_of(ops) if type(x) is not tuple or x[:1] != (NAME,))
    return *parts, *(op.location for op in ops)


def _taking_a_list(module: GraphModule) -> Callable[..., Any]:
    """Have the graph pop its arguments from one list, so that it frees each saved tensor after its use."""
    graph = module.graph
    with graph.inserting_before(next(iter(graph.nodes))):
        inputs, arguments = graph.find_nodes(op="placeholder"), graph.placeholder("arguments")
        for node in reversed(inputs):
            value = graph.call_method("pop", (arguments,))
            node.replace_all_uses_with(
                graph.call_function(unless_retained, (value,)) if REUSED in node.meta else value
            )
    for node in inputs:
        graph.erase_node(node)
    module.recompile()
    return boxed(module.forward)


@with_room_for_frames
@collector_paused(lasting=True)
def backend(
    module: GraphModule, inputs: Sequence[Any], options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compile a graph that TorchDynamo has captured.

    `options` are those of `wl.compile`, and two more. With `level`, programs on the CPU are interpreted at
    that level. With `compare`, True or a relative tolerance, each call is checked against eager.

    `mode` is any of PyTorch's: those that begin with "max-autotune" set the option `autotune`, and the others
    compile alike.
    """
    chosen, modes = dict(options or {}), list_mode_options()
    level, compare = chosen.pop("level", None), chosen.pop("compare", False)
    options_from(chosen)
    if level not in (None, *LEVELS):
        raise CompileError(f"there is no level {level!r}; choose from {', '.join(LEVELS)}")
    if not isinstance(compare, int | float) or not compare >= 0:
        raise CompileError(f"the option `compare` is {compare!r}; give True, or a relative tolerance")
    if mode is not None and mode not in modes:
        raise CompileError(f"torch.compile has no mode {mode!r}; the modes are {', '.join(modes)}")
    if mode is not None and mode.startswith("max-autotune"):
        chosen.setdefault("autotune", True)

    eager_random, exact = inductor_config.fallback_random or compare is not False, bool(chosen.get("exact"))
    trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)

    @with_room_for_frames
    @collector_paused(lasting=True)
    def compiled(kind: str, graph: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        prepare(graph.graph)
        partition = Partition(graph.graph, eager_random, kind == "backward")
        rewriter = _Rewriter(graph, partition, chosen, level, compare)
        function = _taking_a_list(rewritten := rewriter.rewritten())
        if entry:
            entry.add(kind, rewritten, rewriter.regions, rewriter.left)
        return function

    def compiled_backward(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """PyTorch calls this at the first backward pass, long after the forward graph has been accepted."""
        try:
            reuse_saved(graph.graph)
            return compiled("backward", graph, inputs)
        except Exception as error:
            if chosen.get("merge") and isinstance(error, CompileError):
                raise
            leave("the whole backward graph", reason_for(error), logging.WARNING)
            return _taking_a_list(graph)

    if (node := lost_synchronisation(module.graph)) is not None:
        leave("the whole graph", f"this release of PyTorch cannot keep `{node.name}` in a compiled graph")
        return uncompiled(module)
    entry = GraphEntry.of(module, (chosen, level, eager_random)) if compare is False else None
    if entry and (function := entry.fetch()):
        return function
    table = training_decompositions(eager_random) if trains else decompositions()
    lower = aot_autograd(
        fw_compiler=partial(compiled, "forward"),
        bw_compiler=compiled_backward,
        inference_compiler=partial(compiled, "inference"),
        partition_fn=partial(divide, exact=exact),
        decompositions=table | guarded({torch.ops.aten._grouped_mm.default: grouped_by_kernel}),
        # A `copy_` in the graph does not say which stream wrote the input.
        keep_inference_input_mutations=all(stream_of(node) is None for node in module.graph.nodes),
    )
    try:
        if trains:
            share_repeated_heads(module)
        trace_offsets(inputs)
        with training_composites(exact, eager_random) if trains else nullcontext():
            function = lower(module, inputs)
    except RestartAnalysis:
        raise
    except Exception as error:
        if chosen.get("merge") and isinstance(error, CompileError):
            raise
        leave("the whole graph", reason_for(error), logging.WARNING)
        return uncompiled(module)
    if entry:
        entry.traced()
    return function


def allows_tf32(nodes: Sequence[Node], device: torch.device) -> bool:
    """Whether PyTorch would round the f32 operands of these ops' matmuls, as it does only if asked to.

    The option would reach convolutions too, and those follow a setting of their own.
    """
    convolves = any(getattr(node.target, "__name__", "").startswith("convolution") for node in nodes)
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32" and not convolves


class _Rewriter:
    """Builds the same computation, with each region replaced by a call of its program."""

    def __init__(
        self,
        module: GraphModule,
        partition: Partition,
        options: dict[str, Any],
        level: str | None,
        compare: float,
    ) -> None:
        self.module, self.partition, self.options, self.compare = module, partition, options, compare
        self.level = level if self.partition.device.type == "cpu" else None
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}
        self.results: set[Node] = set()
        """The nodes that programs give, and whose layouts are therefore as traced."""
        self.programs: dict[Hashable, RecordedProgram] = {}
        self.regions: dict[RegionCall, BoundRegion] = {}
        self.left: list[tuple[str, str]] = []
        self.has_streams = any(stream_of(node) is not None for node in module.graph.nodes)

    def rewritten(self) -> GraphModule:
        for node, reason in self.partition.reasons.items():
            if self.options.get("merge"):
                raise CompileError(
                    f"{node.target} is left to PyTorch ({reason}), so the graph cannot be merged; "
                    "compile with merge=False"
                )
        with Progress("warploom: compiling for PyTorch") as progress:
            stages = list(self.partition.stages())
            for number, (nodes, is_region) in enumerate(stages, 1):
                progress.say(f"part {number} of {len(stages)}")
                (self._compile if is_region else self._copy)(nodes)
        self._copy([self.module.graph.output_node()])
        return GraphModule(self.module, self.graph)

    def _copy(self, nodes: Sequence[Node]) -> None:
        """Have PyTorch run the nodes, each after the views and numbers that it needs.

        This is the only way for an op to reach PyTorch, so here each is reported.
        """
        waiting = list(reversed(nodes))
        while waiting:
            if (node := waiting.pop()) in self.copies:
                continue
            if view := direct_view(node, self.results):  # One quick call replaces a chain of views.
                self.copies[node] = self.graph.call_function(_REINTERPRET, (self.copies[view[0]], *view[1:]))
                continue
            if missing := [source for source in node.all_input_nodes if source not in self.copies]:
                waiting += [node, *missing]
                continue
            if reason := self.partition.reason_to_leave(node):
                leave(node.target, reason)
                self.left.append((str(node.target), reason))
            self.copies[node] = copy = self.graph.node_copy(node, self.copies.__getitem__)
            if node.op == "call_function":
                function = undispatched(with_events_kept(copy.target))
                copy.target = self._placed(function, node) if tensors_of(node) else function

    def _placed(self, function: Any, node: Node) -> Any:
        on_streams = self.has_streams and self.partition.device.type == "cuda"
        return on_stream(stream_of(node), function) if on_streams else function

    def _built(self, part: FxRegion) -> RegionCall:
        translation = Translation(part.inputs, self.partition.extents, part.written.keys(), part.by_value)
        for node in part.nodes:
            translation.add(node)
            if node in part.outputs:
                translation.keep(node)
        module = translation.finish(part.outputs)
        # Attention's kernels cut a model into a region for each layer. Those differ only in their names.
        if (program := self.programs.get(key := _identity(module))) is None:
            options = {"tf32": allows_tf32(part.nodes, self.partition.device)} | self.options
            program = self.programs[key] = RecordedProgram(compile(module, **options), self.level)
        region = BoundRegion(program, Binding.of(part, translation.numbers, self.partition.device))
        self.regions[function := caller(*region)] = region
        return function

    def _compile(self, members: list[Node]) -> None:
        """A region that fails is halved until the op at fault stands alone, and only that is left."""
        part = self.partition.region(members)
        if not part.outputs and not part.written:
            return
        try:
            function = (
                self._built(part) if self.compare is False else compared(part, self._built, self.compare)
            )
        except Exception as error:
            if self.options.get("merge"):  # Its halves would not be one kernel.
                raise
            ops = computations(members)
            if len(ops) == 1:
                self.partition.reasons[ops[0]] = reason_for(error)
                self._copy(members)
                return
            LOG.info("%d ops are compiled in two parts: %s", len(ops), error)
            first = set(ops[: len(ops) // 2])
            first |= {x for x in members if x.target is operator.getitem and x.args[0] in first}
            self._compile([node for node in members if node in first])
            self._compile([node for node in members if node not in first])
            return
        values = [self.partition.symbols[symbol] for symbol in part.symbols]
        self._copy([*values, *part.inputs])
        arguments = tuple(self.copies[x] for x in values), *(self.copies[x] for x in part.inputs)
        call = self.graph.call_function(self._placed(function, members[0]), arguments)
        for position, node in enumerate(part.outputs):
            self.copies[node] = self.graph.call_function(operator.getitem, (call, position))
        self.results.update(part.outputs if self.compare is False else ())
        self.copies |= {node: self.copies[target] for target, node in part.written.items()}
