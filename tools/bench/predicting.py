"""Predicts a program's time in a new process, so that the `model` suite can predict many in parallel."""

import json
import subprocess
import sys
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ...frontend.compile import compile
from ...frontend.parallel import python_running
from ...interpreter import views


def predicted(source: str, options: dict[str, Any], arguments: Sequence[Any]) -> dict[str, Any]:
    """Return the report's data for the installed GPU.

    Each array is dense, and given as (dtype, shape, strides).
    """
    command, environment = python_running(f"from {__name__} import serve; serve()")
    question = json.dumps([source, options, arguments])
    done = subprocess.run(
        command, env=environment, input=question, stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(done.stdout)


def serve() -> None:
    def array(dtype: str, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
        return views.strided(views.allocate([prod(shape)], np.dtype(dtype), zeroed=True), 0, shape, strides)

    source, options, arguments = json.load(sys.stdin)
    data = (
        compile(source, **options).explain(*(array(*x) if isinstance(x, list) else x for x in arguments)).data
    )
    print(json.dumps(data))
