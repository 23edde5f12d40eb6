"""Kernels are compiled one by one: each distinct one once, and each variant when a call first needs it."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import warploom as wl
from warploom.frontend import parallel, variants
from warploom.frontend.compile import levels_for
from warploom.lowering import to_ptx

from ..support import corpus
from ..support.graphs import normal


@pytest.fixture
def lowered(monkeypatch, tmp_path):
    """The label of each kernel that is lowered to PTX in this process, which starts with an empty cache."""
    monkeypatch.setenv("WARPLOOM_CACHE_DIR", str(tmp_path / "cache"))
    labels, lower = [], to_ptx._lower_launch
    monkeypatch.setattr(to_ptx, "_lower_launch", lambda op, *x: labels.append(op.label.data) or lower(op, *x))
    return labels


def doubled(x):
    return x * 2


def in_steps(x, STEPS: wl.Const):
    for step in STEPS:
        for i in wl.grid(x.shape[0], step=32):
            x.store(i, x.load(i, 32) + step)


(X,) = normal((8, 64))
STRIDED = np.repeat(X, 2, axis=1)[:, ::2]


def test_the_general_variant_waits_for_a_call_that_needs_it(lowered):
    program = wl.compile(wl.trace(doubled, X))
    (fast,) = program.launches(X)
    assert len(lowered) == 1
    with ThreadPoolExecutor(4) as threads:
        ((general,),) = set(map(tuple, threads.map(program.launches, [STRIDED] * 4)))
    assert lowered == [lowered[0], f"{lowered[0]}_strided"] and program.launches(X) == [fast]
    assert all(x.ptx[x.ptx.index(".visible") :] in program.ptx for x in (fast, general))
    assert len(lowered) == 2


def test_a_saved_program_holds_every_variant(lowered, tmp_path):
    wl.compile(wl.trace(doubled, X)).save(tmp_path / "saved")
    assert "strided" in wl.load(tmp_path / "saved").launches(STRIDED)[0].name and len(lowered) == 2


def test_the_interpreter_lowers_only_what_a_call_runs(lowered):
    program = wl.compile(wl.trace(doubled, X))
    for x in (X, X, STRIDED):
        assert np.array_equal(program.interpret(x, level="ptx"), 2 * X)
    assert [label.endswith("_strided") for label in lowered] == [False, False, True, True]


def test_other_programs_find_a_kernel_in_the_cache(lowered):
    for steps, count in [((1, 1, 1), 1), ((1, 1, 1), 1), ((2, 1, 2, 1), 2)]:
        launches = wl.kernel(in_steps).compile(X[0], steps).launches(X[0])
        assert len(launches) == len(steps) and len(set(launches)) == len(lowered) == count


def test_a_cached_kernel_reports_the_line_of_its_own_program(lowered):
    def one(x, i):
        return x[i]

    def other(x, i, unused):
        return x[i]

    i = np.array([1, 2])
    for function, arguments in [(one, (X, i)), (other, (X, i, X))]:
        (kernel,) = wl.compile(wl.trace(function, *arguments))._plan.kernels
        assert f"test_variants.py:{function.__code__.co_firstlineno + 1}:" in kernel.messages[0]
    assert len(lowered) == 1


def test_any_entry_may_be_deleted(lowered, tmp_path):
    source = wl.trace(doubled, X)
    whole = wl.compile(source).ptx
    for entry in list((tmp_path / "cache").iterdir()):
        entry.unlink()
        assert wl.compile(source).ptx == whole
    assert len(lowered) == 4


def test_workers_give_the_same_kernels(lowered, monkeypatch):
    monkeypatch.setenv("WARPLOOM_CACHE_MB", "0")
    expected, count = wl.kernel(in_steps).compile(X[0], (1, 2))._plan.kernels, len(lowered)
    monkeypatch.setattr(parallel, "_processors", lambda: 2)
    monkeypatch.setattr(variants, "KERNELS_PER_WORKER", 1)
    assert wl.kernel(in_steps).compile(X[0], (1, 2))._plan.kernels == expected and len(lowered) < 2 * count


@pytest.mark.parametrize("name", corpus.NAMES[:: 1 if os.environ.get("WARPLOOM_THOROUGH") else 24])
def test_kernels_are_the_same_as_in_a_whole_module(name):
    def bodies(plan):
        return {re.sub(rf"\b{kernel.name}\b", "", kernel.ptx) for kernel in plan.kernels}

    apart, together = (
        wl.compile(corpus.path_of(name))._plan.whole(),
        levels_for(corpus.path_of(name), {}).plan(),
    )
    assert bodies(apart) == bodies(together) and apart.parameters == together.parameters
