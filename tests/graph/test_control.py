"""Control flow that elements decide, and the ops that are read as others, against NumPy."""

import re
from pathlib import Path

import numpy as np
import pytest

import warploom as wl

from ..support.graphs import PLACES, agree, assert_close, normal, run

PROGRAMS = {
    re.search(r"func.func @(\w+)", text)[1]: text
    for text in (Path(__file__).parents[1] / "data/control.mlir").read_text().split("// -----\n")
}
everywhere = pytest.mark.parametrize("place", PLACES)


def integers(low, high, *shape, dtype=np.int32):
    return np.random.default_rng(1).integers(low, high, shape).astype(dtype)


def gives(name, place, arguments, *wanted):
    for found, expected in zip(agree(PROGRAMS[name], *arguments, place=place), wanted, strict=True):
        assert_close(found, np.asarray(expected, np.asarray(found).dtype))


@everywhere
def test_while_over_tensors(place):
    a, b, doubled = normal(50, 50, 50)
    before = doubled.copy()
    gives("fibonacci", place, [a, b, doubled, np.int64(3)], 5 * a + 3 * b, 3 * a + 2 * b)
    assert_close(doubled, 16 * before)
    gives("fibonacci", place, [a, b, doubled, np.int64(0)], a + b, a)
    gives("halvings", place, [a, np.int32(5)], np.tanh(np.tanh(a)), 2)


@everywhere
@pytest.mark.parametrize(("case", "function"), [(1, np.exp), (4, np.sin), (2, np.positive)])
def test_switch(case, function, place):
    (x,) = normal(30)
    gives("switch", place, [x, np.int64(case)], function(x))


@everywhere
def test_only_the_side_that_is_taken_can_fail(place):
    x, filled = normal((8, 16), 16)
    gives("row_if_it_exists", place, [x, np.array(3), filled], x[3], 3)
    gives("row_if_it_exists", place, [x, np.array(77), filled], np.ones(16), 8)
    assert (filled == x[3, 3]).all()
    with pytest.raises(wl.CheckError, match=r"must lie inside|out of range"):
        run(PROGRAMS["row_if_it_exists"], [x, np.array(-1), filled], place, trap=False)


@everywhere
def test_a_loop_carries_an_integer_that_elements_decide(place):
    x = integers(-5, 5, 12)
    kept = x[x > 0]
    gives("compaction", place, [x, np.zeros_like(x)], np.pad(kept, (0, 12 - len(kept))), len(kept))


@everywhere
def test_a_loop_on_scalars_is_not_a_launch_for_each_trip(place):
    x = integers(0, 10, 30)
    gives("sum_on_scalars", place, [x], x.sum())
    assert len(wl.compile(PROGRAMS["sum_on_scalars"]).launches(x)) <= 2


@pytest.mark.parametrize("place", ["tile", "ptx", PLACES[-1]])
def test_loops_whose_length_varies_by_element(place):
    ends, (x,) = np.array([0, 2, 2, 5, 9, 10, 14], np.int32), normal(14)
    gives("segment_sums", place, [ends, x], [part.sum() for part in np.split(x, ends[1:-1])])
    with pytest.raises(wl.CheckError, match="out of range"):
        run(PROGRAMS["segment_sums"], [ends, x[:13]], place, trap=False)


@everywhere
def test_lanes_that_skip_a_loop_or_lie_past_the_edge_do_not_hang(place):
    starts = np.array([[-3, 0, 1, 2, 3, 6, 7]] * 3, np.int32)
    gives("collatz", place, [starts], [[-3, 0, 0, 1, 7, 8, 16]] * 3)


@everywhere
def test_an_assertion_in_a_branch_of_a_body(place):
    (table,), indices = normal(9), integers(-5, 9, 20, dtype=np.int64)
    gives("guarded_assertion", place, [table, indices], table[np.maximum(indices, 0)])
    with pytest.raises(wl.CheckError, match=r"too big|out of range"):
        run(PROGRAMS["guarded_assertion"], [table, indices + 9], place, trap=False)


@everywhere
def test_outputs_of_unknown_size_read_each_other(place):
    (x,) = normal((5, 33))
    top, firsts = x.max(1), [np.full(5, -np.inf, np.float32), np.zeros(5, np.float32)]
    gives("online_exponentials", place, [x, *firsts], top, np.exp(x - top[:, None]).sum(1))


@everywhere
def test_iterations_that_can_only_run_one_by_one(place):
    (x,) = normal((4, 9))
    gives("running_sums", place, [x], x.sum(1), x.cumsum(1))
    keys, counts, ranks = np.array([1, 4, 1, 1], np.int32), np.zeros(5, np.int32), np.zeros(4, np.int32)
    gives("histogram", place, [keys, counts, ranks])
    assert (counts.tolist(), ranks.tolist()) == ([0, 3, 0, 0, 1], [0, 1, 3, 5])


@everywhere
def test_ops_with_two_results(place):
    (x, y), (halves,) = integers(-128, 128, 2, 40, dtype=np.int8), normal(40, dtype=np.float16)
    carries, high = x.view(np.uint8).astype(int) + y.view(np.uint8) > 255, x.astype(int) * y >> 8
    gives("pairs", place, [x, y, halves], x + y, carries, high, np.cos(halves), halves.view(np.uint16))


@everywhere
def test_rarer_ops(place):
    vector, cube, matrix = normal(40, (5, 6, 7), (5, 6))
    vector[0], at, halves = np.nan, integers(0, 5, 4, 3, 2), matrix.astype(np.float16)
    gives("clamp", place, [vector], np.clip(vector, -0.5, 0.25))
    gives("gather", place, [cube, at], cube[at[..., 0], :, at[..., 1]][:, :, None, :, None])
    gives("older_elementwise", place, [halves, matrix, np.float32(0)], np.exp(halves.clip(0), dtype="f4"))
    gives("unread_global", place, [vector[:8]], np.exp(vector[:8]))
    gives("rank", place, [matrix[:3]], 2)


@everywhere
def test_what_bufferisation_writes(place):
    (x,) = normal(12)
    gives("bufferised", place, [x], x.reshape(4, 3) * [0, 1, 1] + [1, 2, -np.inf])


@everywhere
def test_a_generic_with_no_outputs_still_asserts(place):
    x = integers(1, 9, 40)
    gives("only_asserts", place, [x], x)
    with pytest.raises(wl.CheckError, match="must be positive"):
        run(PROGRAMS["only_asserts"], [x - 1], place, trap=False)
