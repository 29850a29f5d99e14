"""Llama, and the many models that kept its shape. Mixtral is stored as a Llama with experts."""

from llmlab.kernels.numpy.activations import silu
from llmlab.kernels.numpy.rope import (
    rotate_neighbours,
)
from llmlab.layers.decoder import Block, Decoder
from llmlab.models.loader import Loader


def llama(loader: Loader) -> Decoder:
    rope = loader.rope(rotate_neighbours)  # conversion reorders the rows of Q and K to suit this
    embedding = loader.embedding()
    layers = [
        Block(
            attention_norm=blk.rms_norm("attn_norm"),
            attention=blk.attention(rope),
            feed_forward_norm=blk.rms_norm("ffn_norm"),
            feed_forward=blk.experts(silu)
            if loader.hp.count("expert_count")
            else blk.gated_mlp(silu),
        )
        for blk in loader.blocks()
    ]
    return loader.decoder(embedding, layers, loader.rms_norm("output_norm"))
