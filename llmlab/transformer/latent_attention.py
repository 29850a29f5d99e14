"""DeepSeek's attention, in which every head's key and value come from one short latent vector.

RoPE cannot be applied to that vector, so each query and key is in two parts: a plain one, and a
small one that is turned. The turned part of the key is the same for all heads.
"""

from collections.abc import Callable

import numpy as np

from llmlab.arrays import Floats
from llmlab.errors import FileError
from llmlab.ops.rope import rotate_neighbours
from llmlab.transformer.attention import attend_each
from llmlab.transformer.batch import Batch, Part
from llmlab.transformer.config import Config
from llmlab.transformer.family import Family
from llmlab.transformer.parts import linear
from llmlab.transformer.weights import Weights

Attend = Callable[[Floats, Floats, Floats, Floats, Batch], Floats]


class Sizes:
    """Of one head, whatever the layout."""

    def __init__(self, config: Config) -> None:
        self.latent = config.keys.size("attention.kv_lora_rank")
        self.key = config.keys.size("attention.key_length_mla", config.key_width)
        self.value = config.keys.size("attention.value_length_mla", config.value_width)
        self.turned = 2 * len(config.rope.frequencies)
        self.plain = self.key - self.turned
        cached = (config.kv_heads, config.key_width)
        due = (config.heads, self.key) if config.caches_values else (1, self.latent + self.turned)
        if cached != due:
            raise FileError(f"This model's KV heads and key length should be {due}, not {cached}.")


def latent(weights: Weights, config: Config, family: Family) -> Part:
    size = Sizes(config)
    to_q = _queries(weights, config, family, config.heads * size.key)
    compress = linear(weights, "attn_kv_a_mqa", size.latent + size.turned, config.width)
    latent_norm = family.norm(weights, "attn_kv_a_norm", (size.latent,), config)
    attend = (_expanded if config.caches_values else _absorbed)(weights, config, size)
    output = linear(weights, "attn_output", config.width, config.heads * size.value)

    def forward(x: Floats, batch: Batch) -> Floats:  # [tokens, width]
        turns = batch.turns(config.rope)
        q, q_turned = np.split(to_q(x, batch).reshape(len(x), config.heads, -1), [size.plain], -1)
        kv, k_turned = np.split(compress(x, batch)[:, None], [size.latent], -1)  # [tokens, 1, ...]
        q_turned, k_turned = rotate_neighbours(q_turned, turns), rotate_neighbours(k_turned, turns)
        mixed = attend(q, q_turned, latent_norm(kv, batch), k_turned, batch)
        return output(mixed.reshape(len(x), -1), batch)

    return forward


def _expanded(weights: Weights, config: Config, size: Sizes) -> Attend:
    """The older layout makes each head's key and value, and caches them as any model would."""
    expand = linear(weights, "attn_kv_b", config.heads * (size.plain + size.value), size.latent)

    def attend(q: Floats, q_turned: Floats, kv: Floats, k_turned: Floats, batch: Batch) -> Floats:
        k, v = np.split(expand(kv[:, 0], batch).reshape(len(q), config.heads, -1), [size.plain], -1)
        k = np.dstack([k, np.broadcast_to(k_turned, q_turned.shape)])
        return attend_each(np.dstack([q, q_turned]), k, v, config, batch)

    return attend


def _absorbed(weights: Weights, config: Config, size: Sizes) -> Attend:
    """The newer one caches the latent alone. Since q . (W kv) = (W.T q) . kv, queries come to it."""
    to_latent = weights.matrix("attn_k_b.weight", config.heads, size.latent, size.plain)
    to_value = weights.matrix("attn_v_b.weight", config.heads, size.value, size.latent)

    def each_head(x: Floats, stacked: Floats) -> Floats:  # [tokens, heads, n] -> [tokens, heads, m]
        matrices = stacked.reshape(config.heads, -1, x.shape[-1])
        return (x.swapaxes(0, 1) @ matrices.swapaxes(1, 2)).swapaxes(0, 1)

    def attend(q: Floats, q_turned: Floats, kv: Floats, k_turned: Floats, batch: Batch) -> Floats:
        q = np.dstack([each_head(q, to_latent.floats()), q_turned])
        mixed = attend_each(q, np.dstack([kv, k_turned]), kv, config, batch)
        return each_head(mixed, to_value.floats())

    return attend


def _queries(weights: Weights, config: Config, family: Family, outputs: int) -> Part:
    """The large models squeeze the queries through a narrow step too, to save weights."""
    if "attn_q.weight" in weights:
        return linear(weights, "attn_q", outputs, config.width)
    rank = config.keys.size("attention.q_lora_rank")
    narrow, widen = (
        linear(weights, "attn_q_a", rank, config.width),
        linear(weights, "attn_q_b", outputs, rank),
    )
    norm = family.norm(weights, "attn_q_a_norm", (rank,), config)
    return lambda x, batch: widen(norm(narrow(x, batch), batch), batch)
