"""A cluster that shares a kernel's long axis computes what one block would."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warploom as wl


@wl.kernel
def mixed(x, y, z, counts, WIDTH: wl.Const):
    for row in wl.grid(x.shape[0]):
        t, columns = x[row].load(1, WIDTH), wl.arange(WIDTH)
        assert columns < WIDTH
        while t.max() > 10:
            t = t // 2 + (columns == t.argmax())
        x[row].store(1, t)
        y[row, WIDTH - 1 - columns] = t - t.min()
        z[row] = (t * columns).sum()
        counts.atomic_add(0, 1)


@pytest.mark.parametrize(("width", "options"), [(96, {"cluster": 2}), (101, {"cluster": 3, "blocks": 3})])
def test_even_and_ragged_stretches(run, width, options):
    x = np.random.default_rng(0).integers(3, 50, (2, width + 20)).astype(np.int32)
    y, z, counts = np.zeros((2, width), np.int32), np.zeros(2, np.int32), np.zeros(1, np.int32)
    assert "partials" in mixed.compile(x, y, z, counts, width, **options).ir("async")

    expected = x.copy()
    for t in expected[:, 1 : width + 1]:
        while t.max() > 10:
            t[:] = t // 2 + (np.arange(width) == t.argmax())
    rows = expected[:, 1 : width + 1]
    run(mixed, x, y, z, counts, width, **options)
    assert_array_equal(x, expected)
    assert_array_equal(y, (rows - rows.min(axis=1, keepdims=True))[:, ::-1])
    assert_array_equal(z, rows @ np.arange(width))
    assert counts == 2
