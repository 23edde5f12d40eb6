"""A Triton kernel's IR at each level, and its program."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, IntegerAttr, ModuleOp, StringAttr, UnitAttr, i32

from ...dialects import tile
from ...dialects.levels import ARCH, UNCHECKED, entry_of
from ...dialects.location import where
from ...dialects.reader import parse
from ...dialects.writer import write
from ...errors import CompileError, WarploomError
from ...hardware.architectures import DEFAULT_ARCHITECTURE
from ...hardware.dtypes import DType
from ...interpreter.elements import numpy_dtype
from ...passes.options import Options
from ...passes.rewriting import all_of
from ...passes.triton import TritonToTile, lower_triton
from ...passes.triton.inline import triton_functions
from ...runtime.arguments import CheckedArguments, check
from ..levels import Levels, collector_paused
from ..program import Program, launcher_of
from ..variants import plan_of
from .arguments import StorageLayout, TritonSignature
from .hints import BlockHint, hint_for

if TYPE_CHECKING:
    from ...explain.report import Report

LEVELS = ("tile", "async", "ptx")


def _annotate(module: ModuleOp, pointers: Sequence[int], layout: StorageLayout) -> None:
    """Tell `tt-to-tile` which storage each pointer is in."""
    kernel = triton_functions(module)[0]
    attributes = [dict(x.data) for x in kernel.arg_attrs or ()] or [{} for _ in kernel.args]
    for place, first, aligned, pads_with_nan in zip(pointers, *layout[:3]):
        settings = {"storage": pointers[first], "aligned": aligned, "padding": 1 + pads_with_nan}
        attributes[place] |= {f"warploom.{name}": IntegerAttr(int(x), i32) for name, x in settings.items()}
    kernel.arg_attrs = ArrayAttr(map(DictionaryAttr, attributes))


class TritonSource:
    """One specialisation of a kernel at the `tile` level, for one layout of its tensors."""

    @collector_paused()
    def __init__(
        self,
        text: str,
        signature: TritonSignature,
        layout: StorageLayout,
        options: Options,
        on_gpu: bool,
        debug: bool,
        unfused: bool,
    ) -> None:
        self.text, self.signature, self.options = text, signature, options
        self.module = module = parse(text, "<Triton IR>")
        _annotate(module, signature.pointers, layout)
        lower_triton(module, TritonToTile(layout.axes, one_device=not on_gpu, tested=True, unfused=unfused))
        module.attributes[ARCH] = StringAttr(options.arch or DEFAULT_ARCHITECTURE)
        if not debug:
            module.attributes[UNCHECKED] = UnitAttr()
        self.entry = entry = entry_of(module)
        fixed = signature.count + len(set(layout.sharing))
        self.places = signature.places(layout, len(entry.args) - fixed)
        self._hint_for = cache(partial(hint_for, all_of(tile.GridOp, entry)[0]))
        self._kernels: dict[BlockHint, TritonKernel] = {}

    def kernel(self, warps: int | None) -> "TritonKernel":
        """`warps` is the launch's `num_warps`."""
        hint = BlockHint() if self.options.warps else self._hint_for(warps)
        if hint not in self._kernels:
            self._kernels[hint] = TritonKernel(self, hint)
        return self._kernels[hint]


class TritonKernel:
    """A source with a hint, and its program."""

    def __init__(self, source: TritonSource, hint: BlockHint) -> None:
        self.text, self.signature, self.places = source.text, source.signature, source.places
        self.name, self._refusal = source.entry.sym_name.data, ""
        self.dtypes = [tile.dtype_of(argument.type) for argument in source.entry.args]
        self.levels = Levels(hint.applied_to(source.module), source.options)
        self._module, self._hint = source.module, hint
        self._fewer_stages = iter(() if source.options.stages else (3, 2, 1))

    @cached_property
    def program(self) -> Program:
        return Program(plan_of(self.levels), self.levels)

    def checked(self, values: Sequence[Any]) -> CheckedArguments:
        """Check a launch's arguments, and compile the variant that they need. A refusal is remembered."""
        while not self._refusal:
            try:
                launcher = launcher_of(self.program)
                launcher.schedule(checked := check(launcher.plan, values))
                return checked
            except CompileError as refusal:
                self._retreat(refusal)
            except WarploomError:
                raise
            except Exception as error:  # Triton can still run the kernel, so this too is a refusal.
                place = where(entry_of(self.levels.source))
                self._refusal = f"{place}: compiling failed with {error!r}, which is a bug in warploom"
                raise CompileError(self._refusal) from error
        raise CompileError(self._refusal)

    def _retreat(self, refusal: CompileError) -> None:
        """The kernel's author cannot follow a refusal's advice, so weaken the hint or use fewer stages."""
        if self._hint.resident:
            self._hint = self._hint.weaker()
            self.levels = Levels(self._hint.applied_to(self._module), self.levels.options)
        elif "fewer stages" in str(refusal) and (stages := next(self._fewer_stages, None)):
            self.levels = Levels(self.levels.source, replace(self.levels.options, stages=stages))
        else:
            self._refusal = str(refusal)
        vars(self).pop("program", None)

    def parameters(self, values: Sequence[Any]) -> Iterator[tuple[DType, int | None, Any]]:
        """Each argument of the program: its dtype, its pointer's number if it is an array, and its value."""
        for dtype, place in zip(self.dtypes, self.places):
            value = 1 if place is None else values[place]
            pointer = (place or 0) - self.signature.count
            is_array = place is not None and 0 <= pointer < len(self.signature.pointers)
            yield dtype, pointer if is_array else None, value if dtype.is_float else dtype.wrap(int(value))


class _Stages(Mapping[str, str]):
    def __init__(self, kernel: TritonKernel) -> None:
        self._kernel = kernel

    def __iter__(self) -> Iterator[str]:
        return iter(("ttir", *LEVELS))

    def __len__(self) -> int:
        return 1 + len(LEVELS)

    def __getitem__(self, stage: str) -> str:
        if stage not in tuple(self):
            raise KeyError(stage)
        kernel = self._kernel
        if stage == "ttir":
            return kernel.text
        return kernel.program.ptx if stage == "ptx" else write(kernel.levels.at(stage))


class TritonLaunch(NamedTuple):
    """What `kernel[grid](...)` returns inside `enabled()`. It keeps no tensor alive."""

    kernel: TritonKernel
    values: Sequence[Any]
    """Those of its `LaunchKey`."""
    sizes: Sequence[int]
    """The bytes in each pointer's storage."""

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def asm(self) -> Mapping[str, str]:
        """The kernel's text as "ttir", at the levels "tile" and "async", and as "ptx"."""
        return _Stages(self.kernel)

    def placeholders(self) -> list[Any]:
        """The program's arguments in this launch, with an array that must not be read for each storage."""
        from ...explain.subject import untouched

        arguments = []
        for dtype, pointer, value in self.kernel.parameters(self.values):
            if pointer is not None:
                value = untouched([self.sizes[pointer] // dtype.bytes], numpy_dtype(dtype))
            arguments.append(value)
        return arguments

    def explain(self, card: str | None = None) -> "Report":
        """Report what limits this launch's speed on a GPU, as `Program.explain` does. No GPU is needed."""
        self.kernel.checked(arguments := self.placeholders())
        return self.kernel.program.explain(*arguments, card=card)
