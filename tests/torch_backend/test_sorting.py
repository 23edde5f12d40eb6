"""Top-k, sorts and medians give eager's values, and the indices of a stable sort."""

import math

import pytest

torch = pytest.importorskip("torch")

from warploom.frontend.torch_backend import backend, leftovers, programs  # noqa: E402

anywhere = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
DTYPES = "bfloat16 float64 uint8"
OTHER_DTYPES = "float32 int64 float16 int8 int16 int32"


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    leftovers(clear=True)
    programs(clear=True)


def awkward(dtype, *shape):
    """With many ties, and the ends of the type's range."""
    if dtype.is_floating_point:
        special = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, -1.5, 2, torch.finfo(dtype).tiny / 2]
    else:
        special = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1, 7]
    return torch.tensor(special, dtype=dtype)[torch.randint(len(special), shape)]


def same(found, wanted):
    torch.testing.assert_close(found.cpu(), wanted, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.cpu().signbit() & (wanted == 0), wanted.signbit() & (wanted == 0))


@pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", x) for x in DTYPES.split()]
    + [pytest.param("cuda", x, marks=pytest.mark.gpu) for x in f"{DTYPES} {OTHER_DTYPES}".split()],
)
def test_order_is_that_of_a_stable_sort(device, dtype):
    def function(x):
        return x.sort(stable=True), x.topk(3), x.topk(2, 0, largest=False), x.kthvalue(4, keepdim=True)

    x = awkward(getattr(torch, dtype), 6, 11)
    up, down, columns = x.sort(stable=True), x.sort(stable=True, descending=True), x.sort(dim=0, stable=True)
    wanted = up, [y[:, :3] for y in down], [y[:2] for y in columns], [y[:, 3:4] for y in up]
    for ours, theirs in zip(torch.compile(function, backend=backend)(x.to(device)), wanted):
        same(ours[0], theirs[0])
        same(ours[1], theirs[1])
    assert not leftovers()


@anywhere
def test_medians(device):
    def function(x):
        return *x.median(1), x.nanmedian(1).values, x[2:].median()

    x = torch.randn(4, 7)
    x[0], x[1, 2:4] = math.nan, math.nan
    for ours, theirs in zip(torch.compile(function, backend=backend)(x.to(device)), function(x)):
        same(ours, theirs)
    assert not leftovers()


@anywhere
def test_rows_of_any_length_share_a_program(device):
    compiled = torch.compile(lambda x: x.argsort(descending=True, stable=True), backend=backend, dynamic=True)
    for length in (7, 40):
        x = awkward(torch.float32, length)
        same(compiled(x.to(device)), x.argsort(descending=True, stable=True))
    assert not leftovers() and len(programs()) == 1


def test_long_sorts_stay_with_pytorch():
    x = torch.randn(64, 4096)
    same(torch.compile(lambda x: x.sort().values, backend=backend)(x), x.sort().values)
    assert [left.reason for left in leftovers()] == ["PyTorch is quicker on rows of this length"]


@anywhere
def test_a_histogram_skips_what_is_outside_its_range(device):
    x = torch.tensor([-1, 0, 0.5, 1, 2, 2.9, 3, 3.5, math.nan, math.inf])
    found = torch.compile(lambda x: x.histc(3, 0, 3), backend=backend)(x.to(device))
    assert found.tolist() == [2, 1, 3] and not leftovers()
