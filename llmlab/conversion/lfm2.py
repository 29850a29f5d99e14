"""LFM2's hyperparameters and tensors, under GGUF's names."""

from dataclasses import replace
from typing import Any

import numpy as np

from llmlab.checks import optional, positive, required, required_list
from llmlab.conversion import llama
from llmlab.conversion.recipe import Config, Named, Recipe, Weights, assume, part_of

NAMES = (
    llama.NAMES
    | llama.expert_names("feed_forward", "w1", "w3", "w2")
    | {
        "embedding_norm": "token_embd_norm",
        "operator_norm": "attn_norm",
        "ffn_norm": "ffn_norm",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "self_attn.out_proj": "attn_output",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
        "feed_forward.expert_bias": "exp_probs_b.bias",
        **{f"conv.{name}": f"shortconv.{name}" for name in ("conv", "in_proj", "out_proj")},
    }
)


def metadata(config: Config) -> dict[str, Any]:
    assume(
        config, conv_bias=False, norm_topk_prob=True, routed_scaling_factor=1, use_expert_bias=True
    )
    own = {"intermediate_size": _n_ff(config), "rms_norm_eps": optional(config, "norm_eps", 1e-5)}
    keys = llama.metadata({"rope_theta": 1e6, **config, **own})
    layers = range(keys["block_count"])
    if "layer_types" in config:
        attends = [kind != "conv" for kind in required_list(config, "layer_types", str)]
    else:
        attends = [layer in optional(config, "full_attn_idxs", list(layers)) for layer in layers]
    keys["attention.head_count_kv"] = [keys["attention.head_count_kv"] * each for each in attends]
    keys["shortconv.l_cache"] = required(config, "conv_L_cache", int)
    if "num_experts" in config:
        keys |= llama.expert_keys(config, "num_experts") | {"expert_gating_func": 2}  # sigmoid
        keys["leading_dense_block_count"] = required(config, "num_dense_layers", int)
    return keys


def _n_ff(config: Config) -> int:
    """config.json may give the width of an ungated network, of which a gated one has two thirds."""
    size = optional(config, "block_ff_dim", 0) or required(config, "intermediate_size", int)
    if not config.get("block_auto_adjust_ff_dim"):
        return size
    size, step = 2 * size // 3, positive(config, "block_multiple_of", 256)
    if config.get("block_ffn_dim_multiplier", 1.0) is None:
        return size
    multiplier = optional(config, "block_ffn_dim_multiplier", 1.0)
    return -(-int(multiplier * size) // step) * step


def adapt(config: Config, weights: Weights) -> Named:
    for name, weight in weights.items():
        yield name, weight.picked(np.s_[:, 0]) if part_of(name) == "shortconv.conv" else weight


LFM2 = Recipe(architecture="lfm2", names=NAMES, metadata=metadata, adapt=adapt, is_tied=True)
LFM2_MOE = replace(LFM2, architecture="lfm2moe")
