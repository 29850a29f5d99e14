"""How much of a cache a new prompt can reuse, and which slot it should go to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class CachePlan:
    common: int  # leading tokens that the cache and the prompt have in common
    reused: int
    evaluated: int


def plan_reuse(cached: Sequence[int], prompt: Sequence[int]) -> CachePlan:
    """Reuse the longest common prefix, and evaluate the rest.

    A token's keys and values depend on every token before it, so nothing after a change can be reused.
    """
    common = common_prefix(cached, prompt)
    # An id that stands for part of a picture has a type of its own. The bare number is not the same.
    common = common_prefix(*(list(map(type, ids[:common])) for ids in (cached, prompt)))
    # The cache holds no logits, so the prompt's last token always goes through the model.
    reused = min(common, len(prompt) - 1)
    return CachePlan(common, reused, evaluated=len(prompt) - reused)


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    length = min(len(a), len(b))
    if a[:length] == b[:length]:  # the usual case, at the speed of C
        return length
    start = 0
    while length - start > 64:  # halve a long stretch, since comparing slices is quick
        middle = (start + length) // 2
        start, length = (
            (middle, length) if _are_same(a[start:middle], b[start:middle]) else (start, middle)
        )
    return next((i for i in range(start, length) if a[i] != b[i]), length)


def _are_same(a: Sequence[object], b: Sequence[object]) -> bool:
    return a == b if type(a) is type(b) else list(a) == list(b)


WORTH_A_SLOT = 0.1  # llama-server's --slot-prompt-similarity


class FreeSlot(NamedTuple):
    """What `choose_slot` needs to know about a slot that no request is using."""

    number: int
    ids: Sequence[int]  # what it holds: its last prompt, then the reply
    prompt_length: int
    last_used: int


def choose_slot(
    slots: Sequence[FreeSlot], prompt: Sequence[int], fixed: int = 0, as_llama_server: bool = False
) -> int:
    """The slot that shares most with `prompt`, or else the one that has waited longest.

    Nearly all prompts share a token or two, which is no reason to throw a conversation out. The
    first `fixed` tokens do not count either, because every slot can have them. A prompt that goes
    on from a slot's last one always gets that slot, which llama-server does not see to.
    """

    def gain(slot: FreeSlot) -> int:
        shared = common_prefix(slot.ids, prompt)
        goes_on = shared >= slot.prompt_length and not as_llama_server
        worth_it = goes_on or shared - fixed > WORTH_A_SLOT * (len(prompt) - fixed)
        return max(shared - fixed, 0) if worth_it else 0

    return max(slots, key=lambda slot: (gain(slot), -slot.last_used, slot.number)).number
