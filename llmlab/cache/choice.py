"""Which of several slots a prompt goes to."""

from collections.abc import Sequence
from typing import NamedTuple

from llmlab.cache.plan import common_prefix

WORTH_A_SLOT = 0.1  # llama-server's --slot-prompt-similarity


class Offer(NamedTuple):
    """A slot that is free."""

    number: int
    ids: Sequence[int]  # what it holds: its last prompt, then the reply
    prompt_length: int
    last_used: int


def choose_slot(
    offers: Sequence[Offer], prompt: Sequence[int], fixed: int = 0, as_llama_server: bool = False
) -> int:
    """The slot that shares most with `prompt`, or else the one that has waited longest.

    Nearly all prompts share a token or two, which is no reason to throw a conversation out. The
    first `fixed` tokens do not count either, because every slot can have them. A prompt that goes
    on from a slot's last one always gets that slot, which llama-server does not see to.
    """

    def gain(offer: Offer) -> int:
        shared = common_prefix(offer.ids, prompt)
        goes_on = shared >= offer.prompt_length and not as_llama_server
        worth_it = goes_on or shared - fixed > WORTH_A_SLOT * (len(prompt) - fixed)
        return max(shared - fixed, 0) if worth_it else 0

    return max(offers, key=lambda offer: (gain(offer), -offer.last_used, offer.number)).number
