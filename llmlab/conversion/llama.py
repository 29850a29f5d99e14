"""Llama's hyperparameters and tensors, and its nearest kin's, under GGUF's names.

Qwen's checkpoints are laid out as Llama's are, but their Q and K rows keep their order.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from llmlab.arrays import Floats
from llmlab.checks import optional, required
from llmlab.conversion.checkpoint import Weight
from llmlab.conversion.recipe import Config, Recipe, Weights, assume
from llmlab.errors import UnsupportedError, warn
from llmlab.kernels.numpy import rope

NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
USUAL_YARN = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
}


def metadata(config: Config) -> dict[str, Any]:
    if (activation := optional(config, "hidden_act", "silu")) != "silu":
        raise UnsupportedError(f"Its GGUF would always use SiLU, but this model uses {activation}.")
    if config.get("is_causal") is False or config.get("use_bidirectional_attention"):
        raise UnsupportedError(
            "This model's tokens see later ones too: it embeds, and cannot generate."
        )
    heads, scaling = required(config, "num_attention_heads", int), rope_settings(config)
    keys: dict[str, Any] = {
        "block_count": required(config, "num_hidden_layers", int),
        "context_length": _context_length(config),
        "embedding_length": required(config, "hidden_size", int),
        "feed_forward_length": required(config, "intermediate_size", int),
        "vocab_size": required(config, "vocab_size", int),
        "attention.head_count": heads,
        "attention.head_count_kv": optional(config, "num_key_value_heads", heads),
        "attention.key_length": head_dim(config),
        "attention.value_length": head_dim(config),
        "attention.layer_norm_rms_epsilon": optional(config, "rms_norm_eps", 1e-6),
        "rope.dimension_count": int(head_dim(config) * scaling["partial_rotary_factor"]),
        "rope.freq_base": required(scaling, "rope_theta", float),
    }
    if scaling["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"] = scaling["rope_type"]
        keys["rope.scaling.factor"] = required(scaling, "factor", float)
    if scaling["rope_type"] == "yarn":
        if odd := [
            name for name, usual in USUAL_YARN.items() if scaling.get(name) not in (None, usual)
        ]:
            raise UnsupportedError(f"llama.cpp would ignore this model's YaRN setting {odd[0]}.")
        original = optional(scaling, "original_max_position_embeddings", keys["context_length"])
        keys["rope.scaling.original_context_length"] = original
    elif scaling["rope_type"] not in ("default", "linear", "llama3"):
        raise UnsupportedError(
            f"llmlab cannot convert RoPE scaling of type {scaling['rope_type']}."
        )
    return keys


def adapt(config: Config, weights: Weights) -> Iterator[tuple[str, Weight]]:
    width, scaling = head_dim(config), rope_settings(config)
    assume(scaling, partial_rotary_factor=1)
    if scaling["rope_type"] == "llama3":
        yield "rope_freqs.weight", Weight((width // 2,), partial(llama3_factors, width, scaling))
    for name, weight in weights.items():
        turned = name.split(".")[-2] in ("attn_q", "attn_k")
        yield name, weight.then(partial(interleave_halves, width=width)) if turned else weight


def interleave_halves(rows: Floats, width: int) -> Floats:
    """Reorder Q or K rows for RoPE: transformers pairs i with i + width / 2, and GGUF with i + 1."""
    halves = rows.reshape(-1, 2, width // 2, *rows.shape[1:])  # [heads, half, pair, inputs]
    return halves.swapaxes(1, 2).reshape(rows.shape)


def llama3_factors(width: int, scaling: Mapping[str, Any]) -> Floats:
    """Llama 3's divisor for each RoPE frequency: 1 for high ones, `factor` for low, a blend between."""
    low = optional(scaling, "low_freq_factor", 1.0)
    high = optional(scaling, "high_freq_factor", 4.0)
    trained = optional(scaling, "original_max_position_embeddings", 8192)
    full_turns = trained * rope.frequencies(width, scaling["rope_theta"]) / (2 * np.pi)
    speed = np.interp(full_turns, [low, high], [1 / optional(scaling, "factor", 8.0), 1])
    return 1 / speed


def _context_length(config: Config) -> int:
    trained = required(config, "max_position_embeddings", int)
    windowed = config.get("use_sliding_window", not config["model_type"].startswith("qwen"))
    windowed = windowed and optional(config, "max_window_layers", 0) < config["num_hidden_layers"]
    window = optional(config, "sliding_window", trained) if windowed else trained
    if window < trained:
        warn(
            f"This model attends to the last {window:,} tokens only, which its GGUF cannot "
            f"say. Its context length is set to {window:,}, up to which the results are right."
        )
    return min(window, trained)


def head_dim(config: Config) -> int:
    width = required(config, "hidden_size", int)
    heads = required(config, "num_attention_heads", int)
    return optional(config, "head_dim", width // max(heads, 1))


def rope_settings(config: Config) -> dict[str, Any]:
    """RoPE's type, base and scaling, from any of the three layouts that config.json has had."""
    given: dict[str, Any] = optional(
        config, "rope_scaling", optional(config, "rope_parameters", {})
    )
    theta = optional(config, "rope_theta", 10_000.0)
    share = optional(config, "partial_rotary_factor", 1.0)
    usual = {
        "rope_type": given.get("type", "default"),
        "rope_theta": theta,
        "partial_rotary_factor": share,
    }
    return usual | given


def expert_keys(config: Config, count: str, used: str = "num_experts_per_tok") -> dict[str, Any]:
    """`count` and `used` are config.json's names for the number of experts, and of those a token takes."""
    return {
        "expert_count": required(config, count, int),
        "expert_used_count": required(config, used, int),
        "expert_feed_forward_length": optional(
            config, "moe_intermediate_size", config.get("intermediate_size", 0)
        ),
    }


def expert_names(
    prefix: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> dict[str, str]:
    """Experts are saved one by one, or all in two tensors."""
    return {
        f"{prefix}.gate": "ffn_gate_inp",
        f"{prefix}.experts.{gate}": "ffn_gate_exps",
        f"{prefix}.experts.{up}": "ffn_up_exps",
        f"{prefix}.experts.{down}": "ffn_down_exps",
        f"{prefix}.experts.gate_up_proj": "ffn_gate+up_exps",
    }


def _smollm3_metadata(config: Config) -> dict[str, Any]:
    keys = metadata({**config} | {"use_sliding_window": config.get("use_sliding_window", False)})
    usual = [int((layer + 1) % 4 != 0) for layer in range(keys["block_count"])]
    assume(config, no_rope_layers=usual, no_rope_layer_interval=4)
    return keys


def _mistral3_metadata(config: Config) -> dict[str, Any]:
    scaling = rope_settings(config)
    own = {
        name: scaling.pop(name, None)
        for name in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")
    }
    assume(own, mscale=1)
    keys = metadata({**config} | {"rope_scaling": scaling})
    keys |= {
        f"rope.scaling.yarn_{name}": float(own[name])
        for name in ("beta_fast", "beta_slow")
        if own[name]
    }
    if own["mscale"] and own["mscale_all_dim"]:
        keys["rope.scaling.yarn_log_multiplier"] = float(own["mscale_all_dim"])
    if rate := optional(scaling, "llama_4_scaling_beta", 0.0):
        original = required(scaling, "original_max_position_embeddings", int)
        keys |= {
            "attention.temperature_scale": rate,
            "rope.scaling.original_context_length": original,
        }
    return keys


def _qwen3_moe_metadata(config: Config) -> dict[str, Any]:
    assume(
        {"norm_topk_prob": False, **config},
        norm_topk_prob=True,
        decoder_sparse_step=1,
        mlp_only_layers=[],
    )
    return metadata(config) | expert_keys(
        config, "num_experts" if "num_experts" in config else "num_local_experts"
    )


def _stablelm_metadata(config: Config) -> dict[str, Any]:
    assume(config, qk_layernorm=False, use_parallel_residual=False)
    keys = metadata({"partial_rotary_factor": 0.25, **config})
    del keys["attention.layer_norm_rms_epsilon"]
    epsilon = optional(config, "layer_norm_eps", 1e-5)
    return keys | {"attention.layer_norm_epsilon": epsilon, "use_parallel_residual": False}


HEAD_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
LLAMA = Recipe(architecture="llama", names=NAMES, metadata=metadata, adapt=adapt)
MIXTRAL = replace(
    LLAMA,
    names=NAMES | expert_names("block_sparse_moe", "w1", "w3", "w2") | expert_names("mlp"),
    metadata=lambda config: metadata(config) | expert_keys(config, "num_local_experts"),
)
SMOLLM3 = replace(LLAMA, architecture="smollm3", metadata=_smollm3_metadata, is_tied=True)
MISTRAL3 = replace(LLAMA, architecture="mistral3", metadata=_mistral3_metadata)
STABLELM = Recipe(architecture="stablelm", names=NAMES, metadata=_stablelm_metadata)
QWEN2 = Recipe(architecture="qwen2", names=NAMES, metadata=metadata)
QWEN3 = Recipe(architecture="qwen3", names=NAMES | HEAD_NORMS, metadata=metadata)
QWEN3_MOE = Recipe(
    architecture="qwen3moe",
    names=NAMES | HEAD_NORMS | expert_names("mlp"),
    metadata=_qwen3_moe_metadata,
)
