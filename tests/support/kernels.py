"""Running a kernel of the tile language on NumPy arrays, at every level or on the GPU."""

import numpy as np

import warploom as wl
from warploom.dialects.levels import level_of

from .strided import from_gpu, to_gpu

LEVELS = ("tile", "async", "ptx")

# How far the levels may differ, relative to the largest element: a few roundings of each size of float.
TOLERANCES = {1: 2**-3, 2: 2**-7, 4: 2**-18, 8: 2**-40}


def assert_agree(actual, expected, where):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
    if expected.dtype.kind in "iub":
        return np.testing.assert_array_equal(actual, expected, err_msg=where)
    actual, wide = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(wide[np.isfinite(wide)]).max(initial=0)
    np.testing.assert_allclose(
        actual, wide, rtol=0, atol=TOLERANCES[expected.itemsize] * scale, err_msg=where
    )


def interpret_everywhere(program, arguments, levels=LEVELS):
    """Check that the levels agree, and give the last one's result. It has also changed the arrays."""
    arrays = [x for x in arguments if isinstance(x, np.ndarray) and x.flags.writeable]
    originals, first = [x.copy() for x in arrays], None
    for level in levels:
        for array, original in zip(arrays, originals):
            array[...] = original
        result = program.interpret(*arguments, level=level)
        results = () if result is None else result if isinstance(result, tuple) else (result,)
        outcome = [x.copy() for x in (*arrays, *results)]
        first = first or outcome
        for actual, expected in zip(outcome, first):
            assert_agree(actual, expected, f"{level} against {levels[0]}")
    return result


def run_on_cpu(kernel, *arguments, **keywords):
    module, options, passed = kernel.trace(*arguments, **keywords)
    return interpret_everywhere(
        wl.compile(module, **options), passed, LEVELS[LEVELS.index(level_of(module)) :]
    )


def run_on_gpu(kernel, *arguments, **keywords):
    moved = [to_gpu(x) if isinstance(x, np.ndarray) else x for x in arguments]
    result = kernel(
        *moved, **{name: to_gpu(x) if isinstance(x, np.ndarray) else x for name, x in keywords.items()}
    )
    wl.synchronize()
    for array, twin in zip(arguments, moved):
        if isinstance(array, np.ndarray) and array.flags.writeable:
            array[...] = from_gpu(twin)
    if isinstance(result, tuple):
        return tuple(map(from_gpu, result))
    return None if result is None else from_gpu(result)
