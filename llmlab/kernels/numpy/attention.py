"""Attention: each token takes a weighted mean of the values of the tokens up to it."""

from dataclasses import dataclass, field

import numpy as np

from llmlab.arrays import Bools, Floats
from llmlab.kernels.numpy.activations import soft_cap, softmax

QUERIES_AT_ONCE = 64  # bounds the table of scores, which would otherwise be prompt by prompt


@dataclass(frozen=True)
class Scoring:
    """How a layer turns the product of a query and a key into a score."""

    scale: float
    window: int | None = None  # a token sees this many tokens, itself included
    cap: float | None = None
    # A score for each head that belongs to no token. The weight that it wins is thrown away.
    sinks: tuple[float, ...] = field(default=(), repr=False)


def causal_mask(queries: int, keys: int, window: int | None = None) -> Bools:
    """[queries, keys], true where a query may look. The queries are the last of the keys."""
    distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    return (distance >= 0) & (distance < (window or keys))


def attention_weights(
    q: Floats,  # [tokens, heads, head_dim]
    k: Floats,  # [kv heads, positions, head_dim]
    scoring: Scoring,
    ahead: Bools | bool = False,  # [tokens, positions]: where a query may look in spite of the mask
) -> Floats:  # [heads, tokens, positions], and each row sums to 1, less any sink
    tokens, heads, head_dim = q.shape
    kv_heads, positions, _ = k.shape
    # Neighbouring query heads share a KV head, so stack them and multiply once for the group.
    grouped = (q * scoring.scale).swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
    scores = soft_cap(grouped @ k.swapaxes(1, 2), scoring.cap).reshape(heads, tokens, positions)
    np.copyto(scores, -np.inf, where=~(causal_mask(tokens, positions, scoring.window) | ahead))
    if not scoring.sinks:
        return softmax(scores)
    sinks = np.broadcast_to(np.array(scoring.sinks, np.float32)[:, None, None], (heads, tokens, 1))
    return softmax(np.concatenate([scores, sinks], axis=-1))[..., :-1]


def weighted_values(
    weights: Floats,  # [heads, tokens, positions]
    v: Floats,  # [kv heads, positions, value_dim]
) -> Floats:  # [tokens, heads, value_dim]
    heads, tokens, positions = weights.shape
    means = weights.reshape(len(v), -1, positions) @ v
    return means.reshape(heads, tokens, -1).swapaxes(0, 1)


def attend(
    q: Floats,  # [tokens, heads, head_dim]
    k: Floats,  # [kv heads, positions, head_dim]
    v: Floats,  # [kv heads, positions, value_dim]
    scoring: Scoring,
) -> Floats:  # [tokens, heads, value_dim]
    """Both steps, for a few queries at a time. Keys outside their window are skipped."""
    tokens, positions = len(q), k.shape[1]
    mixed = []
    for start in range(0, tokens, QUERIES_AT_ONCE):
        queries = q[start : start + QUERIES_AT_ONCE]
        first = positions - tokens + start  # the position of the first of them
        seen = slice(max(0, first + 1 - (scoring.window or positions)), first + len(queries))
        weights = attention_weights(queries, k[:, seen], scoring)
        mixed.append(weighted_values(weights, v[:, seen]))
    return np.concatenate(mixed)
