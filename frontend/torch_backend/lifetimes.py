"""Where to divide a backward graph, so that saved tensors are freed as it runs.

A program holds all its arguments until it returns. As one region, a backward graph would therefore need the
memory of every saved tensor, every gradient and its largest temporaries at once.
"""

from collections.abc import Hashable

import torch
from torch.fx import Graph, Node

from .mutations import storages
from .symbols import hint, tensors_of

aten = torch.ops.aten
_CONTRACTIONS = (aten.mm.default, aten.addmm.default, aten.convolution_backward.default)
_PARTS = 8  # Each region frees at least one part in so many of what was saved,
LEAST_BYTES = 2**25  # and at least this much, since each region costs a call.


def cuts(backward: Graph) -> set[Node]:
    """The nodes that should begin a region. Each is a contraction, whose operands are stored in any case."""
    sizes, last_use = dict[Hashable, int](), dict[Hashable, Node]()
    for node in backward.nodes:
        last_use |= dict.fromkeys(storages(node, *node.all_input_nodes), node)
        strided = (x.untyped_storage() for x in tensors_of(node) if x.layout == torch.strided)
        sizes |= {storage._cdata: hint(storage.nbytes()) for storage in strided}
    inputs, end = backward.find_nodes(op="placeholder"), backward.output_node()
    saved = storages(*(x for x in inputs if not x.name.startswith("primals")))
    lasting = storages(*inputs, *end.all_input_nodes)
    left = sum(sizes[x] for x in saved)
    enough = max(left // _PARTS, LEAST_BYTES)
    found, live, freed, contracted = set[Node](), set[Hashable](), 0, set[Hashable]()
    for node in backward.nodes:
        operands = storages(*node.all_input_nodes)
        if node.target in _CONTRACTIONS:
            # A cut must not store much else, nor part a contraction from the work that follows it.
            is_narrow = sum(sizes[x] for x in live) < 3 * max(sizes[x] for x in operands)
            if min(freed, left - freed) >= enough and is_narrow and contracted.isdisjoint(live):
                found.add(node)
                left, freed = left - freed, 0
            contracted |= storages(node)
        ended = {x for x in operands | storages(node) if last_use[x] is node}
        freed += sum(sizes[x] for x in ended & saved)
        live = (live | storages(node)) - ended - lasting
    return found
