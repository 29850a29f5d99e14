"""Attention: each token takes a weighted mean of the values of the tokens up to it."""

from collections.abc import Callable

import numpy as np

from llmlab.arrays import Bools, Floats
from llmlab.ops.activations import softmax


def causal_mask(queries: int, keys: int) -> Bools:
    """[queries, keys], true where a query may look. The queries are the last of the keys."""
    return np.tri(queries, keys, keys - queries, dtype=bool)


def attend(
    q: Floats,  # [tokens, heads, key width]
    k: Floats,  # [kv heads, positions, key width]
    v: Floats,  # [kv heads, positions, value width]
    scale: float,
    watch: Callable[[Floats], None],  # is shown the weights, [heads, tokens, positions]
) -> Floats:  # [tokens, heads, value width]
    tokens, heads, _ = q.shape
    kv_heads, positions, _ = k.shape
    # Neighbouring query heads share a KV head, so stack them and multiply once for the group.
    grouped = (q * scale).swapaxes(0, 1).reshape(kv_heads, -1, q.shape[-1])
    scores = (grouped @ k.swapaxes(1, 2)).reshape(heads, tokens, positions)
    np.copyto(scores, -np.inf, where=~causal_mask(tokens, positions))
    weights = softmax(scores)
    watch(weights)
    mixed = weights.reshape(kv_heads, -1, positions) @ v  # [kv heads, group * tokens, value width]
    return mixed.reshape(heads, tokens, -1).swapaxes(0, 1)
