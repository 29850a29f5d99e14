"""Granite: a Llama with four constant scales. Granite 4 puts Mamba-2 in most of its layers."""

from llmlab.kernels.numpy.activations import silu
from llmlab.kernels.numpy.attention import Scoring
from llmlab.kernels.numpy.rope import rotate_neighbours
from llmlab.layers.blocks import FeedForward, ScaledBlock
from llmlab.layers.decoder import Decoder
from llmlab.models.loader import Loader
from llmlab.models.mamba import mamba_layer


def granite(loader: Loader) -> Decoder:
    hp = loader.hp
    has_rope = hp.flag("rope.scaling.finetuned", True)  # Granite's files use this key as a switch
    rope = loader.rope(rotate_neighbours) if has_rope else None
    scoring = Scoring(hp.number("attention.scale", 0.0) or hp.head_dim**-0.5)
    embedding = loader.embedding(scale=hp.number("embedding_scale", 0.0) or 1.0)
    layers = [
        ScaledBlock(
            attention_norm=blk.rms_norm("attn_norm"),
            attention=mamba_layer(blk, blk.state) if blk.state else blk.attention(rope, scoring),
            feed_forward_norm=blk.rms_norm("ffn_norm"),
            feed_forward=_feed_forward(blk),
            scale=hp.number("residual_scale", 0.0) or 1.0,
        )
        for blk in loader.blocks()
    ]
    decoder = loader.decoder(embedding, layers, loader.rms_norm("output_norm"))
    decoder.logit_divisor = hp.number("logit_scale", 0.0) or None
    return decoder


def _feed_forward(blk: Loader) -> FeedForward:
    if not blk.hp.count("expert_count"):
        return blk.gated_mlp(silu)
    experts = blk.experts(silu)
    if n_ff := blk.hp.count("expert_shared_feed_forward_length"):
        experts.shared = blk.gated_mlp(silu, "_shexp", n_ff)
    return experts
