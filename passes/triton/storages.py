"""The arrays that a kernel's pointers point into, and which of them each pointer may point into."""

from collections import defaultdict

from xdsl.ir import Attribute, Operation, SSAValue

from ...dialects import host, tile
from ...dialects.builder import Builder
from ...dialects.triton.types import is_pointer
from ...hardware.architectures import VECTOR_BYTES
from ..analysis.flow import CONTROL, flows, ops_of


class Storage:
    """An argument of the host plan: a dense array with one axis. A kernel may read it as any dtype."""

    def __init__(self, plan: Builder, array: SSAValue, number: int, aligned: bool | None) -> None:
        """If `aligned` is None, only a test at run time can show that the array is whole vectors."""
        self.plan, self.array, self.number, self.aligned = plan, array, number, aligned
        self._views: dict[Attribute, SSAValue] = {}

    def view(self, element: Attribute) -> SSAValue:
        if element not in self._views:
            plan, view, name = self.plan, self.array, self.array.name_hint
            if element != (own := tile.element_of(view.type)):
                view = plan.value(host.ReinterpretOp(self.view(own), element), name)
            size = VECTOR_BYTES if self.aligned else tile.dtype_of(element).bytes
            view = plan.value(tile.AssumeOp(view, 0, size), name)
            if self.aligned is None:
                view = plan.value(tile.AssumeOp(view, 0, VECTOR_BYTES, likely=True), name)
            self._views[element] = view
        return self._views[element]


def reachable_storages(
    function: Operation, arguments: dict[SSAValue, Storage]
) -> dict[SSAValue, set[Storage]]:
    """For each pointer or tensor of pointers, the storages that it may point into."""
    edges: list[tuple[SSAValue, SSAValue]] = []
    for op in ops_of(function):
        pairs = (
            [(x.sources, x.targets) for x in flows(op)]
            if isinstance(op, CONTROL)
            else [(op.operands, op.results)]
        )
        for sources, targets in pairs:
            edges += [(x, y) for y in targets if is_pointer(y.type) for x in sources if is_pointer(x.type)]
    found = defaultdict[SSAValue, set[Storage]](set, {x: {storage} for x, storage in arguments.items()})
    while any(not found[source] <= found[target] for source, target in edges):
        for source, target in edges:
            found[target] |= found[source]
    return found
