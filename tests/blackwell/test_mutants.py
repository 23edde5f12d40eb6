"""The checker reports the mutants that break the protocols of tensor memory, at the `async` level."""

from collections import Counter

import pytest

import warploom as wl
from warploom import kernels
from warploom.dialects import host
from warploom.dialects.reader import read
from warploom.interpreter import run

from ..support.mutants import mutants
from .test_kernels import ARCH, integers, thorough


def matmul(rows=768, columns=32, **options):
    inputs = [[integers(rows, k), integers(k, columns)] for k in (48, 16)]
    return kernels.matmul.compile(*inputs[0], tile=(128, columns, 16), stages=2, arch=ARCH, **options), inputs


def paired(rows=768, **options):
    """Blocks pair up only if their right operand is the one that is most worth sharing."""
    program, inputs = matmul(rows, 128, **options)
    assert "cta_group::2" in program.ptx
    return program, inputs


@wl.kernel
def chain(x, w, y):
    for i in wl.grid(x.shape[0], step=128):
        rows, total = x.load((i, 0), (128, 16)), wl.zeros((128, 16), wl.f32)
        for j in range(0, w.shape[0], 16):
            total = total * 0.5 + (rows @ w.load((j, 0), (16, 16)).T).astype(x.dtype) @ w.load(
                (j, 0), (16, 16)
            )
        y.store((i, 0), total)


def chained():
    inputs = [[integers(384, 16), integers(n, 16), integers(384, 16)] for n in (64, 16)]
    return chain.compile(*inputs[0], arch=ARCH, blocks=1, stages=2), inputs


KERNELS = {
    "one block": lambda: matmul(blocks=1),
    "multicast": lambda: matmul(blocks=2),
    "pair": lambda: paired(blocks=2),
    "in role": chained,
    "claims": lambda: matmul(rows=2560),
    "fallback": lambda: paired(rows=5120, cluster=4),
}


def ends_its_role(op):
    return (
        op.name == "scf.for"
        and op.next_op is None
        and not any(x.name == "async_copy.load" for x in op.walk())
    )


def reported(module, inputs):
    try:
        for arguments in inputs:
            run(module, arguments)
    except wl.CheckError as error:
        assert "likely fix" in str(error)
        return type(error).__name__
    return None


@pytest.mark.parametrize(
    ("kernel", "most_spare"),
    [
        ("pair", 6),
        pytest.param("multicast", 5, marks=thorough),
        pytest.param("one block", 7, marks=thorough),
        pytest.param("in role", 6, marks=thorough),
        pytest.param("claims", 8, marks=thorough),
        pytest.param("fallback", 9, marks=thorough),
    ],
)
def test_only_a_fence_that_another_repeats_can_be_deleted(kernel, most_spare):
    program, inputs = KERNELS[kernel]()
    module, name = read(program.ir("async")), program.launches(*inputs[0])[0].name
    (launch,) = (
        x for x in module.walk() if isinstance(x, host.LaunchOp) and f"{x.label.data}_kernel" == name
    )
    assert not reported(module, inputs)
    verdicts = Counter()
    for mutant in mutants(module, launch):
        verdicts[verdict := reported(mutant.module, inputs)] += 1
        # The passes fence each handover by itself, even where the one beside it would do for both.
        spare = mutant.op.name in ("mma.order", "mma.complete", "warp.sync")
        # A pair's loader sees its ring emptied before it ends, which the barrier before `mma.free` implies.
        draining = (
            mutant.op.name == "mbarrier.wait"
            and kernel in ("pair", "fallback")
            and ends_its_role(mutant.op.parent_op())
        )
        assert verdict or spare or draining, str(mutant)
    print(f"{kernel}: {verdicts.total()} mutants, {dict(verdicts)}")
    assert verdicts["RaceError"] and verdicts["DeadlockError"] and verdicts[None] <= most_spare


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("arrivals 2 fallback 1", "arrivals 2"),
        pytest.param("arrivals 2 fallback 1", "arrivals 1", marks=thorough),
        pytest.param("everywhere pair", "both pair", marks=thorough),
    ],
)
def test_a_kernel_must_suit_both_sizes_of_cluster(old, new):
    program, inputs = paired(rows=3072, cluster=4)
    text = program.ir("async")
    assert old in text
    with pytest.raises(wl.CheckError):
        wl.compile(text.replace(old, new)).interpret(*inputs[0], level="ptx")


@pytest.mark.parametrize(
    "step",
    [
        "mma.order before",
        *(
            pytest.param(step, marks=thorough)
            for step in [
                "mma.order after",
                "mma.complete loads",
                "mma.complete stores",
                "mma.signal",
                "mma.free",
            ]
        ),
    ],
)
def test_both_levels_miss_each_kind_of_step(step):
    program, inputs = chained()
    lines = [line for line in program.ir("async").split("\n") if not line.strip().startswith(step)]
    mutant = wl.compile("\n".join(lines))
    for level in ("async", "ptx"):
        with pytest.raises(wl.CheckError):
            mutant.interpret(*inputs[0], level=level)
