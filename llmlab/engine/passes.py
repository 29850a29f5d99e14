"""Putting a whole sequence through the model, outside any context."""

from collections.abc import Container, Iterator, Sequence
from typing import TYPE_CHECKING

from llmlab.arrays import Floats
from llmlab.cache.kv import KVCache
from llmlab.checks import check_memory
from llmlab.progress import Progress
from llmlab.transformer.batch import Feed, Tap, no_tap
from llmlab.transformer.decoder import BATCH_TOKENS

if TYPE_CHECKING:
    from llmlab.engine.model import Model

LOGIT_ROWS = 128  # a row is a megabyte for the largest vocabularies


def in_batches(
    model: "Model",
    ids: Sequence[int],
    logits_from: int = 0,
    tap: Tap = no_tap,
    shows_attention: Container[int] = (),
    n_ctx: int | None = None,
    cache_type: str = "F32",
) -> Iterator[Floats]:
    """Logits, a few rows at a time, for the positions from `logits_from` on.

    `n_ctx` matters only to a model that chooses its RoPE by the context's size.
    """
    decoder, kernels = model.decoder, model.measuring_kernels
    shape, last = decoder.config.cache_shape, f"blk.{decoder.config.layers - 1}.residual"
    check_memory(f"A cache of {len(ids):,} tokens", shape.nbytes(len(ids)), "Use fewer tokens.")
    cache, streams = KVCache(shape, max(n_ctx or 0, len(ids)), cache_type), []

    def keep_last(name: str, array: Floats) -> None:
        streams.extend([array] if name == last else [])
        tap(name, array)

    with prompt_bar(len(ids)) as bar:
        for start in range(0, len(ids), BATCH_TOKENS):
            batch = ids[start : start + BATCH_TOKENS]
            decoder.forward([Feed(cache, batch, 0)], kernels, keep_last, shows_attention)
            bar.advance(len(batch))
            stream = streams.pop()
            for row in range(max(0, logits_from - start), len(batch), LOGIT_ROWS):
                yield decoder.unembed(stream[row : row + LOGIT_ROWS], kernels)


def prompt_bar(tokens: int, wanted: bool = True) -> Progress:
    """It appears only for more than one batch, and only once that has taken a second."""
    return Progress("Prompt", tokens, "tokens", wanted and tokens > BATCH_TOKENS, brief=True)
