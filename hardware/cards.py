"""The cards whose times can be predicted. They have one chip, and differ in their memory."""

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
        Card("H200", "sm_90a", _HOPPER._replace(memory=4.3e12)),  # What a large copy reaches.
    ]
}
DEFAULT_CARD = CARDS["H100"]
