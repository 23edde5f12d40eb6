"""From a launch's Python arguments to those of its Triton IR, and from those to a program's.

A pointer has no extent, but its tensor's storage has. So a program takes each storage as one array, and each
pointer as an index into it. A kernel may reach the whole storage, as it can under Triton.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...errors import ArgumentError
from ...hardware.architectures import MAX_EXTENT, VECTOR_BYTES


class Slot(NamedTuple):
    """One argument of Triton IR."""

    name: str
    type: str
    """Triton's name for its type, such as "*fp16" or "i32"."""
    value: Any
    pads_with_nan: bool = False


def slots(name: str, type: Any, value: Any) -> Iterator[Slot]:
    """The arguments that a Python value becomes. A constant has none, and a tuple or a descriptor several."""
    if isinstance(type, tuple):
        for number, pair in enumerate(zip(type, value)):
            yield from slots(f"{name}[{number}]", *pair)
    elif type.startswith("tensordesc"):
        yield Slot(name, "*", value.base, value.padding == "nan")
        yield from (Slot(name, "i32", extent) for extent in value.shape)
        yield from (Slot(name, "i64", stride) for stride in value.strides)
    elif type != "constexpr":
        yield Slot(name, type, value)


class StorageForm(NamedTuple):
    first: int
    """The number of the first pointer that has this storage."""
    size: int
    misalignment: int
    device: int


class LaunchForm(NamedTuple):
    storages: tuple[StorageForm, ...]
    """One for each pointer."""
    pads_with_nan: tuple[bool, ...]
    """One for each argument, or none if there is no descriptor."""
    given_axes: int
    axes: int
    """The grid's axes without the last ones of extent 1, each of which would cost every block a division."""
    zeros: tuple[str | bool, ...]
    """The text of each float that is zero, since 0.0 equals -0.0."""


class LaunchKey(NamedTuple):
    """A launch's `Fingerprint`."""

    form: LaunchForm
    values: tuple[Any, ...]
    """The arguments with an index for each pointer, the address of each pointer's storage unless an earlier
    one shares it, and the grid.
    """


class StorageLayout(NamedTuple):
    """What a program depends on, beyond what Triton specialises on. A tuple has an item for each pointer."""

    sharing: tuple[int, ...]
    """The first pointer that has the same storage."""
    aligned: tuple[bool, ...]
    """Whether the storage is whole, aligned vectors."""
    pads_with_nan: tuple[bool, ...]
    axes: int
    """The number of axes of the grid."""


class TritonSignature:
    """Reads the arguments of all the launches that Triton specialises alike."""

    def __init__(self, arguments: dict[str, Any], specialisation: Sequence[Any]) -> None:
        self.types = [entry[0] for entry in specialisation]
        flat = self.slots(arguments)
        self.count = len(flat)
        self.pointers = [n for n, slot in enumerate(flat) if slot.type.startswith("*")]
        self.floats = [n for n, slot in enumerate(flat) if slot.type.startswith(("fp", "bf"))]
        self.names = [slot.name for slot in flat]
        self.has_tuples = any(isinstance(x, tuple) for x in self.types)
        self.has_descriptors = any(str(x).startswith("tensordesc") for x in self.types)

    def slots(self, arguments: dict[str, Any]) -> list[Slot]:
        return [
            x for (name, value), type in zip(arguments.items(), self.types) for x in slots(name, type, value)
        ]

    def key(self, arguments: dict[str, Any], grid: tuple[int, ...]) -> LaunchKey:
        if self.has_tuples or self.has_descriptors:
            flat = self.slots(arguments)
            values, pads = [slot.value for slot in flat], tuple(slot.pads_with_nan for slot in flat)
        else:
            values, pads = [arguments[name] for name in self.names], ()
        spans, addresses, storages = [], [], []
        for place in self.pointers:
            storage = (tensor := tensor_of(values[place])).untyped_storage()
            values[place] = tensor.storage_offset()
            span = address, size = storage.data_ptr(), storage.nbytes()
            addresses.append(None if span in spans else address)
            spans.append(span)
            storages.append(StorageForm(spans.index(span), size, address % VECTOR_BYTES, tensor.get_device()))
        zeros = tuple(values[place] == 0 and repr(values[place]) for place in self.floats)
        axes = 3 if grid[2:] not in ((), (1,)) else 2 if grid[1:2] not in ((), (1,)) else 1
        return LaunchKey(
            LaunchForm(tuple(storages), pads, len(grid), axes, zeros), (*values, *addresses, *grid)
        )

    def layout(self, form: LaunchForm) -> StorageLayout:
        aligned = tuple(x.size > 0 and not (x.size % VECTOR_BYTES or x.misalignment) for x in form.storages)
        pads = tuple(bool(form.pads_with_nan) and form.pads_with_nan[n] for n in self.pointers)
        return StorageLayout(tuple(x.first for x in form.storages), aligned, pads, form.axes)

    def places(self, layout: StorageLayout, axes: int) -> list[int | None]:
        """Where each argument of a program is among a key's values. None is a grid extent of 1."""
        places: list[int | None] = []
        for place in range(self.count):
            if place in self.pointers and layout.sharing[pointer := self.pointers.index(place)] == pointer:
                places.append(self.count + pointer)
            places.append(place)
        grid = self.count + len(self.pointers)
        return places + [grid + axis if axis < layout.axes else None for axis in range(axes)]


def tensor_of(value: Any) -> Any:
    """The tensor itself, or the one that `triton.reinterpret` wrapped."""
    if hasattr(value, "untyped_storage"):
        return value
    if hasattr(base := getattr(value, "base", None), "untyped_storage"):
        return base
    raise ArgumentError(f"a {type(value).__name__} does not say where its storage ends; pass a torch tensor")


def whole_storage(slot: Slot, dtype: Any) -> Any:
    """A tensor of the pointer's whole storage. As under Triton, autograd does not see writes to it."""
    tensor = tensor_of(slot.value)
    storage = tensor.untyped_storage()
    if storage.nbytes() and not storage.data_ptr():
        raise ArgumentError(f"`{slot.name}` has no memory; pass a tensor on the CPU or on a GPU")
    if (count := storage.nbytes() // dtype.itemsize) > MAX_EXTENT:
        raise ArgumentError(
            f"the storage of `{slot.name}` has {count} elements, past the limit of {MAX_EXTENT}"
        )
    return tensor.new_empty(0, dtype=dtype).set_(storage, 0, (count,), (1,))
