"""A quicker way through a model whose layers are all plain. Skip this file: `Block` gives the same."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from llmlab.arrays import Floats
from llmlab.kernels.numpy.activations import silu
from llmlab.kernels.numpy.attention import Scoring
from llmlab.kernels.plain_layer import MOST_TOKENS, Pass, PlainLayer, Sizes
from llmlab.layers import basic
from llmlab.layers.attention import Attention, Rope
from llmlab.layers.basic import RMSNorm, can_fuse, is_bare
from llmlab.layers.batch import Batch
from llmlab.layers.blocks import AnyBlock, Block
from llmlab.layers.feed_forward import GatedMLP

# By a model's first layer: what its pass was made of, in case a user has changed something since.
_passes: WeakKeyDictionary[AnyBlock, tuple[list[object], Pass | None]] = WeakKeyDictionary()


def through_all_layers(layers: Sequence[AnyBlock], x: Floats, batch: Batch) -> Floats | None:
    """The last residual stream, or None if the layers must be run one by one."""
    fuse, chunks = batch.kernels.fused_layers, batch.chunks
    is_plain = all(c.cache.type == "F32" and not (c.hooks or c.images) for c in chunks)
    if not (fuse and layers and is_plain and len(x) <= MOST_TOKENS):
        return None
    parts: list[object] = [basic.edits, *layers[1:]]
    if (known := _passes.get(layers[0])) is None or known[0] != parts:
        plain = [each for n, block in enumerate(layers) if (each := _as_plain(block, n, layers[0]))]
        known = _passes[layers[0]] = parts, fuse(plain) if len(plain) == len(layers) else None
    if not (run := known[1]) or any(len(c.cache.memory) != len(layers) for c in chunks):
        return None
    attention = layers[0].attention
    assert isinstance(attention, Attention)
    assert attention.rope is not None
    sequences = [[len(c.ids), len(c.cache), *c.cache.addresses(len(c.ids))] for c in chunks]
    return run(x, attention.rope.of(batch), np.array(sequences))


def _as_plain(block: AnyBlock, index: int, first: AnyBlock) -> PlainLayer | None:
    attention, mlp = block.attention, block.feed_forward
    if not (type(block) is Block and type(attention) is Attention and type(mlp) is GatedMLP):
        return None
    memory, rope, scale = attention.memory, attention.rope, attention.scoring.scale
    qkv, rest = (
        (attention.q, attention.k, attention.v),
        (attention.output, mlp.gate, mlp.up, mlp.down),
    )
    given = (block.attention_norm, block.feed_forward_norm, attention.q_norm, attention.k_norm)
    norms = [norm for norm in given if type(norm) is RMSNorm]
    if rope is not getattr(first.attention, "rope", None) or not isinstance(rope, Rope):
        return None
    if (
        type(rope) is not Rope
        or (attention.scoring != Scoring(scale) or attention.index != index)
        or (attention.v_norm or attention.is_gated or memory.key_dim != memory.value_dim)
        or (mlp.activation is not silu or not can_fuse(*rest) or not all(map(is_bare, qkv)))
        or len(norms) != sum(norm is not None for norm in given)
        or len({norm.epsilon for norm in norms}) != 1
        or any(norm.weight.shape != (memory.key_dim,) for norm in norms[2:])
    ):
        return None
    sizes = Sizes(
        attention.heads, memory.kv_heads, memory.key_dim, rope.rotate, scale, norms[0].epsilon
    )
    weights = [norm.weight if norm else None for norm in given]
    vectors = (*weights[:2], *(each.bias for each in qkv), *weights[2:])
    return PlainLayer(sizes, tuple(each.weight for each in (*qkv, *rest)), vectors)
