"""The hyperparameters and tensors of Mamba-2, Nemotron-H and Granite, under GGUF's names."""

from dataclasses import replace
from typing import Any

import numpy as np

from llmlab.checks import optional, required
from llmlab.conversion import llama
from llmlab.conversion.recipe import Config, Named, Recipe, Weights, assume, part_of
from llmlab.errors import UnsupportedError, warn

_MAMBA = {
    "in_proj": "ssm_in", "conv1d": "ssm_conv1d", "dt_bias": "ssm_dt.bias", "A_log": "ssm_a",
    "D": "ssm_d", "norm": "ssm_norm", "out_proj": "ssm_out",
}  # fmt: skip
# Mamba-2 and Nemotron-H call each layer's one part its mixer.
NAMES = {
    "embeddings": "token_embd",
    "embedding": "token_embd",
    "norm_f": "output_norm",
    "lm_head": "output",
    "norm": "attn_norm",
}
NAMES |= {f"mixer.{old}": new for old, new in _MAMBA.items()}
NAMES |= {f"mixer.{old.partition('.')[2]}": new for old, new in llama.NAMES.items() if "." in old}
GRANITE_NAMES = (
    llama.NAMES
    | {f"mamba.{old}": new for old, new in _MAMBA.items()}
    | {
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.input_linear": "ffn_gate+up_exps",
        "block_sparse_moe.output_linear": "ffn_down_exps",
        "shared_mlp.input_linear": "ffn_gate+up_shexp",
        "shared_mlp.output_linear": "ffn_down_shexp",
    }
)
_KINDS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}


def _ssm_keys(
    config: Config, heads: str, head_dim: str, state: str, groups: str, width: str
) -> dict[str, Any]:
    """The arguments are config.json's names for those sizes."""
    limits = optional(config, "time_step_limit", list[Any]())
    if any(isinstance(limit, int | float) and 0 < limit < np.inf for limit in limits):
        raise UnsupportedError("This family's GGUF cannot say that there is a time_step_limit.")
    return {
        "ssm.time_step_rank": required(config, heads, int),
        "ssm.inner_size": config[heads] * required(config, head_dim, int),
        "ssm.state_size": required(config, state, int),
        "ssm.group_count": required(config, groups, int),
        "ssm.conv_kernel": required(config, width, int),
    }


def _warn_of_groups(keys: dict[str, Any]) -> None:
    if keys["ssm.group_count"] > 1:
        warn(
            "llama.cpp and llmlab norm each group of a Mamba layer's heads by itself, as Mamba's own code "
            "does. For this family transformers norms them together, so its logits differ."
        )


def _mamba2_metadata(config: Config) -> dict[str, Any]:
    assume(config, hidden_act="silu", use_bias=False)
    keys = _ssm_keys(config, "num_heads", "head_dim", "state_size", "n_groups", "conv_kernel")
    _warn_of_groups(keys)
    return keys | {
        "block_count": required(config, "num_hidden_layers", int),
        "context_length": 2**20,  # it has no limit of its own
        "embedding_length": required(config, "hidden_size", int),
        "feed_forward_length": 0,
        "attention.head_count": 0,
        "attention.layer_norm_rms_epsilon": optional(config, "layer_norm_epsilon", 1e-5),
    }


def _nemotron_metadata(config: Config) -> dict[str, Any]:
    assume(config, mamba_hidden_act="silu", mlp_hidden_act="relu2", use_bias=False)
    listed = [_KINDS.get(kind, "?") for kind in optional(config, "layers_block_type", list[str]())]
    kinds = listed or list(required(config, "hybrid_override_pattern", str))
    if set(kinds) - set("M*-E"):
        raise UnsupportedError("This Nemotron-H has a kind of layer that llmlab does not know.")
    epsilon = optional(config, "layer_norm_epsilon", 1e-5)
    head_dim = config.get("head_dim") or config.get("attention_head_dim")
    keys = llama.metadata(
        {**config, "num_hidden_layers": len(kinds), "rms_norm_eps": epsilon, "head_dim": head_dim}
    )
    keys |= _ssm_keys(
        config, "mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel"
    )
    return keys | {
        "attention.head_count_kv": [
            keys["attention.head_count_kv"] * (kind == "*") for kind in kinds
        ],
        "attention.layer_norm_epsilon": epsilon,  # newer llama.cpp asks for this too
        "feed_forward_length": [keys["feed_forward_length"] * (kind in "-E") for kind in kinds],
        "expert_count": optional(config, "n_routed_experts", 1) if "E" in kinds else None,
    }


def _adapt_mamba(weights: Weights, groups: int) -> Named:
    for name, weight in weights.items():
        part = part_of(name)
        if part == "ssm_a":
            weight = weight.then(lambda log: -np.exp(log.astype(np.float32)))
        if part in ("ssm_a", "ssm_d"):
            weight = weight.picked(np.s_[:, None])
        elif name.endswith("ssm_conv1d.weight"):
            weight = weight.picked(np.s_[:, 0])
        elif part == "ssm_norm":
            weight = weight.rearranged(lambda w: w.reshape(groups, -1))
        yield name, weight


def _granite_metadata(config: Config) -> dict[str, Any]:
    keys = llama.metadata(config) | {
        "embedding_scale": optional(config, "embedding_multiplier", 1.0),
        "residual_scale": optional(config, "residual_multiplier", 1.0),
        "attention.scale": optional(config, "attention_multiplier", 1.0),
        "logit_scale": optional(config, "logits_scaling", 1.0),
    }
    shared = optional(config, "shared_intermediate_size", 0)
    if config.get("num_local_experts"):
        return (
            keys
            | llama.expert_keys(config, "num_local_experts")
            | {"expert_shared_feed_forward_length": shared}
        )
    return keys | {"feed_forward_length": shared or keys["feed_forward_length"]}


def _hybrid_metadata(config: Config) -> dict[str, Any]:
    assume(config, mamba_proj_bias=False)
    keys = _granite_metadata(config)
    keys |= _ssm_keys(
        config, "mamba_n_heads", "mamba_d_head", "mamba_d_state", "mamba_n_groups", "mamba_d_conv"
    )
    _warn_of_groups(keys)
    kinds = optional(config, "layer_types", ["mamba"] * keys["block_count"])
    return keys | {
        "attention.head_count_kv": [
            keys["attention.head_count_kv"] * (_KINDS.get(kind) == "*") for kind in kinds
        ],
        "rope.scaling.finetuned": config.get("position_embedding_type") == "rope",
    }


def _adapt_granite(config: Config, weights: Weights) -> Named:
    if not config.get("num_local_experts"):  # then the shared network is the only one
        weights = {name.replace("_shexp", ""): weight for name, weight in weights.items()}
    return _adapt_mamba(dict(llama.adapt(config, weights)), config.get("mamba_n_groups", 1))


MAMBA2 = Recipe(
    architecture="mamba2",
    names=NAMES,
    metadata=_mamba2_metadata,
    adapt=lambda config, weights: _adapt_mamba(weights, config["n_groups"]),
)
NEMOTRON_H = replace(MAMBA2, architecture="nemotron_h", metadata=_nemotron_metadata)
GRANITE = Recipe(
    architecture="granite", names=GRANITE_NAMES, metadata=_granite_metadata, adapt=_adapt_granite
)
GRANITE_MOE = replace(GRANITE, architecture="granitemoe")
GRANITE_HYBRID = replace(GRANITE, architecture="granitehybrid", metadata=_hybrid_metadata)
