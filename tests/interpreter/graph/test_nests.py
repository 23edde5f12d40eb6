"""However a nest is run (folded, stepped or in small boxes), it gives what the plain loops give."""

import itertools

import numpy as np
import pytest

import warploom as wl
from warploom.dialects.reader import read
from warploom.interpreter.graph import nests, run_graph

EXTENTS = (3, 4, 5)
# Each index as MLIR and as Python write it.
INDICES = {
    "i, j, k": lambda i, j, k: (i, j, k),
    "k, i": lambda i, j, k: (k, i),
    "i, j": lambda i, j, k: (i, j),
    "j": lambda i, j, k: (j,),
    "": lambda i, j, k: (),
    "j, j": lambda i, j, k: (j, j),
    "2, k": lambda i, j, k: (2, k),
    "i + 2 * k, 3 - j": lambda i, j, k: (i + 2 * k, 3 - j),
    "i * 4 + j": lambda i, j, k: (i * 4 + j,),
    "j floordiv 2, j mod 2, i": lambda i, j, k: (j // 2, j % 2, i),
    "(i + k) mod 3, k ceildiv 2": lambda i, j, k: ((i + k) % 3, -(-k // 2)),
}
BODIES = {
    "product": (
        "%t = arith.muli %a, %b : i64\n %new = arith.addi %old, %t : i64",
        lambda a, b, old, k: old + a * b,
    ),
    "maximum": ("%new = arith.maxsi %b, %old : i64", lambda a, b, old, k: max(b, old)),
    "position": (
        "%t = arith.muli %k, %b : i64\n %new = arith.addi %t, %old : i64",
        lambda a, b, old, k: k * b + old,
    ),
    "ordered": (
        "%t = arith.subi %a, %old : i64\n %new = arith.addi %t, %b : i64",
        lambda a, b, old, k: a - old + b,
    ),
    "last": ("%new = arith.addi %a, %b : i64", lambda a, b, old, k: a + b),
}


def tensor_for(indices, random):
    points = np.array([INDICES[indices](*point) for point in itertools.product(*map(range, EXTENTS))], int)
    array = random.integers(-9, 10, points.max(axis=0) + 1)
    return array, "tensor<" + "".join(f"{extent}x" for extent in array.shape) + "i64>"


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("written", INDICES)
def test_any_maps(body, written, monkeypatch):
    random = np.random.default_rng([len(body), len(written)])
    monkeypatch.setattr(nests, "MAX_ELEMENTS", int(random.choice([7, 1000])))
    second = random.choice(list(INDICES))
    (a, a_type), (b, b_type), (out, out_type) = (tensor_for(x, random) for x in ("i, j, k", second, written))
    expected, writers = out.copy(), {}
    for point in itertools.product(*map(range, EXTENTS)):
        at = INDICES[written](*point)
        expected[at] = BODIES[body][1](a[point], b[INDICES[second](*point)], expected[at], point[2])
        writers.setdefault(at, []).append(point)
    collide = [
        any(len({point[loop] for point in points}) > 1 for points in writers.values()) for loop in range(3)
    ]
    iterators = ", ".join('"reduction"' if collides else '"parallel"' for collides in collide)
    maps = ", ".join(f"affine_map<(i, j, k) -> ({x})>" for x in ("i, j, k", second, written))
    module = read(f"""
        func.func @f(%x: {a_type}, %y: {b_type}, %z: {out_type}) -> {out_type} {{
          %r = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterators}]}}
              ins(%x, %y : {a_type}, {b_type}) outs(%z : {out_type}) {{
          ^bb0(%a: i64, %b: i64, %old: i64):
            %index = linalg.index 2 : index
            %k = arith.index_cast %index : index to i64
            {BODIES[body][0]}
            linalg.yield %new : i64
          }} -> {out_type}
          return %r : {out_type}
        }}""")
    before = out.copy()
    np.testing.assert_array_equal(run_graph(module, [a, b, out])[0], expected)
    np.testing.assert_array_equal(out, before)


def gather(body):
    return read(f"""
        func.func @f(%table: tensor<?xf32>, %at: tensor<?xindex>, %out: tensor<?xf32>) -> tensor<?xf32> {{
          %c0 = arith.constant 0 : index
          %c1 = arith.constant 1 : index
          %r = linalg.map ins(%at : tensor<?xindex>) outs(%out : tensor<?xf32>) (%i: index, %old: f32) {{
            {body}
            linalg.yield %x : f32
          }}
          return %r : tensor<?xf32>
        }}""")


def run_gather(body, indices):
    table, out = np.float32([10, 20, 30]), np.zeros(len(indices), np.float32)
    return run_graph(gather(body), [table, np.int64(indices), out])[0].tolist()


@pytest.mark.parametrize("index", [3, -1])
def test_a_gather_out_of_range_is_an_error(index):
    with pytest.raises(wl.CheckError, match=f"<text>:6:13: tensor.extract: index {index} is out of range"):
        run_gather("%x = tensor.extract %table[%i] : tensor<?xf32>", [0, index])


def test_only_the_branch_taken_can_fail():
    body = """%ok = arith.cmpi sge, %i, %c0 : index
              %x = scf.if %ok -> f32 {
                %nonzero = arith.cmpi sgt, %i, %c0 : index
                cf.assert %nonzero, "zero is reserved"
                %found = tensor.extract %table[%i] : tensor<?xf32>
                scf.yield %found : f32
              } else {
                scf.yield %old : f32
              }"""
    assert run_gather(body, [2, -1, 1]) == [30, 0, 20]
    with pytest.raises(wl.CheckError, match="assertion failed: zero is reserved"):
        run_gather(body, [2, -1, 0])


def test_a_loop_whose_length_differs_between_iterations():
    body = """%x = scf.for %k = %c0 to %i step %c1 iter_args(%sum = %old) -> f32 {
                %found = tensor.extract %table[%k] : tensor<?xf32>
                %next = arith.addf %sum, %found : f32
                scf.yield %next : f32
              }"""
    assert run_gather(body, [3, 0, 2]) == [60, 0, 30]


def matmul(element="f32"):
    matrix = f"tensor<?x?x{element}>"
    return read(f"""func.func @f(%a: {matrix}, %b: {matrix}, %c: {matrix}) -> {matrix} {{
          %r = linalg.matmul ins(%a, %b : {matrix}, {matrix}) outs(%c : {matrix}) -> {matrix}
          return %r : {matrix}
        }}""")


@pytest.mark.parametrize(("m", "n", "k"), [(4, 4, 0), (0, 4, 4), (1, 1, 1), (1, 3, 2)])
def test_degenerate_matmuls(m, n, k):
    (c,) = run_graph(matmul(), [np.ones(shape, np.float32) for shape in ((m, k), (k, n), (m, n))])
    np.testing.assert_array_equal(c, np.full((m, n), k + 1))


def test_integer_matmuls_too_big_for_a_float_stay_exact():
    a = np.int64([[2**31 + 1, 3]])
    assert run_graph(matmul("i64"), [a, a.T, np.int64([[0]])])[0].item() == (2**31 + 1) ** 2 + 9


def test_arrays_that_do_not_fit_each_other_are_refused():
    with pytest.raises(wl.ArgumentError, match=r"<text>:2:11: linalg\.matmul: mismatched shapes"):
        run_graph(matmul(), [np.ones(shape, np.float32) for shape in ((2, 3), (4, 5), (2, 5))])
