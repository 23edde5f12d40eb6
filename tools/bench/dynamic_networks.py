"""The `dynamic-networks` suite: the models of `networks`, which both sides compile with `dynamic=True`."""

from . import networks
from .workloads import Case

GIGABYTES = networks.GIGABYTES


def cases(seed: int) -> dict[str, Case]:
    def dynamic(case: Case) -> Case:
        return lambda: case()._replace(dynamic=True)

    return {name: dynamic(case) for name, case in networks.cases(seed).items()}
