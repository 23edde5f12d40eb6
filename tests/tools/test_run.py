"""warploom-run, from its command line."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from xdsl.passes import ModulePass

from warploom.dialects import mbarrier, tile
from warploom.dialects.levels import entry_of
from warploom.dialects.reader import read
from warploom.errors import DeviceError
from warploom.frontend import progress
from warploom.lowering.pipelines import pipeline
from warploom.tools.run import running
from warploom.tools.run.comparison import compare
from warploom.tools.run.data import inputs_of

from ..support import corpus
from ..support.commands import command

EXAMPLES = Path(__file__).parents[2] / "examples"
MATMUL, SAXPY = corpus.path_of("matmul_f16"), corpus.path_of("saxpy_dyn_f32")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def run(*arguments):
    status, stdout, stderr = command("warploom-run", *arguments)
    assert status == 0, stderr
    return stdout


def refusal(*arguments):
    status, _, stderr = command("warploom-run", *arguments)
    assert status != 0 and stderr.startswith("warploom-run: error: ") and "internal error" not in stderr
    return stderr


@pytest.mark.parametrize("device", DEVICES)
def test_the_readmes_command(device):
    assert "check passed" in run(EXAMPLES / "matmul.mlir", "--check", "--device", device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["bmm_bf16", "hand_memref_gemv_f32", "argmax_f32"])
def test_inputs_and_outputs_travel_in_files(name, device, tmp_path):
    given, output = corpus.CORPUS / f"{name}.npz", tmp_path / "results"
    run(corpus.path_of(name), "--inputs", given, "--output", output, "--device", device, "--check")
    with np.load(output) as found, np.load(given) as expected:
        assert list(found) == [key for key in expected if key.startswith("out")]
        for key, result in zip(found, corpus.INDEX[name]["results"]):
            assert found[key].dtype == expected[key].dtype
            assert np.linalg.norm(found[key] - expected[key]) <= result["tol"] * np.linalg.norm(expected[key])


def test_inputs_come_from_standard_input(tmp_path):
    program, given = corpus.path_of("argmax_f32"), corpus.CORPUS / "argmax_f32.npz"
    piped = command("warploom-run", program, "--level", "graph", "--inputs", "-", stdin=given.read_bytes())
    assert (
        piped.stdout.splitlines()[1:] == run(program, "--level", "graph", "--inputs", given).splitlines()[1:]
    )
    assert "<stdin>: not a file of arrays" in refusal(program, "--inputs", "-")
    assert "not both" in refusal("-", "--inputs", "-")


NARROW = """
func.func @f(%a: tensor<64xTYPE>, %b: tensor<64xf32>) -> (tensor<64xf32>, tensor<64xTYPE>, tensor<64xf32>) {
  %wide = arith.extf %a : tensor<64xTYPE> to tensor<64xf32>
  %sum = arith.addf %wide, %b : tensor<64xf32>
  %narrow = arith.truncf %sum : tensor<64xf32> to tensor<64xTYPE>
  %back = arith.extf %narrow : tensor<64xTYPE> to tensor<64xf32>
  return %sum, %narrow, %back : tensor<64xf32>, tensor<64xTYPE>, tensor<64xf32>
}"""


@pytest.mark.parametrize("type", ["f8E5M2", "f8E4M3FN", "bf16"])
def test_a_narrow_type_hides_no_wrong_result(type, tmp_path, monkeypatch):
    (path := tmp_path / "narrow.mlir").write_text(NARROW.replace("TYPE", type))
    assert "check passed" in run(path, "--device", "cpu", "--check")
    honest = running._on_cpu
    for number, factor in [(0, 0), (0, 1.001), (1, 0), (1, 0.8), (2, 0), (2, 0.95)]:

        def spoiled(*arguments, number=number, factor=factor):
            outcome = honest(*arguments)
            outcome.results[number][...] = outcome.results[number].astype(np.float32) * factor
            return outcome

        monkeypatch.setattr(running, "_on_cpu", spoiled)
        assert f"disagrees on out{number};" in refusal(path, "--device", "cpu", "--check")


def test_random_inputs_follow_the_seed_and_the_sizes():
    def last_line(*flags):
        return run(SAXPY, "--level", "graph", *flags).splitlines()[-1]

    assert last_line() == last_line("--seed", 0) != last_line("--seed", 1)
    assert last_line().startswith("out0 float32[264]: ")
    assert last_line("--size", 0).startswith("out0 float32[0]")
    assert last_line("--shape", "in1=5", "--shape", "in2=5").startswith("out0 float32[5]")


def test_only_weights_are_scaled_down():
    inputs = inputs_of(entry_of(read(corpus.path_of("addmm_f16"))))
    assert [input.is_weight for input in inputs] == [False, False, True]


def test_without_a_gpu_auto_interprets_and_cuda_refuses(monkeypatch):
    def no_device():
        raise DeviceError("there is no GPU to run on")

    monkeypatch.setattr(running, "device", no_device)
    assert "on the CPU at the tile level" in run(SAXPY)
    assert refusal(SAXPY, "--device", "cuda") == "warploom-run: error: there is no GPU to run on\n"


def test_a_hand_written_kernel_is_checked_against_its_own_level():
    stdout = run(EXAMPLES / "async_matmul.mlir", "--device", "cpu", "--check")
    assert "at the ptx level" in stdout and "agree with the async level" in stdout


def test_a_level_is_not_checked_against_itself():
    stdout = run(EXAMPLES / "async_matmul.mlir", "--level", "async", "--check")
    assert "the checker found no fault, but nothing was compared" in stdout and "check passed" not in stdout


@pytest.mark.parametrize(
    ("name", "text", "remedy"),
    [("k.py", "import warploom", 'program.ir("tile")'), ("k.ptx", ".version 8.2", "leave out `-t ptx`")],
)
def test_python_and_ptx_are_told_from_ir(tmp_path, name, text, remedy):
    (tmp_path / name).write_text(text)
    assert remedy in refusal(tmp_path / name)


def test_only_the_chosen_blocks_are_compared():
    stdout = run(
        MATMUL, "--level", "async", "--tile", "64,64,64", "--only-blocks", "0", "--cluster", 1, "--check"
    )
    assert "in the 4,096 elements written" in stdout
    assert "wrote nothing" in refusal(MATMUL, "--level", "async", "--only-blocks", "999", "--check")


def test_a_long_run_shows_its_progress(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert "tile level: 1 of " in command("warploom-run", MATMUL, "--device", "cpu").stderr


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"in0": np.float32(1)}, "takes in0, in1, in2, but the file holds in0"),
        (
            {"in0": 1.0, "in1": np.ones(3), "in2": np.ones(3)},
            "in0 is float64[], but the program takes float32[]",
        ),
        ({"in0": np.float32(1), "in1": np.ones((3, 1), "f4"), "in2": 0}, "in1 is float32[3, 1], but"),
        ({"in0": np.array([{}]), "in1": 0, "in2": 0}, "not a file of arrays"),
        ({"in0": np.float32(1), "in1": np.ones(3, "f4"), "in2": np.ones(4, ">f4")}, "saxpy_dyn_f32.mlir:"),
    ],
)
def test_wrong_arrays(arrays, message, tmp_path):
    np.savez(tmp_path / "in.npz", **arrays)
    assert message in refusal(
        SAXPY, "--device", "cpu", "--inputs", tmp_path / "in.npz", "--output", tmp_path / "out"
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--inputs", "missing.npz"], "missing.npz: cannot read the file"),
        (["--inputs", MATMUL], "not a file of arrays"),
        (["--arch", "sm_12"], "sm_12"),
        (["--tile", "big"], "'big' is not a whole number"),
        (["--entry", "other"], "no function named 'other'"),
        (["--shape", "in1=3x3"], "but it is float32[?]"),
        (["--shape", "in7=3"], "takes 3 arguments"),
        (["--size", 10**15], "not enough memory"),
        (["--device", "cuda", "--level", "tile"], "drop --device cuda"),
    ],
)
def test_a_refusal_is_one_line(flags, message):
    stderr = refusal(SAXPY, *flags)
    assert message in stderr and stderr.count("\n") == 1


@dataclass(frozen=True)
class SubtractInstead(ModulePass):
    name = "subtract-instead"

    def apply(self, ctx, op):
        for nested in op.walk():
            if isinstance(nested, tile.ElementwiseOp) and tile.function_of(nested) == "add":
                nested.properties["function"] = tile.Word("sub")


@dataclass(frozen=True)
class ForgetToArrive(ModulePass):
    name = "forget-to-arrive"

    def apply(self, ctx, op):
        for arrive in [nested for nested in op.walk() if isinstance(nested, mbarrier.ArriveOp)]:
            arrive.detach()
            arrive.erase()


@pytest.mark.parametrize(
    ("file", "level", "fault", "symptom"),
    [
        (SAXPY, "tile", SubtractInstead(), "result 0 differs"),
        (MATMUL, "async", ForgetToArrive(), "the program fails"),
    ],
)
def test_bisect_names_a_planted_pass(file, level, fault, symptom, monkeypatch):
    def broken(last, options, start):
        return [*pipeline(level, options, start), fault, *pipeline(last, options, level)]

    monkeypatch.setattr(running, "pipeline", broken)
    stderr = refusal(file, "--bisect")
    assert f"the first pass at fault is {fault.name} " in stderr and symptom in stderr


def test_bisect_clears_the_real_passes():
    assert "no pass is at fault" in run(SAXPY, "--bisect")


@pytest.mark.parametrize(("wrong", "agrees"), [(1.0001, True), (2, False), (np.nan, False), (np.inf, False)])
def test_one_wrong_element_among_a_million_fails_the_check(wrong, agrees):
    reference = np.ones(1_000_000, np.float32)
    reference[:2] = np.nan, -np.inf
    result = reference.copy()
    result[7] = wrong
    assert compare(result, reference, 4e-3).agrees == agrees


def test_a_small_error_everywhere_fails_the_check():
    assert not compare(np.full(9, 1.01), np.ones(9), 4e-3).agrees
    assert not compare(np.array([1, 2]), np.array([1, 3]), 1).agrees
