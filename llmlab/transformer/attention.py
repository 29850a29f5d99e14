"""The part of a layer in which tokens read from each other."""

from collections.abc import Callable, Sequence

import numpy as np

from llmlab.arrays import Floats
from llmlab.ops.attention import attention_weights
from llmlab.transformer.batch import Batch, Part
from llmlab.transformer.config import Config
from llmlab.transformer.family import Family
from llmlab.transformer.parts import linear, without_biases
from llmlab.transformer.weights import Weights


def grouped_query(weights: Weights, config: Config, family: Family) -> Part:
    """Several query heads may share each key and value head, which keeps the cache small."""
    heads, kv_heads = config.heads, config.kv_heads
    project = _projections(weights, config)
    q_norm = family.head_norm(weights, config, "attn_q_norm", heads)
    k_norm = family.head_norm(weights, config, "attn_k_norm", kv_heads)
    output = linear(weights, "attn_output", config.width, heads * config.value_width)

    def forward(x: Floats, batch: Batch) -> Floats:  # [tokens, width]
        q, k, v = project(x, batch)
        q = q_norm(q.reshape(len(x), heads, -1), batch)
        k = k_norm(k.reshape(len(x), kv_heads, -1), batch)
        if family.rotate:
            q, k = batch.kernels.rotate(family.rotate, q, k, batch.turns(config.rope))
        mixed = attend_each(q, k, v.reshape(len(x), kv_heads, -1), config, batch)
        return output(mixed.reshape(len(x), -1), batch)  # [tokens, heads, value width] side by side

    return forward


def attend_each(q: Floats, k: Floats, v: Floats, config: Config, batch: Batch) -> Floats:
    """Each sequence adds to its own cache and attends to that alone."""
    batch.show(q=q, k=k, v=v)
    mixed = []
    for feed, rows in batch.sequences:
        if config.caches_values:
            keys, values = feed.cache.write(batch.layer, k[rows], v[rows])
        else:
            keys, _ = feed.cache.write(batch.layer, k[rows], v[rows, :, :0])
            values = keys[..., : v.shape[-1]]
        if batch.layer in batch.shows_attention:
            batch.show(attention=attention_weights(q[rows], keys, config.scoring))
        mixed.append(batch.kernels.attend(q[rows], keys, values, config.scoring))
    return np.concatenate(mixed) if len(mixed) > 1 else mixed[0]


def _projections(weights: Weights, config: Config) -> Callable[[Floats, Batch], Sequence[Floats]]:
    """Q, K and V, from three matrices or from one that stacks them."""
    sizes = {
        "attn_q": config.heads * config.key_width,
        "attn_k": config.kv_heads * config.key_width,
        "attn_v": config.kv_heads * config.value_width,
    }
    if "attn_qkv.weight" in weights:
        fused = linear(weights, "attn_qkv", sum(sizes.values()), config.width)
        borders = np.cumsum([sizes["attn_q"], sizes["attn_k"]])
        return lambda x, batch: np.split(fused(x, batch), borders, axis=-1)
    if matrices := without_biases(
        weights, {name: (size, config.width) for name, size in sizes.items()}
    ):
        return lambda x, batch: batch.kernels.matmuls(x, *matrices)
    parts = [linear(weights, name, size, config.width) for name, size in sizes.items()]
    return lambda x, batch: [part(x, batch) for part in parts]
