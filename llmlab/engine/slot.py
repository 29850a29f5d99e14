"""A KV cache, and the work of bringing it up to date with a sequence."""

import threading
from collections.abc import Sequence

from llmlab.arrays import Floats
from llmlab.cache.kv import KVCache
from llmlab.cache.plan import plan_reuse
from llmlab.engine.cache_use import CacheUse, explain_reuse
from llmlab.engine.model import Model
from llmlab.transformer.batch import Feed
from llmlab.transformer.decoder import BATCH_TOKENS


class Slot:
    def __init__(self, model: Model, n_ctx: int) -> None:
        self.cache = KVCache(model.decoder.config.cache_shape, limit=n_ctx)
        self._model = model
        self.prompt_length = 0  # of the latest request; the rest of the cache is its reply
        self._lock = threading.Lock()  # a widget generates on a thread of its own

    def forecast(self, prompt: Sequence[int]) -> CacheUse:
        """What a prompt would get from the cache as it is now."""
        with self._lock:
            return explain_reuse(self.cache.ids, self.prompt_length, prompt, self._model.tokenizer)

    def evaluate(self, ids: Sequence[int]) -> Floats | None:
        """Take the cache one batch closer to `ids`. Once it is there, give the next logits.

        Reuse is planned afresh each time. So the answer is right even if the last pass was
        interrupted, or another reply has used the cache in between.
        """
        with self._lock:
            plan = plan_reuse(self.cache.ids, ids)
            self.cache.keep(plan.reused)
            batch = ids[plan.reused : plan.reused + BATCH_TOKENS]
            arrives = len(batch) == plan.evaluated
            feed = Feed(self.cache, batch, logit_rows=1 if arrives else 0)
            [logits] = self._model.decoder.forward([feed], self._model.kernels)
        return logits[0] if arrives else None
