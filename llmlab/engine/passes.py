"""Putting a whole sequence through the model, outside any context."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

from tqdm.auto import tqdm

from llmlab.arrays import Floats
from llmlab.cache.kv import KVCache
from llmlab.transformer.batch import Feed, Tap, no_tap
from llmlab.transformer.decoder import BATCH_TOKENS, Decoder


def in_batches(
    decoder: Decoder,
    ids: Sequence[int],
    logits_from: int = 0,
    tap: Tap = no_tap,
    shows_attention: Container[int] = (),
) -> Iterator[Floats]:
    """Each batch's logits, for the positions from `logits_from` on."""
    cache = KVCache(decoder.config.cache_shape, limit=len(ids))
    with prompt_bar(len(ids)) as bar:
        for start in range(0, len(ids), BATCH_TOKENS):
            batch = ids[start : start + BATCH_TOKENS]
            rows = min(len(batch), max(0, start + len(batch) - logits_from))
            [logits] = decoder.forward(
                [Feed(cache, batch, rows)], tap=tap, shows_attention=shows_attention
            )
            bar.update(len(batch))
            yield logits


def prompt_bar(tokens: int, wanted: bool = True) -> "tqdm[Any]":
    """It appears only for more than one batch, and only once that has taken a second."""
    hidden = not wanted or tokens <= BATCH_TOKENS
    return tqdm(desc="Prompt", total=tokens, unit=" tokens", delay=1, leave=False, disable=hidden)
