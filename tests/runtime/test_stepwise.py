"""Loops whose conditions and bounds lie in tensors, so that the host must wait for the GPU."""

import numpy as np
import pytest

import warploom as wl

from ..support.commands import command

DOUBLING = """func.func @main(%x: tensor<3xi32>, %limit: i32) -> (tensor<3xi32>, tensor<3xi32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %doubled = scf.while (%t = %x) : (tensor<3xi32>) -> tensor<3xi32> {
    %first = tensor.extract %t[%c0] : tensor<3xi32>
    %more = arith.cmpi slt, %first, %limit : i32
    scf.condition(%more) %t : tensor<3xi32>
  } do {
  ^bb0(%t: tensor<3xi32>):
    %twice = arith.addi %t, %t : tensor<3xi32>
    scf.yield %twice : tensor<3xi32>
  }
  %second = tensor.extract %x[%c1] : tensor<3xi32>
  %count = arith.index_cast %second : i32 to index
  %filled = scf.for %i = %c0 to %count step %c1 iter_args(%t = %x) -> tensor<3xi32> {
    %next = tensor.insert %limit into %t[%i] : tensor<3xi32>
    scf.yield %next : tensor<3xi32>
  }
  return %doubled, %filled : tensor<3xi32>, tensor<3xi32>
}"""
CASES = [([1, 2, 3], [[16, 32, 48], [10, 10, 3]]), ([10, 0, 3], [[10, 0, 3], [10, 0, 3]])]


@pytest.mark.parametrize("level", ["graph", "tile", "async", "ptx"])
def test_the_data_decide_the_number_of_trips(level):
    program = wl.compile(DOUBLING)
    for x, wanted in CASES:
        assert [y.tolist() for y in program.interpret(np.int32(x), 10, level=level)] == wanted


def test_the_loops_dialect_holds_the_read():
    printed = command("warploom-opt", "-p", "loops-fuse", stdin=DOUBLING).stdout
    assert printed.count("host.read") == 4
    x, wanted = CASES[0]
    assert [y.tolist() for y in wl.compile(printed).interpret(np.int32(x), 10)] == wanted


def test_each_call_on_a_gpu_reads_its_own_flags(gpu_library, tmp_path):
    wl.compile(DOUBLING).save(tmp_path / "loop.warploom")
    for program in (wl.compile(DOUBLING), wl.load(tmp_path / "loop.warploom")):
        for x, wanted in CASES:
            results = program(gpu_library.put(np.int32(x)), 10)
            assert [gpu_library.get(y).tolist() for y in results] == wanted


def test_such_a_loop_cannot_be_captured(gpu_library):
    program, x = wl.compile(DOUBLING), gpu_library.put(np.int32([1, 2, 3]))
    with gpu_library.capture(), pytest.raises(wl.ArgumentError, match="cannot be captured in a CUDA graph"):
        program(x, 10)


def test_a_report_assumes_one_trip():
    program = wl.compile(DOUBLING)
    launches = sum(kernel["launches"] for kernel in program.explain().data["kernels"])
    assert launches == len(program.launches(np.int32([0, 0, 0]), 1)) > 0
