"""Comparing what the graph passes make of a program with what the graph interpreter says it means."""

import os

import numpy as np
import pytest

import warploom as wl
from warploom import interpreter
from warploom.dialects import tile
from warploom.dialects.reader import read
from warploom.dialects.verify import verify
from warploom.interpreter.graph import run_graph
from warploom.lowering.pipelines import lower
from warploom.passes.options import Options

from .ptxas import assemble
from .strided import from_gpu, to_gpu

THOROUGH = os.environ.get("WARPLOOM_THOROUGH") == "1"
PLACES = ["tile", *(["ptx"] if THOROUGH else []), pytest.param("gpu", marks=pytest.mark.gpu)]
"""Where a test runs its programs."""
# Errors relative to a result's norm, by its size in bytes. The graph level rounds after every op.
TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-10}


def tiled(source, **options):
    module = read(source)
    lower(module, "tile", Options(**options))
    verify(module)
    return module


def kernels(module):
    """The grids that always run."""
    return [op for op in module.walk() if isinstance(op, tile.GridOp) and op.parent_op().name == "func.func"]


def run(source, arguments, place="tile", **options):
    """The results, as a list. Memref arguments change in place."""
    if place == "tile":
        return interpreter.run(tiled(source, **options), arguments)
    program = wl.compile(source, **options)
    if place == "gpu":
        on_device = [to_gpu(argument) for argument in arguments]
        results = program(*on_device)
        wl.synchronize()
        for parameter, argument, copy in zip(program.parameters, arguments, on_device):
            if parameter.written:
                argument[...] = from_gpu(copy)
    else:
        if ".entry" in program.ptx:
            assemble(program.ptx)
        results = program.interpret(*arguments, level=place)
    results = [] if results is None else results if isinstance(results, tuple) else [results]
    return [from_gpu(x) if hasattr(x, "get") else x for x in results]


def assert_close(found, wanted, tolerance=None):
    wanted = np.asarray(wanted)
    found = np.asarray(found, wanted.dtype if isinstance(found, int | float) else None)
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    if wanted.dtype.kind in "biu":
        np.testing.assert_array_equal(found, wanted)
        return
    tolerance = tolerance or TOLERANCES[wanted.itemsize]
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(found[~finite], wanted[~finite])
    assert np.linalg.norm(found[finite] - wanted[finite]) <= tolerance * np.linalg.norm(wanted[finite])


def agree(source, *arguments, place="tile", tolerance=None, **options):
    """Assert that a compiled program gives the graph level's results, and leaves its arguments the same."""
    copies = [argument.copy() for argument in arguments]
    wanted = run_graph(read(source), copies)
    found = run(source, list(arguments), place, **options)
    assert len(found) == len(wanted)
    for pair in zip([*found, *arguments], [*wanted, *copies]):
        assert_close(*pair, tolerance)
    return found


def normal(*shapes, dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]
