"""Llama's hyperparameters and tensors, under GGUF's names.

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
from llmlab.conversion.recipe import Config, Recipe, Shapes, Weights, in_every_layer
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
    heads, scaling = required(config, "num_attention_heads", int), _rope_settings(config)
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
        "rope.dimension_count": head_dim(config),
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


def shapes(config: Config) -> Shapes:
    width, hidden, head = config["hidden_size"], config["intermediate_size"], head_dim(config)
    heads = config["num_attention_heads"]
    q, kv = heads * head, optional(config, "num_key_value_heads", heads) * head
    layer = {
        "attn_norm": (width,), "attn_q": (q, width), "attn_k": (kv, width), "attn_v": (kv, width),
        "attn_output": (width, q), "ffn_norm": (width,), "ffn_gate": (hidden, width),
        "ffn_up": (hidden, width), "ffn_down": (width, hidden),
    }  # fmt: skip
    wanted = {"token_embd": (config["vocab_size"], width), "output_norm": (width,)}
    if not optional(config, "tie_word_embeddings", False):
        wanted["output"] = wanted["token_embd"]
    if _rope_settings(config)["rope_type"] == "llama3":
        wanted["rope_freqs"] = (head // 2,)
    return wanted | in_every_layer(config["num_hidden_layers"], layer)


def _qwen3_shapes(config: Config) -> Shapes:
    head = (head_dim(config),)
    norms = in_every_layer(config["num_hidden_layers"], {"attn_q_norm": head, "attn_k_norm": head})
    return shapes(config) | norms


def adapt(config: Config, weights: Weights) -> Iterator[tuple[str, Weight]]:
    width, scaling = head_dim(config), _rope_settings(config)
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


def _rope_settings(config: Config) -> dict[str, Any]:
    """RoPE's type, base and scaling, from any of the three layouts that config.json has had."""
    given: dict[str, Any] = optional(
        config, "rope_scaling", optional(config, "rope_parameters", {})
    )
    theta = optional(config, "rope_theta", 10_000.0)
    return {"rope_type": given.get("type", "default"), "rope_theta": theta, **given}


LLAMA = Recipe(architecture="llama", names=NAMES, metadata=metadata, adapt=adapt, shapes=shapes)
QWEN2 = replace(LLAMA, architecture="qwen2", adapt=lambda config, weights: iter(weights.items()))
QWEN3 = replace(
    QWEN2,
    architecture="qwen3",
    names={**NAMES, "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"},
    shapes=_qwen3_shapes,
)
