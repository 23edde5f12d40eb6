"""The two scatters, against loops that apply one element at a time."""

import numpy as np
import pytest

import warploom as wl
from warploom.dialects.reader import read
from warploom.dialects.writer import write
from warploom.interpreter.graph import run_graph


def type_of(shape, element, kind="tensor"):
    return f"{kind}<{''.join(f'{extent}x' for extent in shape)}{element}>"


def scatter(updates, indices, original, axes, unique="false", index="i32", update="i64", kind="tensor"):
    """Each update makes an element `3 * old + update`, so that the order shows."""
    u, i, o = (type_of(*pair, kind) for pair in ((updates, update), (indices, index), (original, "i64")))
    named, result = ("%r = ", f"-> {o}") if kind == "tensor" else ("", "")
    text = f"""func.func @f(%u: {u}, %i: {i}, %o: {o}) {result} {{
      %three = arith.constant 3 : i64
      {named}tm_tensor.scatter {{dimension_map = array<i64: {str(axes)[1:-1]}>}} unique_indices({unique})
          ins(%u, %i : {u}, {i}) outs(%o : {o}) {{
      ^bb0(%update: i64, %old: i64):
        %scaled = arith.muli %old, %three : i64
        %new = arith.addi %scaled, %update : i64
        tm_tensor.yield %new : i64
      }} {result}
      return {f"%r : {o}" if named else ""}
    }}"""
    return read(write(read(text)))


@pytest.mark.parametrize(
    ("window", "shape", "axes"),
    [
        ((), (5,), [0]),
        ((), (2, 3), [1, 0]),
        ((4,), (3, 4), [0]),
        ((2,), (3, 4), [0]),
        ((3,), (6,), [0]),
        ((2, 2), (2, 3, 4), [2, 0]),
        ((2, 1, 4), (2, 3, 4), [1]),
    ],
)
@pytest.mark.parametrize("count", [0, 9])
def test_updates_are_combined_in_order(window, shape, axes, count):
    rng, spans = np.random.default_rng(0), (1,) * (len(shape) - len(window)) + window
    updates, original = rng.integers(9, size=(count, *window)), rng.integers(9, size=shape)
    indices = rng.integers([shape[a] - spans[a] + 1 for a in axes], size=(count, len(axes)), dtype=np.int32)
    expected = original.copy()
    for n, *within in np.ndindex(updates.shape):
        at = np.array([0] * (len(shape) - len(window)) + within)
        at[axes] += indices[n]
        expected[tuple(at)] = 3 * expected[tuple(at)] + updates[n, *within]
    before, shapes = original.copy(), (("?", *window), ("?", len(axes)), shape)
    assert (run_graph(scatter(*shapes, axes), [updates, indices, original])[0] == expected).all()
    assert (original == before).all()
    strided = np.asfortranarray(original)
    run_graph(scatter(*shapes, axes, kind="memref"), [updates, indices, strided])
    assert (strided == expected).all()


@pytest.mark.parametrize(
    ("indices", "unique", "message"),
    [
        ([0, 4], "false", "index 5 is out of range for axis 0, of extent 5"),
        ([0, -1], "false", "index -1 is out of range"),
        ([0, 1], "true", r"said to be unique, but two updates meet at \(1,\)"),
        ([0, 1, 2], "false", "the updates and the indices must have the same first extent"),
    ],
)
def test_bad_indices_are_caught_before_anything_is_written(indices, unique, message):
    module, buffer = scatter((2, 2), ("?", 1), (5,), [0], unique, kind="memref"), np.zeros(5, np.int64)
    with pytest.raises(wl.CheckError, match=rf"<text>:\d+.*{message}"):
        run_graph(module, [np.ones((2, 2), np.int64), np.array(indices, np.int32)[:, None], buffer])
    assert not buffer.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": (2,)}, "a column for each of the 1 axes"),
        ({"index": "f32"}, "its indices hold f32"),
        ({"axes": [2]}, "different axes of the output, each below 2"),
        ({"axes": [0, 0], "indices": (2, 2)}, "different axes"),
        ({"axes": [1]}, "cover axis 0"),
        ({"updates": (3, 4)}, "the same first extent"),
        ({"updates": (2, 5)}, "spans 5 of 4 along axis 1"),
        ({"updates": (2, 1, 1, 4)}, "an update has 3 axes"),
        ({"update": "i32"}, "its updates must hold i64"),
    ],
)
def test_a_malformed_scatter_is_refused(change, message):
    with pytest.raises(wl.CompileError, match=rf"<text>:3.*{message}"):
        scatter(**{"updates": (2, 4), "indices": (2, 1), "original": (8, 4), "axes": [0]} | change)


def tensor_scatter(source, dest, indices, axes):
    s, d, i = type_of(source, "i64"), type_of(dest, "i64"), type_of(indices, "index")
    text = f"""func.func @f(%s: {s}, %d: {d}, %i: {i}) -> {d} {{
      %r = tensor.scatter %s into %d[%i] scatter_dims({axes}) unique : ({s}, {d}, {i}) -> {d}
      return %r : {d}
    }}"""
    return read(write(read(text)))


@pytest.mark.parametrize("axes", [[0], [1], [2], [0, 2], [0, 1, 2]])
@pytest.mark.parametrize("rows", [(), (3,), (2, 2)])
@pytest.mark.parametrize("reduced", [False, True])
def test_tensor_scatter_replaces_slices(axes, rows, reduced):
    rng, shape = np.random.default_rng(0), (4, 5, 6)
    window = [1 if axis in axes else extent for axis, extent in enumerate(shape)]
    source = rng.integers(1, 99, size=(*rows, *(x for x in window if x > 1 or not reduced)))
    indices = np.stack([rng.permutation(4)[: int(np.prod(rows))].reshape(rows) for _ in axes], -1)
    expected = np.zeros(shape, np.int64)
    for row in np.ndindex(rows):
        starts = dict(zip(axes, indices[row]))
        part = tuple(slice(starts.get(a, 0), starts.get(a, 0) + window[a]) for a in range(3))
        expected[part] = source[row].reshape(window)
    unknown = ["?"] * len(rows)
    module = tensor_scatter((*unknown, *source.shape[len(rows) :]), shape, (*unknown, len(axes)), axes)
    assert (run_graph(module, [source, np.zeros(shape, np.int64), indices])[0] == expected).all()


def test_a_malformed_tensor_scatter_is_refused():
    with pytest.raises(wl.CompileError, match="its source must be tensor<3x4xi64>"):
        tensor_scatter((3, 5), (4, 5), (3, 1), [1])
    with pytest.raises(wl.CompileError, match="`scatter_dims` must list axes in order"):
        tensor_scatter((3,), (4, 5), (3, 2), [1, 0])
