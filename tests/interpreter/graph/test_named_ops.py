"""Each named linalg op means what upstream MLIR says that it means."""

import re
from pathlib import Path

import numpy as np
import pytest

from warploom.dialects.levels import entry_of
from warploom.dialects.reader import read
from warploom.dialects.upstream.shapes import shape_of
from warploom.dialects.writer import write
from warploom.interpreter.graph import run_graph
from warploom.interpreter.graph.machine import numpy_dtype_of

CASES = (Path(__file__).parents[2] / "data" / "named_ops.mlir").read_text().split("// -----\n")


@pytest.mark.parametrize("text", CASES, ids=lambda text: re.search(r"= linalg\.(\w+( <\w+>)?)", text)[1])
def test_named_op_agrees_with_its_generic_form(text):
    module = read(write(read(text)))
    function, random = entry_of(module, "named"), np.random.default_rng(0)
    arguments = [
        random.integers(-9, 10, shape_of(type)).astype(numpy_dtype_of(type, function))
        for type in function.function_type.inputs
    ]
    np.testing.assert_array_equal(
        run_graph(module, arguments, "named"), run_graph(module, arguments, "generic")
    )
