"""Models of other kinds of accelerator, on which the same `tile` program can be costed."""

from collections.abc import Callable
from dataclasses import asdict

from ...errors import ArgumentError
from ..overview import explain
from ..report import Report
from ..subject import ReportSubject
from .dataflow import Dataflow
from .systolic import Systolic

MACHINES = {"systolic": Systolic, "dataflow": Dataflow}
# The model assigns these units one at a time, so their number is limited.
MAX_SETTING = {"compute_units": 1 << 16}


def machine_from(text: str | None) -> Callable[[ReportSubject], Report]:
    """Parse a description such as `systolic,rows=32,stationary=output`. None selects the GPU's model."""
    if text is None:
        return explain
    name, *pairs = "".join(str(text).split()).split(",")
    if name not in MACHINES:
        raise ArgumentError(f"there is no machine {name!r}; choose from {', '.join(MACHINES)}")
    settings = asdict(MACHINES[name]())
    for key, _, value in (pair.partition("=") for pair in pairs):
        if key not in settings:
            raise ArgumentError(f"{name} has no setting {key!r}; it has {', '.join(settings)}")
        most = MAX_SETTING.get(key, 1 << 40)
        if isinstance(settings[key], int) and not (value.isdecimal() and 0 < int(value) <= most):
            raise ArgumentError(f"{key} is {value!r}; give a whole number from 1 to {most}")
        settings[key] = type(settings[key])(value)
    return MACHINES[name](**settings)
