"""Runs a plan that reads flags from the GPU, as a loop does whose condition depends on a tensor's elements.

Such a plan has no schedule that could be worked out ahead. So at each read the host launches the actions
that the plan has reached, and waits for them.
"""

from ctypes import c_void_p
from functools import partial
from typing import Any

from ..errors import ArgumentError
from . import driver, faults, streams
from .arguments import CheckedArguments
from .arrays import Array
from .device import device
from .launcher import Launcher, as_returned
from .libraries import CuPy, gpu_library, leader, like
from .packing import Packer
from .schedule import BufferView, DeviceBuffer, Evaluation, Run, buffers_of, inputs_of
from .tensors import version_bumper
from .workspace import FIXED


class _Stepper(Evaluation):
    def __init__(self, launcher: Launcher, arguments: CheckedArguments, first: Array, stream: int) -> None:
        assert first.device is not None
        self.launcher, self.first, self.stream = launcher, first, stream
        self.given: list[Any] = arguments.values
        self.gpu, self.library = device(first.device), gpu_library(first)
        super().__init__(launcher.plan.whole(), self.gpu.processors)
        self.arrays = dict[DeviceBuffer, Any]()

    def array(self, buffer: DeviceBuffer) -> Any:
        if buffer.argument is not None:
            return self.given[buffer.argument].value
        if buffer not in self.arrays:
            self.arrays[buffer] = self.library.allocator(buffer.shape, buffer.format)()
        return self.arrays[buffer]

    def address(self, buffer: DeviceBuffer) -> int:
        if buffer.argument is not None:
            return self.given[buffer.argument].address
        if buffer.constant is not None:
            return self.launcher.constant(self.gpu, buffer.constant).address
        return self.library.address(self.array(buffer))

    def launch(self) -> None:
        """Launch the actions that the plan has reached since the last time."""
        actions = [action for action in self.actions if isinstance(action, Run) or action.buffer.bytes]
        places = {buffer: (FIXED, self.address(buffer)) for x in actions for buffer in buffers_of(x)}
        if actions:
            Packer(self.gpu, actions, places, partial(self.launcher.loaded, self.gpu)).run((), self.stream)
        self.actions.clear()

    def flag(self, view: BufferView, assumed: bool) -> bool:
        self.launch()
        driver.call("cuStreamSynchronize", c_void_p(self.stream))
        faults.raise_pending()  # After a failed check the flag may never change.
        # Free what earlier trips allocated, so that a long loop needs no more memory than a short one.
        live = {value.buffer for value in self.values.values() if isinstance(value, BufferView)}
        self.arrays = {buffer: array for buffer, array in self.arrays.items() if buffer in live}
        array = self.library.view(self.array(view.buffer), *view[1:])
        return bool(array if self.first.library == "torch" else array.get())

    def result(self, value: Any) -> Any:
        if not isinstance(value, BufferView):
            return like(value, self.first)
        base = self.array(value.buffer)
        if value != value.buffer.whole():
            return like(self.library.view(base, *value[1:]), self.first)
        return base if value.buffer.argument is not None else like(base, self.first)


def run_stepwise(launcher: Launcher, arguments: CheckedArguments) -> Any:
    first = leader(arguments.arrays)
    assert first is not None and first.device is not None
    gpu, libraries = device(first.device), {array.library for array in arguments.arrays}
    gpu.require(launcher.plan.arch)
    with faults.explained(), gpu.current():
        faults.raise_pending()
        own = gpu_library(first).stream()
        other = CuPy().stream() if "cupy" in libraries else own
        if driver.is_capturing(own) or driver.is_capturing(other):
            raise ArgumentError(
                f"{launcher.plan.name} cannot be captured in a CUDA graph, since it waits for the condition "
                "of a loop; call it outside the capture, or give the loop a fixed number of iterations"
            )
        producers = [array.value for array in arguments.arrays if array.library == "dlpack"]
        with streams.shared(own, other, producers) as stream:
            stepper = _Stepper(launcher, arguments, first, stream)
            results = list(map(stepper.returned, stepper.region(stepper.plan.body, inputs_of(arguments))))
            stepper.launch()
        parameters = launcher.plan.parameters
        if written := [stepper.given[n].value for n in arguments.tensors() if parameters[n].written]:
            version_bumper()(written)
        return as_returned(list(map(stepper.result, results)))
