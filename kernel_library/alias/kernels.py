"""Makes `warploom.kernels` and its submodules the same objects as those of `warploom.kernel_library`."""

import sys
from importlib import import_module

library = import_module("warploom.kernel_library").__name__
for name, module in list(sys.modules.items()):
    if name.startswith(library):
        sys.modules[__name__ + name.removeprefix(library)] = module
