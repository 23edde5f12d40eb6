"""What the page on MLIR claims: its list of ops, and that real parsers and warploom read each other."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from warploom.dialects.reader import read
from warploom.dialects.registry import context
from warploom.dialects.writer import write
from warploom.interpreter.graph import run_graph
from warploom.interpreter.graph.machine import MEANINGS
from warploom.passes.graph.tracing.shaped import RULES
from warploom.tools.reference import graph_ops

from ..support.graphs import assert_close, normal, run

PAGE = (Path(__file__).parents[2] / "docs" / "mlir.md").read_text(encoding="utf-8")
PROGRAM = """func.func @main(%a: tensor<4x5xf32>, %b: tensor<5x3xf32>) -> tensor<4x3xf32> {
  %zeros = arith.constant dense<0.0> : tensor<4x3xf32>
  %c = linalg.matmul ins(%a, %b : tensor<4x5xf32>, tensor<5x3xf32>) outs(%zeros : tensor<4x3xf32>)
      -> tensor<4x3xf32>
  %d = math.absf %c : tensor<4x3xf32>
  return %d : tensor<4x3xf32>
}"""
PASSES = {
    "generic form": ["--mlir-print-op-generic"],
    "parallel loops": ["--one-shot-bufferize", "--convert-linalg-to-parallel-loops"],
    "affine loops": [
        "--one-shot-bufferize=bufferize-function-boundaries",
        "--convert-linalg-to-affine-loops",
    ],
}


def test_the_pages_list_of_ops_is_whole_and_true():
    table = PAGE.partition("## The ops")[2].partition("###")[0]
    listed, in_full = set(), set()
    for dialect, cell in re.findall(r"^\| `(\w+)` \| (.*)", table, re.MULTILINE):
        names = " ".join(re.findall(r"`(.*?)`", cell)).split()
        listed |= {f"{dialect}.{name}" for name in names}
        in_full |= set() if "reference" in cell else {dialect}
    supported = graph_ops()
    assert listed <= supported
    assert {name.partition(".")[0] for name in supported} - in_full == {"arith", "linalg", "math"}
    assert {name for name in supported if name.partition(".")[0] in in_full} <= listed
    assert all(map(context().get_optional_op, supported))


def test_the_compiler_takes_every_op_on_arrays_that_the_interpreter_does():
    on_arrays = {name for name in MEANINGS if name.startswith(("tensor.", "memref.", "bufferization."))}
    traced_elsewhere = {"memref.dim", "memref.load", "tensor.dim", "tensor.extract", "tensor.pad"}
    assert on_arrays - RULES.keys() == traced_elsewhere


@pytest.mark.parametrize("passes", PASSES)
@pytest.mark.parametrize("tool", ["iree-opt", "mlir-opt"])
def test_a_real_parser_reads_what_is_printed_and_its_output_compiles(tool, passes):
    if not (path := shutil.which(tool, path=sysconfig.get_path("scripts")) or shutil.which(tool)):
        pytest.skip(f"needs {tool}; the extra `stablehlo` has iree-opt")
    printed = write(read(PROGRAM), locations=True)
    text = subprocess.run(
        [path, *PASSES[passes]], input=printed, capture_output=True, text=True, check=True
    ).stdout
    a, b = normal((4, 5), (5, 3))
    for (found,) in (run_graph(read(text), [a, b]), run(text, [a, b])):
        assert_close(found, abs(a @ b))
