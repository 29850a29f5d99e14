"""gpt-oss: experts in every layer, a short window in every other, and a sink for each head."""

from llmlab.kernels.numpy.activations import silu
from llmlab.kernels.numpy.attention import Scoring
from llmlab.kernels.numpy.rope import rotate_halves
from llmlab.layers.blocks import Block
from llmlab.layers.decoder import Decoder
from llmlab.layers.feed_forward import ClampedMLP
from llmlab.models.loader import Loader


def gpt_oss(loader: Loader) -> Decoder:
    loader.require("output.weight")
    hp, rope = loader.hp, loader.rope(rotate_halves)
    near_rope = (
        loader.rope(rotate_halves, "rope.freq_base_swa") if "rope.freq_base_swa" in hp else rope
    )
    embedding, layers = loader.embedding(), []
    for blk in loader.blocks():
        blk.require(
            "attn_output.bias",
            *(f"ffn_{n}.bias" for n in ("gate_inp", "gate_exps", "up_exps", "down_exps")),
        )
        sinks = tuple(blk.array("attn_sinks.weight", hp.n_head).tolist())
        scoring = Scoring(hp.head_dim**-0.5, sinks=sinks)
        block = Block(
            attention_norm=blk.rms_norm("attn_norm"),
            attention=blk.attention(near_rope if blk.kv.window else rope, scoring),
            feed_forward_norm=blk.rms_norm("post_attention_norm"),
            feed_forward=blk.experts(silu, ClampedMLP),
        )
        layers.append(block)
    return loader.decoder(embedding, layers, loader.rms_norm("output_norm"))
