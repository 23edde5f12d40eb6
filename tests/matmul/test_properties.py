"""Seeded random matmuls. WARPLOOM_THOROUGH=1 runs many more, and WARPLOOM_SEED picks others."""

import os

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from warploom.dialects.reader import read
from warploom.dialects.writer import write
from warploom.interpreter import run

from ..support.matmuls import EPILOGUES, LEVELS, THOROUGH, Matmul, assert_same, check
from ..support.ptxas import assemble
from ..support.strided import COLUMN_MAJOR, STORAGES

TILES = [
    (64, 8, 16),
    (64, 64, 64),
    (64, 40, 32),
    (128, 64, 128),
    (128, 176, 64),
    (192, 96, 64),
    (256, 64, 32),
]
MAX_TRIPS = 5  # Enough for the deepest ring to wrap.


def extents(step, most):
    """Up to `most` steps: whole, ragged by 16 bytes (which TMA can take), or ragged by any amount."""
    shortfalls = st.sampled_from([0, 8]) | st.integers(0, step - 1)
    steps = st.sampled_from([*range(1, most + 1), 0])
    return st.builds(lambda count, short: max(count * step - short, 0), steps, shortfalls)


@st.composite
def matmuls(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    tile, cluster = pick(*TILES), pick(1, 2, None)
    options = {
        "tile": pick(tile, tile, None),
        "stages": pick(None, 1, 2, 3, 4),
        "cluster": cluster,
        "blocks": pick(None, 2, 4, cluster),
    }
    storages = st.just("dense") | st.sampled_from([*STORAGES, COLUMN_MAJOR])
    return Matmul(
        *(draw(extents(step, most)) for step, most in zip(tile, (3, 2, MAX_TRIPS))),
        format=pick("bf16", "f16"),
        result=pick("f32", "bf16", "f16", "i8"),
        a=pick("mk", "km"),
        b=pick("kn", "nk"),
        dynamic=pick("", "mnk", "m", "k"),
        accumulates=draw(st.booleans()),
        epilogue=pick(*EPILOGUES),
        storage=(draw(storages), draw(storages)),
        options={name: value for name, value in options.items() if value is not None},
    )


def on_random_matmuls(test):
    """The same cases for every test. Shrinking costs a compilation a step, so only the long mode does it."""
    phases = [Phase.generate, Phase.shrink] if THOROUGH else [Phase.generate]
    limits = settings(
        max_examples=300 if THOROUGH else 4,
        phases=phases,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return seed(int(os.environ.get("WARPLOOM_SEED", 0)))(limits(given(matmuls())(test)))


@on_random_matmuls
def test_all_levels_agree_after_printing_and_parsing(case):
    program, inputs = case.compile(), case.inputs()
    for level in LEVELS:
        text = program.ir(level)
        module = read(text)
        assert write(module) == text
        assert_same(run(module, inputs)[0], case.expected(inputs), f"{case} at {level}")
    assemble(program.ptx)


@pytest.mark.gpu
@on_random_matmuls
def test_the_gpu_agrees(case):
    check(case, case.compile(arch=None), ["gpu"])
