"""What a call accepts and what it refuses. The checks are the same for the CPU and the GPU."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import warploom as wl
from warploom.runtime.memo import CAPACITY, Recent, fingerprint

from .programs import Foreign, compiled


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


def identity(type):
    return wl.compile(f"""
        ptx.kernel @unused parameters [] threads 32 cluster 1 shared 0 {{}}
        func.func @identity(%x: {type}) -> {type} {{ func.return %x : {type} }}""")


SHARED = ones(8)
REFUSALS = [
    ((1.0, ones(4)), r"axpy takes 3 arguments \(float32, float32\[\?\], float32\[\?\]\), but was given 2"),
    (("2", ones(4), ones(4)), r"argument 0 \(`alpha`\) must be a number, not str"),
    ((ones(1), ones(4), ones(4)), "must be a number, not ndarray"),
    ((10**400, ones(4), ones(4)), "does not fit float32"),
    ((1.0, [1.0] * 4, ones(4)), r"argument 1 \(`x`\) must be an array of float32\[\?\], not list"),
    ((1.0, ones(4, dtype="f8"), ones(4)), r"must be float32\[\?\], not float64\[4\]"),
    ((1.0, ones(2, 2), ones(4)), r"not float32\[2, 2\]"),
    ((1.0, ones(4, dtype=">f4"), ones(4)), "holds >f4, which is not supported"),
    ((1.0, ones(4, dtype="c8"), ones(4)), "holds complex64"),
    ((1.0, ones(17, dtype="u1")[1:].view("f4"), ones(4)), "not a multiple of 4"),
    ((1.0, np.ones(4, "f4,u1")["f0"], ones(4)), "not whole elements"),
    ((1.0, np.broadcast_to(ones(1), 2**31), ones(4)), "no extent may exceed 2147483647"),
    ((1.0, ones(4), read_only(ones(4))), r"argument 2 \(`y`\) is written by the program, but is read-only"),
    ((1.0, ones(4), Foreign(read_only(ones(4)))), "read-only"),
    ((1.0, ones(4), as_strided(ones(1), [4], [0])), "its elements overlap"),
    ((1.0, SHARED[:4], SHARED[3:7]), r"`y`\) is written by the program, but overlaps argument 1"),
    ((1.0, SHARED, SHARED), "overlaps"),
    ((1.0, SHARED[3::-1], SHARED[3:7]), "overlaps"),
    ((1.0, ones(4), ones(5)), r"programs.mlir:\d+:\d+: x and y must be of one length"),
]


@pytest.mark.parametrize(("arguments", "message"), REFUSALS)
def test_wrong_arguments_are_refused_however_the_program_is_called(arguments, message):
    axpy = compiled("axpy")
    for call in (axpy, axpy.interpret, axpy.launches):
        with pytest.raises(wl.ArgumentError, match=message):
            call(*arguments)
    assert_array_equal(SHARED, 1)


def test_fixed_extents_and_whole_numbers_are_checked():
    chain = compiled("chain")
    for arguments, message in [
        ((ones(5), 1), r"must be float32\[4\], not float32\[5\]"),
        ((ones(4), 1.0), "must be a whole number, not float"),
        ((ones(4), 2**63), "does not fit int64"),
    ]:
        with pytest.raises(wl.ArgumentError, match=message):
            chain(*arguments)


def test_inputs_may_be_read_only_broadcast_reversed_or_interleaved_with_the_output():
    axpy, both = compiled("axpy"), np.arange(8, dtype="f4")
    axpy(np.float32(1), both[::2], both[1::2])
    axpy(np.array(2.0), np.broadcast_to(ones(1), 4), both[::2])
    axpy(1, read_only(np.arange(4, dtype="f4"))[::-1], both[::2])
    assert both.tolist() == [5, 1, 6, 5, 7, 9, 8, 13]


def test_a_store_by_tma_counts_as_a_write_and_a_load_does_not():
    copy = compiled("copy")
    assert len(copy.launches(read_only(ones(8, 64, dtype="f2")), ones(8, 64, dtype="f2"))) == 1
    with pytest.raises(wl.ArgumentError, match="read-only"):
        copy.launches(ones(8, 64, dtype="f2"), read_only(ones(8, 64, dtype="f2")))


def test_an_output_is_refused_exactly_when_two_of_its_elements_meet():
    copy, x, memory = compiled("copy"), ones(3, 64, dtype="f2"), ones(4096, dtype="f2")
    for strides in itertools.product([0, 1, 2, 63, 64, 65, 96], [1, 2, 3, 5]):
        distinct = len({i * strides[0] + j * strides[1] for i in range(3) for j in range(64)}) == 3 * 64
        try:
            copy.launches(x, as_strided(memory, (3, 64), [2 * stride for stride in strides]))
            refusal = ""
        except wl.ArgumentError as error:
            refusal = str(error)
        assert ("elements overlap" in refusal) != distinct, strides


@pytest.mark.parametrize("name", ["bf16", "f8E4M3FN", "i1", "ui16", "f64"])
def test_cpu_tensors_go_in_without_a_copy_and_come_back_as_tensors(name):
    torch = pytest.importorskip("torch")
    dtypes = {
        "bf16": "bfloat16",
        "f8E4M3FN": "float8_e4m3fn",
        "i1": "bool",
        "ui16": "uint16",
        "f64": "float64",
    }
    x = torch.arange(12).reshape(3, 4).to(getattr(torch, dtypes[name])).T[1:]
    program = identity(f"!tile.view<?x?x{name}>")
    result = program(x)
    assert (result.dtype, result.data_ptr(), result.stride()) == (x.dtype, x.data_ptr(), x.stride())
    through_dlpack = program(Foreign(x))
    assert through_dlpack.dtype == np.dtype(getattr(ml_dtypes, dtypes[name], dtypes[name]))
    assert through_dlpack.astype("f8").tolist() == x.double().tolist()


def test_tensors_that_have_no_plain_memory_are_refused():
    torch = pytest.importorskip("torch")
    program = identity("!tile.view<?xf32>")
    for x, message in [
        (torch.ones(4, device="meta"), "on the device `meta`"),
        (torch.ones(4).to_sparse(), "not an ordinary strided tensor"),
        (torch.ones(4, dtype=torch.complex64).conj().imag, "resolve_neg"),
    ]:
        with pytest.raises(wl.ArgumentError, match=message):
            program(x)
    with torch.no_grad():
        assert program(torch.nn.Parameter(torch.ones(2))).tolist() == [1, 1]
    assert program(torch.ones(0)).shape == (0,)


def test_dlpack_arrays_of_both_protocols_are_written_in_place():
    class Legacy(Foreign):
        def __dlpack__(self, stream=None):
            return self.array.__dlpack__()

    y = ones(6)
    compiled("axpy")(2.0, Legacy(ones(3)), Foreign(y[::2]))
    compiled("axpy")(1.0, Foreign(ones(3)), Legacy(y[3:]))
    assert y.tolist() == [3, 1, 3, 2, 4, 2]


def test_results_are_of_a_dlpack_librarys_own_kind():
    class Standard(Foreign):
        asarray = staticmethod(lambda array: Standard(array))

        def __array_namespace__(self):
            return self

    result = compiled("chain")(Standard(ones(4)), 0)
    assert isinstance(result, Standard) and result.array.tolist() == [2, 3, 4, 5]


def test_fingerprints_tell_apart_values_that_python_calls_equal():
    values = [0, 0.0, -0.0, False, np.float32(0), np.float32(-0.0), np.int32(0), (0,), (0.0,), "0", None]
    marks = [fingerprint([value]) for value in values] + [fingerprint([], {"a": 0}), fingerprint(["a", 0])]
    assert None not in marks and len(set(marks)) == len(marks)
    assert all(fingerprint([value]) is None for value in (ones(1), Foreign(ones(1)), [0], (0, [0])))


def test_a_memo_stays_bounded():
    recent = Recent()
    for key in range(3 * CAPACITY):
        recent.keep(key, key)
    assert len(recent) <= CAPACITY and recent[key] == key
