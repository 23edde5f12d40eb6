"""Asks Triton's front end for a kernel's specialisations and its IR. None of this needs a GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import triton
from triton._C.libtriton import ir  # pyright: ignore[reportAttributeAccessIssue]
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from ...errors import CompileError
from ...hardware.architectures import DEFAULT_ARCHITECTURE, LANES, architecture

SUPPORTED = ("3.6", "3.9")

Binder = Callable[..., tuple[dict[str, Any], list[Any], dict[str, Any]]]
"""Returns a launch's arguments by name, what Triton specialises on in each, and the launch's options."""


@contextmanager
def version_blamed() -> Iterator[None]:
    """Say that the version is at fault if Triton's private interfaces fail in one that is not supported."""
    try:
        yield
    except (AttributeError, ImportError, KeyError, TypeError, ValueError) as error:
        if ".".join(triton.__version__.split(".")[:2]) in SUPPORTED:
            raise
        raise CompileError(
            f"warploom does not work with Triton {triton.__version__} ({type(error).__name__}: {error}); "
            f"install Triton {' or '.join(SUPPORTED)}"
        ) from error


def capability_of(arch: str | None) -> int:
    major, minor = architecture(arch or DEFAULT_ARCHITECTURE).capability
    return 10 * major + minor


@cache
def _backend(arch: str | None) -> Any:
    return make_backend(GPUTarget("cuda", capability_of(arch), LANES))


@version_blamed()
def binder_of(function: Any) -> Binder:
    from triton.runtime.jit import create_function_from_signature

    return create_function_from_signature(function.signature, function.params, _backend(None))


@version_blamed()
def trace(function: Any, binding: tuple[Any, ...], debug: bool, arch: str | None) -> str:
    """The kernel's IR for what a `Binder` gave. It is the text that Triton itself keeps as `asm["ttir"]`."""
    backend, context, stages = _backend(arch), ir.context(), {}
    options, *signature = function._pack_args(backend, {**binding[-1], "debug": debug}, *binding)
    source = ASTSource(function, *signature)
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options)
    module = source.make_ir(backend.target, options, functions, backend.get_module_map(), context)
    backend.add_stages(stages, options, source.language)
    return stages["ttir"](module, {}).str()
