"""GPT-2, from which the others descend: learnt positions, LayerNorm, biases everywhere, no gate."""

from llmlab.kernels.numpy.activations import gelu
from llmlab.layers.blocks import Block
from llmlab.layers.decoder import Decoder
from llmlab.models.loader import Loader


def gpt2(loader: Loader) -> Decoder:
    positions = loader.matrix(
        "position_embd.weight", loader.hp.size("context_length"), loader.hp.n_embd
    )
    embedding, layers = loader.embedding(positions=positions), []
    for blk in loader.blocks():
        blk.require("attn_qkv.bias", "attn_output.bias", "ffn_up.bias", "ffn_down.bias")
        block = Block(
            attention_norm=blk.layer_norm("attn_norm"),
            attention=blk.attention(rope=None),
            feed_forward_norm=blk.layer_norm("ffn_norm"),
            feed_forward=blk.mlp(gelu),
        )
        layers.append(block)
    return loader.decoder(embedding, layers, loader.layer_norm("output_norm"))
