"""A slot: a KV cache, and the request that last used it."""

from llmlab.cache.choice import Offer
from llmlab.cache.kv import KVCache
from llmlab.engine.causes import NOTHING, Cached


class Slot:
    """One of a context's caches."""

    def __init__(self, number: int, cache: KVCache) -> None:
        self.number, self.cache = number, cache
        self.prompt, self.reply = NOTHING, ""
        self.last_used = 0

    def __repr__(self) -> str:
        return f"<Slot {self.number}: {len(self.cache):,} tokens>"

    @property
    def ids(self) -> list[int]:
        """What a prompt could reuse."""
        return self.cache.exact_ids

    @property
    def nbytes(self) -> int:
        """What its entries take."""
        return self.cache.shape.nbytes(len(self.cache), self.cache.type)

    @property
    def cached(self) -> Cached:
        """What it holds, for explaining a miss."""
        return Cached(list(self.cache.ids), len(self.ids), self.prompt, self.reply)

    @property
    def offer(self) -> Offer:
        """What it holds, for choosing among slots."""
        return Offer(self.number, self.ids, len(self.prompt.tokens), self.last_used)
