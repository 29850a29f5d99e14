"""DeepSeek V2 and V3: latent attention, and many small experts beside some that every token uses."""

from llmlab.errors import FileError, UnsupportedError
from llmlab.kernels.numpy.activations import Activation, sigmoid, silu, softmax
from llmlab.kernels.numpy.attention import Scoring
from llmlab.kernels.numpy.matrix import Matrix
from llmlab.kernels.numpy.rope import rotate_last_neighbours
from llmlab.layers.attention import LatentAttention, Rope
from llmlab.layers.basic import Linear
from llmlab.layers.blocks import Block
from llmlab.layers.decoder import Decoder
from llmlab.layers.feed_forward import MixtureOfExperts
from llmlab.models.loader import Loader


def deepseek2(loader: Loader) -> Decoder:
    rope, scoring = _rope_and_scoring(loader)
    embedding, dense = loader.embedding(), loader.hp.count("leading_dense_block_count")
    layers = [
        Block(
            attention_norm=blk.rms_norm("attn_norm"),
            attention=_attention(blk, rope, scoring),
            feed_forward_norm=blk.rms_norm("ffn_norm"),
            feed_forward=blk.gated_mlp(silu) if blk.index < dense else _experts(blk),
        )
        for blk in loader.blocks()
    ]
    return loader.decoder(embedding, layers, loader.rms_norm("output_norm"))


def _rope_and_scoring(loader: Loader) -> tuple[Rope, Scoring]:
    """YaRN usually scales up only the rotated features. Here it scales the whole query and key."""
    hp, rope = loader.hp, loader.rope(rotate_last_neighbours)
    if hp.number("attention.temperature_scale", 0.0):
        raise UnsupportedError("llmlab cannot run attention whose temperature rises with position.")
    if hp.rope_factor != 1 and not hp.is_yarn:
        raise UnsupportedError("llmlab stretches a deepseek2 model's positions with YaRN only.")
    magnitude = rope.magnitude
    if rate := hp.number("rope.scaling.yarn_log_multiplier", 0.0):
        rope.magnitude /= hp.yarn_magnitude()
        magnitude = rope.magnitude * hp.yarn_magnitude(rate)
    return rope, Scoring(magnitude**2 * hp.size("attention.key_length_mla", hp.head_dim) ** -0.5)


def _attention(blk: Loader, rope: Rope, scoring: Scoring) -> LatentAttention:
    hp, memory, heads = blk.hp, blk.kv, blk.hp.n_head
    latent_dim, rope_dim = hp.size("attention.kv_lora_rank"), 2 * len(rope.frequencies)
    key_dim = hp.size("attention.key_length_mla", hp.head_dim)
    value_dim = hp.size(
        "attention.value_length_mla", hp.size("attention.value_length", hp.n_embd // heads)
    )
    caches_latent = not memory.value_dim  # older files cache whole keys and values
    needed = (1, latent_dim + rope_dim) if caches_latent else (heads, key_dim)
    if (cached := (memory.kv_heads, memory.key_dim)) != needed:
        raise FileError(f"This model's KV heads and key length should be {needed}, not {cached}.")

    if "attn_q.weight" in blk:
        q_down, q_norm, q = None, None, blk.linear("attn_q", heads * key_dim, hp.n_embd)
    else:
        rank = hp.size("attention.q_lora_rank")
        q_down, q_norm = (
            blk.linear("attn_q_a", rank, hp.n_embd),
            blk.rms_norm("attn_q_a_norm", rank),
        )
        q = blk.linear("attn_q_b", heads * key_dim, rank)
    kv_down = blk.linear("attn_kv_a_mqa", latent_dim + rope_dim, hp.n_embd)
    kv_norm = blk.rms_norm("attn_kv_a_norm", latent_dim)
    kv_up: Linear | tuple[Matrix, Matrix]
    if caches_latent:
        k_up = blk.matrix("attn_k_b.weight", heads, latent_dim, key_dim - rope_dim)
        kv_up = k_up, blk.matrix("attn_v_b.weight", heads, value_dim, latent_dim)
    else:
        kv_up = blk.linear("attn_kv_b", heads * (key_dim - rope_dim + value_dim), latent_dim)
    output = blk.linear("attn_output", hp.n_embd, heads * value_dim)
    return LatentAttention(
        blk.index, heads, memory, scoring, q_down, q_norm, q, kv_down, kv_norm, kv_up, rope, output
    )


def _experts(blk: Loader) -> MixtureOfExperts:
    # GLM-4.7-Flash uses sigmoid gates, and its first files did not say so.
    is_glm_flash = blk.hp.n_layer in (47, 48) and blk.hp.n_vocab == 154_880
    return routed_and_shared(blk, sigmoid if is_glm_flash else softmax)


def routed_and_shared(blk: Loader, usual_gate: Activation) -> MixtureOfExperts:
    hp, gate = blk.hp, blk.expert_gate(usual_gate)
    scale = hp.number("expert_weights_scale", 0.0) or 1.0
    experts = blk.experts(silu, gate=gate, normalise=hp.flag("expert_weights_norm"), scale=scale)
    experts.shared = blk.gated_mlp(silu, "_shexp", hp.size("expert_shared_count") * hp.n_ff_expert)
    return experts
