"""Phi-2 is GPT-2 with parallel blocks and partial RoPE. Phi-3 is a Llama with stacked matrices."""

from llmlab.kernels.numpy.activations import gelu, silu
from llmlab.kernels.numpy.rope import rotate_halves
from llmlab.layers.blocks import Block, ParallelBlock
from llmlab.layers.decoder import Decoder
from llmlab.models.loader import Loader


def phi2(loader: Loader) -> Decoder:
    loader.require("output.weight", "output.bias")
    rope, embedding, layers = loader.rope(rotate_halves), loader.embedding(), []
    for blk in loader.blocks():
        blk.require("attn_output.bias", "ffn_up.bias", "ffn_down.bias")
        layers.append(
            ParallelBlock(blk.layer_norm("attn_norm"), blk.attention(rope), blk.mlp(gelu))
        )
    return loader.decoder(embedding, layers, loader.layer_norm("output_norm"))


def phi3(loader: Loader) -> Decoder:
    """Its files name a sliding window, which llama.cpp does not apply. Neither does this."""
    rope, embedding = loader.rope(rotate_halves), loader.embedding()
    layers = [
        Block(
            attention_norm=blk.rms_norm("attn_norm"),
            attention=blk.attention(rope),
            feed_forward_norm=blk.rms_norm("ffn_norm"),
            feed_forward=blk.gated_mlp(silu, stacked=True),
        )
        for blk in loader.blocks()
    ]
    return loader.decoder(embedding, layers, loader.rms_norm("output_norm"))
