"""Attention: each token takes a weighted mean of the values of the tokens up to it."""

from dataclasses import dataclass

import numpy as np

from llmlab.arrays import Bools, Floats
from llmlab.ops.activations import soft_cap, softmax

QUERIES_AT_ONCE = 64  # bounds the table of scores, which would otherwise be prompt by prompt


@dataclass(frozen=True)
class Scoring:
    """How a layer turns the product of a query and a key into a score."""

    scale: float
    window: int | None = None  # a token sees this many tokens, itself included
    cap: float | None = None


def causal_mask(queries: int, keys: int, window: int | None = None) -> Bools:
    """[queries, keys], true where a query may look. The queries are the last of the keys."""
    distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    return (distance >= 0) & (distance < (window or keys))


def attention_weights(
    q: Floats,  # [tokens, heads, key width]
    k: Floats,  # [kv heads, positions, key width]
    scoring: Scoring,
) -> Floats:  # [heads, tokens, positions], and each row sums to 1
    tokens, heads, width = q.shape
    kv_heads, positions, _ = k.shape
    # Neighbouring query heads share a KV head, so stack them and multiply once for the group.
    grouped = (q * scoring.scale).swapaxes(0, 1).reshape(kv_heads, -1, width)
    scores = soft_cap(grouped @ k.swapaxes(1, 2), scoring.cap).reshape(heads, tokens, positions)
    np.copyto(scores, -np.inf, where=~causal_mask(tokens, positions, scoring.window))
    return softmax(scores)


def attend(
    q: Floats,  # [tokens, heads, key width]
    k: Floats,  # [kv heads, positions, key width]
    v: Floats,  # [kv heads, positions, value width]
    scoring: Scoring,
) -> Floats:  # [tokens, heads, value width]
    (tokens, heads, _), (kv_heads, positions, _) = q.shape, k.shape
    mixed = []
    for start in range(0, tokens, QUERIES_AT_ONCE):
        queries = q[start : start + QUERIES_AT_ONCE]
        first = positions - tokens + start  # the position of the first of them
        seen = slice(max(0, first + 1 - (scoring.window or positions)), first + len(queries))
        weights = attention_weights(queries, k[:, seen], scoring)
        means = weights.reshape(kv_heads, -1, weights.shape[-1]) @ v[:, seen]
        mixed.append(means.reshape(heads, len(queries), -1).swapaxes(0, 1))
    return np.concatenate(mixed)
