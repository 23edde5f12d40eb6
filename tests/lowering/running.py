"""Lowering hand-written `async` kernels, and running them on the simulator or on a GPU."""

import numpy as np
import pytest

from warploom.dialects.reader import read
from warploom.dialects.registry import context
from warploom.dialects.verify import verify
from warploom.hardware.dtypes import DTYPES
from warploom.interpreter import run as interpret
from warploom.interpreter.elements import numpy_dtype
from warploom.lowering.to_ptx import AsyncToPtx

DEVICES = ["simulator", pytest.param("gpu", marks=pytest.mark.gpu)]


def dtype(name):
    return numpy_dtype(DTYPES[name])


def reg(shape, format, layout):
    return f"!tile.reg<{'x'.join(map(str, shape))}x{format}, #tile.layout<{layout}>>"


def module_text(arguments, body, *, warps, blocks=1, cluster=1, plan="", exact=False):
    """A module of one launch. `%c0`, `%c1` and `%block` are there for the body's use."""
    return f"""builtin.module {"attributes {warploom.exact}" if exact else ""} {{
      func.func @main({arguments}) {{
        %c0 = arith.constant 0 : index
        %c1 = arith.constant 1 : index
        %blocks = arith.constant {blocks} : index
        {plan}
        host.launch "test" blocks %blocks warps {warps} cluster {cluster} {{
          %block32 = warp.block
          %block = tile.convert %block32 : index
          {body}
        }}
        func.return
      }}
    }}"""


def lowered(text, **options):
    module = read(text)
    AsyncToPtx(**options).apply(context(), module)
    verify(module)
    return module


def run(module, arguments, device):
    """Run a module of the `ptx` level. Its arrays change in place."""
    if device == "simulator":
        interpret(module, arguments)
        return
    import cupy

    import warploom

    arrays = [x for x in arguments if isinstance(x, np.ndarray)]
    owners = {id(x): x if x.base is None else x.base for x in arrays}
    memory = {key: cupy.asarray(owner.reshape(-1, order="A").view(np.uint8)) for key, owner in owners.items()}

    def on_gpu(x):
        start = memory[id(x)].data + (x.ctypes.data - owners[id(x)].ctypes.data)
        return cupy.ndarray(x.shape, x.dtype, start, x.strides)

    warploom.compile(module)(*(on_gpu(x) if isinstance(x, np.ndarray) else x for x in arguments))
    for key, owner in owners.items():
        owner.reshape(-1, order="A").view(np.uint8)[:] = memory[key].get()
