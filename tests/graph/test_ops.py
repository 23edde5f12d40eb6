"""Each kind of upstream op, compiled and compared with the graph interpreter."""

import itertools
import math
import re
from pathlib import Path

import numpy as np
import pytest
from xdsl.dialects import arith

import warploom as wl
from warploom.dialects.levels import entry_of
from warploom.dialects.reader import read
from warploom.dialects.upstream.shapes import element_of, shape_of
from warploom.interpreter.elements import numpy_dtype_of

from ..support.graphs import PLACES, THOROUGH, agree, normal, run, tiled

DATA = Path(__file__).parents[1] / "data"
NAMED = (DATA / "named_ops.mlir").read_text().split("// -----\n")
PROGRAMS = {
    re.search(r"func.func @(\w+)", text)[1]: text
    for text in (DATA / "graphs.mlir").read_text().split("// -----\n")
}
everywhere = pytest.mark.parametrize("place", PLACES)


def arguments_for(function, unknown=7, scalar=3):
    """Small numbers; positive integers, so that they can divide and index."""
    random, arguments = np.random.default_rng(0), []
    for type in function.function_type.inputs:
        dtype = numpy_dtype_of(element_of(type))
        shape = [unknown if extent < 0 else extent for extent in shape_of(type)]
        values = random.uniform(0.5, 2, shape) if dtype.kind in "fV" else random.integers(1, 5, shape)
        values = values % 2 if dtype.kind == "b" else values
        arguments.append(dtype.type(scalar) if type == element_of(type) else np.asarray(values).astype(dtype))
    return arguments


@everywhere
@pytest.mark.parametrize("text", NAMED, ids=lambda text: re.search(r"= (linalg\.\w+)", text)[1])
def test_named_op(text, place):
    source = text[: text.index("func.func @generic")]
    agree(source, *arguments_for(entry_of(read(source))), place=place)


@everywhere
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, place):
    source = PROGRAMS[name]
    function = entry_of(read(source))
    varied = "?" in source or any(type == element_of(type) for type in function.function_type.inputs)
    for unknown, scalar in [(7, 3), (70, 0)] if varied else [(7, 3)]:
        agree(source, *arguments_for(function, unknown, scalar), place=place)


def elementwise(lines, source, results):
    """A function of two vectors, with a result for each line. Lines use %a and %b."""
    tensors = [f"tensor<?x{result}>" for result in results]
    each = ", ".join(["affine_map<(i) -> (i)>"] * (2 + len(lines)))
    names = lambda prefix: ", ".join(f"%{prefix}{k}" for k in range(len(lines)))  # noqa: E731
    newline = "\n"
    return f"""
    func.func @f(%x: tensor<?x{source}>, %y: tensor<?x{source}>) -> ({", ".join(tensors)}) {{
      %c0 = arith.constant 0 : index
      %n = tensor.dim %x, %c0 : tensor<?x{source}>
      {newline.join(f"%e{k} = tensor.empty(%n) : {type}" for k, type in enumerate(tensors))}
      {names("t")} = linalg.generic {{indexing_maps = [{each}], iterator_types = ["parallel"]}}
          ins(%x, %y : tensor<?x{source}>, tensor<?x{source}>) outs({names("e")} : {", ".join(tensors)}) {{
      ^bb0(%a: {source}, %b: {source}, {", ".join(f"%o{k}: {type}" for k, type in enumerate(results))}):
        {newline.join(f"%r{k} = {line}" for k, line in enumerate(lines))}
        linalg.yield {names("r")} : {", ".join(results)}
      }} -> ({", ".join(tensors)})
      return {names("t")} : {", ".join(tensors)}
    }}"""


def pairs(values, dtype):
    return [np.array(column).astype(dtype) for column in zip(*itertools.product(values, repeat=2))]


@everywhere
@pytest.mark.parametrize("type", ["f32", "f16"] if THOROUGH else ["f32"])
def test_float_ops(type, place):
    unary = (
        "absf acos acosh asin asinh atan atanh cbrt ceil cosh erf expm1 floor log10 log1p round rsqrt sinh"
    )
    lines = [f"math.{name} %a : {type}" for name in unary.split()]
    lines += [f"arith.{name}f %a, %b : {type}" for name in ("maximum", "maxnum", "minimum", "minnum", "rem")]
    lines += [f"math.{name} %a, %b : {type}" for name in ("atan2", "copysign", "powf")]
    tests = [f"arith.cmpf {name}, %a, %b : {type}" for name in arith.CMPF_COMPARISON_OPERATIONS]
    tests += [f"math.{name} %a : {type}" for name in ("isnan", "isinf", "isfinite")]
    source = elementwise(lines + tests, type, [type] * len(lines) + ["i1"] * len(tests))
    values = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -2.5, 1.5, 3.0, 1e-3, -0.49]
    agree(source, *pairs(values, type.replace("f", "float")), place=place)


@everywhere
@pytest.mark.parametrize("width", [8, 32, 64])
def test_integer_ops(width, place):
    type, top = f"i{width}", 2 ** (width - 1) - 1
    binary = "addi subi muli divsi divui remsi remui floordivsi ceildivsi ceildivui minui maxui maxsi xori"
    lines = [f"arith.{name} %a, %b : {type}" for name in binary.split()]
    results = [type] * len(lines)
    for name, target in [("uitofp", "f32"), ("sitofp", "f64"), ("trunci", "i1"), ("index_castui", "index")]:
        lines.append(f"arith.{name} %a : {type} to {target}")
        results.append(target)
    lines += [f"arith.cmpi {name}, %a, %b : {type}" for name in arith.CMPI_COMPARISON_OPERATIONS]
    source = elementwise(lines, type, results + ["i1"] * (len(lines) - len(results)))
    agree(source, *pairs([1, 2, 5, -2, -7, -36, top, -top], f"int{width}"), place=place)


@everywhere
@pytest.mark.parametrize("width", [8, 32, 64] if THOROUGH else [8, 32])
def test_bit_counts_and_powers(width, place):
    type, top = f"i{width}", 2 ** (width - 1) - 1
    lines = [f"math.{name} %a : {type}" for name in ("ctlz", "cttz", "ctpop")]
    source = elementwise([*lines, f"math.ipowi %a, %b : {type}"], type, [type] * 4)
    agree(source, *pairs([1, -1, 2, 3, 40, -3, top, -top - 1], f"int{width}"), place=place)
    counts = run(source, pairs([0], f"int{width}"), place)
    assert [count.item() for count in counts] == [width, width, 0, 1]


@everywhere
@pytest.mark.parametrize(("width", "error"), [(32, 1e-5), (64, 1e-13)])
def test_erfc_keeps_its_precision_in_the_tail(width, error, place):
    x = np.array([*np.arange(-3, 9, 0.125), np.inf, -np.inf, np.nan], f"float{width}")
    (found,) = run(elementwise([f"math.erfc %a : f{width}"], f"f{width}", [f"f{width}"]), [x, x], place)
    np.testing.assert_allclose(found, [math.erfc(value) for value in x], rtol=error)


@everywhere
def test_boolean_ops(place):
    lines = [
        f"arith.{name} %a, %b : i1" for name in ("addi", "subi", "muli", "maxsi", "maxui", "minsi", "minui")
    ]
    lines += [f"arith.cmpi {name}, %a, %b : i1" for name in arith.CMPI_COMPARISON_OPERATIONS]
    casts = {"extsi": "i32", "extui": "i8", "sitofp": "f32", "uitofp": "f16"}
    results = ["i1"] * len(lines) + list(casts.values())
    lines += [f"arith.{name} %a : i1 to {target}" for name, target in casts.items()]
    agree(elementwise(lines, "i1", results), *pairs([0, 1], bool), place=place)


@everywhere
def test_argmax_meets_nan_and_ties(place):
    (x,) = normal((6, 9))
    x[0, 4], x[1, 0], x[2], x[3, [2, 7]], x[4, [3, 5]] = np.nan, np.nan, -np.inf, 9, np.nan
    agree(wl.trace(lambda x: (x.argmax(axis=1), x.argmin(axis=1)), x), x, place=place)
    agree(PROGRAMS["positions"], x, place=place)


@everywhere
@pytest.mark.parametrize("index", [10, -11, 2**32, -(2**40)])
def test_a_gather_out_of_range_is_an_error(index, place):
    table, indices = np.ones((10, 40), np.float32), np.array([0, index, 3])
    with pytest.raises(wl.CheckError, match="out of range"):
        run(wl.trace(lambda x, i: np.tanh(x)[i][:1], table, indices), [table, indices], place, trap=False)


@everywhere
def test_long_rows_are_gathered(place):
    (table,), indices = normal((9, 600)), np.array([[8, -9], [3, 3]])
    agree(wl.trace(lambda x, i: x[i] * 2, table, indices), table, indices, place=place)


@everywhere
def test_assertions(place):
    source = PROGRAMS["assertions"]
    good, bad = np.ones(5, np.float32), np.array([1, 1, -1, 1, 1], np.float32)
    with pytest.raises(wl.ArgumentError, match="too many"):
        run(source, [np.ones(101, np.float32), np.ones(101, np.float32)], place)
    with pytest.raises(wl.ArgumentError, match="mismatched shapes"):
        run(source, [good, good[:4]], place)
    with pytest.raises(wl.CheckError, match="must be positive"):
        run(source, [bad, good], place, trap=False)
    with pytest.raises(wl.CheckError, match="the first must be positive"):
        run(source, [good, -good], place, trap=False)


@everywhere
@pytest.mark.parametrize("name", ["slice_at_a_position", "cache_update"])
@pytest.mark.parametrize("position", [-1, 9, 2**40])
def test_a_slice_at_a_bad_position_is_an_error(name, position, place):
    arguments = arguments_for(entry_of(read(PROGRAMS[name])))
    with pytest.raises(wl.CheckError, match="must lie inside"):
        run(PROGRAMS[name], [np.array(position), *arguments[1:]], place, trap=False)


@everywhere
def test_unsigned_inputs_as_exporters_cast_them(place):
    source = """
    func.func @f(%x: tensor<?xui8>) -> (tensor<?xf32>, tensor<?xui8>) {
      %bits = builtin.unrealized_conversion_cast %x : tensor<?xui8> to tensor<?xi8>
      %floats = arith.uitofp %bits : tensor<?xi8> to tensor<?xf32>
      %ratios = arith.divui %bits, %bits exact : tensor<?xi8>
      %less = arith.subi %bits, %ratios : tensor<?xi8>
      %y = builtin.unrealized_conversion_cast %less : tensor<?xi8> to tensor<?xui8>
      return %floats, %y : tensor<?xf32>, tensor<?xui8>
    }"""
    floats, less = agree(source, np.array([1, 128, 255], np.uint8), place=place)
    assert (floats.tolist(), less.tolist()) == ([1, 128, 255], [0, 127, 254])
    with pytest.raises(wl.CompileError, match="only change the signedness"):
        read(source.replace("xui8", "xui16"))


@pytest.mark.parametrize("place", PLACES)
def test_powers_from_a_square_root_keep_the_special_cases_of_pow(place):
    x = np.float32([0, -0.0, np.inf, -np.inf, np.nan, -2, 1e-40, 1e-20, 0.3, 7, 1e20, 3e38])
    exponents = (-1.5, -0.5, 0.5, 1.5)
    module = wl.trace(lambda x: tuple(np.power(x, exponent) for exponent in exponents), x)
    assert "pow" not in str(tiled(module)).replace("power", "")
    for found, exponent in zip(run(module, [x], place), exponents, strict=True):
        with np.errstate(all="ignore"):
            wanted = np.power(x.astype(np.float64), np.full(x.shape, exponent)).astype(np.float32)
        np.testing.assert_allclose(found, wanted, rtol=6e-7)
        assert not np.signbit(found[:4]).any()
