"""A kernel's arithmetic and memory accesses as plain numbers, which is all that the cost model reads.

Axes are numbered from the one that is most contiguous in memory. Equal kernels, such as those of a model's
layers, have equal workloads, so the search for a tiling runs once for all of them.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Set
from math import gcd, prod
from typing import Literal, NamedTuple

from ....hardware.architectures import VECTOR_BYTES
from ..algebra.integers import estimate, flatten, linear
from ..algebra.matmuls import online_weight
from ..algebra.memo import remembered
from ..algebra.nodes import (
    ONE,
    Axis,
    Fold,
    Node,
    Read,
    Reduce,
    Repeat,
    Scan,
    Symbol,
    Tensor,
    Times,
    dense_strides,
    index,
    known,
)
from ..algebra.rewrite import find, replace
from ..algebra.windows import innermost_first, window
from ..fusion.rules import cached_row, missing, outermost_reductions, slots_of, whole_axes
from ..plan import Kernel

LIKELY_TRIPS = 16  # Of a loop whose length depends on data.

Role = Literal["parallel", "either", "serial"]
"""Whether an axis lies along the grid or in a block's loop. Along an `either` axis some reduction stays the
same: a block can loop over the axis, or else each block computes that reduction for itself."""


class Sample:
    """The values that `?` extents are taken to have, where only speed depends on them."""

    def __init__(self, values: Mapping[Symbol, int] | None = None) -> None:
        self._values: dict[Node, Node] = {symbol: index(value) for symbol, value in (values or {}).items()}
        self._sizes: dict[Node, int] = {}
        self._workloads: dict[Kernel, tuple[list[Axis], Workload]] = {}

    def __call__(self, size: Node) -> int:
        if size not in self._sizes:
            self._sizes[size] = abs(estimate(replace([size], self._values)[0] if self._values else size))
        return self._sizes[size]

    def points(self, axes: Iterable[Axis]) -> int:
        return prod([self(axis.operands[0]) for axis in axes])

    def bytes(self, tensor: Tensor) -> int:
        return self(tensor.size) * tensor.dtype.bytes

    def workload(self, kernel: Kernel) -> "tuple[list[Axis], Workload]":
        """A kernel's axes by contiguity, and its workload over them."""
        if (found := self._workloads.get(kernel)) is None:
            axes = axes_by_contiguity(kernel, self)
            found = self._workloads[kernel] = axes, _workload(kernel, axes, self)
        return found


class AxisInfo(NamedTuple):
    extent: int
    """For an axis that is split, the length of a piece."""
    role: Role
    name: str
    fixed: bool
    """Whether the extent is known when compiling."""
    tiled: bool
    """Whether a tile may span it. Loops that must run in order take one element at a time."""
    whole: bool
    """Whether one tile must cover it."""


class Arithmetic(NamedTuple):
    """All the values that vary along one set of axes."""

    axes: tuple[int, ...]
    passes: int
    """How many loops compute them, unless one tile covers their serial axes."""
    slots: float
    """The issue slots that one element of each takes."""
    multiply_adds: int
    """How many of them a matmul would do."""


class Access(NamedTuple):
    axes: tuple[int, ...]
    """By increasing stride, with the irregular ones last."""
    strides: tuple[int, ...]
    """In elements, for the axes that move an index in even steps."""
    size: int
    """The bytes of an element."""
    vector: int
    """The bytes that one instruction can move."""
    gathers: bool
    """Whether it takes an index for each element, even if no tile spans an irregular axis."""
    indirect: bool
    """Whether it must wait for another load, which gives its indices."""
    passes: int
    written: bool
    footprint: int
    """The distinct bytes that the whole kernel touches through it and through no earlier access."""
    repeated: int
    """Those that an earlier access touches too."""
    row: int = 0
    """The bytes of a row, if it gathers within rows that L1 can hold."""


class Exchange(NamedTuple):
    free: tuple[int, ...]
    bound: tuple[int, ...]
    every_step: bool
    """Whether threads meet in every step of its loop, as for a scan, or only after the loop."""
    is_scan: bool = False


class Workload(NamedTuple):
    loops: tuple[AxisInfo, ...]
    arithmetic: tuple[Arithmetic, ...]
    accesses: tuple[Access, ...]
    reductions: tuple[Exchange, ...]

    @property
    def footprint(self) -> int:
        return sum(access.footprint for access in self.accesses)


def traffic(kernel: Kernel, sample: Sample) -> int:
    """The bytes that must cross the memory bus, if everything read or written twice stays in a cache."""
    return sum(_footprints(kernel, sample))


def _footprints(kernel: Kernel, sample: Sample) -> list[int]:
    accesses, left, found = kernel.accesses, dict[Hashable, int](), []
    for number, access in enumerate(accesses):
        key = access.tensor, number >= len(accesses) - len(kernel.stores)
        room = left.get(key, sample.bytes(access.tensor))
        found.append(min(room, sample.points(access.axes) * access.dtype.bytes))
        left[key] = room - found[-1]
    return found


def _computed(roots: Iterable[Node], given: Set[Node]) -> set[Node]:
    """What a loop computes for some values. The indices of a window are no work: its view has the strides."""
    found, waiting = set[Node](), list(roots)
    while waiting:
        if (node := waiting.pop()) not in found and node not in given:
            found.add(node)
            windowed = isinstance(node, Read) and window(node, node.axes) is not None
            waiting += (
                () if isinstance(node, Axis) else (x for x in node.operands if x.tensors or not windowed)
            )
    return found


def _passes(kernel: Kernel, reductions: list[Reduce]) -> Counter[Node]:
    """For each node, how many loops compute it. Reductions share a loop unless one needs another."""
    bound = {axis for node in reductions for axis in node.bound}
    levels: dict[Node, int] = {}
    loops = defaultdict[Hashable, list[Node]](list, {None: list(kernel.values)})
    for node in outermost_reductions(kernel):
        if node.axes.isdisjoint(bound) or kernel.splits:  # Pieces of rows may have sums along both axes.
            online = online_weight(node)
            needs = [x for x in find(Reduce, [node.body]) if x in levels]
            levels[node] = max((levels[x] + (not online or x is not online[1]) for x in needs), default=0)
            loops[None if node in kernel.column_sums else (node.bound, levels[node])].append(node.body)
    counts = Counter(x for roots in loops.values() for x in _computed(roots, levels.keys()))
    counts.update(levels.keys())
    return counts


@remembered
def _pitches(access: Read) -> list[tuple[Node, Node]]:
    """Each index with its stride in a row-major tensor, or the flat position if only that is linear."""
    shape = access.tensor.shape
    if not all(map(linear, access.indices)) and linear(position := flatten(access.indices, shape)):
        return [(position, ONE)]
    return list(zip(access.indices, dense_strides(shape)))


def _strides(access: Read, sample: Sample) -> tuple[dict[Axis, int], int]:
    """The stride of each regular axis in a row-major tensor, and a power of two that divides every offset."""
    strides, irregular, multiple = dict[Axis, int](), set[Axis](), 0
    for at, stride in _pitches(access):
        pitch = sample(stride)
        if (form := linear(at)) is None:
            if not (at.tensors and cached_row(access)):  # Such a gather follows its rows through memory.
                irregular |= at.axes
            multiple = gcd(multiple, pitch)
            continue
        for axis, step in form[0].items():
            strides[axis] = strides.get(axis, 0) + sample(step) * pitch
        multiple = gcd(multiple, (1 if (start := known(form[1])) is None else start) * pitch)
    return {axis: stride for axis, stride in strides.items() if axis not in irregular}, multiple


def suits_tma(access: Read, batch: Set[Axis], sample: Sample) -> bool:
    """Whether a matmul's operand is a window of aligned rows, which do not run along the batch."""
    numbers = {axis: number for number, axis in enumerate(innermost_first(access))}
    found = _access(access, numbers, sample, 1, False, 0)
    regular = len(found.strides) == len(found.axes) and not found.gathers
    return regular and found.vector == VECTOR_BYTES and list(numbers)[found.axes[0]] not in batch


def _access(
    access: Read, numbers: Mapping[Axis, int], sample: Sample, passes: int, written: bool, footprint: int
) -> Access:
    strides, multiple = _strides(access, sample)
    regular, size = sorted(strides, key=lambda axis: (strides[axis], numbers[axis])), access.dtype.bytes
    run = 1
    if regular and strides[regular[0]] == 1:
        length = 0 if access.tensor.zero_padded else sample(regular[0].extent)
        run = gcd(VECTOR_BYTES, multiple, length, *(strides[axis] for axis in regular[1:]))
    return Access(
        (*(numbers[axis] for axis in regular), *sorted(numbers[x] for x in access.axes - set(regular))),
        tuple(strides[axis] for axis in regular),
        size,
        min(run * size, VECTOR_BYTES),
        window(access, set(regular)) is None,
        any(at.tensors for at in access.indices),
        passes,
        written,
        footprint,
        min(sample.points(access.axes) * size, sample.bytes(access.tensor)) - footprint,
        cached_row(access),
    )


def axes_by_contiguity(kernel: Kernel, sample: Sample) -> list[Axis]:
    """Every axis of a kernel: the contiguous ones of its largest accesses, and then outwards from those."""
    accesses = sorted(kernel.accesses, key=lambda access: -sample.points(access.axes))
    orders = [innermost_first(access) for access in accesses]
    most = sample.points(accesses[0].axes)
    contiguous = [x[0] for x, access in zip(orders, accesses) if x and sample.points(access.axes) == most]
    loops = [axis for kind in (Reduce, Fold) for node in find(kind, kernel.values) for axis in node.bound]
    everything = [*[*dict.fromkeys(contiguous)][:2], *(x for order in orders for x in order), *loops]
    return list(dict.fromkeys([*everything, *reversed(kernel.axes)]))


def _loops(kernel: Kernel, axes: list[Axis], reductions: list[Reduce], sample: Sample) -> list[AxisInfo]:
    folds, scans = find(Fold, kernel.values), find(Scan, kernel.values)
    ordered = {*(x for node in folds for x in node.bound), *(x.axis for x in scans if not x.detail)}
    serial = {*ordered, *(scan.axis for scan in scans), *(x for node in reductions for x in node.bound)}
    either = {axis for node in outermost_reductions(kernel) for axis in missing(kernel, node)}
    whole = whole_axes(kernel)
    lengths = {node.bound[0]: LIKELY_TRIPS for node in folds if isinstance(node, Repeat)}
    lengths |= {split.axis: split.length for split in kernel.splits}
    return [
        AxisInfo(
            max(lengths.get(axis) or sample(axis.extent), 1),
            "serial" if axis in serial else "either" if axis in either else "parallel",
            axis.name,
            axis in lengths or known(axis.extent) is not None,
            axis not in ordered and all(axis is not split.piece for split in kernel.splits),
            axis in whole,
        )
        for axis in axes
    ]


def _workload(kernel: Kernel, axes: list[Axis], sample: Sample) -> Workload:
    """`axes` are all the kernel's, in the order in which the workload numbers them."""
    numbers, reductions = {axis: number for number, axis in enumerate(axes)}, find(Reduce, kernel.values)
    passes = _passes(kernel, reductions)

    def numbered(some: Iterable[Axis]) -> tuple[int, ...]:
        return tuple(sorted(numbers[axis] for axis in some))

    slots, multiply_adds = defaultdict[tuple[tuple[int, ...], int], float](float), Counter[Hashable]()
    for node, count in passes.items():
        if isinstance(node, Reduce):
            key = numbered([*node.axes, *node.bound]), count
            multiply_adds[key] += isinstance(node.body, Times)
            slots[key] += not isinstance(node.body, Times)
        elif node.axes:
            slots[numbered(node.axes), count] += slots_of(node)
    first_store = len(kernel.accesses) - len(kernel.stores)
    accesses = [
        _access(access, numbers, sample, 1 if k >= first_store else passes[access], k >= first_store, bytes)
        for k, (access, bytes) in enumerate(zip(kernel.accesses, _footprints(kernel, sample)))
    ]
    meetings = [Exchange(numbered(x.axes), numbered(x.bound), bool(online_weight(x))) for x in reductions]
    for scan in find(Scan, kernel.values):
        meetings.append(Exchange(numbered(scan.axes - {scan.axis}), numbered([scan.axis]), True, True))
    return Workload(
        tuple(_loops(kernel, axes, reductions, sample)),
        tuple(Arithmetic(*key, slots[key], multiply_adds[key]) for key in sorted(slots)),
        tuple(accesses),
        tuple(meetings),
    )
