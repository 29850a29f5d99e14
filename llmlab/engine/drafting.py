"""Speculative decoding: guess a few tokens cheaply, and let the model check them all in one pass.

A pass reads every weight once, however many tokens it has. Each token is still drawn from the model's
own logits, and a guess counts only if it is the token that was drawn. So the reply does not change,
beyond the rounding by which any two sizes of batch may differ.
"""

from array import array
from collections.abc import Callable
from itertools import takewhile
from typing import Any, TypeAlias

from llmlab.cache.kv import KVCache
from llmlab.cache.memory import states, window_of
from llmlab.cache.reuse import common_prefix
from llmlab.engine.prefill import run_together
from llmlab.errors import InputError
from llmlab.images.tiling import ImageId
from llmlab.kernels.numpy.activations import softmax
from llmlab.layers.batch import Chunk

Drafter: TypeAlias = Callable[
    [list[int], int, int], list[int]
]  # of the ids, how many, and the slot
LOOKUP = "lookup"
MATCHES = (12, 4)  # how many of the latest tokens are sought: the longer is the surer
SURE = 0.75  # a draft model stops at a token that it gives less than this
SHORT, LONG = 3, 7  # guesses in a pass. The long one follows a draft whose every guess was taken


def look_up(ids: list[int], most: int, slot: int = 0) -> list[int]:
    """Prompt lookup: find the latest tokens earlier in the sequence, and guess that the same follows."""
    numbers = array("i", ids)
    packed, size = numbers.tobytes(), numbers.itemsize
    for length in (length for length in MATCHES if length < len(ids)):
        at = packed.rfind(packed[-size * length :], 0, len(packed) - size)
        if at >= 0 and at % size == 0:
            following = ids[at // size + length :][:most]
            return list(takewhile(lambda id: not isinstance(id, ImageId), following))
    return []


class DraftModel:
    """A smaller model with the same vocabulary. It has a cache for each slot, and guesses greedily."""

    def __init__(self, model: Any, n_ctx: int) -> None:
        self._decoder, self._kernels = model.decoder, model.kernels
        self._n_ctx, self._caches = min(n_ctx, model.trained_length), dict[int, KVCache]()

    def __call__(self, ids: list[int], most: int, slot: int) -> list[int]:
        if len(ids) + most > self._n_ctx or any(isinstance(id, ImageId) for id in ids):
            return []
        cache = self._caches.get(slot) or self._decoder.new_cache(self._n_ctx)
        self._caches[slot] = cache
        cache.keep(min(common_prefix(cache.ids, ids), len(ids) - 1))
        guesses, unread = list[int](), ids[len(cache.ids) :]
        while len(guesses) < most:
            [x] = run_together(self._decoder, self._kernels, [Chunk(cache, unread)])
            [probabilities] = softmax(self._decoder.logits(x[-1:], self._kernels))
            if not probabilities.max() >= SURE:
                break
            guesses += (unread := [int(probabilities.argmax())])
        return guesses


def drafter_for(model: Any, draft: Any, n_ctx: int) -> Drafter | None:
    """`draft` is None, "lookup", or a model."""
    if draft is None:
        return None
    _check_rewinds("This model", model)
    if draft == LOOKUP:
        return look_up
    if not hasattr(draft, "decoder"):
        raise InputError(f'draft must be "{LOOKUP}", or a model from llmlab.load().')
    if draft.tokenizer.vocabulary.texts != model.tokenizer.vocabulary.texts:
        raise InputError(
            "The draft model has another vocabulary. Use a smaller model of the same family."
        )
    _check_rewinds("The draft model", draft)
    return DraftModel(draft, n_ctx)


def draft_type(drafter: Drafter | None) -> str:
    """llama.cpp's name for it."""
    return "none" if drafter is None else "ngram-simple" if drafter is look_up else "draft-simple"


def _check_rewinds(which: str, model: Any) -> None:
    if states(memory := model.decoder.memory) or window_of(memory):
        raise InputError(
            f"{which} has recurrent or windowed layers, which cannot take a wrong guess back. "
            "Leave out the draft."
        )
