"""The table of a grouped matmul's work tiles."""

import numpy as np
import pytest

import warploom as wl
from warploom import interpreter
from warploom.kernel_library.group_scheduler import FEW_GROUPS, list_work_tiles
from warploom.kernel_library.grouped import FINE_HEIGHTS

PROCESSORS = 132


@wl.kernel
def work_tiles(offsets, rows, across, HEIGHTS: wl.Const):
    return list_work_tiles(offsets, rows, across, HEIGHTS)


def table_of(lengths, across, heights=FINE_HEIGHTS):
    """Its real work_tiles. The first and the last of `lengths` are the rows of no group."""
    *offsets, rows = np.cumsum(lengths).tolist()
    module, _, passed = work_tiles.trace(np.array(offsets, np.int32), rows, across, heights)
    (table,) = interpreter.run(module, passed)
    count = np.count_nonzero(table[:, 3])
    assert not table[count:, :4].any(), "unused entries come last, and have no rows"
    return table[:count]


@pytest.mark.parametrize(
    ("lengths", "across", "heights"),
    [
        ([0, 1411, 623, 2210, 187, 0, 0], 56, FINE_HEIGHTS),
        ([300, 4100, 7], 3, FINE_HEIGHTS),  # Two rasterisation groups.
        ([1] * FEW_GROUPS, 140, FINE_HEIGHTS),  # As many tiles as there can be.
        ([1] * (FEW_GROUPS + 1), 140, FINE_HEIGHTS),
        ([209] * 5, 140, FINE_HEIGHTS),
        (np.random.default_rng(0).integers(0, 3, 150) * 75, 40, (128, 64)),
        ([0, 0], 2, (64,)),
    ],
)
def test_every_element_has_one_work_tile(lengths, across, heights):
    owners = np.repeat(np.arange(len(lengths)) - 1, lengths)
    covered, table = np.zeros((len(owners), across), int), table_of(lengths, across, heights)
    for group, first, end, height, column in table:
        assert (owners[first:end] == group).all() and end - first <= height and height in heights
        covered[first:end, column] += 1
    assert (covered == 1).all()
    assert len(lengths) > FEW_GROUPS or (np.diff(table[:, 3]) <= 0).all(), "the highest go first"
    assert len(np.unique(table[:, [0, 3]], axis=0)) == np.count_nonzero(lengths), "a group has one height"


def test_neighbours_share_a_column_of_their_group_s_matrix():
    table = table_of([0, 1040, 0], 132)
    assert table[:7, [1, 4]].tolist() == [*([208 * i, 0] for i in range(5)), [0, 1], [208, 1]]


def test_lower_tiles_fill_a_last_wave_that_would_be_nearly_empty():
    assert len(table_of([0, 208 * 33, 0], 16)) == 4 * PROCESSORS
    assert 4.7 * PROCESSORS < len(table_of([0, 208 * 34, 0], 16)) <= 5 * PROCESSORS
