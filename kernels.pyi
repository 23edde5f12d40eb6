# Shows `warploom.kernels` to type checkers. Python ignores this file, and finds kernel_library/alias instead.

from .kernel_library import *  # noqa: F403
