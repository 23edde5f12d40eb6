"""The checker reports every mutant that breaks a kernel's protocol, at the `async` level.

A mutant that survives shows either a gap in the checker or a redundant op in the compiler's output.
`pytest -s` prints how many the checker reports.
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import warploom as wl
from warploom.dialects import async_copy, host, mma
from warploom.dialects.reader import read
from warploom.dialects.warp import RoleOp
from warploom.interpreter import run

from ..support.matmuls import Matmul
from ..support.mutants import mutants
from ..support.ptxas import assemble

EXAMPLES = Path(__file__).parents[2] / "examples"


def matmul(case, *depths, **options):
    program = wl.compile(case.source, tile=(128, 128, 64), stages=2, **options)
    return program, [replace(case, k=k).inputs() for k in (case.k, *depths)]


def integers(*shapes):
    return [np.random.default_rng(0).integers(-1, 2, shape).astype(bfloat16) for shape in shapes]


def chained():
    source = (EXAMPLES / "chained.mlir").read_text().replace("384", "?")
    inputs = [[*integers((512, 128), (128, hidden), (hidden, 128)), 384] for hidden in (384, 128)]
    return wl.compile(source, blocks=1, stages=2), inputs


# Each block has several tiles. Some kernels run a short loop too: a long one lets one ring hide a fault in
# what comes after it.
KERNELS = {
    "multicast": lambda: matmul(Matmul(512, 128, 256, result="bf16"), cluster=2, blocks=2),
    "plain loads": lambda: matmul(Matmul(256, 125, 255, result="bf16", dynamic="nk"), 63, blocks=1),
    "cp.async": lambda: matmul(Matmul(256, 128, 196, result="f16"), blocks=1),
    "chained": chained,
    "by hand": lambda: (wl.compile(EXAMPLES / "async_matmul.mlir"), [integers((256, 512), (512, 256))]),
}


def verdict(mutant, inputs):
    try:
        for arguments in inputs:
            run(mutant.module, arguments)
    except wl.CheckError as error:
        assert "likely fix" in str(error)
        return type(error).__name__
    # A role waits for its last `cp.async` before it exits, though the block outlives the copy anyway.
    if isinstance(mutant.op, async_copy.GroupOp) and mutant.op.kind.data == "fetches":
        assert isinstance(mutant.op.parent_op(), RoleOp), f"a mutant survives: {mutant}"
        return "harmless"
    # PTX lets a product follow another on the same accumulator with no fence. ptxas would put one back.
    assert isinstance(mutant.op, mma.FenceOp), f"a mutant survives: {mutant}"
    with pytest.raises(AssertionError, match="C7519"):
        assemble(wl.compile(mutant.module).ptx)
    return "noted by ptxas"


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_mutant_is_reported(kernel):
    program, inputs = KERNELS[kernel]()
    module = read(program.ir("async"))
    for arguments in inputs:
        np.testing.assert_array_equal(run(module, arguments)[0], program(*arguments))
    (name,) = {launch.name for arguments in inputs for launch in program.launches(*arguments)}
    (launch,) = (
        x for x in module.walk() if isinstance(x, host.LaunchOp) and f"{x.label.data}_kernel" == name
    )
    verdicts = Counter(verdict(mutant, inputs) for mutant in mutants(module, launch))
    print(f"{kernel}: {verdicts.total()} mutants, {dict(verdicts)}")
    assert verdicts["RaceError"] and verdicts["DeadlockError"]


@pytest.mark.parametrize("op", ["mbarrier.wait", "mbarrier.arrive", "async_copy.fence", "mma.wait"])
def test_the_compiler_does_not_repair_a_mutant(op):
    case = Matmul(64, 64, 192, result="bf16", options={"tile": (64, 64, 64), "stages": 2})
    lines = case.compile().ir("async").split("\n")
    lines.remove(next(line for line in lines if line.strip().startswith(op)))
    program = wl.compile("\n".join(lines))
    for level in "async", "ptx":
        with pytest.raises(wl.CheckError):
            program.interpret(*case.inputs(), level=level)
