"""The option `compare`: each call of a region is checked against eager PyTorch."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from ...errors import CheckError
from .calls import in_pytorch
from .mutations import is_mutation
from .regions import FxRegion
from .symbols import is_tensor, is_view, tensors_of
from .translate import location_of, name_of

RegionCall = Callable[..., Sequence[torch.Tensor]]
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 1e-3, torch.float64: 1e-9}


def _maker(node: Node) -> Node:
    """The op that computes a node's value."""
    if is_mutation(node):
        return _maker(node.all_input_nodes[-1])
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def _difference(found: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> str | None:
    """A float may be off by a share of its own size and of the tensor's typical size."""
    wrong = found != wanted
    if wanted.is_floating_point() and wanted.numel():
        typical = wanted.double().nan_to_num(0, 0, 0).abs().median().item()
        wrong = ~torch.isclose(
            found.double(), wanted.double(), tolerance, tolerance * typical, equal_nan=True
        )
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{wrong.sum()} of {wrong.numel()} elements differ, "
        f"and the one at {list(at)} is {found[at].item():.7g} for {wanted[at].item():.7g}"
    )


def compared(part: FxRegion, build: Callable[[FxRegion], RegionCall], tolerance: bool | float) -> RegionCall:
    """If a result differs, the region is compiled again to give every op's, to find the first that does."""
    function, written = build(part), part.written
    if tolerance is True:
        dtypes = (x.dtype for node in (*part.inputs, *part.nodes) for x in tensors_of(node))
        tolerance = max(_TOLERANCES.get(dtype, 0) for dtype in dtypes)

    def copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [x.clone() if node in written else x for node, x in zip(part.inputs, tensors)]

    def first_difference(nodes: Sequence[Node], found: Sequence[Any], *call: Any) -> str | None:
        values, tensors = call
        wanted = in_pytorch(replace(part, outputs=list(nodes)), values, copies(tensors))
        for node, ours, theirs in zip(map(_maker, nodes), found, wanted):
            if "empty" not in str(node.target) and (text := _difference(ours, theirs, tolerance)):
                place = f"{location_of(node).filename.data}:{location_of(node).line.data}"
                return f"{place}: the result of {name_of(node)} is not eager PyTorch's: {text}"
        return None

    def warploom_compared(values: Sequence[int], *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        before, results = copies(tensors), function(values, *tensors)
        found = [*results, *(tensors[part.inputs.index(node)] for node in written)]
        if (final := first_difference([*part.outputs, *written.values()], found, values, before)) is None:
            return results
        every = [x for x in part.nodes if is_tensor(x) and not is_view(x) and not is_mutation(x)]
        found = build(replace(part, outputs=every))(values, *copies(before))
        raise CheckError(
            first_difference(every, found, values, before)
            or f"{final}; it differs only when it is fused with the ops before it"
        )

    return warploom_compared
