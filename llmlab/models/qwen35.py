"""Qwen3.5 and Qwen3-Next: three layers of the gated delta rule for each layer of gated attention."""

import numpy as np

from llmlab.cache.memory import StateMemory
from llmlab.errors import FileError
from llmlab.kernels.numpy.activations import silu
from llmlab.kernels.numpy.rope import rotate_halves
from llmlab.layers.attention import Attention, Rope
from llmlab.layers.basic import Linear
from llmlab.layers.blocks import Block
from llmlab.layers.decoder import Decoder
from llmlab.layers.feed_forward import MixtureOfExperts
from llmlab.layers.recurrent import GatedDeltaRule
from llmlab.models.loader import Loader, interleaved


def qwen35(loader: Loader) -> Decoder:
    rope, embedding, is_dense = (
        _rope(loader),
        loader.embedding(),
        loader.hp.architecture == "qwen35",
    )
    layers = [
        Block(
            attention_norm=blk.rms_norm("attn_norm"),
            attention=_delta_rule(blk, blk.state) if blk.state else _attention(blk, rope),
            feed_forward_norm=blk.rms_norm("post_attention_norm"),
            feed_forward=blk.gated_mlp(silu) if is_dense else _experts(blk),
        )
        for blk in loader.blocks()
    ]
    return loader.decoder(embedding, layers, loader.rms_norm("output_norm"))


def _rope(loader: Loader) -> Rope:
    """Qwen3.5 deals its pairs out to time, height and width. In text, all three are the position."""
    rope = loader.rope(rotate_halves)
    if loader.hp.architecture != "qwen3next":
        sections = loader.hp.numbers("rope.dimension_sections") or []
        if len(sections) != 4 or not any(sections):
            raise FileError("The model's rope.dimension_sections should list four sizes.")
        place = np.arange(len(rope.frequencies)) % sum(sections)
        is_dealt = place // 3 < np.array(sections)[place % 3]  # any other pair stands still
        rope.frequencies = rope.frequencies * is_dealt
    return rope


def _attention(blk: Loader, rope: Rope) -> Attention:
    attention = blk.attention(rope, None, *blk.head_norms(), qkv=blk.qkv(2 * blk.hp.n_head))
    attention.is_gated = True
    return attention


def _delta_rule(blk: Loader, memory: StateMemory) -> GatedDeltaRule:
    (heads, head_dim, value_dim), n_embd = memory.matrix, blk.hp.n_embd
    groups = blk.hp.size("ssm.group_count")  # of heads that share a query and a key
    if head_dim != value_dim:
        raise FileError("The model's ssm.inner_size should be ssm.state_size for each head.")
    if (
        "ssm_ba.weight" in blk
    ):  # Qwen3-Next keeps a group's heads together, and Qwen3.5 deals them out
        key_heads, both = (
            np.arange(heads) // (heads // groups),
            blk.linear("ssm_ba", 2 * heads, n_embd),
        )
        beta_rows, alpha_rows = interleaved(both, groups, [heads // groups] * 2)
        beta, alpha = both.part(beta_rows, "beta"), both.part(alpha_rows, "alpha")
    else:
        key_heads = np.arange(heads) % groups
        beta, alpha = blk.linear("ssm_beta", heads, n_embd), blk.linear("ssm_alpha", heads, n_embd)
    qkv, gate = _inputs(blk, memory, groups)
    return GatedDeltaRule(
        blk.index,
        memory,
        convolution=blk.convolution("ssm_conv1d", memory),
        qkv=qkv,
        key_heads=key_heads,
        beta=beta,
        alpha=alpha,
        step_bias=blk.array("ssm_dt.bias", heads),
        rate=blk.array("ssm_a", heads),
        gate=gate,
        norm=blk.rms_norm("ssm_norm", head_dim),
        output=blk.linear("ssm_out", n_embd, heads * head_dim),
    )


def _inputs(blk: Loader, memory: StateMemory, groups: int) -> tuple[Linear, Linear]:
    """The matrices for Q, K and V, and for the gate. The first files had them as one."""
    (heads, head_dim, _), channels, n_embd = memory.matrix, memory.recent[1], blk.hp.n_embd
    if "ssm_in.weight" not in blk:
        return blk.linear("attn_qkv", channels, n_embd), blk.linear(
            "attn_gate", heads * head_dim, n_embd
        )
    both, values = (
        blk.linear("ssm_in", channels + heads * head_dim, n_embd),
        heads // groups * head_dim,
    )
    *qkv, gate = interleaved(both, groups, [head_dim, head_dim, values, values])
    return both.part(np.concatenate(qkv), "qkv"), both.part(gate, "gate")


def _experts(blk: Loader) -> MixtureOfExperts:
    experts = blk.experts(silu)
    experts.shared = blk.gated_mlp(
        silu, "_shexp", blk.hp.count("expert_shared_feed_forward_length")
    )
    experts.shared_gate = blk.vector("ffn_gate_inp_shexp.weight", blk.hp.n_embd)
    return experts
