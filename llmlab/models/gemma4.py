"""Gemma 4: Gemma 3 with wider heads in its global layers, and last layers that share earlier caches.

The small models add an embedding for each layer, and one of the large ones adds experts.
"""

import math
from dataclasses import replace

import numpy as np

from llmlab.errors import FileError
from llmlab.kernels.numpy.activations import gelu
from llmlab.kernels.numpy.attention import Scoring
from llmlab.kernels.numpy.rope import rotate_halves
from llmlab.layers.attention import Attention, Rope, SharedAttention
from llmlab.layers.basic import Embedding, LayeredEmbedding, RMSNorm
from llmlab.layers.blocks import Gemma4Block, LayerInput
from llmlab.layers.decoder import Decoder
from llmlab.layers.feed_forward import DenseAndExperts
from llmlab.models.gemma import window_rope
from llmlab.models.loader import Loader


def gemma4(loader: Loader) -> Decoder:
    hp = loader.hp
    if hp.numbers("attention.sliding_window_pattern") is None:
        raise FileError(
            "The model's attention.sliding_window_pattern should list its windowed layers."
        )
    loader.require("rope_freqs.weight")  # huge factors, which all but stop most of the pairs
    rope, size = loader.rope(rotate_halves), hp.count("embedding_length_per_layer_input")
    near_rope = window_rope(
        hp, hp.rope_dim("rope.dimension_count_swa", hp.size("attention.key_length_swa"))
    )
    embedding, layers = _embedding(loader, size), []
    for blk in loader.blocks():
        has_experts, scale = "ffn_gate_inp.weight" in blk, "layer_output_scale.weight"
        block = Gemma4Block(
            attention_norm=blk.rms_norm("attn_norm"),
            attention=_attention(blk, near_rope if blk.kv.window else rope),
            post_attention_norm=blk.rms_norm("post_attention_norm"),
            feed_forward_norm=None if has_experts else blk.rms_norm("ffn_norm"),
            feed_forward=_experts(blk) if has_experts else blk.gated_mlp(gelu),
            post_feed_forward_norm=blk.rms_norm("post_ffw_norm"),
            layer_input=_layer_input(blk, size) if size else None,
            scale=blk.array(scale, 1).item() if scale in blk else 1.0,
        )
        layers.append(block)
    cap = hp.number("final_logit_softcapping", 30.0)
    return loader.decoder(embedding, layers, loader.rms_norm("output_norm"), cap)


def _embedding(loader: Loader, size: int) -> Embedding:
    hp, plain = loader.hp, loader.embedding(scale=math.sqrt(loader.hp.n_embd))
    if not size:
        return plain
    return LayeredEmbedding(
        **vars(plain),
        per_layer=loader.matrix("per_layer_token_embd.weight", hp.n_vocab, hp.n_layer * size),
        projection=loader.linear("per_layer_model_proj", hp.n_layer * size, hp.n_embd),
        norm=loader.rms_norm("per_layer_proj_norm", size),
    )


def _layer_input(blk: Loader, size: int) -> LayerInput:
    gate, output = (
        blk.linear("inp_gate", size, blk.hp.n_embd),
        blk.linear("proj", blk.hp.n_embd, size),
    )
    return LayerInput(blk.index, gate, output, blk.rms_norm("post_norm"))


def _attention(blk: Loader, rope: Rope) -> Attention | SharedAttention:
    memory, heads, n_embd = blk.kv, blk.size("attention.head_count"), blk.hp.n_embd
    scoring = Scoring(scale=1.0, window=memory.window)  # the norms' weights do the scaling
    q = blk.linear("attn_q", heads * memory.key_dim, n_embd)
    if memory.source is not None:
        # The first files have these too, though nothing ever read them.
        blk.taken.update(f"{blk.prefix}attn_{name}.weight" for name in ("k", "v", "k_norm"))
        q_norm = blk.rms_norm("attn_q_norm", memory.key_dim)
        output = blk.linear("attn_output", n_embd, heads * memory.value_dim)
        return SharedAttention(blk.index, heads, memory, scoring, q, q_norm, rope, output)
    k = blk.linear("attn_k", memory.kv_heads * memory.key_dim, n_embd)
    v = blk.linear("attn_v", *k.weight.shape) if "attn_v.weight" in blk else k
    q_norm, k_norm = blk.head_norms()
    attention = blk.attention(rope, scoring, q_norm, k_norm, qkv=[q, k, v])
    attention.v_norm = RMSNorm("no weights", np.ones_like(k_norm.weight), k_norm.epsilon)
    return attention


def _experts(blk: Loader) -> DenseAndExperts:
    experts, dense_norm = blk.experts(gelu), blk.rms_norm("ffn_norm")
    if "ffn_down_exps.scale" in blk:
        experts.scales = blk.array("ffn_down_exps.scale", len(experts.experts))
    weight = blk.array("ffn_gate_inp.scale", blk.hp.n_embd) / math.sqrt(blk.hp.n_embd)
    return DenseAndExperts(
        dense_norm=dense_norm,
        dense=blk.gated_mlp(gelu),
        post_dense_norm=blk.rms_norm("post_ffw_norm_1"),
        router_norm=replace(dense_norm, name=f"{blk.prefix}ffn_gate_inp.scale", weight=weight),
        experts_norm=blk.rms_norm("pre_ffw_norm_2"),
        experts=experts,
        post_experts_norm=blk.rms_norm("post_ffw_norm_2"),
    )
