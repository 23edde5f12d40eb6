"""The scalar, tensor, memref and control-flow ops, each against values worked out by hand."""

import math

import numpy as np
import pytest

import warploom as wl
from warploom.dialects.reader import read
from warploom.dialects.writer import write
from warploom.interpreter.graph import run_graph

NAN, INF = math.nan, math.inf


def run(signature, body, result, *arguments):
    text = f"func.func @f({signature}) -> {result} {{\n{body}\nreturn %r : {result}\n}}"
    return run_graph(read(write(read(text))), arguments)[0]


@pytest.mark.parametrize(
    ("op", "type", "result", "operands", "expected"),
    [
        ("arith.divsi %a, %b : i32", "i32", "i32", (-7, 2), -3),
        ("arith.remsi %a, %b : i32", "i32", "i32", (-7, 2), -1),
        ("arith.floordivsi %a, %b : i32", "i32", "i32", (-7, 2), -4),
        ("arith.ceildivsi %a, %b : i32", "i32", "i32", (-36, 5), -7),
        ("arith.divui %a, %b : i8", "i8", "i8", (-2, 2), 127),
        ("arith.addi %a, %b : i8", "i8", "i8", (127, 1), -128),
        ("arith.addi %a, %b : i1", "i1", "i1", (True, True), False),
        ("arith.shrui %a, %b : i8", "i8", "i8", (-128, 7), 1),
        ("arith.shrsi %a, %b : i8", "i8", "i8", (-128, 7), -1),
        ("arith.cmpi ult, %a, %b : i32", "i32", "i1", (-1, 1), False),
        ("arith.cmpi slt, %a, %b : i1", "i1", "i1", (True, False), True),
        ("arith.extsi %a : i1 to i32", "i1", "i32", (True, True), -1),
        ("arith.extui %a : i8 to i32", "i8", "i32", (-1, 0), 255),
        ("arith.trunci %a : i32 to i1", "i32", "i1", (2, 0), False),
        ("arith.index_castui %a : i8 to index", "i8", "index", (-1, 0), 255),
        ("arith.uitofp %a : i1 to f16", "i1", "f16", (True, True), 1),
        ("arith.fptosi %a : f32 to i8", "f32", "i8", (-1e9, 0), -128),
        ("arith.fptoui %a : f32 to i8", "f32", "i8", (255.9, 0), -1),
        ("arith.bitcast %a : f32 to i32", "f32", "i32", (1, 0), 0x3F800000),
        ("arith.truncf %a to_nearest_even fastmath<fast> : f32 to bf16", "f32", "bf16", (257, 0), 256),
        ("arith.addf %a, %b : f16", "f16", "f16", (2048, 1), 2048),
        ("arith.remf %a, %b : f32", "f32", "f32", (-7, 2), -1),
        ("arith.maximumf %a, %b : bf16", "bf16", "bf16", (NAN, 8), NAN),
        ("arith.maxnumf %a, %b : bf16", "bf16", "bf16", (NAN, 8), 8),
        ("arith.cmpf one, %a, %b : f32", "f32", "i1", (NAN, 1), False),
        ("arith.cmpf ugt, %a, %b : f32", "f32", "i1", (NAN, 1), True),
        ("arith.cmpf ord, %a, %b : f32", "f32", "i1", (INF, 1), True),
        ("math.round %a : f32", "f32", "f32", (-2.5, 0), -3),
        ("math.roundeven %a : f32", "f32", "f32", (-2.5, 0), -2),
        ("math.erfc %a : f64", "f64", "f64", (9, 0), math.erfc(9)),
        ("math.isinf %a : f16", "f16", "i1", (-INF, 0), True),
        ("math.ipowi %a, %b : i32", "i32", "i32", (-1, -3), -1),
        ("math.ctlz %a : i16", "i16", "i16", (5, 0), 13),
        ("math.cttz %a : i16", "i16", "i16", (0, 0), 16),
        ("affine.max affine_map<(x)[y] -> (x mod 4, y floordiv 2)>(%a)[%b]", "index", "index", (-1, -3), 3),
    ],
)
def test_scalar_op(op, type, result, operands, expected):
    np.testing.assert_equal(float(run(f"%a: {type}, %b: {type}", f"%r = {op}", result, *operands)), expected)


X = np.arange(6, dtype=np.int64).reshape(2, 3)
CONSTANTS = (
    "".join(f"%c{n} = arith.constant {n} : index\n" for n in range(4)) + "%nine = arith.constant 9 : i64\n"
)


def run_on_x(body, result):
    return run(
        "%x: tensor<?x3xi64>", CONSTANTS + body.replace("!x", "tensor<?x3xi64>"), f"tensor<{result}xi64>", X
    )


@pytest.mark.parametrize(
    ("body", "result", "expected"),
    [
        ("%r = tensor.extract_slice %x[1, 0] [1, 2] [1, 2] : !x to tensor<2xi64>", "2", [3, 5]),
        ("%r = tensor.extract_slice %x[%c2, 0] [%c0, 3] [1, 1] : !x to !x", "?x3", []),
        ("%r = tensor.insert %nine into %x[%c1, %c0] : !x", "?x3", [[0, 1, 2], [9, 4, 5]]),
        ("%r = tensor.collapse_shape %x [[0, 1]] : !x into tensor<?xi64>", "?", [0, 1, 2, 3, 4, 5]),
        (
            """%r = tensor.pad %x low[%c1, -1] high[0, 1] {
               ^bb0(%i: index, %j: index):
                 %v = arith.index_cast %j : index to i64
                 tensor.yield %v : i64
               } : !x to tensor<3x3xi64>""",
            "3x3",
            [[0, 1, 2], [1, 2, 2], [4, 5, 2]],
        ),
        (
            """%r = tensor.generate %c2 {
               ^bb0(%i: index):
                 %v = tensor.extract %x[%i, %i] : !x
                 tensor.yield %v : i64
               } : tensor<?xi64>""",
            "?",
            [0, 4],
        ),
        (
            """%square = arith.muli %x, %x : !x
               %same = arith.cmpi eq, %square, %x : !x
               %nines = tensor.splat %nine[%c2] : !x
               %r = arith.select %same, %nines, %square : tensor<?x3xi1>, !x""",
            "?x3",
            [[9, 9, 4], [9, 16, 25]],
        ),
        (
            """%r = scf.forall (%i, %j) in (%c2, 3) shared_outs(%out = %x) -> !x {
                 %back = arith.subi %c2, %j : index
                 %one = tensor.extract_slice %x[%i, %j] [1, 1] [1, 1] : !x to tensor<i64>
                 scf.forall.in_parallel {
                   tensor.parallel_insert_slice %one into %out[%i, %back] [1, 1] [1, 1] : tensor<i64> into !x
                 }
               }""",
            "?x3",
            [[2, 1, 0], [5, 4, 3]],
        ),
        (
            """%r = scf.while (%t = %x) : (!x) -> !x {
                 %v = tensor.extract %t[%c0, %c1] : !x
                 %small = arith.cmpi slt, %v, %nine : i64
                 scf.condition(%small) %t : !x
               } do {
               ^bb0(%u: !x):
                 %twice = linalg.add ins(%u, %u : !x, !x) outs(%u : !x) -> !x
                 scf.yield %twice : !x
               }""",
            "?x3",
            (16 * X).tolist(),
        ),
        (
            """%nines = tensor.splat %nine[%c2] : tensor<?xi64>
               %r, %last = tm_tensor.scan dimension(1) inclusive(false) ins(%x : !x)
                   outs(%x, %nines : !x, tensor<?xi64>) {
               ^bb0(%running: i64, %element: i64):
                 %next = arith.subi %running, %element : i64
                 tm_tensor.yield %next : i64
               } -> !x, tensor<?xi64>""",
            "?x3",
            [[9, 9, 8], [9, 6, 2]],
        ),
    ],
)
def test_tensor_op(body, result, expected):
    assert run_on_x(body, result).tolist() == expected
    assert X.tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("body", "result", "message"),
    [
        ("%r = tensor.extract_slice %x[%c1, 0] [%c2, 3] [1, 1] : !x to !x", "?x3", "1 to 2 is out of range"),
        ("%r = tensor.insert %nine into %x[%c0, %c3] : !x", "?x3", "index 3 is out of range for axis 1"),
        ("%r = tensor.cast %x : !x to tensor<5x3xi64>", "5x3", r"the shape \(2, 3\)"),
        (
            "%r = tensor.expand_shape %x [[0, 1], [2]] output_shape [%c3, 1, 3] : !x into tensor<?x1x3xi64>",
            "?x1x3",
            "differ in size",
        ),
    ],
)
def test_a_fault_at_run_time_names_its_line(body, result, message):
    with pytest.raises(wl.CheckError, match=rf"<text>:\d+:\d+: .*{message}"):
        run_on_x(body, result)


def test_a_subview_writes_through_to_its_argument():
    buffer = np.zeros((3, 4), np.float32)
    body = """%r = arith.constant 7.0 : f32
              %v = memref.subview %m[1, 1] [2, 2] [1, 2] : memref<3x4xf32> to !part
              linalg.fill ins(%r : f32) outs(%v : !part)"""
    run(
        "%m: memref<3x4xf32>",
        body.replace("!part", "memref<2x2xf32, strided<[4, 2], offset: 5>>"),
        "f32",
        buffer,
    )
    assert buffer.tolist() == [[0, 0, 0, 0], [0, 7, 0, 7], [0, 7, 0, 7]]


def test_attention_scales_masks_and_gives_zero_for_a_row_with_no_keys():
    matrix = "tensor<1x2x4xf32>"
    body = f"""%r = tm_tensor.attention ins(%q, %k, %v, %m : {matrix}, {matrix}, {matrix}, tensor<1x2x2xi1>)
                   outs(%q : {matrix}) -> {matrix}"""
    q, k = np.ones((1, 2, 4), np.float32), np.float32([[[0] * 4, [math.log(3) / 2] * 4]])
    v, mask = np.float32([[[4] * 4, [8] * 4]]), np.array([[[True, True], [False, False]]])
    out = run(f"%q: {matrix}, %k: {matrix}, %v: {matrix}, %m: tensor<1x2x2xi1>", body, matrix, q, k, v, mask)
    np.testing.assert_allclose(out, [[[7] * 4, [0] * 4]], rtol=1e-6)


def test_an_unsupported_type_is_refused_at_its_line():
    with pytest.raises(wl.CompileError, match=r"<text>:\d+:\d+: .*the type i4 is not supported"):
        run("%a: i8", "%n = arith.trunci %a : i8 to i4\n%r = arith.extsi %n : i4 to i8", "i8", 1)
