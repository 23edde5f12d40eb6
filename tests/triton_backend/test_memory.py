"""Pointers, descriptors, atomics and control flow in Triton kernels."""

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton", reason="the extra `triton` is not installed")
tl = triton.language

from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402


@triton.jit
def _shift(source, target, count, BLOCK: tl.constexpr):
    """Each program moves one row by one element, in place if the two are the same."""
    at, row = tl.arange(0, BLOCK), tl.program_id(0) * count
    values = tl.load(source + row + at - 1, mask=at < count)
    tl.debug_barrier()
    tl.store(target + row + at, values, mask=at < count)


def test_a_kernel_reaches_the_whole_storage_and_works_in_place(device, simulated):
    x = torch.arange(200.0)
    _shift[(1,)](x[50:], x[50:], 100, BLOCK=128)
    assert x.tolist() == [*range(50), *range(49, 149), *range(150, 200)]


@triton.jit
def _choosing(a, b, out, flags, trips):
    at = tl.arange(0, 8)
    tl.store(out + at, tl.load(tl.where(tl.load(flags + at), a + at, b + 7 - at)))
    tl.store(out + 8 + at, tl.load((a if trips > 2 else b + 1) + at % 4))
    source, target = a + at, b + at
    for _ in range(trips):
        tl.store(target, tl.load(source) * 2)
        source, target = target, source


def test_a_pointer_may_point_into_either_of_two_tensors(device, simulated):
    a, b, out, flags = torch.arange(8.0), torch.arange(10.0, 18), torch.empty(16), torch.arange(8) % 3 == 0
    chosen = torch.cat([torch.where(flags, a, b.flip(0)), a[:4], a[:4]])
    _choosing[(1,)](a, b, out, flags, 3)
    assert torch.equal(out, chosen)
    assert torch.equal(a, 4 * torch.arange(8.0)) and torch.equal(b, 2 * a)


@triton.jit
def _reinterpreting(data, words, halves):
    at = tl.arange(0, 4)
    tl.store(words + at, tl.load((data + 4).to(tl.pointer_type(tl.int32)) + at))
    tl.store(halves + at, tl.load((words + 1).to(tl.pointer_type(tl.int16)) + at))


def test_a_pointer_may_change_its_dtype(device, simulated):
    data, words, halves = torch.arange(22).byte(), torch.empty(4).int(), torch.empty(4).short()
    _reinterpreting[(1,)](data, words, halves)
    assert torch.equal(words.view(torch.uint8), data[4:20]) and torch.equal(
        halves.view(torch.uint8), data[8:16]
    )


@triton.jit
def _sign(x):
    if x < 0:
        return -1
    if x == 0:
        return 0
    return 1


@triton.jit
def _control(out, count):
    n = tl.program_id(0) + tl.num_programs(0) * tl.program_id(1)
    if n >= 2:
        if n == 4:
            return
        n += 0
    total, rest = 0, n + 1
    for i in range(count, -3, -2):
        total += _sign(i - n)
    while rest != 1:
        rest = rest // 2 if rest % 2 == 0 else 3 * rest + 1
        total += 10
    tl.store(out + n, total)


def test_early_returns_and_loops(device):
    out = torch.full((6,), -99, dtype=torch.int32)
    _control[(3, 2, 1)](out, 4)
    assert out.tolist() == [1, 10, 69, 18, -99, 76]


@triton.jit
def _atomics(x, sums, extremes, unsigned, tickets, out):
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    values = tl.load(x + at)
    tl.atomic_add(sums + at % 4, values, mask=values > 0, sem="relaxed")
    tl.atomic_max(extremes, tl.max(values))
    tl.atomic_max(extremes + 1, -tl.max(tl.abs(values)) - 1, scope="cta")
    tl.atomic_max(unsigned, (tl.program_id(0) - 1).to(tl.uint32))
    tl.store(out + tl.atomic_add(tickets, 1), 1.0)


def test_atomics(device, simulated):
    x, sums, extremes = torch.randint(-99, 99, (96,)).float(), torch.zeros(4), torch.full((2,), -1e9)
    unsigned, tickets, out = (
        torch.zeros(1, dtype=torch.int32),
        torch.zeros(1, dtype=torch.int32),
        torch.zeros(3),
    )
    _atomics[(3,)](x, sums, extremes, unsigned.view(torch.uint32), tickets, out)
    assert torch.equal(sums, x.relu().view(-1, 4).sum(0))
    assert extremes.tolist() == [x.max(), -x.abs().view(3, -1).amax(1).min() - 1]
    assert (unsigned.item(), tickets.item(), out.tolist()) == (-1, 3, [1, 1, 1])


@triton.jit
def _locked(x, lock, out):
    at = tl.arange(0, 64)
    row = tl.load(x + tl.program_id(0) * 64 + at)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(out + at, tl.load(out + at) * row)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_a_lock(device, simulated):
    x, out = torch.randint(1, 4, (5, 64)).float(), torch.ones(64)
    _locked[(5,)](x, torch.zeros(1, dtype=torch.int32), out)
    assert torch.equal(out, x.prod(0))


@triton.jit
def _described(source, target, sums, rows, columns):
    made = tl.make_tensor_descriptor(target, [rows, columns], [columns, 1], [16, 32], padding_option="nan")
    at = [tl.program_id(0) * 16, tl.program_id(1) * 32]
    past = made.load([rows, 0])
    made.store(at, tl.where(past != past, source.load(at) + 1, 0))
    sums.atomic_add([0, 0], source.load(at))


def test_descriptors_from_the_host_and_from_the_kernel(device, simulated):
    x, out, sums = torch.randint(9, (40, 56)).float(), torch.zeros(41, 40), torch.zeros(16, 32)
    source, total = (
        TensorDescriptor.from_tensor(x[:, 8:48], [16, 32]),
        TensorDescriptor.from_tensor(sums, [16, 32]),
    )
    _described[(3, 2)](source, out, total, 40, 40)
    assert torch.equal(out[:40], x[:, 8:48] + 1) and not out[40].any()
    assert torch.equal(
        sums, torch.nn.functional.pad(x[:, 8:48], (0, 24, 0, 8)).view(3, 16, 2, 32).sum((0, 2))
    )


@triton.jit
def _blocks(x, out, rows, columns):
    source = tl.make_block_ptr(x, (rows, columns), (columns, 1), (0, 0), (16, 16), (1, 0))
    total = tl.zeros((16, 16), tl.float32)
    for _ in range(0, columns, 16):
        total += tl.load(source, boundary_check=(0, 1), padding_option="zero")
        source = tl.advance(source, (0, 16))
    tl.store(
        tl.make_block_ptr(out, (rows, 16), (16, 1), (0, 0), (16, 16), (1, 0)), total, boundary_check=(0,)
    )


def test_block_pointers(device):
    if not hasattr(triton._C.libtriton.ir.builder, "create_make_block_ptr"):
        pytest.skip(f"Triton {triton.__version__} has no block pointers")
    x, out = torch.randint(9, (11, 40)).float(), torch.empty(11, 16)
    _blocks[(1,)](x, out, 11, 40)
    assert torch.equal(out, torch.nn.functional.pad(x, (0, 8)).view(11, 3, 16).sum(1))


@triton.jit
def _scalars(out, number, large, flag, missing, pair):
    if missing is None:
        tl.store(
            out + tl.arange(0, 2),
            tl.join(1 / number, (large >> 60).to(tl.float32) * flag + pair[0] * pair[1]),
        )


def test_every_kind_of_scalar_argument(device):
    out = torch.empty(2)
    for zero, inverse in [(0.0, torch.inf), (-0.0, -torch.inf)]:
        _scalars[(1,)](out, zero, 2**63 + 5, True, None, (1, 100))
        assert out.tolist() == [inverse, 108]
