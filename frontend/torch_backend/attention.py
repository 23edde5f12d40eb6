"""`scaled_dot_product_attention` in a graph that is differentiated.

PyTorch would choose one of its own kernels, differently on each device, before autograd sees the op. It
becomes the library's attention instead. Where that does not apply it is written out, for `scores`.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...passes.graph.fusion.rules import MAX_COLUMNS
from .decompositions import laid_out
from .random import draw_seed
from .table import library


def _not_ahead(batch: Any, head: Any, query: Any, key: Any) -> Any:
    """PyTorch's causal mask aligns the first query with the first key."""
    return key <= query


def _is_permuted(x: Tensor) -> bool:
    """Whether its last axis is not contiguous, and none is broadcast."""
    return all(statically_known_true(n > 0) for n in x.stride()) and any(
        statically_known_true(n > 1) for n in x.stride()[-1:]
    )


def _by_kernel(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: float
) -> Tensor:
    keywords: dict[str, Any] = {"scale": scale}
    if causal:
        keywords |= (
            {"causal": True} if statically_known_true(q.shape[2] == k.shape[2]) else {"mask": _not_ahead}
        )
    if mask is not None:
        # Only a bias with contiguous rows is loaded in tiles. A copy of a broadcast one could be huge.
        if mask.is_floating_point() and _is_permuted(mask):
            mask = mask.contiguous()
        keywords["bias"] = mask[(None,) * (4 - mask.ndim)]
    if dropout:
        keywords |= {"dropout": dropout, "seed": draw_seed(q.device)[:1], "fast_dropout": True}
    return library().attention(q, k, v, **keywords)


def _written_out(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, causal: bool, scale: float
) -> Tensor:
    scores = q @ k.mT * scale
    if causal:
        query, key = (torch.arange(x.shape[-2], device=q.device) for x in (q, k))
        scores = torch.where(key <= query[:, None], scores, -torch.inf)
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else torch.where(mask, scores, -torch.inf)
    weights = scores.softmax(-1) if mask is None else torch.ops.aten._safe_softmax(scores, -1)
    return (torch.native_dropout(weights, dropout, True)[0] if dropout else weights).to(v.dtype) @ v


def attention(
    exact: bool,
    eager_random: bool,
    composite: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    arguments = q, k, v, attn_mask, dropout_p, is_causal
    own = partial(composite, *arguments, scale=scale, enable_gqa=enable_gqa)
    learns_mask = attn_mask is not None and attn_mask.requires_grad
    is_trained = torch.is_grad_enabled() and (learns_mask or any(x.requires_grad for x in (q, k, v)))
    if not is_trained or not all(x.numel() and x.shape[-1] <= MAX_COLUMNS for x in (q, k, v)):
        return own()
    if dropout_p and (eager_random or dropout_p == 1):
        return own()
    with disable_proxy_modes_tracing():  # This also checks the arguments.
        wanted = own()
    factor: float = int(q.shape[-1]) ** -0.5 if scale is None else scale
    is_plain = (
        q.ndim == k.ndim == 4
        and k.shape == v.shape
        and q.shape[0] == k.shape[0]
        and q.shape[1] % k.shape[1] == 0
    )
    if is_plain and q.itemsize == 2:
        return laid_out(_by_kernel(*arguments, factor), wanted)
    if exact:
        return own()
    if enable_gqa:
        k, v = (
            x.unsqueeze(-3).expand(*x.shape[:-2], q.shape[-3] // x.shape[-3], -1, -1).flatten(-4, -3)
            for x in (k, v)
        )
    return laid_out(_written_out(q, k, v, *arguments[3:], factor), wanted)


def _before_repeating(heads: Any) -> Node | None:
    """The `x` of `x.expand(batch, heads, n, keys, dim).reshape(batch, heads * n, keys, dim)`."""
    if not (isinstance(heads, Node) and heads.target == "reshape" and len(heads.users) == 1):
        return None
    if (spread := heads.all_input_nodes[0]).target != "expand":
        return None
    source = spread.all_input_nodes[0]
    before, wide, after = (x.meta["example_value"].shape for x in (source, spread, heads))
    if (len(before), len(wide), len(after)) != (5, 5, 4):
        return None
    pairs = zip((*before, *after), (*wide[:2], 1, *wide[3:], wide[0], wide[1] * wide[2], *wide[3:]))
    return source if all(statically_known_true(a == b) for a, b in pairs) else None


def share_repeated_heads(module: GraphModule) -> None:
    """In TorchDynamo's graph, give attention its keys and values from before their heads were repeated.

    Hugging Face's models repeat them whenever there is a mask. Training would save the copies.
    """
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention):
        repeats: Any = node.args[1:3]
        sources = [x for x in map(_before_repeating, repeats) if x]
        if len(sources) != 2 or repeats[0] is repeats[1] or node.args[0] in repeats:
            continue
        q, k, v = (x.meta["example_value"].shape for x in (node.all_input_nodes[0], *repeats))
        groups = (x.meta["example_value"].shape[1] for x in sources)
        if len(q) != 4 or not statically_known_true((q[1] == k[1]) & (k[1] == v[1]) & operator.eq(*groups)):
            continue
        for repeated, source in zip(repeats, sources):
            with graph.inserting_before(repeated):  # A copy, since the source may be changed in place later.
                node.replace_input_with(
                    repeated, graph.call_method("clone", (graph.call_method("squeeze", (source, 2)),))
                )
        node.update_kwarg("enable_gqa", True)
    module.recompile()
