"""A tensor map of TMA (the Tensor Memory Accelerator): which global and shared bytes a box covers.

This models the hardware's behaviour independently of the compiler's layouts, so that it can check them. TMA
moves 16-byte *chunks*. A box is written as consecutive rows. With a swizzle of W bytes, the row pitch is W,
and address bits 4 and up are XORed with bits 7 and up. Axes, boxes and coordinates are outermost first.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from ..errors import CheckError
from ..hardware.im2col import Im2col
from ..hardware.shared_layout import BOX_ALIGNMENT
from .elements import rounded_to_tf32

CHUNK_BYTES = 16
MAX_RANK = 5
MAX_BOX_EXTENT = 256
MAX_STRIDE = 2**40
SWIZZLES = (0, 32, 64, 128)
NAN_FILL = 0x7FF7  # The NaN pattern that the hardware repeats, whatever the element's width.


def swizzled(addresses: np.ndarray, width: int, base_offset: int = 0) -> np.ndarray:
    """Apply a swizzle of `width` bytes (0 for none) to shared addresses."""
    if not width:
        return addresses
    return addresses ^ ((addresses >> 7) - base_offset) % (width // CHUNK_BYTES) * CHUNK_BYTES


class TensorMap:
    """A view of `array` in boxes. `steps` takes every nth element along the outer axes.

    With `cut`, there is an extra first coordinate that says where that axis ends (see
    `async_copy.tensor_map`).
    """

    def __init__(
        self,
        array: np.ndarray,
        box: Sequence[int],
        swizzle: int = 0,
        *,
        steps: Sequence[int] | None = None,
        nan_fill: bool = False,
        cut: int | None = None,
        tf32: bool = False,
    ) -> None:
        self.array = array
        self.box = tuple(box)
        self.swizzle = swizzle
        self._steps = tuple(steps or [1] * len(box))
        self._nan_fill, self._cut, self._tf32 = nan_fill, cut, tf32
        self._address: int = array.__array_interface__["data"][0]
        if rule := self._broken_rule():
            raise CheckError(
                f"cannot encode a tensor map of {array.dtype}{list(array.shape)} with byte strides "
                f"{list(array.strides)}, box {list(box)} and swizzle {swizzle}: {rule}"
            )
        self._counts = tuple(-(-extent // step) for extent, step in zip(self.box, self._steps))
        self.box_bytes = prod(self._counts) * array.itemsize
        row_bytes = self._counts[-1] * array.itemsize
        rows = np.arange(prod(self._counts[:-1])) * (swizzle or row_bytes)
        self._chunks = (rows[:, None] + np.arange(0, row_bytes, CHUNK_BYTES)).ravel()

    def fault(self, coordinates: Sequence[int], shared_address: int, store: bool) -> str | None:
        """The fault that this copy would raise on the hardware, which kills the CUDA context, or None."""
        if len(coordinates) != (rank := self.array.ndim + (self._cut is not None)):
            return f"illegal instruction: {len(coordinates)} coordinates for a map of rank {rank}"
        if shared_address % BOX_ALIGNMENT:
            return f"misaligned address: shared offset {shared_address} is not a multiple of {BOX_ALIGNMENT}"
        if coordinates[-1] * self.array.itemsize % CHUNK_BYTES:
            return f"illegal instruction: inner coordinate {coordinates[-1]} is not a multiple of 16 bytes"
        if store and min(coordinates) < 0:
            return f"illegal instruction: a store at the negative coordinates {list(coordinates)}"
        if self._cut is not None and self.window(coordinates)[0][self._cut] < 0:
            return f"illegal address: the box at {list(coordinates)} of a cut map begins before its array"
        return None

    def window(self, coordinates: Sequence[int]) -> tuple[Sequence[int], np.ndarray]:
        """Where a box starts in the array, and the part of the array that counts as in bounds."""
        if (axis := self._cut) is None:
            return coordinates, self.array
        (end, *starts), whole = coordinates, self.array.shape[axis]
        inside = 0 <= end <= whole and starts[axis] + self.box[axis] > 0
        starts[axis], end = (starts[axis] - whole + end, end) if inside else (0, 0)
        return starts, self.array[(*[slice(None)] * axis, slice(end))]

    def part_read(self, coordinates: Sequence[int]) -> np.ndarray:
        starts, array = self.window(coordinates)
        return array[tuple(slice(max(x, 0), max(x + n, 0)) for x, n in zip(starts, self.box))]

    def shared_chunks(self, address: int) -> np.ndarray:
        """The address of each chunk of a box placed at `address`, in a buffer aligned to 1024 bytes."""
        return swizzled(self._chunks + address, self.swizzle)

    def load(self, coordinates: Sequence[int]) -> np.ndarray:
        """The box at `coordinates` as `uint8[chunks, 16]`, filled element by element where it is outside."""
        chunks = np.full(self.box_bytes // 2, NAN_FILL if self._nan_fill else 0, np.uint16)
        (starts, array), inside, source = self.window(coordinates), [], []
        for start, count, step, extent in zip(starts, self._counts, self._steps, array.shape):
            first = max(0, -(start // step))
            last = max(first, min(count, -((start - extent) // step)))
            inside.append(slice(first, last))
            source.append(slice(start + first * step, start + last * step, step))
        chunks.view(self.array.dtype).reshape(self._counts)[tuple(inside)] = self.array[tuple(source)]
        chunks = rounded_to_tf32(chunks.view(np.float32)) if self._tf32 else chunks
        return chunks.view(np.uint8).reshape(-1, CHUNK_BYTES)

    def store_targets(self, coordinates: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each chunk's global address, and whether it *starts* in bounds, so that all of it is stored."""
        per_chunk = CHUNK_BYTES // self.array.itemsize
        steps, strides = (*self._steps[:-1], per_chunk), (*self.array.strides[:-1], self.array.itemsize)
        addresses, inside = np.array(self._address), np.array(True)
        starts, array = self.window(coordinates)
        for start, extent, step, stride, size in zip(starts, self.box, steps, strides, array.shape):
            positions = np.arange(start, start + extent, step)
            addresses = addresses[..., None] + positions * stride
            inside = inside[..., None] & (positions < size)
        return addresses.ravel(), inside.ravel()

    def _broken_rule(self) -> str | None:
        array, box = self.array, self.box
        if not 1 <= array.ndim <= MAX_RANK or len(box) != array.ndim:
            return f"the array and the box must have the same rank, from 1 to {MAX_RANK}"
        if not array.size:
            return "no axis may be empty"
        if (array.shape[-1] > 1 and array.strides[-1] != array.itemsize) or self._steps[-1] != 1:
            return "the last axis must have unit stride"
        if self._address % CHUNK_BYTES:
            return "the array must start at a multiple of 16 bytes"
        # NumPy does not keep the stride of an axis of extent 1, so that one cannot be judged.
        strides = [stride for stride, extent in zip(array.strides[:-1], array.shape) if extent > 1]
        if any(stride % CHUNK_BYTES or not 0 <= stride < MAX_STRIDE for stride in strides):
            return "outer strides must be multiples of 16 bytes, from 0 to 2^40"
        if not all(1 <= extent <= MAX_BOX_EXTENT for extent in box):
            return f"box extents must be from 1 to {MAX_BOX_EXTENT}"
        if self.swizzle not in SWIZZLES:
            return f"the swizzle must be one of {SWIZZLES}"
        row_bytes = box[-1] * array.itemsize
        if row_bytes % CHUNK_BYTES or row_bytes > (self.swizzle or row_bytes):
            return "a row of the box must be a multiple of 16 bytes, and no wider than the swizzle"
        return None


class Im2colMap(TensorMap):
    """A map whose boxes are runs of pixels, as `hardware.im2col` describes. The box ends with their count."""

    def __init__(self, array: np.ndarray, box: Sequence[int], swizzle: int, geometry: Im2col) -> None:
        super().__init__(array, box, swizzle)
        self._geometry = geometry
        self._ends = [n + upper for n, upper in zip(array.shape[1:], geometry.upper)]

    def fault(self, coordinates: Sequence[int], shared_address: int, store: bool) -> str | None:
        rank, geometry = self.array.ndim, self._geometry
        if store or len(coordinates) != 2 * rank - 2 or not geometry.allows(coordinates[rank:]):
            return f"illegal instruction: an im2col map cannot serve a copy at {list(coordinates)}"
        if not all(low <= x < end for x, low, end in zip(coordinates[1:], geometry.lower, self._ends)):
            return f"illegal instruction: the first pixel of {list(coordinates)} is outside the map's corners"
        return super().fault(coordinates[:rank], shared_address, store)

    def _pixels(self, coordinates: Sequence[int]) -> np.ndarray:
        """The image and the position of each row, as [rows, axes]."""
        rank, (lower, _, steps) = self.array.ndim, self._geometry
        at, pixels = list(coordinates[: rank - 1]), list[list[int]]()
        for _ in range(self.box[-2]):
            pixels.append(list(at))
            for axis in reversed(range(rank - 2)):
                at[axis + 1] += steps[axis]
                if at[axis + 1] < self._ends[axis]:
                    break
                at[axis + 1] = lower[axis]
            else:
                at[0] += 1
        return np.add(pixels, [0, *coordinates[rank:]])

    def part_read(self, coordinates: Sequence[int]) -> np.ndarray:
        """All of the images that the box reaches."""
        first, *_, last = self._pixels(coordinates)[[0, -1], 0]
        return self.array[max(first, 0) : max(last + 1, 0)]

    def load(self, coordinates: Sequence[int]) -> np.ndarray:
        pixels, first = self._pixels(coordinates), coordinates[self.array.ndim - 1]
        inside = ((pixels >= 0) & (pixels < self.array.shape[:-1])).all(1)
        found = self.array[(*pixels[inside].T, slice(max(first, 0), max(first + self.box[-1], 0)))]
        rows = np.zeros(self.box[-2:], self.array.dtype)
        rows[inside, max(-first, 0) : max(-first, 0) + found.shape[1]] = found
        return rows.view(np.uint8).reshape(-1, CHUNK_BYTES)
