"""Pointer code in Triton's usual style gets TMA, warp specialisation and wide accesses, and stays right."""

import re

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton", reason="the extra `triton` is not installed")
tl = triton.language

import warploom as wl  # noqa: E402
from warploom.frontend import triton_backend  # noqa: E402
from warploom.tools.bench import triton_peer  # noqa: E402


def ptx_of(launch):
    """The PTX of the variant that this launch runs."""
    (run,) = launch.kernel.program.launches(*launch.placeholders())
    return run.ptx


def is_warp_specialised_with_tma(launch):
    ptx = ptx_of(launch)
    return all(x in ptx for x in ("cp.async.bulk.tensor", "wgmma", "setmaxnreg")) and "ld.global" not in ptx


def test_a_matmul_whose_rows_wrap_round():
    a, b = torch.randint(-2, 3, (150, 80)).bfloat16(), torch.randint(-2, 3, (48, 80)).bfloat16().T
    with triton_backend.enabled("ptx"):
        c, launch = triton_peer.matmul(a, b)
    assert torch.equal(c, a @ b) and is_warp_specialised_with_tma(launch)


def test_causal_attention():
    q, k, v = torch.randn(3, 1, 2, 136, 64).half()
    with triton_backend.enabled("ptx"):
        out, launch = triton_peer.attention(q, k, v, causal=True)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=True
    )
    torch.testing.assert_close(out.double(), expected, atol=2e-3, rtol=2e-3)
    assert is_warp_specialised_with_tma(launch)


@triton.jit
def _backwards_local(x, gates, states, length):
    """Its name ends as that of a kernel's general variant does."""
    steps, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for chunk in range(tl.cdiv(length, 64) - 1, -1, -1):
        rows = chunk * 64 + steps[:, None]
        block = tl.load(x + rows * 64 + steps, rows < length, 0.0)
        total = tl.dot(block.T, block, total * tl.load(gates + chunk))
        tl.store(states + chunk * 8192 + steps[:, None] * 64 + steps, total)


def test_a_loop_that_runs_backwards_gets_tma():
    x, states = torch.randint(-2, 3, (150, 64)).half(), torch.zeros(3, 2, 64, 64)
    with triton_backend.enabled("ptx"):
        launch = _backwards_local[(1,)](x, torch.ones(3), states, 150)
    assert torch.equal(states[:, 0], torch.stack([x[n:].float().T @ x[n:].float() for n in (0, 64, 128)]))
    assert not states[:, 1].any() and "cp.async.bulk.tensor" in ptx_of(launch)


@triton.jit
def _later_blocks(x, out, length):
    """No mask bounds the rows, and the latest start has the fewest trips."""
    square, start = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64), tl.program_id(0) * 64
    total, pointers = tl.zeros((64, 64), tl.float32), x + start * 64 + square
    for _ in range((length - start) // 64):
        total = tl.dot(tl.load(x + square), tl.load(pointers), total)
        pointers += 4096
    tl.store(out + start * 64 + square, total)


def test_a_loop_whose_length_depends_on_its_start_gets_tma():
    x, out = torch.randint(-2, 3, (3, 64, 64)).half(), torch.empty(3, 64, 64)
    with triton_backend.enabled("ptx"):
        launch = _later_blocks[(3,)](x, out, 208)
        with pytest.raises(wl.CheckError, match="out-of-bounds access"):
            _later_blocks[(3,)](x, out.clone(), 256)
    assert torch.equal(out, x[0].float() @ x.float().flip(0).cumsum(0).flip(0))
    (run,) = launch.kernel.program.launches(*launch.placeholders())
    assert run.grid == (3, 1, 1)  # Uneven work tiles are paired only if they outnumber the blocks.
    assert is_warp_specialised_with_tma(launch)


@triton.jit
def _persistent(x, out, rows, tiles):
    """The store finds its tile by a counter of its own."""
    steps, stored = tl.arange(0, 64), tl.program_id(0) - 1
    for tile in range(tl.program_id(0), tiles):
        own, total = tile // 2 * 64 + steps, tl.zeros((64, 64), tl.float32)
        for k in range(0, 128, 64):
            left = tl.load(x + tl.where(own < rows, own, 0)[:, None] * 128 + k + steps)
            total = tl.dot(left, tl.load(x + steps * 128 + k + steps[:, None]), total)
        stored += 1
        at = stored // 2 * 64 + steps[:, None]
        tl.store(out + at * 64 + steps, total + tile, at < rows)


def test_a_persistent_matmul_gets_tma_and_its_last_store_wins():
    x, out = torch.randint(-2, 3, (100, 128)).half(), torch.empty(100, 64)
    with triton_backend.enabled("ptx"):
        launch = _persistent[(1,)](x, out, 100, 4)
    assert torch.equal(out, x.float() @ x[:64].float().T + torch.arange(100)[:, None] // 64 * 2 + 1)
    assert is_warp_specialised_with_tma(launch) and "st.global.v" not in ptx_of(launch)


@triton.jit
def _with_chosen_keys(x, chosen, out):
    steps, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    places = steps
    for _ in range(3, 7, 2):
        keys = tl.load(x + tl.load(chosen + places) * 64 + steps[:, None])
        total = tl.dot(tl.load(x + steps[:, None] * 64 + steps), keys, total)
        places += 64
    tl.store(out + steps[:, None] * 64 + steps, total)


def test_looked_up_columns_are_copied_asynchronously():
    x, chosen, out = torch.randint(-2, 3, (80, 64)).half(), torch.randint(80, (2, 64)), torch.empty(64, 64)
    with triton_backend.enabled("ptx"):
        ptx = ptx_of(_with_chosen_keys[(1,)](x, chosen, out))
    assert torch.equal(out, x[:64].float() @ x[chosen].float().sum(0).T)
    assert "cp.async.cg" in ptx and "st.shared.u16" not in ptx and "st.shared.b16" not in ptx


@triton.jit
def _triangular(x, out):
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)
    lower = tl.load(x + rows * 64 + columns, rows > columns, 1.0)
    tl.store(out + rows * 64 + columns, tl.dot(lower, lower))


def test_a_triangle_is_loaded_whole_only_if_the_whole_is_there():
    x, out = torch.randint(-2, 3, (64, 64)).half(), torch.empty(2, 64, 64)
    with triton_backend.enabled("async"):
        assert "ld.global.u16" not in ptx_of(_triangular[(1,)](x, out[0]))
        _triangular[(1,)](x.flatten()[:-1].clone(), out[1])
    lower = x.float().tril(-1) + torch.ones(64, 64).triu()
    assert (out == lower @ lower).all()


@triton.jit
def _scaled_and_scattered(x, scales, chosen, out, width):
    steps, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    columns = tl.program_id(0) * 64 + steps
    for k in range(2):
        left = tl.load(x + steps[:, None] * 128 + k * 64 + steps)
        right = tl.load(x + columns % width * 128 + k * 64 + steps[:, None])
        total += tl.dot(left, right) * tl.load(scales + columns % width // 128 * 2 + k)
    tl.store(out + tl.load(chosen + steps)[:, None] * width + columns, total.to(tl.float16), columns < width)


def test_a_shared_scale_is_loaded_once_and_looked_up_rows_are_stored_as_vectors():
    x, scales = torch.randint(-2, 3, (144, 2, 64)).half(), torch.tensor([[1.0, 2], [3, 4]])
    chosen, out = torch.randperm(64), torch.empty(64, 144).half()
    with triton_backend.enabled("ptx"):
        ptx = ptx_of(_scaled_and_scattered[(5,)](x, scales, chosen, out, 144))  # Two programs are idle.
    expected = torch.einsum("mgk,ngk,ng->mn", x[:64].float(), x.float(), scales[torch.arange(144) // 128])
    assert torch.equal(out[chosen], expected.half())
    assert ptx.count("ld.global.b32") <= 2 and set(re.findall(r"st\.global\.\w+", ptx)) == {"st.global.v4"}


@triton.jit
def _both_ways_round(x, out):
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    block = tl.load(x + square)
    tl.store(out + square, tl.dot(block, block.T) + tl.dot(block.T, block))


def test_a_tf32_operand_is_staged_both_ways_round():
    x, out = torch.randint(-2, 3, (64, 64)).float(), torch.empty(64, 64)
    with triton_backend.enabled("ptx"):
        _both_ways_round[(1,)](x, out)
    assert torch.equal(out, x @ x.T + x.T @ x)


@triton.jit
def _gram(x, out, ROWS: tl.constexpr, K: tl.constexpr):
    rows, total = tl.arange(0, ROWS), tl.zeros((ROWS, ROWS), tl.float32)
    for step in range(2):
        at = (tl.program_id(0) * ROWS + rows[:, None]) * 4 * K + step * K + tl.arange(0, K)
        total = tl.dot(tl.load(x + at), tl.load(x + at + 2 * K).T, total)
    tl.store(out + (tl.program_id(0) * ROWS + rows[:, None]) * ROWS + rows, total)


@pytest.mark.parametrize(
    ("rows", "k", "warps", "instruction", "resident"),
    [(16, 32, 1, "mma.sync", 16), (16, 512, 1, "mma.sync", 4), (64, 32, 4, "wgmma", 2)],
    ids=["tiny", "too large for its share", "one warpgroup"],
)
def test_blocks_of_small_matmuls_share_a_multiprocessor(rows, k, warps, instruction, resident):
    x, out = torch.randint(-2, 3, (2, rows, 4 * k)).half(), torch.empty(2, rows, rows)
    with triton_backend.enabled("ptx"):
        launch = _gram[(2,)](x, out, rows, k, num_warps=warps)
        assert _gram[(2,)](x, out, rows, k, num_warps=warps, num_stages=5).kernel is launch.kernel
    assert torch.equal(out, x[..., : 2 * k].float() @ x[..., 2 * k :].float().mT)
    assert instruction in (ptx := ptx_of(launch)) and f".minnctapersm {resident}\n" in ptx


@triton.jit
def _by_expert(x, weights, experts, out, pitch):
    square, tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64), tl.program_id(0)
    own = tl.load(weights + tl.load(experts + tile) * pitch + square)
    tl.store(out + tile * 4096 + square, tl.dot(tl.load(x + square), own))


def test_a_looked_up_matrix_gets_tma_and_is_still_checked():
    x, stack, out = torch.eye(64).half(), torch.randn(4, 2, 64, 64).half(), torch.empty(3, 64, 64)
    with triton_backend.enabled("ptx"):
        launch = _by_expert[(3,)](x, stack[1, 1], torch.tensor([2, -1, 0]), out, 8192)
        assert torch.equal(out, stack[[3, 0, 1], 1].float()) and "cp.async.cg" not in ptx_of(launch)
        for outside in (-2, 3):
            with pytest.raises(wl.CheckError, match="out of bounds"):
                _by_expert[(3,)](x, stack[1, 1], torch.tensor([2, outside, 0]), out, 8192)


@triton.jit
def _rows(table, chosen, out, width, BLOCK: tl.constexpr):
    rows, columns = tl.program_id(0) * 4 + tl.arange(0, 4), tl.arange(0, BLOCK)
    values = tl.load(table + tl.load(chosen + rows)[:, None] * width + columns, columns < width)
    tl.store(out + rows[:, None] * width + columns, values, columns < width)


def test_looked_up_rows_stay_a_gather_of_vectors_and_say_why():
    table, chosen, out = torch.randn(9, 400).half(), torch.randint(9, (8,)), torch.empty(8, 400).half()
    with triton_backend.enabled("ptx"):
        launch = _rows[(2,)](table, chosen, out, 400, 512, num_warps=8)
    assert torch.equal(out, table[chosen])
    ptx = ptx_of(launch)
    assert "ld.global.v4" in ptx and "st.global.v4" in ptx and ".u16" not in ptx and "ntid 256" in ptx
    assert re.search(r"load at \S+test_windows.py:\d+:\d+ is not a window.*looked up", str(launch.explain()))


@triton.jit
def _in_place(x, wide, count, STEP: tl.constexpr):
    for start in range(0, count, STEP):
        at = start + tl.arange(0, 1024)
        doubled = 2 * tl.load(x + at, at < count)
        tl.store(x + at, doubled, at < count)
        tl.store(wide + at, doubled, at < count)


@pytest.mark.parametrize("step", [1024, 528])
def test_a_loop_over_a_row_fills_whole_sectors_and_has_a_barrier_only_if_its_steps_overlap(step):
    x, wide, expected = torch.ones(2048).half(), torch.empty(2048), torch.ones(2048)
    with triton_backend.enabled("ptx"):
        ptx = ptx_of(_in_place[(1,)](x, wide, 2048, step, num_warps=4))
    for start in range(0, 2048, step):
        expected[start : start + 1024] *= 2
    assert torch.equal(wide, expected) and ("bar.sync" in ptx) == (step < 1024)
    assert "ld.global.v2" in ptx  # A lane's four f32 then lie beside those of the next.


@triton.jit
def _two_loops(x, out, count):
    square, total = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for k in range(count):
        total = tl.dot(tl.load(x + k * 4096 + square), tl.load(x + k * 4096 + square + 4096), total)
    for k in range(count + 1):
        total = tl.dot(tl.load(x + k * 8192 + square), tl.load(x + k * 4096 + square), total)
    tl.store(out + square, total)


def test_successive_loops_share_a_ring_buffer():
    x, out = torch.randint(-2, 3, (7, 64, 64)).half(), torch.empty(64, 64)
    with triton_backend.enabled("ptx", stages=2):
        ptx = ptx_of(_two_loops[(1,)](x, out, 3))
    wide = x.float()
    assert torch.equal(out, (wide[:3] @ wide[1:4]).sum(0) + (wide[::2] @ wide[:4]).sum(0))
    assert ptx.count("mbarrier.init") == 4


@triton.jit
def _mean_of_both(mean, weight, other_mean, other_weight):
    total = weight + other_weight
    return mean + (other_mean - mean) * tl.where(total == 0, 0.0, other_weight / total), total


@triton.jit
def _weighted_mean(x, weights, out):
    at = tl.arange(0, 256)
    tl.store(out, tl.reduce((tl.load(x + at), tl.load(weights + at)), 0, _mean_of_both)[0])


def test_a_combining_function_divides_as_quickly_as_tiles_do():
    x, weights, out = torch.rand(256), torch.randint(3, (256,)).float(), torch.empty(())
    with triton_backend.enabled("ptx"):
        assert "div.rn" not in ptx_of(_weighted_mean[(1,)](x, weights, out))
    torch.testing.assert_close(out, x @ weights / weights.sum())


@triton.jit
def _near_the_wrap(sums, below, start, limit):
    at = tl.arange(0, 1024)
    tl.store(sums + at, start + at)
    tl.store(below + at, start + at < limit)


@pytest.mark.parametrize(("start", "limit"), [(2**31 - 400, 2**31 - 16), (-(2**31), 16 - 2**31), (-512, 48)])
def test_offsets_within_a_vector_wrap_and_compare_exactly(start, limit):
    sums, below = torch.empty(1024, dtype=torch.int32), torch.empty(1024, dtype=torch.bool)
    with triton_backend.enabled("ptx"):
        _near_the_wrap[(1,)](sums, below, start, limit, num_warps=1)
    expected = (start + torch.arange(1024)).int()
    assert torch.equal(sums, expected) and torch.equal(below, expected < limit)


@triton.jit
def _within(x, out, limits, given, FIXED: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    for row in tl.static_range(3):
        limit = (given, tl.load(limits), FIXED)[row]
        tl.store(out + row * 256 + at, tl.load(x + at, (at - 200 < limit) & (at >= -limit), 0))


@pytest.mark.parametrize("limit", [2**63 - 1, 2**63 - 16])
def test_a_huge_bound_masks_nothing(limit):
    x, out = torch.arange(256.0), torch.zeros(3, 256)
    with triton_backend.enabled("ptx"):
        launch = _within[(2,)](x, out, torch.tensor([limit]), limit, limit)
    assert (out == x).all() and (limit % 16 or "tile.load" in launch.asm["async"])


@triton.jit
def _split_index(x, out, width, STEP: tl.constexpr):
    at = tl.program_id(0) * STEP + tl.arange(0, 512)
    mine = out + tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(mine, tl.load(x + 64 + at % width) + at // width)


@pytest.mark.parametrize(
    ("width", "step", "programs"), [(48, 512, 2), (-48, 512, 2), (7, 512, 2), (48, 2**29, 2), (48, 2**29, 6)]
)
def test_neighbours_share_a_division_only_where_its_operands_are_positive(width, step, programs):
    x, out = torch.arange(128, dtype=torch.int32), torch.zeros(programs, 512, dtype=torch.int32)
    with triton_backend.enabled("ptx"):
        launch = _split_index[(programs, 1, 1)](x, out, width, step)
    at = (torch.arange(programs)[:, None] * step + torch.arange(512)).int()
    assert torch.equal(out, 64 + at.fmod(width) + at.div(width, rounding_mode="trunc"))
    (run,) = launch.kernel.program.launches(*launch.placeholders())
    is_shared = run.ptx.count("div.u32") == 1 and "ld.global.v4" in run.ptx
    assert is_shared == (width == 48 and programs == 2)


@triton.jit
def _copy_row(x, out, length):
    at = tl.program_id(0) * length + tl.arange(0, 1024)
    tl.store(out + at, tl.load(x + at, tl.arange(0, 1024) < length), tl.arange(0, 1024) < length)


@pytest.mark.parametrize(("length", "lanes"), [(1003, "lane = [32:d0*1]"), (1008, "lane = [32:d0*4]")])
def test_neighbouring_lanes_take_neighbouring_elements_of_rows_that_have_no_vectors(length, lanes):
    x, out = torch.randn(2, length), torch.empty(2, length)
    with triton_backend.enabled("ptx"):
        launch = _copy_row[(2,)](x, out, length)
    assert torch.equal(out, x) and lanes in launch.asm["async"]
