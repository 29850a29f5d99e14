"""Qwen 2 is a Llama with biases and the other RoPE layout. Qwen 3 norms its queries and keys."""

from llmlab.kernels.numpy.activations import silu
from llmlab.kernels.numpy.rope import rotate_halves
from llmlab.layers.blocks import Block
from llmlab.layers.decoder import Decoder
from llmlab.models.loader import Loader


def qwen2(loader: Loader) -> Decoder:
    rope, embedding = loader.rope(rotate_halves), loader.embedding()
    layers = [
        Block(
            attention_norm=blk.rms_norm("attn_norm"),
            attention=blk.attention(rope),
            feed_forward_norm=blk.rms_norm("ffn_norm"),
            feed_forward=blk.gated_mlp(silu),
        )
        for blk in loader.blocks()
    ]
    return loader.decoder(embedding, layers, loader.rms_norm("output_norm"))


def qwen3(loader: Loader, has_experts: bool = False) -> Decoder:
    rope, embedding = loader.rope(rotate_halves), loader.embedding()
    layers = [
        Block(
            attention_norm=blk.rms_norm("attn_norm"),
            attention=blk.attention(rope, None, *blk.head_norms()),
            feed_forward_norm=blk.rms_norm("ffn_norm"),
            feed_forward=blk.experts(silu) if has_experts else blk.gated_mlp(silu),
        )
        for blk in loader.blocks()
    ]
    return loader.decoder(embedding, layers, loader.rms_norm("output_norm"))


def qwen3_moe(loader: Loader) -> Decoder:
    return qwen3(loader, has_experts=True)
