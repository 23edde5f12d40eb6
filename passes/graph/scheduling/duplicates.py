"""Schedules a kernel once for all its duplicates, such as the same kernel in each layer of a model.

Two kernels are duplicates if their formulas are the same, but for tensors of the same shapes and dtypes. The
later one takes the schedule of the earlier one, with its own tensors put in.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace as with_fields

from ..algebra.matmuls import narrowest
from ..algebra.nodes import Axis, Node, Read, Sum, Symbol, Tensor, known, polynomial
from ..algebra.rewrite import find, walk
from ..fusion.rules import is_weight
from ..plan import Kernel, Launch, Part, Store, Variants, launches_in
from .staging import Temporaries
from .steps import Schedule


def _pattern(kernel: Kernel) -> tuple[Hashable, list[Tensor]]:
    """A key that is equal for duplicates, and the kernel's tensors, in an order in which they correspond."""
    numbers, tensors, rows = dict[Node, int](), dict[Tensor, int](), list[Hashable]()
    for node in walk(kernel.roots, lambda node: node.tensors):
        if isinstance(node, Axis):  # Its extent is read from memory, and tilings name the axis.
            return kernel, []
        detail = tensors.setdefault(node.tensor, len(tensors)) if isinstance(node, Read) else node.detail
        if isinstance(node, Read):  # This is all that scheduling can see of what computed a tensor.
            rows += narrowest(node), is_weight(node)
        numbers[node] = len(numbers)
        rows.append((type(node), node.dtype.name, detail, *[numbers.get(x, x) for x in node.operands]))
    used = set[Node](find(Symbol, kernel.roots))
    for tensor in tensors:
        strides = tensor.strides and tuple(x if x in used else known(x) for x in tensor.strides)
        rows.append((tensor.shape, tensor.element, strides, tensor.zero_padded, tensor.body is None))
    stores = [
        (numbers[place], numbers.get(value, value), combiner) for place, value, combiner in kernel.stores
    ]
    return (kernel.axes, kernel.splits, *stores, *rows), list(tensors)


class _Renaming:
    """Turns the steps that compute one kernel into those that compute its duplicate."""

    def __init__(self, duplicate: Kernel, tensors: dict[Tensor, Tensor], temporaries: Temporaries) -> None:
        self.duplicate, self.tensors, self.temporaries = duplicate, tensors, temporaries
        self.nodes: dict[Node, Node] = {}
        for old, new in tensors.items():
            self.nodes.update((a, b) for a, b in zip(old.strides or (), new.strides or ()) if a is not b)

    def tensor(self, old: Tensor) -> Tensor:
        if old not in self.tensors:
            assert old.body is not None
            self.tensors[old] = self.temporaries.like(old, self.node(old.body), self.duplicate.op)
        return self.tensors[old]

    def node(self, root: Node) -> Node:
        new = self.nodes
        for node in walk([root], lambda node: (node.tensors or "Symbol" in node.kinds) and node not in new):
            operands = [new.get(x, x) for x in node.operands]
            if isinstance(node, Sum):  # The order of its terms depends on the tensors.
                new[node] = polynomial(node.terms_over(operands))
            else:
                detail = self.tensor(node.tensor) if isinstance(node, Read) else node.detail
                new[node] = type(node)(node.dtype, detail, *operands)
        return new.get(root, root)

    def kernel(self, old: Kernel) -> Kernel:
        stores = (Store(self.node(x.place), self.node(x.value), x.combiner) for x in old.stores)  # pyright: ignore
        return with_fields(old, stores=tuple(stores), op=self.duplicate.op, fused=self.duplicate.fused)

    def step(self, old: Launch | Variants) -> Launch | Variants:
        if isinstance(old, Variants):
            return Variants(tuple((self.node(test), tuple(map(self.step, own))) for test, own in old.cases))
        return Launch(tuple(Part(self.kernel(kernel), tiling) for kernel, tiling in old.parts))


class Duplicates:
    """The schedules that have been found, one for each set of duplicates."""

    def __init__(self, temporaries: Temporaries) -> None:
        self._temporaries = temporaries
        self._found: dict[Hashable, tuple[list[Tensor], Schedule]] = {}

    def schedule(self, kernel: Kernel, search: Callable[[], Schedule]) -> Schedule:
        """`search` is called only if no duplicate of the kernel has a schedule yet."""
        key, tensors = _pattern(kernel)
        if found := self._found.get(key):
            theirs, schedule = found
            if theirs == tensors:
                return schedule
            renaming = _Renaming(kernel, dict(zip(theirs, tensors)), self._temporaries)
            return schedule._replace(
                steps=tuple(x._replace(step=renaming.step(x.step)) for x in schedule.steps)
            )
        schedule = search()
        # A temporary that the kernel already reads may hold another formula in a duplicate.
        stored = (launch.outputs - kernel.outputs for launch in launches_in(x.step for x in schedule.steps))
        if all(map(kernel.inputs.isdisjoint, stored)):
            self._found[key] = tensors, schedule
        return schedule
