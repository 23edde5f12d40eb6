"""`clusterlaunchcontrol`, and the 128-bit registers that hold its answers."""

from __future__ import annotations

import numpy as np

from ...hardware.architectures import LANES
from ..checker import claim_cluster
from .decoding import PRED, TYPES, U32, U64, Operands, semantics
from .state import Action, Lanes, WarpState

B128 = TYPES["b128"]


@semantics(r"mov\.b128")
def _join(operands: Operands) -> Action:
    target, halves = operands.target(0, B128), operands.vector(1, U64, 2)

    def run(state: WarpState, lanes: Lanes) -> None:
        state.set(target, state.joined(halves, U64).reshape(2, LANES).T.copy().view(B128)[:, 0], lanes)

    return run


@semantics(
    r"clusterlaunchcontrol\.try_cancel\.async\.shared::cta\.mbarrier::complete_tx::bytes"
    r"(\.multicast::cluster::all)?\.b128"
)
def _claim(operands: Operands, multicast: str) -> Action:
    places = operands.address(0, U32), operands.address(1, U32)

    def run(state: WarpState, lanes: Lanes) -> None:
        for address, barrier in zip(
            *((place(state, lanes) - state.shared_base).tolist() for place in places)
        ):
            claim_cluster(state.warp, operands.site, address, barrier, bool(multicast))

    return run


@semantics(r"clusterlaunchcontrol\.query_cancel\.(?:(is_canceled)\.pred|get_first_ctaid::x\.b32)\.b128")
def _query(operands: Operands, whether: str) -> Action:
    dtype = PRED if whether else U32
    target, answers = operands.target(0, dtype), operands.reader(1, B128)

    def run(state: WarpState, lanes: Lanes) -> None:
        unstarted = state.block.cluster.launch.unstarted
        blocks = [unstarted.claimed(state.block, answer.tobytes()) for answer in answers(state)[lanes]]
        if not whether and None in blocks:
            raise state.error(operands.site, "a refusal is asked for its block", "test is_canceled first")
        state.scatter(target, np.array([x is not None for x in blocks] if whether else blocks, dtype), lanes)

    return run
