"""Prefill: running the tokens that a KV cache does not hold yet, a batch at a time.

Decoding is the same thing, with only one such token.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from llmlab.arrays import Floats
from llmlab.cache.kv import KVCache
from llmlab.cache.shift import ShiftRule
from llmlab.checks import check_memory
from llmlab.kernels import Kernels
from llmlab.layers.batch import Chunk, Hooks, sees_ahead
from llmlab.layers.decoder import Decoder
from llmlab.progress import Progress

BATCH_TOKENS = 512  # the most in one forward pass
LOGIT_ROWS = 128  # worked out at once: a row is a megabyte for the largest vocabularies


def next_chunks(
    decoder: Decoder,
    caches: list[KVCache],
    inputs: list[list[int]],
    room: int = BATCH_TOKENS,
    shift: ShiftRule | None = None,
    hooks: Hooks | None = None,
) -> list[Chunk]:
    """The next tokens of a sequence to run, `room` at most. Each cache holds a prefix of its input.

    There is one cache, or with guidance a second for the negative prompt. Nothing is remembered
    from one call to the next, so an interrupted pass does no harm.
    """
    for cache, ids in zip(caches, inputs, strict=True):
        cache.keep(len(ids) - 1)  # the cache holds no logits, so the last token always runs
        if shift and len(cache) == shift.size:
            for keep, discard in shift.cuts(cache.positions):
                decoder.shift(cache, keep, discard)
    missing = [len(ids) - len(cache.ids) for cache, ids in zip(caches, inputs, strict=True)]
    space = [shift.size - len(cache) if shift else BATCH_TOKENS for cache in caches]
    space = [min(each, _most_at_once(hooks or {})) for each in space]
    counts = list(map(min, missing, space, (cache.before_checkpoint for cache in caches)))
    if len(caches) > 1 and (counts != missing or sum(missing) > room):
        # Guidance needs the logits of both inputs at once, so both last tokens wait for a later pass.
        counts = [min(count, n - 1) for count, n in zip(counts, missing, strict=True)]
    chunks = []
    for cache, ids, count in zip(caches, inputs, counts, strict=True):
        if count := _whole_tiles(ids, len(cache.ids), min(count, room)):
            chunks.append(Chunk(cache, ids[len(cache.ids) : len(cache.ids) + count], hooks or {}))
            room = max(room - count, 0)
    return chunks


def _most_at_once(hooks: Hooks) -> int:
    """A recurrent state is seen only after a pass. For a hook to change it at each token, each is a pass."""
    changes_state = any(
        name.endswith(".state") and not hook.only_reads for name, hook in hooks.items()
    )
    return 1 if changes_state else BATCH_TOKENS


def _whole_tiles(ids: Sequence[int], start: int, count: int) -> int:
    """A tile whose parts see each other must be in one pass. So cut before it, or else after it."""
    following = ids[start + count] if count and start + count < len(ids) else 0
    if not sees_ahead(following) or not following.cell:
        return count
    tile_start = count - following.cell
    return tile_start if tile_start > 0 else tile_start + following.tiling.positions


def is_up_to_date(caches: list[KVCache], inputs: list[list[int]]) -> bool:
    return all(len(cache.ids) == len(ids) for cache, ids in zip(caches, inputs, strict=True))


def prefill(
    decoder: Decoder,
    kernels: Kernels,
    caches: list[KVCache],
    inputs: list[list[int]],
    bar: Progress,
    shift: ShiftRule | None = None,
    hooks: Hooks | None = None,
) -> Iterator[list[Floats]]:
    """Run one sequence by itself. Yields what `Decoder.forward` gives for each pass."""
    while True:
        chunks = next_chunks(decoder, caches, inputs, shift=shift, hooks=hooks)
        outputs = decoder.forward(chunks, kernels)
        bar.advance(len(caches[0].ids) - bar.done)
        yield outputs
        if is_up_to_date(caches, inputs):
            return


def run_together(decoder: Decoder, kernels: Kernels, chunks: list[Chunk]) -> list[Floats]:
    """Like `Decoder.forward`, for chunks of any length. They share as few passes as they can."""
    left = dict(enumerate(chunks))
    outputs: list[list[Floats]] = [[] for _ in chunks]
    while left := {index: chunk for index, chunk in left.items() if chunk.ids}:
        batch, room = {}, BATCH_TOKENS
        for index, chunk in left.items():
            if count := _whole_tiles(
                chunk.ids, 0, min(room, len(chunk.ids), _most_at_once(chunk.hooks))
            ):
                batch[index], room = replace(chunk, ids=chunk.ids[:count]), max(room - count, 0)
                left[index] = replace(chunk, ids=chunk.ids[count:])
        for index, x in zip(batch, decoder.forward(list(batch.values()), kernels), strict=True):
            outputs[index].append(x)
    return [np.concatenate(parts) for parts in outputs]


def all_logits(
    decoder: Decoder,
    kernels: Kernels,
    ids: list[int],
    first: int = 0,
    n_ctx: int | None = None,
    cache_type: str = "F32",
    hooks: Hooks | None = None,
) -> Iterator[Floats]:
    """Run `ids` in a new cache, and yield the logits from position `first` on, some rows at a time.

    `n_ctx` matters only to a model that chooses its RoPE by the context's size.
    """
    cache = decoder.new_cache(max(n_ctx or 0, len(ids)), cache_type)
    check_memory(f"A cache of {len(ids):,} tokens", cache.nbytes(len(ids)), "Use fewer tokens.")
    with prompt_bar(len(ids)) as bar:
        for [x] in prefill(decoder, kernels, [cache], [ids], bar, hooks=hooks):
            start = len(cache) - len(x)  # the position of its first row
            for row in range(max(0, first - start), len(x), LOGIT_ROWS):
                yield decoder.logits(x[row : row + LOGIT_ROWS], kernels)


def prompt_bar(tokens: int, wanted: bool = True) -> Progress:
    """A progress bar. It appears only for more than one batch, and only once that has taken a second."""
    return Progress("Prompt", tokens, "tokens", wanted and tokens > BATCH_TOKENS, brief=True)
