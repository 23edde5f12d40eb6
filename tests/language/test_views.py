"""Views select what NumPy's do, with no copy, and accesses stop at their edges."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warploom as wl
from warploom.dialects import tile


@wl.kernel
def copy_views(x, out, n, views: wl.Const):
    for _ in wl.grid(1):
        for number, view in enumerate(views(wl, x, n)):
            out[number].store((0, 0), view.load((0, 0), (8, 8), fill=-1))


def subscripts(xp, x, n):
    return x[1], x[-1].T, x[:, n], x[..., 2], x[n, 1:3], x[0, ::-1, 1::2], x[1, n:-1, -n:], x[0, 9:, : -9 * n]


def new_axes(xp, x, n):
    return x[0, 0, None], x[0, :, n, None], xp.broadcast_to(x[1, 2], (n, 6)), x.transpose(2, 0, 1)[n][::n]


def reshapes(xp, x, n):
    return (
        x.reshape(-1, x.shape[2]),
        x[1].reshape(n, -1),
        x[:, 0, ::2].T.reshape(3, 1, 3)[:, 0],
        x[n:, 1:2, 0],
    )


@pytest.mark.parametrize("views", [subscripts, new_axes, reshapes])
def test_numpy_meaning(run, views):
    x = np.arange(72, dtype=np.int32).reshape(3, 4, 6)
    expected = views(np, x, 2)
    out = np.zeros((len(expected), 8, 8), np.int32)
    run(copy_views, x, out, 2, views)
    for padded, view in zip(out, expected):
        assert_array_equal(padded, np.pad(view, [(0, 8), (0, 8)], constant_values=-1)[:8, :8])


def test_subscripts_and_permutes_leave_no_view_in_the_kernel():
    @wl.kernel
    def copy(x, y):
        for b, h in wl.grid(x.shape[:2]):
            y[b][h, 1:].store((0, 0), x.swapaxes(0, 1)[h, b].T.load((0, 0), (4, 4)))

    module, _, _ = copy.trace(np.zeros((2, 2, 4, 4)), np.zeros((2, 2, 5, 4)))
    (grid,) = (op for op in module.walk() if isinstance(op, tile.GridOp))
    (load,) = (op for op in grid.walk() if isinstance(op, tile.LoadOp))
    assert load.axes.data == (3, 2) and not any(isinstance(op, tile.ViewOp) for op in grid.walk())


def test_slices_with_run_time_bounds_clip_their_stores(run):
    @wl.kernel
    def fill_segments(offsets, out):
        for g in wl.grid(offsets.shape[0] - 1):
            out[offsets[g] : offsets[g + 1]] = wl.full(4, g)

    out = np.full(8, -1, np.int32)
    run(fill_segments, np.array([0, 2, 2, 5, 6], np.int32), out)
    assert_array_equal(out, [0, 0, 2, 2, 2, 3, -1, -1])


def test_gather_and_scatter(run):
    @wl.kernel
    def permute_rows(x, order, y, z):
        i = wl.program_id(0) * 4 + wl.arange(4)
        rows, columns = order.gather(i, mask=i < len(order), fill=-1)[:, None], wl.arange(3)
        y.scatter((i[:, None], columns), x.gather((rows, columns), mask=rows >= 0), mask=rows >= 0)
        z[wl.program_id(0), columns] = x[2 - columns, columns]

    x, order = np.arange(18.0).reshape(6, 3), np.array([4, 0, 5, 5, 1])
    y, z = np.zeros((5, 3)), np.zeros((2, 3))
    run(permute_rows[2], x, order, y, z)
    assert_array_equal(y, x[order])
    assert_array_equal(z, [[6, 4, 2]] * 2)


def test_atomics(run):
    @wl.kernel
    def summarise(x, histogram, largest, sums):
        for i in wl.grid(x.shape[0], step=8):
            t = x.load(i, 8, fill=-1)
            histogram.atomic_add(t, 1, mask=t >= 0)
            largest.atomic_max(0, t.max())
            sums.atomic_add(-2, wl.maximum(t, 0))

    x = np.arange(21, dtype=np.int32) % 5
    histogram, largest, sums = np.zeros(5, np.int32), np.zeros(1, np.int32), np.zeros(4, np.float32)
    run(summarise, x, histogram, largest, sums)
    assert_array_equal(histogram, np.bincount(x))
    assert_array_equal(sums, np.pad(x, (0, 3)).reshape(3, 8).sum(axis=0)[2:6])
    assert largest == 4


def test_a_bad_index_is_reported(run):
    @wl.kernel
    def pick(x, at):
        x[0] = x[at]

    with pytest.raises(wl.CheckError, match=r"test_views.py:\d+"):
        run(pick, np.zeros(3), 3, trap=False)


def test_a_reshape_that_needs_a_copy_is_refused(run):
    @wl.kernel
    def clear(x):
        for i in wl.grid(x.size):
            x.flatten()[i] = 0

    x = np.ones((4, 6))
    with pytest.raises(wl.ArgumentError, match="needs a copy"):
        run(clear, x[:, :4])
    assert x.all()


@wl.kernel
def gathered_convolution(x, weight, y, CHANNELS: wl.Const = 64, PIXELS: wl.Const = 64):
    """A padded 3 x 3 convolution, channels-last. Each work tile is a run of pixels in one row."""
    height, width = x.shape[1:3]
    for image, row, first in wl.grid(y.shape[:3], step=(1, 1, PIXELS)):
        total, channel = 0.0, wl.arange(CHANNELS)[None, :]
        for tap in range(9):
            i, j = row + tap // 3 - 1, first + tap % 3 - 1 + wl.arange(PIXELS)[:, None]
            inside = (i >= 0) & (i < height) & (j >= 0) & (j < width) & (channel < x.shape[3])
            pixels = x.gather((image, i, j, channel), mask=inside)
            total += pixels @ weight[tap].load((0, 0), (CHANNELS, CHANNELS))
        y[image, row].store((first, 0), total)


def test_a_convolution_that_gathers_its_image_is_fed_by_tma(run):
    draw = np.random.default_rng(0).integers
    x, weight = (draw(-2, 3, shape).astype(np.float16) for shape in [(1, 2, 40, 64), (9, 64, 64)])
    y = np.zeros(x.shape, np.float32)
    text = wl.compile(gathered_convolution.trace(x, weight, y)[0]).ir("async")
    assert text.split("host.launch")[1].count("async_copy.load") == 2  # In the fast variant.
    run(gathered_convolution, x, weight, y)
    padded = np.pad(x.astype(np.float32), [(0, 0), (1, 1), (1, 1), (0, 0)])
    assert np.array_equal(
        y, sum(padded[:, tap // 3 :, tap % 3 :][:, :2, :40] @ weight[tap] for tap in range(9))
    )
