"""GPT-2, from which the others descend: learnt positions, LayerNorm, biases everywhere, no gate."""

from llmlab.ops.activations import gelu
from llmlab.transformer import attention, blocks, embedding, feed_forward, parts
from llmlab.transformer.family import Family

GPT2 = Family(
    embed=embedding.with_positions,
    norm=parts.layer_norm,
    block=blocks.sequential,
    attention=attention.grouped_query,
    rotate=None,
    feed_forward=feed_forward.plain,
    activation=gelu,
    each_layer_needs=("attn_qkv.bias", "attn_output.bias", "ffn_up.bias", "ffn_down.bias"),
)
