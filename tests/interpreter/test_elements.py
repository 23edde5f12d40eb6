"""The corners of docs/numbers.md, on the table that the interpreter computes with."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

from warploom.dialects.tile.functions import COMPARISONS, FUNCTIONS
from warploom.hardware.dtypes import DTYPES
from warploom.interpreter import elements

nan, inf = np.nan, np.inf


@pytest.fixture(autouse=True)
def _no_warnings():
    with np.errstate(all="ignore"):
        yield


def same(actual, expected, dtype):
    assert actual.dtype == dtype
    wide = np.float64 if elements.is_float(np.dtype(dtype)) else dtype
    np.testing.assert_array_equal(actual.astype(wide), np.array(expected, wide))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function_keeps_its_dtype_on_tiles_and_scalars(name):
    arity, kinds = FUNCTIONS[name]
    for format in (format for format in DTYPES.values() if format.kind in kinds):
        dtype = elements.numpy_dtype(format)
        operands = [np.array([1, 2, 3]).astype(dtype)] * arity
        if name == "select":
            operands[0] = np.array([True, False, True])
        compute = elements.function(name, dtype)
        whole, first = compute(*operands), compute(*(x[0] for x in operands))
        assert whole.dtype == first.dtype == (bool if name in COMPARISONS else dtype)
        assert isinstance(first, np.generic) and first == whole[0]


@pytest.mark.parametrize(
    ("name", "dtype", "left", "right", "expected"),
    [
        ("div", np.int32, [-7, 7, -(2**31)], [2, -2, -1], [-3, -3, -(2**31)]),
        ("rem", np.int32, [-7, 7, -(2**31)], [2, -2, -1], [-1, 1, 0]),
        ("floordiv", np.int64, [-7, 7], [2, -2], [-4, -4]),
        ("mod", np.int64, [-7, 7], [2, -2], [1, -1]),
        ("mod", np.float32, [-7.5], [2], [0.5]),
        ("add", np.int8, [127], [1], [-128]),
        ("shl", np.int32, [1, 1], [31, 32], [-(2**31), 0]),
        ("shr", np.int32, [-8, -8, 8], [1, 40, 40], [-4, -1, 0]),
        ("shr", np.uint8, [128, 128], [7, 8], [1, 0]),
        ("mulhi", np.int32, [-1, 2**30], [1, 8], [-1, 2]),
        ("mulhi", np.uint64, [2**64 - 1], [2**64 - 1], [2**64 - 2]),
        ("max", bfloat16, [nan, 6, 6], [8, nan, 8], [nan, nan, 8]),
        ("maxnum", np.float16, [nan, 6, nan], [8, nan, nan], [8, 6, nan]),
        ("mul", float8_e4m3fn, [448], [-2], [-448]),
    ],
)
def test_function(name, dtype, left, right, expected):
    compute = elements.function(name, np.dtype(dtype))
    same(compute(np.array(left, dtype), np.array(right, dtype)), expected, dtype)


@pytest.mark.parametrize(
    ("source", "values", "result", "expected"),
    [
        (np.float32, [nan, -1.9, 1.9, 3e9, -3e9], np.int32, [0, -1, 1, 2**31 - 1, -(2**31)]),
        (np.float64, [inf, 2.0**63, -inf], np.int64, [2**63 - 1, 2**63 - 1, -(2**63)]),
        (bfloat16, [-1, 300], np.uint8, [0, 255]),
        (np.int32, [257, -1], np.uint8, [1, 255]),
        (np.float32, [nan, -0.0, 0.25], bool, [True, False, True]),
        (bool, [True, False], bfloat16, [1, 0]),
        (np.float32, [1 + 2**-8, 1 + 3 * 2**-8], bfloat16, [1, 1 + 2**-6]),
        (np.float64, [1 + 2**-8 + 2**-40, 1e300, nan], bfloat16, [1 + 2**-7, inf, nan]),
        (np.int32, [2**30 + 2**22 + 1], bfloat16, [2**30 + 2**23]),
        (np.float32, [1e9, -inf, nan], float8_e4m3fn, [448, -448, nan]),
        (np.float16, [inf], float8_e5m2, [57344]),
        (np.float32, [1e9], np.float16, [inf]),
    ],
)
def test_conversion(source, values, result, expected):
    same(elements.convert(np.array(values, source), np.dtype(result)), expected, result)


def test_narrow_sums_are_rounded_once():
    ones = np.ones((1, 1000), bfloat16)
    same(elements.reduce("add", ones, 1), [[1000]], bfloat16)
    same(elements.scan("add", ones, 1)[:, -1], [1000], bfloat16)


def test_integer_matmuls_are_summed_in_the_result_dtype():
    left = np.full((1, 3), -128, np.int8)
    same(elements.matmul(left, left.T, np.dtype(np.int32)), [[3 * 2**14]], np.int32)
