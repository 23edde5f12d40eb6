"""Kernels that nobody designed the compiler for give NumPy's answer at every level."""

import os
import runpy

import pytest
from numpy.testing import assert_array_equal

import warploom as wl

from .random_kernels import arguments, generate, run_in_numpy

SEEDS = 300 if os.environ.get("WARPLOOM_THOROUGH") == "1" else 6


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_kernel(run, seed, tmp_path):
    text, overrides = generate(seed)
    (file := tmp_path / "random_kernel.py").write_text(text)
    function = runpy.run_path(str(file), {"wl": wl})["random_kernel"]
    actual, expected = arguments(seed), arguments(seed)
    run_in_numpy(text, expected)
    run(wl.kernel(function), *actual, **overrides)
    assert_array_equal(actual[2:4], expected[2:4], err_msg=text)
