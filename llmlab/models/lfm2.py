"""LFM2: most layers are short convolutions, and a few are attention as in Qwen 3."""

from llmlab.cache.memory import StateMemory
from llmlab.kernels.numpy.activations import sigmoid, silu
from llmlab.kernels.numpy.rope import rotate_halves
from llmlab.layers.blocks import Block
from llmlab.layers.decoder import Decoder
from llmlab.layers.recurrent import ShortConvolution
from llmlab.models.loader import Loader


def lfm2(loader: Loader) -> Decoder:
    hp, rope, embedding, layers = loader.hp, loader.rope(rotate_halves), loader.embedding(), []
    dense = hp.count("leading_dense_block_count") if hp.architecture == "lfm2moe" else hp.n_layer
    for blk in loader.blocks():
        if blk.index >= dense:
            blk.require("exp_probs_b.bias")
        block = Block(
            attention_norm=blk.rms_norm("attn_norm"),
            attention=_convolution(blk, blk.state)
            if blk.state
            else blk.attention(rope, None, *blk.head_norms()),
            feed_forward_norm=blk.rms_norm("ffn_norm"),
            feed_forward=blk.gated_mlp(silu)
            if blk.index < dense
            else blk.experts(silu, gate=blk.expert_gate(sigmoid)),
        )
        layers.append(block)
    # Despite its name, this is the norm after the last layer.
    return loader.decoder(embedding, layers, loader.rms_norm("token_embd_norm"))


def _convolution(blk: Loader, memory: StateMemory) -> ShortConvolution:
    n_embd = blk.hp.n_embd
    return ShortConvolution(
        blk.index,
        memory,
        convolution=blk.convolution("shortconv.conv", memory),
        input=blk.linear("shortconv.in_proj", 3 * n_embd, n_embd),
        output=blk.linear("shortconv.out_proj", n_embd, n_embd),
    )
