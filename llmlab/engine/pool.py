"""A context's slots: which one a prompt gets, and what it finds there."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from llmlab.arrays import Bytes
from llmlab.cache.choice import choose_slot
from llmlab.cache.kv import KVCache
from llmlab.cache.plan import common_prefix
from llmlab.engine.cache_use import CacheUse
from llmlab.engine.causes import Cached, explain
from llmlab.engine.model import Model
from llmlab.engine.prompt import Prompt
from llmlab.engine.shared_prefix import SharedPrefix
from llmlab.engine.slot import Slot

REMEMBERED = 32  # requests that have left the cache, to tell an eviction by


class Pool:
    def __init__(self, model: Model, n_ctx: int, slots: int, cache_type: str) -> None:
        self.model, self.n_ctx, self.cache_type = model, n_ctx, cache_type
        self.slots = tuple(Slot(number, self.new_cache()) for number in range(slots))
        self.as_llama_server = False  # whether to choose a slot by its rule alone
        self._gone: deque[Cached] = deque(maxlen=max(REMEMBERED, 2 * slots))
        self._clock = count(1)

    def new_cache(self) -> KVCache:
        return KVCache(self.model.decoder.config.cache_shape, self.n_ctx, self.cache_type)

    def choose(self, among: Sequence[Slot], prompt: Prompt) -> Slot:
        offers = [slot.offer for slot in among]
        return self.slots[choose_slot(offers, prompt.ids, prompt.shared, self.as_llama_server)]

    def forecast(
        self, slot: Slot, prompt: Prompt, prefix: SharedPrefix | None, reuse: bool = True
    ) -> CacheUse:
        """What `prompt` would get in `slot`, as things stand."""
        ids = prompt.ids
        shared = min(len(prefix.tokens), len(ids) - 1) if prefix else 0
        if reuse:
            # What some slot still has was not evicted, even if this prompt cannot have that slot.
            held = max(shared, *(common_prefix(other.ids, ids) for other in self.slots))
            earlier = [*self._gone, *(other.cached for other in self.slots)]
            gone = [old for old in reversed(earlier) if common_prefix(old.ids, ids) > held]
            use = explain(self.model, slot.cached, prompt, gone)
        else:
            lost = tuple(self.model.tokenizer.tokens(slot.ids))
            use = replace(explain(self.model, Cached(), prompt), lost=lost)
        spared = max(shared - use.reused, 0)
        return replace(
            use,
            reused=use.reused + spared,
            evaluated=use.evaluated - spared,
            evicted=max(use.evicted - spared, 0),
            shared=shared,
            slot=slot.number,
        )

    def hand_over(
        self, slot: Slot, prompt: Prompt, prefix: SharedPrefix | None, reused: int
    ) -> None:
        """Leave in `slot` just the first `reused` tokens of `prompt`."""
        self._remember(slot)
        if prefix and common_prefix(slot.ids, prompt.ids) < reused:
            slot.cache.fill(prefix.cache.ids, prefix.cache.stored())
        slot.cache.keep(reused)
        slot.prompt, slot.reply = prompt, ""
        self.touch(slot)

    def restore(self, slot: Slot, cached: Cached, stored: Sequence[Bytes]) -> None:
        self._remember(slot)
        slot.cache.fill(cached.ids[: cached.exact], stored)
        slot.prompt, slot.reply = cached.prompt, cached.reply
        self.touch(slot)

    def touch(self, slot: Slot) -> None:
        slot.last_used = next(self._clock)

    def _remember(self, slot: Slot) -> None:
        if slot.cache.ids:
            self._gone.append(slot.cached)
