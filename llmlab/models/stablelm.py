"""StableLM: a Llama with LayerNorm and partial RoPE. The 12B model has head norms, and is parallel."""

from llmlab.kernels.numpy.activations import silu
from llmlab.kernels.numpy.rope import rotate_halves
from llmlab.layers.attention import Rope
from llmlab.layers.blocks import Block, ParallelBlock
from llmlab.layers.decoder import Decoder
from llmlab.models.loader import Loader


def stablelm(loader: Loader) -> Decoder:
    loader.require("output.weight")
    rope, embedding = loader.rope(rotate_halves), loader.embedding()
    layers = [_block(blk, rope) for blk in loader.blocks()]
    return loader.decoder(embedding, layers, loader.layer_norm("output_norm"))


def _block(blk: Loader, rope: Rope) -> Block | ParallelBlock:
    q_norm = k_norm = None
    if "attn_q_norm.weight" in blk:
        q_norm = blk.layer_norm("attn_q_norm", heads=blk.hp.n_head)
        k_norm = blk.layer_norm("attn_k_norm", heads=blk.kv.kv_heads)
    norm, attention = blk.layer_norm("attn_norm"), blk.attention(rope, None, q_norm, k_norm)
    if "ffn_norm.weight" in blk:
        return Block(norm, attention, blk.layer_norm("ffn_norm"), blk.gated_mlp(silu))
    return ParallelBlock(norm, attention, blk.gated_mlp(silu))
