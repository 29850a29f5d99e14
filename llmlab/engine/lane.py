"""Bringing a cache up to date with a growing sequence, one batch at a time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from llmlab.arrays import Floats
from llmlab.cache.kv import KVCache
from llmlab.cache.window import Window
from llmlab.engine.passes import prompt_bar
from llmlab.transformer.batch import Feed
from llmlab.transformer.decoder import BATCH_TOKENS

if TYPE_CHECKING:
    from llmlab.engine.model import Model


class Lane:
    """The cache must hold a prefix of each sequence that it is asked about."""

    def __init__(self, model: "Model", cache: KVCache, window: Window | None = None) -> None:
        self.cache = cache
        self._model, self._window = model, window
        self._latest: tuple[int, Floats] | None = None  # a length, and the logits that follow it

    def logits_after(self, ids: Sequence[int]) -> Floats | None:
        """[vocabulary], or None if the lane has not got that far."""
        return self._latest[1] if self._latest and self._latest[0] == len(ids) else None

    def feed(self, ids: Sequence[int], most: int = BATCH_TOKENS) -> Feed:
        """The next tokens for the model. It is worked out afresh, in case a pass was interrupted."""
        cache, window = self.cache, self._window
        cache.keep(len(ids) - 1)  # the cache holds no logits, so the last token always runs
        if window:
            if len(cache) == window.size:
                self._model.decoder.shift(cache, window.keep, window.discard)
            most = min(most, window.size - len(cache))
        batch = ids[len(cache.ids) : len(cache.ids) + most]
        return Feed(cache, batch, logit_rows=int(len(cache.ids) + len(batch) == len(ids)))

    def take(self, logits: Floats) -> None:
        """What the model gave for the last feed: one row, or none."""
        if len(logits):
            self._latest = len(self.cache.ids), logits[0]

    def read_alone(self, ids: Sequence[int]) -> Floats:
        """The logits after `ids`, with no other sequence in the batch."""
        with prompt_bar(len(ids)) as bar:
            while (logits := self.logits_after(ids)) is None:
                self.take(*self._model.decoder.forward([self.feed(ids)], self._model.kernels))
                bar.advance(len(self.cache.ids) - bar.done)
        return logits
