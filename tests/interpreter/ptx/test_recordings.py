"""The simulator against what an H100 did, bit for bit. tests/data/recordings/README.md has the format."""

import json
from pathlib import Path

import numpy as np
import pytest

from warploom.errors import CheckError
from warploom.interpreter.ptx.decoding import TYPES
from warploom.interpreter.tensor_map import TensorMap

from ...support.ptx_text import load_registers, registers, simulate, store_registers, wait

RECORDINGS = Path(__file__).parents[2] / "data" / "recordings"
BARRIER = 65528  # Past every recorded image.


def cases(file, key="cases"):
    with np.load(RECORDINGS / f"{file}.npz") as archive:
        return [pytest.param(name, case, id=name) for name, case in json.loads(str(archive[key])).items()]


def arrays_of(file, name):
    with np.load(RECORDINGS / f"{file}.npz") as archive:
        return {key.partition("/")[2]: archive[key].copy() for key in archive if key.startswith(f"{name}/")}


def copy_image(argument, size, threads, to_shared):
    """Move `size` bytes between an argument and the start of shared memory."""
    label, shared, outside = f"$copy{int(to_shared)}", "[%r251]", "[%rd14]"
    data = registers(252, 4)
    move = (
        f"ld.global.v4.b32 {data}, {outside}; st.shared.v4.b32 {shared}, {data};"
        if to_shared
        else f"ld.shared.v4.b32 {data}, {shared}; st.global.v4.b32 {outside}, {data};"
    )
    return f"""
        bar.sync 0; shl.b32 %r250, %thread, 4;
        {label}: add.u32 %r251, %smem, %r250; mad.wide.u32 %rd14, %r250, 1, %arg{argument};
        {move}
        add.u32 %r250, %r250, {16 * threads}; setp.lt.u32 %p7, %r250, {size}; @%p7 bra {label};
        fence.proxy.async; bar.sync 0;
    """


def run_tma(case, memory, image):
    dtype, rank = TYPES[case["dtype"]], len(case["dims"])
    tensor = np.ndarray(case["dims"][::-1], dtype, memory, strides=[*case["strides"][::-1], dtype.itemsize])
    steps, nan_fill = case.get("steps", [1] * rank)[::-1], case.get("nan_fill", False)
    tensor_map = TensorMap(tensor, case["box"][::-1], case["swizzle"], steps=steps, nan_fill=nan_fill)
    box, tile = f"[%arg0, {{{', '.join(map(str, case['at']))}}}]", f"[%smem+{case['offset']}]"
    if case["model"] == "tma_load":
        copy = f"""
            @%first mbarrier.init.shared::cta.b64 [%smem+{BARRIER}], 1;
            @%first mbarrier.arrive.expect_tx.shared::cta.b64 _, [%smem+{BARRIER}], {case["expect_tx"]};
            @%first cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes \
                {tile}, {box}, [%smem+{BARRIER}];
            {wait(BARRIER, 0)}
        """
    else:
        reduce, add = (".reduce", ".add") if case.get("add") else ("", "")
        copy = f"""
            @%first cp{reduce}.async.bulk.tensor.{rank}d.global.shared::cta{add}.bulk_group {box}, {tile};
            cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
        """
    body = copy_image(1, image.size, 32, True) + copy + copy_image(1, image.size, 32, False)
    # All of `memory` is passed too: a store may run on past the end of a row.
    simulate(body, tensor_map, image, memory)


@pytest.mark.parametrize(("name", "case"), cases("tma"))
def test_tma(name, case):
    recorded = arrays_of("tma", name)
    run_tma(case, recorded["global_in"], recorded["smem_in"])
    changed = "smem" if case["model"] == "tma_load" else "global"
    np.testing.assert_array_equal(recorded[f"{changed}_in"], recorded[f"{changed}_out"])


@pytest.mark.parametrize(("name", "case"), cases("tma", "faults"))
def test_tma_faults(name, case):
    fault = "misaligned address" if "misaligned address" in case["error"] else "illegal instruction"
    assert fault in case["error"]
    with pytest.raises(CheckError, match=f"TMA would fault with {fault}"):
        run_tma(case, np.zeros(8192, np.uint8), np.zeros(4096, np.uint8))


def run_wgmma(case, recorded):
    sums, image = recorded["acc_in"].copy(), recorded["smem_in"]
    a_registers = recorded.get("a_regs", np.zeros((128, 0), np.uint32))
    count, sixteen_bits = sums.shape[1], case["dtype"] in ("f16", "bf16")
    body = copy_image(0, image.size, 128, True) + load_registers(1, 0, count)
    metadata = recorded.get("metadata", np.zeros((128, 0), np.uint32))
    body += load_registers(3, 160, metadata.shape[1])
    body += load_registers(2, 128, a_registers.shape[1]) + "wgmma.fence.sync.aligned;\n"
    for step, (a, b) in enumerate(recorded["descriptors"].tolist()):
        flags = [f"%r{160 + step}", case["selector"]] if metadata.size else []
        flags += [case["scale_d"] if step == 0 else 1]
        flags += [case["scale_a"], 1] * (case["acc"] != "s32")
        flags += [case["a_mn"]] * (sixteen_bits and not a_registers.size) + [case["b_mn"]] * sixteen_bits
        operands = [registers(0, count), registers(128 + 4 * step, 4) if a_registers.size else a, b, *flags]
        body += f"{case['instruction']} {', '.join(map(str, operands))};\n"
    body += "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;\n" + store_registers(
        1, 0, count
    )
    simulate(body, image, sums, a_registers, metadata, threads=128)
    return sums


@pytest.mark.parametrize(("name", "case"), cases("wgmma"))
def test_wgmma(name, case):
    recorded = arrays_of("wgmma", name)
    sums = run_wgmma(case, recorded)
    if "tolerance" not in case:
        np.testing.assert_array_equal(sums, recorded["acc_out"])
        return
    # How the hardware rounds inside a wgmma is not published. The bound is relative to the terms' magnitudes.
    bits = recorded["smem_in"].view(f"u{TYPES[case['dtype']].itemsize}")
    bits &= np.iinfo(bits.dtype).max >> 1
    magnitudes = run_wgmma(case, recorded).view(np.float32)
    errors = np.abs(sums.view(np.float32) - recorded["acc_out"].view(np.float32))
    assert (errors <= case["tolerance"] * magnitudes).all()


@pytest.mark.parametrize(("name", "case"), [x for x in cases("sparse") if x.id.startswith("wgmma")])
def test_sparse_wgmma(name, case):
    recorded = arrays_of("sparse", name)
    np.testing.assert_array_equal(run_wgmma(case, recorded), recorded["acc_out"])


@pytest.mark.parametrize(
    ("name", "case"), [*cases("mma"), *(x for x in cases("sparse") if x.id.startswith("mma"))]
)
def test_mma_sync(name, case):
    recorded = arrays_of("sparse" if "selector" in case else "mma", name)
    arrays = [recorded[field] for field in ("acc_in", "a_regs", "b_regs", "metadata") if field in recorded]
    body = "".join(load_registers(index, 4 * index, x.shape[1]) for index, x in enumerate(arrays))
    sums, left, right = (registers(4 * index, x.shape[1]) for index, x in enumerate(arrays[:3]))
    sparse = f", %r12, {case['selector']}" if "selector" in case else ""
    body += f"{case['instruction']} {sums}, {left}, {right}, {sums}{sparse};"
    simulate(body + store_registers(0, 0, 4), *arrays)
    np.testing.assert_array_equal(recorded["acc_in"], recorded["acc_out"])


@pytest.mark.parametrize(("name", "case"), cases("ldmatrix_stmatrix"))
def test_matrix_moves(name, case):
    recorded, count = arrays_of("ldmatrix_stmatrix", name), case["count"]
    image, values = recorded["smem_in"], recorded.get("regs_in", np.zeros((32, count), np.uint32))
    body = copy_image(0, image.size, 32, True) + load_registers(1, 8, 1) + "add.u32 %r8, %r8, %smem;"
    if case["model"] == "ldmatrix":
        body += f"{case['instruction']} {registers(0, count)}, [%r8];" + store_registers(2, 0, count)
        result, expected = values, recorded["regs_out"]
    else:
        body += load_registers(2, 0, count) + f"{case['instruction']} [%r8], {registers(0, count)};"
        body += copy_image(0, image.size, 32, False)
        result, expected = image, recorded["smem_out"]
    simulate(body, image, recorded["row_offsets"], values)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(("name", "case"), cases("cvt"))
def test_conversions(name, case):
    recorded, opcode = arrays_of("cvt", name), case["instruction"]
    if case["dtype"] in ("e4m3", "e5m2"):
        convert = f"{opcode} %h0, %r1, %r2; cvt.u32.u16 %r0, %h0;"
    else:
        convert = f"{opcode} %r0, %r1;" if case["dtype"] == "tf32" else f"{opcode} %r0, %r1, %r2;"
    results = np.zeros_like(recorded["regs_out"])
    body = load_registers(0, 1, 2) + convert + store_registers(1, 0, 1)
    simulate(body, recorded["regs_in"], results, threads=len(results))
    np.testing.assert_array_equal(results, recorded["regs_out"])
