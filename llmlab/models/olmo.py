"""OLMo 2 norms what each part gives, and not what it takes. OLMo 3 adds sliding windows."""

from llmlab.kernels.numpy.activations import silu
from llmlab.kernels.numpy.rope import frequencies, rotate_halves
from llmlab.layers.attention import Rope
from llmlab.layers.basic import AllHeadsNorm
from llmlab.layers.blocks import SandwichBlock
from llmlab.layers.decoder import Decoder
from llmlab.models.loader import Loader


def olmo2(loader: Loader) -> Decoder:
    loader.require("output.weight")
    hp, rope, embedding, layers = loader.hp, loader.rope(rotate_halves), loader.embedding(), []
    # Sliding-window layers do not use RoPE scaling.
    near_rope = Rope(
        rotate_halves, frequencies(2 * len(rope.frequencies), hp.rope_base("rope.freq_base"))
    )
    for blk in loader.blocks():
        q_norm = AllHeadsNorm(**vars(blk.rms_norm("attn_q_norm", hp.n_head * hp.head_dim)))
        k_norm = AllHeadsNorm(**vars(blk.rms_norm("attn_k_norm", blk.kv.kv_heads * hp.head_dim)))
        block = SandwichBlock(
            attention_norm=None,
            attention=blk.attention(near_rope if blk.kv.window else rope, None, q_norm, k_norm),
            post_attention_norm=blk.rms_norm("post_attention_norm"),
            feed_forward_norm=None,
            feed_forward=blk.gated_mlp(silu),
            post_feed_forward_norm=blk.rms_norm("post_ffw_norm"),
        )
        layers.append(block)
    return loader.decoder(embedding, layers, loader.rms_norm("output_norm"))
