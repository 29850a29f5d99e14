"""Mamba-2, which has no attention at all, and Nemotron-H, which has a little."""

from llmlab.cache.memory import StateMemory
from llmlab.errors import FileError
from llmlab.kernels.numpy.activations import squared_relu
from llmlab.layers.blocks import SingleBlock
from llmlab.layers.decoder import Decoder
from llmlab.layers.recurrent import Mamba2
from llmlab.models.loader import Loader


def mamba2(loader: Loader) -> Decoder:
    embedding, layers = loader.embedding(), []
    for blk in loader.blocks():
        if not blk.state:
            raise FileError(f"The header says that layer {blk.index} attends, and Mamba-2 cannot.")
        layers.append(SingleBlock(blk.rms_norm("attn_norm"), mamba_layer(blk, blk.state)))
    return loader.decoder(embedding, layers, loader.rms_norm("output_norm"))


def nemotron_h(loader: Loader) -> Decoder:
    """Its attention needs no RoPE, since the Mamba layers already know the order of the tokens."""
    embedding, layers = loader.embedding(), []
    for blk in loader.blocks():
        block = SingleBlock(blk.rms_norm("attn_norm"))
        if blk.state:
            block.attention = mamba_layer(blk, blk.state)
        elif loader.memories[blk.index]:
            block.attention = blk.attention(rope=None)
        else:
            block.feed_forward = blk.mlp(squared_relu)
        layers.append(block)
    return loader.decoder(embedding, layers, loader.rms_norm("output_norm"))


def mamba_layer(blk: Loader, memory: StateMemory) -> Mamba2:
    (heads, _, value_dim), n_embd = memory.matrix, blk.hp.n_embd
    inner, groups = heads * value_dim, blk.hp.size("ssm.group_count")
    blk.require("ssm_conv1d.bias")
    return Mamba2(
        blk.index,
        memory,
        convolution=blk.convolution("ssm_conv1d", memory),
        input=blk.linear("ssm_in", inner + memory.recent[1] + heads, n_embd),
        step_bias=blk.array("ssm_dt.bias", heads),
        rate=blk.vector("ssm_a", heads),
        skip=blk.vector("ssm_d", heads),
        norm=blk.rms_norm("ssm_norm", groups, inner // groups),
        output=blk.linear("ssm_out", n_embd, inner),
    )
