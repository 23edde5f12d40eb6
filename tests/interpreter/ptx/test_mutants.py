"""Break one step of a generated kernel's synchronisation in its PTX, and the checker must object.

A mutant may survive only for a reason given in `HARMLESS`, and must then compute the right result with its
warps shuffled too. Run with `-s` to see the counts.
"""

import re
from collections import Counter

import ml_dtypes
import numpy as np
import pytest

from warploom import kernels
from warploom.errors import CheckError
from warploom.interpreter import plan
from warploom.interpreter.ptx import launch

from ...support.matmuls import THOROUGH, Matmul
from ...support.ptx_text import shuffle_warps

ORDERING = re.compile(
    r"(@!?%\w+ )?(mbarrier\.|bar\.|barrier\.|fence\.|setmaxnreg\.dec|wgmma\.(fence|commit|wait)"
    r"|cp\.async\.(mbarrier|(bulk\.)?(commit|wait)))"
)
# The instructions whose last operand is a count, and how much to change it by.
COUNTS = {
    r"mbarrier\.init": (-1, 1),
    r"expect_tx": (-16, 16),
    r"wait_group": (1,),
    r"bar\.(sync|arrive)": (-32, 32),
    r"multicast": (-1,),
}


def changes(line):
    """Each way to break one instruction: what to call it, and its new text."""
    if waits := re.fullmatch(r"(mbarrier\.try_wait\S+ (%\w+), \S+) (%\w+);", line):
        yield "deleted", f"mov.pred {waits[2]}, 1;"
        yield "flipped", f".reg .b32 %flipped; xor.b32 %flipped, {waits[3]}, 1; {waits[1]} %flipped;"
    elif ORDERING.match(line):
        yield "deleted", ""
    if count := re.fullmatch(r"(.* )(\d+);", line):
        for pattern, steps in COUNTS.items():
            if re.search(pattern, line):
                yield from ((f"{step:+}", f"{count[1]}{int(count[2]) + step};") for step in steps)


def mutants(ptx):
    lines = ptx.split("\n")
    for number, line in enumerate(map(str.strip, lines)):
        for change, new in changes(line):
            yield f"{change} {line}", number + 1, "\n".join([*lines[:number], new, *lines[number + 1 :]])


def matmul(m, n, k, storage=("dense", "dense"), **options):
    case = Matmul(m, n, k, result="bf16", storage=storage, options={"stages": 2, **options})
    return case.compile(), case.inputs()


def shipped(function, *shapes, **options):
    random = np.random.default_rng(0)
    inputs = [random.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in shapes]
    return function.compile(*inputs, arch="sm_90a", **options), inputs


# Rings wrap and blocks take several tiles, so that every wait has work to do.
QUICK = {
    "matmul": lambda: matmul(128, 64, 192, tile=(64, 64, 64), cluster=1, blocks=1),
    "cluster": lambda: matmul(256, 64, 192, tile=(64, 64, 64), cluster=2, blocks=2),
}
SLOW = {
    "two consumers": lambda: matmul(256, 256, 320, tile=(128, 128, 64), cluster=2, blocks=2, stages=3),
    "unaligned": lambda: matmul(128, 63, 191, tile=(64, 64, 64), cluster=1, blocks=1),
    "no TMA": lambda: matmul(128, 60, 188, tile=(64, 64, 64), cluster=1, blocks=1),
    "softmax": lambda: shipped(kernels.softmax, (4, 8192)),
    "attention": lambda: shipped(
        kernels.attention, (1, 4, 192, 64), *[(1, 4, 300, 64)] * 2, blocks=1, stages=2
    ),
}
PROGRAMS = QUICK | SLOW if THOROUGH else QUICK

# Mutants that leave the protocol whole: their pattern, how many a kernel may have, and in which kernels.
HARMLESS = [
    # Nothing but wgmma has touched the registers since an earlier fence, as in later iterations of a K loop.
    (r"deleted wgmma\.fence", 1, PROGRAMS),
    (r"deleted wgmma\.fence", 1, ["attention"]),
    # Before the epilogue reuses its buffer, a ring that has wrapped has ordered the warps already.
    (r"deleted bar\.sync", 1, ["unaligned", "no TMA"]),
    # A producer's last wait before it exits, for copies that the consumers have already awaited by mbarrier.
    (r"(deleted|\+1) cp\.async\.(commit|wait)_group", 3, ["no TMA"]),
    # The wait for a free slot of Q, which the waits for the next tile's slots of K imply.
    (r"deleted mbarrier\.try_wait", 1, ["attention"]),
    # The gathering of lanes before Q is released, though only wgmma has read it.
    (r"deleted bar\.warp\.sync", 1, ["attention"]),
]


@pytest.mark.parametrize("name", PROGRAMS)
def test_mutants(name, monkeypatch):
    program, inputs = PROGRAMS[name]()

    def run(mutate):
        monkeypatch.setattr(plan, "launch", lambda ptx, *rest: launch(mutate(ptx), *rest))
        return program.interpret(*inputs, level="ptx").tobytes()

    texts = []
    expected = run(lambda ptx: texts.append(ptx) or ptx)
    (original,) = texts
    excuses = [pattern for pattern, count, names in HARMLESS if name in names for _ in range(count)]
    outcomes, unexplained = Counter(), []
    for description, line, text in mutants(original):
        try:
            result = run(lambda _, text=text: text)
        except CheckError as error:
            assert "likely fix" in str(error)
            outcomes[type(error).__name__] += 1
            continue
        outcomes["survived"] += 1
        with monkeypatch.context() as patch:
            shuffle_warps(patch, seed=line)
            assert result == expected == run(lambda _, text=text: text), description
        if excuse := next((pattern for pattern in excuses if re.match(pattern, description)), None):
            excuses.remove(excuse)
        else:
            unexplained.append(f"line {line}: {description}")
    print(f"\n{name}: {outcomes.total()} mutants: {dict(outcomes)}")
    assert not unexplained, "\n".join(unexplained)
    assert outcomes.total() > outcomes["survived"]
