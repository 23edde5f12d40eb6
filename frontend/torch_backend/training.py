"""Divides a training step's joint graph into a forward and a backward graph.

PyTorch's min-cut partitioner chooses the tensors to save. It is told beforehand which are cheaper to compute
again than it can know: dropout's masks and attention's scores.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from ..model import SEED_WORDS
from .attention import attention
from .decompositions import decompositions, guarded
from .dropout import MASK, seeded_dropout
from .editing import recompute
from .random import is_random
from .scores import recompute_scores, zero_masked_weights
from .symbols import example, expression, is_tensor

aten = torch.ops.aten


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """In parts, so that its row statistics can be saved in place of its result."""
    x = x.to(dtype or x.dtype)
    if not x.numel():
        return x.clone()
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    top = wide.amax([dim], keepdim=True)
    weights = (wide - top).exp()
    return torch.where(top == -torch.inf, 0, weights / weights.sum([dim], keepdim=True)).to(x.dtype)


def training_decompositions(eager_random: bool) -> dict[Any, Callable[..., Any]]:
    own = get_decompositions([aten._native_batch_norm_legit_no_training])  # The partitioner needs its parts.
    own[aten._safe_softmax.default] = _safe_softmax
    return decompositions() | guarded(
        own if eager_random else own | {aten.native_dropout.default: seeded_dropout}
    )


def _is_seed(node: Node) -> bool:
    return is_random(node) and is_tensor(node) and expression(example(node).numel()) == SEED_WORDS


def _layer_norm(
    composite: Callable[..., Tensor], x: Tensor, shape: Any, *rest: Any, **keywords: Any
) -> Tensor:
    """On a CPU, PyTorch would round the statistics that the backward pass reads to 16 bits."""
    if x.is_cuda or x.itemsize > 2:
        return composite(x, shape, *rest, **keywords)
    rest = tuple(part.float() if isinstance(part, Tensor) else part for part in rest)
    return composite(x.float(), shape, *rest, **keywords).to(x.dtype)


@contextmanager
def training_composites(exact: bool, eager_random: bool) -> Iterator[None]:
    """Redefine composite ops for autograd, as `torch.export` does. Only PyTorch's tracers see the change."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    definitions = {
        aten.scaled_dot_product_attention.default: partial(attention, exact, eager_random),
        aten.layer_norm.default: _layer_norm,
    }
    with ExitStack() as stack:
        for op, definition in definitions.items():
            composite = op.py_kernels.get(key, partial(op._op_dk, key))
            stack.enter_context(patch.dict(op.py_kernels, {key: partial(definition, composite)}))
            stack.callback(op._dispatch_cache.clear)
            op._dispatch_cache.clear()
        yield


def divide(
    joint: GraphModule, inputs: Sequence[Any], *, exact: bool, **keywords: Any
) -> tuple[GraphModule, GraphModule]:
    """AOTAutograd's `partition_fn`. With `exact`, attention's arithmetic stays as it was written."""
    returned = joint.graph.output_node()
    for node in joint.graph.nodes:
        if node.target in (aten.alias.default, aten.detach.default) and returned not in node.users:
            node.replace_all_uses_with(node.all_input_nodes[0])  # The partitioner would not look past it.
            joint.graph.erase_node(node)
        elif node.target is MASK:
            recompute(node)
        elif _is_seed(node):  # Checkpointing would have PyTorch draw it again from a saved generator.
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    if not exact:
        recompute_scores(joint.graph)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **keywords)
    if not exact:
        zero_masked_weights(backward.graph)
        backward.recompile()
    return forward, backward
