"""`clusterlaunchcontrol`, and the 128-bit registers that hold its responses."""

from __future__ import annotations

import numpy as np

from ...hardware.architectures import LANES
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
def _try_cancel(operands: Operands, multicast: str) -> Action:
    places = operands.address(0, U32), operands.address(1, U32)

    def run(state: WarpState, lanes: Lanes) -> None:
        for address, barrier in zip(
            *((place(state, lanes) - state.shared_base).tolist() for place in places)
        ):
            state.block.try_cancel_cluster(state.warp, operands.site, address, barrier, bool(multicast))

    return run


@semantics(r"clusterlaunchcontrol\.query_cancel\.(?:(is_canceled)\.pred|get_first_ctaid::x\.b32)\.b128")
def _query(operands: Operands, whether: str) -> Action:
    dtype = PRED if whether else U32
    target, responses = operands.target(0, dtype), operands.reader(1, B128)

    def run(state: WarpState, lanes: Lanes) -> None:
        unstarted = state.block.cluster.unstarted
        blocks = [
            unstarted.query_cancel(state.block.number, response.tobytes())
            for response in responses(state)[lanes]
        ]
        if not whether and None in blocks:
            raise state.error(
                operands.site, "the block of a refused cancellation is queried", "test is_canceled first"
            )
        state.scatter(target, np.array([x is not None for x in blocks] if whether else blocks, dtype), lanes)

    return run
