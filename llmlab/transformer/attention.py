"""The part of a layer in which tokens read from each other."""

import numpy as np

from llmlab.arrays import Floats
from llmlab.transformer.batch import Batch, Part
from llmlab.transformer.config import Config
from llmlab.transformer.family import Family
from llmlab.transformer.parts import linear
from llmlab.transformer.weights import Weights


def grouped_query(weights: Weights, config: Config, family: Family) -> Part:
    """Several query heads share each key and value head, which keeps the cache small."""
    heads, kv_heads = config.heads, config.kv_heads
    to_q = linear(weights, "attn_q", heads * config.key_width, config.width)
    to_k = linear(weights, "attn_k", kv_heads * config.key_width, config.width)
    to_v = linear(weights, "attn_v", kv_heads * config.value_width, config.width)
    output = linear(weights, "attn_output", config.width, heads * config.value_width)

    def forward(x: Floats, batch: Batch) -> Floats:  # [tokens, width]
        q = family.rotate(to_q(x, batch).reshape(len(x), heads, -1), batch.turns)
        k = family.rotate(to_k(x, batch).reshape(len(x), kv_heads, -1), batch.turns)
        v = to_v(x, batch).reshape(len(x), kv_heads, -1)
        mixed = attend_each(q, k, v, config.key_width**-0.5, batch)  # [tokens, heads, value width]
        return output(mixed.reshape(len(x), -1), batch)

    return forward


def attend_each(q: Floats, k: Floats, v: Floats, scale: float, batch: Batch) -> Floats:
    """Each sequence adds to its own cache and attends to that alone."""
    for name, array in (("q", q), ("k", k), ("v", v)):
        batch.show(name, array)
    mixed = []
    for feed, rows in batch.sequences():
        keys, values = feed.cache.write(batch.layer, k[rows], v[rows])
        mixed.append(
            batch.kernels.attend(q[rows], keys, values, scale, lambda w: batch.show("attention", w))
        )
    return np.concatenate(mixed)
