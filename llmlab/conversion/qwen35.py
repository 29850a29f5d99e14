"""Qwen3.5's and Qwen3-Next's hyperparameters and tensors, under GGUF's names."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from llmlab.arrays import Ints
from llmlab.checks import optional, positive, required
from llmlab.conversion import llama
from llmlab.conversion.recipe import Config, Named, Recipe, Weights, assume, part_of

NAMES = (
    llama.NAMES
    | llama.HEAD_NORMS
    | llama.expert_names("mlp")
    | {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_qkvz": "ssm_in",
        "linear_attn.in_proj_ba": "ssm_ba",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        **{
            f"mlp.shared_expert.{name}_proj": f"ffn_{name}_shexp" for name in ("gate", "up", "down")
        },
    }
)


def metadata(config: Config) -> dict[str, Any]:
    head_dim, heads = (
        required(config, "linear_key_head_dim", int),
        required(config, "linear_num_value_heads", int),
    )
    assume(config, linear_value_head_dim=head_dim, norm_topk_prob=True, attn_output_gate=True)
    usual = {
        "partial_rotary_factor": 0.25,
        "intermediate_size": config.get("moe_intermediate_size"),
    }
    keys = llama.metadata(usual | dict(config))
    kinds, every = (
        optional(config, "layer_types", list[str]()),
        positive(config, "full_attention_interval", 4),
    )
    every = kinds.index("full_attention") + 1 if "full_attention" in kinds else every
    regular = [
        "linear_attention" if (n + 1) % every else "full_attention"
        for n in range(keys["block_count"])
    ]
    if kinds and kinds != regular:
        keys["attention.recurrent_layers"] = [kind != "full_attention" for kind in kinds]
    keys |= {
        "full_attention_interval": every,
        "ssm.conv_kernel": required(config, "linear_conv_kernel_dim", int),
        "ssm.state_size": head_dim,
        "ssm.group_count": required(config, "linear_num_key_heads", int),
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * head_dim,
        "rope.dimension_sections": _sections(config, keys["rope.dimension_count"] // 2),
    }
    if "num_experts" not in config:
        return keys
    shared = {
        "expert_shared_feed_forward_length": required(
            config, "shared_expert_intermediate_size", int
        )
    }
    return keys | llama.expert_keys(config, "num_experts") | shared


def _sections(config: Config, pairs: int) -> list[int]:
    """transformers turns every pair, and llama.cpp only those that the sections reach."""
    given = [*optional(llama.rope_settings(config), "mrope_section", [11, 11, 10]), 0, 0, 0][:3]
    return [*(given if all(n // 3 < given[n % 3] for n in range(pairs)) else [pairs] * 3), 0]


def adapt(config: Config, weights: Weights) -> Named:
    for name, weight in weights.items():
        part = part_of(name)
        if part.endswith("norm") and part != "ssm_norm":  # transformers adds the 1 as it runs
            weight = weight.then(lambda w: 1 + w.astype(np.float32))
        elif part == "ssm_a":
            weight = weight.then(lambda log: -np.exp(log.astype(np.float32)))
        elif part == "ssm_conv1d":
            weight = weight.picked(np.s_[:, 0])
        elif part == "ffn_gate_inp_shexp":
            weight = weight.picked(0)
        yield name, weight


def head_orders(groups: int, heads: int, head_dim: int) -> dict[str, Ints]:
    """In the checkpoint a group's value heads are neighbours. In GGUF they are dealt out in turn.

    This gives the new order of each part's rows, or for `ssm_out` of its columns.
    """
    dealt = np.arange(heads).reshape(groups, -1).T.ravel()
    features = (dealt[:, None] * head_dim + np.arange(head_dim)).ravel()
    after_qk = np.concatenate([np.arange(2 * groups * head_dim), 2 * groups * head_dim + features])
    orders: dict[str, Ints] = dict.fromkeys(["ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"], dealt)
    orders |= dict.fromkeys(["attn_qkv", "ssm_conv1d"], after_qk)
    return orders | dict.fromkeys(["attn_gate", "ssm_out"], features)


def _adapt_qwen35(config: Config, weights: Weights) -> Named:
    groups, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    orders = head_orders(groups, heads, config["linear_key_head_dim"])
    for name, weight in adapt(config, weights):
        if (order := orders.get(part_of(name))) is not None:
            weight = weight.then(
                partial(np.take, indices=order, axis=int(part_of(name) == "ssm_out"))
            )
        yield name, weight


QWEN3_NEXT = Recipe(architecture="qwen3next", names=NAMES, metadata=metadata, adapt=adapt)
QWEN35 = replace(QWEN3_NEXT, architecture="qwen35", adapt=_adapt_qwen35)
QWEN35_MOE = replace(QWEN35, architecture="qwen35moe")
