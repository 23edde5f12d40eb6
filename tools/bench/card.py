"""Records which GPU a run used, and whether it ran at its usual speed."""

import subprocess
from importlib.util import find_spec
from typing import NamedTuple

from ...hardware.architectures import DEFAULT_ARCHITECTURE
from ...runtime.device import card_architecture, device
from ..command import ToolError
from .report import note

PROBE_SIZE = 4096
HEALTHY_TFLOPS = 600  # cuBLAS reaches about 780 at that size on an H100 SXM that has its full power.
LOAD_CALLS = 1000  # About 0.2 s of work, during which the clock is read.
QUERY_SECONDS = 10


class CardStatus(NamedTuple):
    name: str
    processors: int
    torch: str
    cublas_tflops: float
    throttled: bool
    status: dict[str, str]
    """What nvidia-smi says under load; empty without that tool."""

    def summary(self) -> str:
        status = "".join(f", {name} {value}" for name, value in self.status.items())
        probe = f"cuBLAS {self.cublas_tflops:.0f} TFLOP/s at {PROBE_SIZE}^3"
        return f"{self.name}, {self.processors} multiprocessors{status}, torch {self.torch}, {probe}"


def inspect_card() -> CardStatus:
    gpu = device()
    gpu.require(card_architecture() or DEFAULT_ARCHITECTURE)
    if find_spec("torch") is None:
        raise ToolError("the peers are reached through PyTorch; install torch with CUDA support")
    import torch

    from .contest import contest, normal

    if not torch.cuda.is_available():
        raise ToolError(f"torch {torch.__version__} cannot use this GPU; install a build with CUDA support")
    torch.manual_seed(0)
    a, b = normal(PROBE_SIZE, PROBE_SIZE), normal(PROBE_SIZE, PROBE_SIZE)
    seconds = contest({"cuBLAS": torch.matmul}, [(a, b)], lambda _: None)["cuBLAS"].burst
    assert seconds is not None
    tflops = 2 * PROBE_SIZE**3 / seconds / 1e12
    if tflops < HEALTHY_TFLOPS:
        note(
            f"warning: cuBLAS reaches only {tflops:.0f} TFLOP/s at {PROBE_SIZE}^3, under {HEALTHY_TFLOPS}. "
            "The card is throttled, shared or a slower model, so these figures may not carry over"
        )
    for _ in range(LOAD_CALLS):
        torch.matmul(a, b)
    status = _status(str(torch.cuda.get_device_properties(0).uuid))
    torch.cuda.synchronize()
    return CardStatus(
        gpu.name, gpu.processors, str(torch.__version__), tflops, tflops < HEALTHY_TFLOPS, status
    )


def _status(uuid: str) -> dict[str, str]:
    fields = {
        "clock": "clocks.sm",
        "top clock": "clocks.max.sm",
        "power limit": "power.limit",
        "driver": "driver_version",
    }
    command = [
        "nvidia-smi",
        f"--id=GPU-{uuid}",
        f"--query-gpu={','.join(fields.values())}",
        "--format=csv,noheader",
    ]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=QUERY_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return {}
    return dict(zip(fields, answer.stdout.strip().split(", ")))
