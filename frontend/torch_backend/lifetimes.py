"""Lets a backward graph free its saved tensors as it runs, and use their memory again.

A program holds all its arguments until it returns. As one region, a backward graph would therefore need the
memory of every saved tensor, every gradient and its largest temporaries at once.
"""

from collections.abc import Hashable, Set

import torch
from torch._guards import TracingContext
from torch.fx import Graph, Node

from ...hardware.architectures import VECTOR_BYTES
from .editing import insert_before, is_elementwise, reached
from .mutations import is_mutation, storages
from .symbols import example, hint, symbols_of, tensors_of

aten = torch.ops.aten
_CONTRACTIONS = (aten.mm.default, aten.addmm.default, aten.convolution_backward.default)
_NEAR = 2  # So few contractions are not worth a region, if one ends after them in any case.
_FAR = 8  # A result that is wanted so many contractions later is stored in any case.
_PARTS = 8  # Each region frees at least one part in so many of what was saved,
LEAST_BYTES = 2**25  # and at least this much, since each region costs a call.
REUSED = "warploom_reused"
"""Set in the `meta` of a saved tensor that the backward graph writes over."""


def _is_aligned(node: Node) -> bool:
    """Whether TMA can load it as it is. If not, the region that makes it should also read it, and pad it."""
    x = example(node)
    return all(hint(stride) * x.itemsize % VECTOR_BYTES == 0 for stride in x.stride() if hint(stride) > 1)


def cuts(backward: Graph, borders: Set[Node]) -> set[Node]:
    """More nodes that should begin a region. Each is a contraction, whose operands are stored anyway."""
    sizes, last_use = dict[Hashable, int](), dict[Hashable, Node]()
    for node in backward.nodes:
        last_use |= dict.fromkeys(storages(node, *node.all_input_nodes), node)
        strided = (x.untyped_storage() for x in tensors_of(node) if x.layout == torch.strided)
        sizes |= {storage._cdata: hint(storage.nbytes()) for storage in strided}
    inputs, end = backward.find_nodes(op="placeholder"), backward.output_node()
    saved = storages(*(x for x in inputs if not x.name.startswith("primals")))
    lasting = storages(*inputs, *end.all_input_nodes)
    contractions = [node for node in backward.nodes if node.target in _CONTRACTIONS]
    for early, late in zip(contractions, contractions[_FAR:]):  # Such as the gradient of a tied weight.
        lasting |= {x for x in storages(early) if last_use[x] > late}
    steps = [node for node in backward.nodes if node in borders or node.target in _CONTRACTIONS]
    near_a_border = {x for k, x in enumerate(steps) if not borders.isdisjoint(steps[k : k + _NEAR + 1])}
    left = sum(sizes[x] for x in saved)
    enough = max(left // _PARTS, LEAST_BYTES)
    found, live, freed, contracted = set[Node](), set[Hashable](), 0, set[Hashable]()
    written = False  # Within one program, a new value that has readers is stored apart, and then copied.
    for node in backward.nodes:
        if is_mutation(node):  # The new value takes the place of the old.
            written, saved = True, saved | storages(*node.all_input_nodes)
            left += sum(sizes[x] for x in storages(node))
        elif node in borders:
            left, freed = left - freed, 0
        operands = storages(*node.all_input_nodes)
        if node.target in _CONTRACTIONS:
            # A cut must not store much else, nor part a contraction from the work that follows it.
            is_narrow = sum(sizes[x] for x in live) < 3 * max(sizes[x] for x in operands)
            pays = min(freed, left - freed) >= enough and is_narrow and contracted.isdisjoint(live)
            made = (x for x in node.all_input_nodes if not storages(x).isdisjoint(live))
            if written or (pays and node not in near_a_border and all(map(_is_aligned, made))):
                found.add(node)
                left, freed, written = left - freed, 0, False
            contracted |= storages(node)
        ended = {x for x in operands | storages(node) if last_use[x] is node}
        freed += sum(sizes[x] for x in ended & saved)
        live = (live | storages(node)) - ended - lasting
    return found


def unless_retained(saved: torch.Tensor) -> torch.Tensor:
    """A saved tensor to write over, or a copy of it if this backward pass may be run again."""
    is_retained = torch._C._autograd._get_current_graph_task_keep_graph()  # pyright: ignore
    return saved.clone() if is_retained else saved


def reuse_saved(backward: Graph) -> None:
    """Write a contraction's large operand over the saved tensor that it is made from, as a loss's logits.

    PyTorch says which saved tensors nothing else can see. An operand that follows from another contraction
    is better made in that one's epilogue, and one with unaligned rows is better made in a padded copy.
    """
    inputs, end = backward.find_nodes(op="placeholder"), backward.output_node()
    if (metadata := getattr(TracingContext.try_get(), "fw_metadata", None)) is None:
        return
    # Unless the list is emptied, PyTorch refuses `retain_graph`, which `unless_retained` makes safe.
    donated, metadata.bw_donated_idxs = metadata.bw_donated_idxs or (), []
    for index in donated:
        old = example(saved := inputs[index])
        if symbols_of([saved]) or hint(old.numel()) * old.itemsize < LEAST_BYTES or not old.is_contiguous():
            continue
        made = reached([saved], lambda node: filter(is_elementwise, node.users))
        readers = {user for node in made for user in node.users} - made
        memory = storages(*(x for x in made if not readers.isdisjoint(x.users)))
        others = {x.target for x in readers}.difference(_CONTRACTIONS)
        if len(memory) != 1 or not others <= {aten.sum.dim_IntList}:
            continue
        new = next(x for x in backward.nodes if storages(x) == memory)
        like = example(new)
        is_alike = not symbols_of([new]) and (like.dtype, like.numel()) == (old.dtype, old.numel())
        is_first = not any(x.target in _CONTRACTIONS for x in reached([new], lambda x: x.all_input_nodes))
        if new is saved or not (is_alike and is_first and _is_aligned(new) and like.is_contiguous()):
            continue
        users, after = list(new.users), new.next
        shaped = insert_before(after, aten.view.default, new, list(old.shape))
        again = insert_before(after, aten.view.default, shaped, list(like.shape))
        for user in users:
            user.replace_input_with(new, again)
        insert_before(end, aten.copy_.default, saved, shaped)
        saved.meta[REUSED] = True
