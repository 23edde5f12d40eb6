"""Arrays with awkward strides, and copies of them on the GPU that keep those strides."""

import numpy as np

from warploom.interpreter import views
from warploom.interpreter.checker import address_of

# How to lay out an r x c matrix: the buffer's shape, and the view of it. Whatever else it holds is NaN.
STORAGES = {
    "dense": lambda r, c: ((r, c), np.s_[:, :]),
    "padded": lambda r, c: ((r, c + 8 + -c % 8), np.s_[:, :c]),
    "odd_pitch": lambda r, c: ((r, c + 1 + c % 2), np.s_[:, :c]),
    "pitch_of_4": lambda r, c: ((r, c + 4 + -c % 8), np.s_[:, :c]),
    "offset": lambda r, c: ((r, c + 8), np.s_[:, 1 : c + 1]),
    "every_other": lambda r, c: ((r, 2 * c), np.s_[:, ::2]),
    "reversed": lambda r, c: ((r, c), np.s_[::-1, :]),
}
COLUMN_MAJOR = "column_major"


def stored(matrix, storage):
    """A copy of `matrix` in one of STORAGES, or COLUMN_MAJOR."""
    if storage == COLUMN_MAJOR:
        return stored(matrix.T, "dense").T
    shape, part = STORAGES[storage](*matrix.shape)
    view = views.allocate(shape, matrix.dtype)[part]
    view[...] = matrix
    return view


def to_gpu(array):
    """A CuPy array with the same elements, strides and alignment."""
    import cupy

    if not isinstance(array, np.ndarray):
        return array
    size, reach = array.itemsize, views.span(0, array.shape, views.strides_of(array))
    memory = views.strided(array, reach.start, [len(reach)], [1]).view(np.uint8)
    skip = address_of(memory) % views.ALLOCATION_ALIGNMENT
    buffer = cupy.asarray(np.concatenate([np.zeros(skip, np.uint8), memory, np.zeros(size, np.uint8)]))
    return cupy.ndarray(array.shape, array.dtype, buffer.data + (skip - reach.start * size), array.strides)


def from_gpu(array):
    return array.view(f"u{array.itemsize}").get().view(array.dtype)
