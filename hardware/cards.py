"""The cards whose run times the cost model can predict. They have the same chip and different memory."""

from typing import NamedTuple

from .architectures import DEFAULT_ARCHITECTURE
from .cost import RATES, Rates


class Card(NamedTuple):
    name: str
    arch: str
    rates: Rates


_HOPPER = RATES[DEFAULT_ARCHITECTURE]

CARDS = {
    card.name: card
    for card in [
        Card("H100", "sm_90a", _HOPPER),
        Card("H200", "sm_90a", _HOPPER._replace(memory=4.3e12)),  # The bandwidth of a large copy.
    ]
}
DEFAULT_CARD = CARDS["H100"]
