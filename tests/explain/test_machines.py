"""The models of a systolic array and of a dataflow machine."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from warploom import kernels
from warploom.explain.machines.array import STATIONARY, SystolicArray

from ..support.commands import command
from ..support.matmuls import Matmul

SHAPES = [(8, 8, 8), (20, 12, 10), (32, 48, 24), (5, 17, 33)]  # M, N, K
# "Total Cycles" from SCALE-Sim 3.0.0 for those shapes: GEMM input, 64 kB buffers, calculated bandwidth.
SCALE_SIM = {
    (8, 8, "weight"): [29, 167, 971, 404],
    (8, 8, "output"): [21, 143, 911, 140],
    (8, 8, "input"): [29, 203, 839, 194],
    (4, 16, "weight"): [59, 125, 971, 485],
    (4, 16, "output"): [51, 139, 1007, 203],
    (4, 16, "input"): [59, 203, 839, 350],
}


def study(machine, program, *arguments):
    return program.explain(*arguments, machine=machine).data


@pytest.mark.parametrize("settings", SCALE_SIM)
def test_the_array_multiplies_in_the_cycles_of_the_closed_form(settings):
    array, rng = SystolicArray(*settings), np.random.default_rng(0)
    for m, n, k in SHAPES:
        left, right = rng.integers(-9, 10, (m, k)), rng.integers(-9, 10, (k, n))
        result, cycles = array.multiply(left, right)
        assert np.array_equal(result, left @ right) and cycles == array.cost(m, n, k).cycles


@pytest.mark.parametrize("settings", SCALE_SIM)
def test_scale_sim_differs_by_its_numbering_and_by_the_drain(settings):
    array = SystolicArray(*settings)
    for shape, theirs in zip(SHAPES, SCALE_SIM[settings]):
        cost = array.cost(*shape)
        assert cost.cycles == theirs + 1 + cost.folds * array.rows * (array.stationary == "output")


@pytest.fixture(scope="module")
def matmul():
    return Matmul(128, 64, 100, options={"tile": (64, 64, 64)})


@pytest.mark.parametrize("stationary", STATIONARY)
def test_a_program_runs_on_the_array(matmul, stationary):
    data = study(f"systolic,rows=16,columns=32,stationary={stationary}", matmul.compile())
    assert data["cycles"] == 4 * SystolicArray(16, 32, stationary).cost(64, 64, 64).cycles
    assert data["utilisation"] == pytest.approx(128 * 64 * 100 / (data["cycles"] * 16 * 32))
    assert data["difference"] < 1e-6


def test_dataflow_of_a_matmul(matmul):
    data = study("dataflow,compute_units=2,lanes=16", matmul.compile())
    assert data["off_chip_bytes"] == 2 * (128 * 100 + 2 * 100 * 64) + 4 * 128 * 64
    assert data["kernels"][0]["slowest stage"].startswith("matmul")
    assert 1 <= data["cycles"] / (128 * 64 * 100 / 32) < 1.02
    assert sorted(row["bytes"] for row in data["channels"]) == [2 * 64 * 64 * size for size in (2, 2, 4)]
    assert not study("dataflow,memory_units=1", matmul.compile())["kernels"][0]["fits"]


def test_fused_softmax_reads_and_writes_once():
    x = np.zeros((64, 1024), np.float32)
    data = study("dataflow", kernels.softmax.compile(x), x)
    assert data["off_chip_bytes"] == 2 * x.nbytes and data["unfused_off_chip_bytes"] >= 4 * x.nbytes


def test_fused_attention_keeps_its_scores_on_the_chip():
    x = np.zeros((1, 1, 768, 64), bfloat16)
    data = study("dataflow", kernels.attention.compile(x, x, x), x, x, x)
    assert data["off_chip_bytes"] == (2 + 2 * 768 // 192) * x.nbytes
    assert data["unfused_off_chip_bytes"] > data["off_chip_bytes"] + 2 * 4 * 768 * 768
    assert data["cycles"] < data["unfused_cycles"]


def test_the_scatter_matrix_is_a_nested_pipeline():
    kernel = runpy.run_path(Path(__file__).parents[2] / "examples" / "pipelines.py")["scatter_matrix"]
    arguments = np.zeros((640, 128), bfloat16), np.zeros(128, np.float32)
    data = study("dataflow", kernel.compile(*arguments), *arguments)
    runs = {row["stage"].split()[0]: row["runs"] for row in data["stages"]}
    assert (runs["vector"], runs["matmul"], runs["store"]) == (10, 10, 1)
    assert data["off_chip_bytes"] < data["unfused_off_chip_bytes"]


def test_the_command_line(matmul, tmp_path):
    (file := tmp_path / "matmul.mlir").write_text(matmul.source)
    figures, page = tmp_path / "model.json", tmp_path / "model.html"
    status, stdout, _ = command(
        "warploom-explain", file, "--machine", "dataflow", "--json", figures, "-o", page
    )
    assert status == 0 and "This is a model" in stdout and "<table>" in page.read_text()
    assert json.loads(figures.read_text())["flops"] == 2 * 128 * 64 * 100
    for bad, complaint in [
        ("tpu", "choose from"),
        ("systolic,rows=0", "whole number"),
        ("dataflow,x=1", "it has"),
    ]:
        status, _, stderr = command("warploom-explain", file, "--machine", bad)
        assert status == 1 and complaint in stderr
