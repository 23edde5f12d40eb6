"""Results in 8-bit floats, which CuPy can view but cannot allocate."""

import ml_dtypes
import numpy as np
import pytest

import warploom as wl


@wl.kernel
def narrow(x, DTYPE: wl.Const):
    out = wl.empty(x.shape, DTYPE)
    for i in wl.grid(x.shape[0], step=32):
        out.store(i, x.load(i, 32))
    return out, out[1:]


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_a_new_array_and_a_view_of_it_come_back(gpu_library, dtype):
    x = np.linspace(-4, 4, 40, dtype=np.float32)
    for result, expected in zip(narrow(gpu_library.put(x), dtype), (x, x[1:]), strict=True):
        assert str(result.dtype).endswith(np.dtype(dtype).name)
        uint8 = gpu_library.torch.uint8 if hasattr(gpu_library, "torch") else np.uint8
        assert np.array_equal(gpu_library.get(result.view(uint8)), expected.astype(dtype).view(np.uint8))
