"""Kernels' names, made from those of the ops that they compute: `layers_mlp_linear_silu_mul`, say.

A front end may give an op the attribute `warploom.name`: the path of its module and then what the user called
it, as in "layers.3.mlp.linear". Other ops are named after themselves, and a `linalg.generic` after its body.
Numbers in a path are dropped, so that a model's layers have equal kernels, which are lowered once.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from xdsl.dialects.builtin import StringAttr

from ...dialects.location import NAME
from .algebra.matmuls import as_matmul, unconverted
from .algebra.nodes import Apply, Node, Read, Reduce, Tensor
from .algebra.rewrite import find, has_loop, walk
from .plan import Kernel

MAX_MODULES, MAX_OPS = 2, 4
MAX_WORD, MAX_LENGTH = 28, 64  # In characters.
_UNTELLING = ("linalg.generic", "linalg.map", "linalg.reduce", "linalg.elementwise")
_LOOPS = {"Scan": "scan", "Fold": "fold"}
_REDUCTIONS = {"add": "sum", "mul": "prod", "and": "all", "or": "any"}


class Source(NamedTuple):
    name: str
    weight: int
    """2 for an op with a loop, 1 for other arithmetic, and 0 for one that only moves or converts."""


@dataclass(eq=False, repr=False)
class Recorded(Tensor):
    """A tensor that was read from a `loops.fused`. Its formula is gone, so it keeps what that told."""

    source: Source | None = None


def name_of(tensor: Tensor) -> str:
    op, body = tensor.op, tensor.body
    if isinstance(name := op.attributes.get(NAME), StringAttr):
        return name.data
    if body is None or not (op.name in _UNTELLING or op.name.startswith(("scf.", "func.", "loops."))):
        return op.name.rpartition(".")[2]
    if loop := next((word for kind, word in _LOOPS.items() if kind in body.kinds), None):
        return loop
    if reductions := find(Reduce, [body]):
        siblings = [x.body for x in body.tensors if x.op is op and x.body]  # An argmax may read its maximum.
        first, last = find(Reduce, [*siblings, body])[0], reductions[-1]
        if first.dtype.is_float and first.combiner in ("max", "min") and not last.dtype.is_float:
            return f"arg{first.combiner}"
        return "matmul" if as_matmul(last) else _REDUCTIONS.get(last.combiner, last.combiner)
    if _gathers(body):
        return "gather"
    functions = [x.function for x in walk([body]) if isinstance(x, Apply) and x.function != "convert"]
    return functions[-1] if functions else "copy"


def _gathers(body: Node) -> bool:
    return any(at.tensors for access in find(Read, [body]) for at in access.indices)


def _weight(body: Node | None) -> int:
    if body is None or (isinstance(unconverted(body), Read) and not _gathers(body)):
        return 0
    return 1 + has_loop(body)


def source_of(tensor: Tensor) -> Source:
    recorded = isinstance(tensor, Recorded) and tensor.source
    return recorded or Source(name_of(tensor), _weight(tensor.body))


def sources_of(kernel: Kernel) -> list[Source]:
    """In the order of the program."""
    tensors = sorted(kernel.fused, key=lambda tensor: tensor.number)
    return list(map(source_of, tensors))


def _word(text: str, dropped: str = "") -> str:
    return re.sub("[^a-z0-9]+", "_", re.sub(dropped, "", text.lower())).strip("_")[:MAX_WORD].rstrip("_")


def label_of(kernels: Iterable[Kernel]) -> str:
    """The modules that hold all the ops, and then the ops that weigh most."""
    sources = [source for kernel in kernels for source in sources_of(kernel)]
    sources = [source for source in sources if source.weight] or sources
    paths = [source.name.split(".") for source in sources]
    holders = [[word for x in path[:-1] if (word := _word(x, "[0-9]"))] for path in paths]
    modules = [words[0] for words in takewhile(lambda words: len(set(words)) == 1, zip(*holders))]
    weights: dict[str, int] = {}
    for source, path in zip(sources, paths):
        if word := _word(path[-1]):
            weights[word] = max(weights.get(word, 0), source.weight)
    heaviest = sorted(weights, key=lambda word: -weights[word])[:MAX_OPS]
    words = [word for word in weights if word in heaviest] or ["copy"]
    return "_".join([*modules[-MAX_MODULES:], *words])[:MAX_LENGTH].rstrip("_")
