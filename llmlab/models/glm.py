"""GLM-4 has Gemma's norms and Phi-3's stacked matrices. GLM-4.5 has DeepSeek's experts."""

from llmlab.errors import UnsupportedError
from llmlab.kernels.numpy.activations import sigmoid, silu
from llmlab.kernels.numpy.rope import Rotate, rotate_halves, rotate_neighbours
from llmlab.layers.attention import Rope
from llmlab.layers.blocks import Block, SandwichBlock
from llmlab.layers.decoder import Decoder
from llmlab.models.deepseek import routed_and_shared
from llmlab.models.loader import Loader


def glm4(loader: Loader) -> Decoder:
    rope, embedding = _rope(loader, rotate_neighbours), loader.embedding()
    layers = [
        SandwichBlock(
            attention_norm=blk.rms_norm("attn_norm"),
            attention=blk.attention(rope),
            post_attention_norm=blk.rms_norm("post_attention_norm"),
            feed_forward_norm=blk.rms_norm("ffn_norm"),
            feed_forward=blk.gated_mlp(silu, stacked=True),
            post_feed_forward_norm=blk.rms_norm("post_ffw_norm"),
        )
        for blk in loader.blocks()
    ]
    return loader.decoder(embedding, layers, loader.rms_norm("output_norm"))


def glm4_moe(loader: Loader) -> Decoder:
    rope, embedding, layers = _rope(loader, rotate_halves), loader.embedding(), []
    for blk in loader.blocks():
        is_dense = blk.index < loader.hp.count("leading_dense_block_count")
        if not is_dense:
            blk.require("exp_probs_b.bias")
        q_norm, k_norm = blk.head_norms() if "attn_q_norm.weight" in blk else (None, None)
        block = Block(
            attention_norm=blk.rms_norm("attn_norm"),
            attention=blk.attention(rope, None, q_norm, k_norm),
            feed_forward_norm=blk.rms_norm("post_attention_norm"),
            feed_forward=blk.gated_mlp(silu) if is_dense else routed_and_shared(blk, sigmoid),
        )
        layers.append(block)
    return loader.decoder(embedding, layers, loader.rms_norm("output_norm"))


def _rope(loader: Loader, usual: Rotate) -> Rope:
    """The models that see images divide their pairs into sections, and always pair the halves."""
    sections = loader.hp.numbers("rope.dimension_sections") or [0, 0]
    if any(sections[3:]):
        raise UnsupportedError("llmlab cannot run a fourth section in rope.dimension_sections.")
    return loader.rope(rotate_halves if all(sections[:2]) else usual)
