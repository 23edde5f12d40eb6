"""Streams in a traced graph. TorchDynamo only notes each node's stream, and a back end must switch to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves

_EVENT_METHODS = {"streams.wait_event": "wait", "streams.record_event": "record"}


def stream_of(node: Node) -> int | None:
    """TorchDynamo's index of the stream that the node was traced under, if that is not the caller's."""
    return node.meta.get("custom", {}).get("stream")


def on_stream(index: int | None, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, on the stream that TorchDynamo knows by this index, or else on the caller's.

    A graph frees each tensor at its last use, which is sooner than Python would. So the allocator is told of
    every stream that reads one.
    """

    def on_its_stream(*arguments: Any, **keywords: Any) -> Any:
        stream = torch.accelerator.current_stream() if index is None else get_external_object_by_index(index)
        for tensor in tree_leaves((arguments, keywords)):
            if isinstance(tensor, torch.Tensor) and tensor.device == stream.device:
                tensor.record_stream(stream)
        with stream:
            return function(*arguments, **keywords)

    return on_its_stream


def with_events_kept(target: Any) -> Any:
    """A node's function, or one in its place if it waits for an event or records one.

    PyTorch 2.11 hands a `torch.cuda.Event` to a plain `torch.Stream`, which takes it for an event that was
    never recorded. So the event's own method is called, with CUDA's kind of stream.
    """
    method = _EVENT_METHODS.get(str(target).removesuffix(".default"))
    if method is None:
        return target

    def on_event(event_index: int, stream_index: int) -> None:
        event, stream = map(get_external_object_by_index, (event_index, stream_index))
        if isinstance(event, torch.cuda.Event):
            stream = torch.cuda.Stream(
                stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
            )
        getattr(event, method)(stream)

    return on_event


def _is_stream_or_event(node: Node) -> bool:
    value = node.meta.get("example_value")
    return isinstance(value, torch.Stream | torch.Event | torch.cuda.Event)


def lost_synchronisation(graph: Graph) -> Node | None:
    """A wait or a record in TorchDynamo's graph that is no operator, so that AOTAutograd would drop it.

    PyTorch 2.11 traces `Stream.wait_event` and its kin as plain method calls.
    """
    for node in graph.nodes:
        owner = node.all_input_nodes[0] if node.op == "call_method" and node.all_input_nodes else None
        if owner is not None and _is_stream_or_event(owner):
            return node
        if node.target in (torch.cuda.synchronize, torch.accelerator.synchronize):
            return node
    return None


class _OnStreams(Interpreter):
    def run_node(self, n: Node) -> Any:
        if (index := stream_of(n)) is None:
            return super().run_node(n)
        with get_external_object_by_index(index):
            return super().run_node(n)


def uncompiled(module: GraphModule) -> Callable[..., Any]:
    """TorchDynamo's graph, for PyTorch to run as it stands."""
    for node in module.graph.nodes:
        if (function := with_events_kept(node.target)) is not node.target:
            with module.graph.inserting_before(node):
                module.graph.call_function(function, node.args)
            module.graph.erase_node(node)
    module.recompile()
    if all(stream_of(node) is None for node in module.graph.nodes):
        return module.forward
    return lambda *arguments: _OnStreams(module, garbage_collect_values=False).run(*arguments)
