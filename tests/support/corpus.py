"""The programs in tests/data/corpus, their inputs, and the check of their results."""

import json
from pathlib import Path

import numpy as np

from warploom.hardware.dtypes import DTYPES
from warploom.interpreter.elements import numpy_dtype

CORPUS = Path(__file__).parents[1] / "data" / "corpus"
INDEX = json.loads((CORPUS / "index.json").read_text())
NAMES = sorted(INDEX)


def path_of(name):
    return CORPUS / f"{name}.mlir"


def inputs_of(name):
    """New NumPy arrays of the program's own types; NumPy scalars for its scalar arguments."""
    inputs = []
    with np.load(CORPUS / f"{name}.npz") as data:
        for number, argument in enumerate(INDEX[name]["args"]):
            array = data[f"in{number}"].astype(numpy_dtype(DTYPES[argument["dtype"]]))
            inputs.append(array[()] if argument.get("kind") == "scalar" else array)
    return inputs


def check(name, inputs, results):
    """Assert that a call on `inputs` gave the right list of NumPy `results`, and left its memrefs right."""
    with np.load(CORPUS / f"{name}.npz") as data:
        for number, wanted in enumerate(INDEX[name]["results"]):
            result = inputs[wanted["arg"]] if "arg" in wanted else results[number]
            expected = data[f"out{number}"].astype(np.float64)
            assert (result.shape, result.dtype) == (expected.shape, numpy_dtype(DTYPES[wanted["dtype"]]))
            error = np.linalg.norm(result.astype(np.float64) - expected) / np.linalg.norm(expected)
            assert error <= wanted["tol"], f"result {number} of {name} is off by {error:.3g}"
