"""Matmuls from `graph` to PTX: every level gives NumPy's result, ptxas is content, and a GPU agrees."""

import numpy as np
import pytest

from warploom import CompileError
from warploom.passes.options import Options

from ..support.matmuls import LEVELS, Matmul, check
from ..support.ptxas import assemble

TYPES = [
    Matmul(128, 128, 128, "f16", "f16"),
    Matmul(128, 128, 128, "bf16", "bf16", b="nk"),
    Matmul(64, 128, 64, "f16", "i8", a="km"),
    Matmul(64, 64, 64, "bf16", "f64", a="km", b="nk"),
]
EPILOGUES = [
    Matmul(72, 136, 64, result="bf16", epilogue="bias"),
    Matmul(72, 72, 64, "f16", "f16", epilogue="alpha_beta"),
    Matmul(72, 72, 128, accumulates=True, epilogue="relu"),
]
SHAPES = [
    Matmul(1, 1, 1),
    Matmul(129, 67, 75, result="bf16", epilogue="row_scale"),
    Matmul(130, 136, 72, result="bf16", dynamic="mn"),
    Matmul(33, 35, 37, "f16", b="nk", dynamic="mk", accumulates=True),
    Matmul(8, 8, 0, accumulates=True),
]
STRIDES = [
    Matmul(64, 64, 136, storage=("padded", "odd_pitch")),
    Matmul(64, 64, 136, storage=("pitch_of_4", "offset")),
    Matmul(64, 72, 72, storage=("column_major", "every_other")),
    Matmul(64, 72, 72, storage=("reversed", "column_major")),
]
OVERRIDES = [
    Matmul(136, 184, 128, result="bf16", options={"tile": (128, 176, 64)}),
    Matmul(128, 256, 128, result="bf16", b="nk", options={"tile": (128, 256, 64), "stages": 2}),
    Matmul(192, 80, 96, options={"tile": (192, 80, 32), "stages": 1}),
    Matmul(192, 128, 192, result="f16", options={"tile": (64, 64, 64), "cluster": 2, "blocks": 2}),
]
CASES = pytest.mark.parametrize("case", [*TYPES, *EPILOGUES, *SHAPES, *STRIDES, *OVERRIDES], ids=str)


@CASES
def test_every_level(case):
    program = case.compile()
    check(case, program, LEVELS)
    assemble(program.ptx)


@CASES
@pytest.mark.gpu
def test_on_the_gpu(case):
    check(case, case.compile(arch=None), ["gpu"])


def test_overrides_may_be_numpy_integers():
    options = Options(tile=tuple(np.array([64, 32, 16])), stages=np.int32(2))
    assert repr(options) == repr(Options(tile=(64, 32, 16), stages=2))


@pytest.mark.parametrize(("name", "value"), [("tf32", "no"), ("arch", ["sm_90a"])])
def test_an_option_of_the_wrong_type_is_refused(name, value):
    with pytest.raises(CompileError, match=name):
        Options(**{name: value})
