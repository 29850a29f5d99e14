"""The hyperparameters and tensors of Gemma 3 and 4, gpt-oss and OLMo, whose layers may have windows."""

from dataclasses import replace
from typing import Any

import numpy as np

from llmlab.checks import optional, required, required_list
from llmlab.conversion import llama
from llmlab.conversion.checkpoint import Weight
from llmlab.conversion.recipe import Config, Named, Recipe, Weights, assume
from llmlab.errors import UnsupportedError

GEMMA4_NAMES = (
    llama.NAMES
    | llama.HEAD_NORMS
    | {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
        "layer_scalar": "layer_output_scale.weight",
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate+up_exps",
        "experts.down_proj": "ffn_down_exps",
    }
)
GPT_OSS_NAMES = llama.NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
}
OLMO_NAMES = (
    llama.NAMES
    | llama.HEAD_NORMS
    | {
        "post_attention_layernorm": "post_attention_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
)
_NEVER = 1e30  # a frequency factor that stops a pair from turning


def _metadata(config: Config, rope: Config, period: int = 0) -> dict[str, Any]:
    """`rope` is for the layers with no window. With a `period`, those must be every nth."""
    keys = llama.metadata({**config, "rope_scaling": dict(rope), "use_sliding_window": False})
    if period:
        kinds = [
            "sliding_attention" if (n + 1) % period else "full_attention"
            for n in range(keys["block_count"])
        ]
        assume(config, layer_types=kinds)
    return keys | {"attention.sliding_window": required(config, "sliding_window", int)}


def _gemma3_metadata(config: Config) -> dict[str, Any]:
    ropes = optional(config, "rope_parameters", dict[str, Any]())  # or else the older layout
    far = {"rope_theta": optional(config, "rope_theta", 1e6), **(config.get("rope_scaling") or {})}
    near = {"rope_theta": optional(config, "rope_local_base_freq", 1e4)}
    far, near = ropes.get("full_attention", far), ropes.get("sliding_attention", near)
    keys = _metadata(config, far, period=6)
    # llama.cpp works the queries' scale out from the sizes, and knows the 27B by its layers.
    is_27b, width = (
        keys["block_count"] == 62,
        keys["embedding_length"] // keys["attention.head_count"],
    )
    assume(config, query_pre_attn_scalar=width if is_27b else llama.head_dim(config))
    assume(
        config,
        hidden_activation="gelu_pytorch_tanh",
        attn_logit_softcapping=0,
        sliding_window_pattern=6,
    )
    return keys | {
        "rope.freq_base_swa": required(near, "rope_theta", float),
        "final_logit_softcapping": optional(config, "final_logit_softcapping", 0.0),
    }


def _adapt_gemma3(config: Config, weights: Weights) -> Named:
    """Its norms multiply by 1 + weight."""
    for name, weight in weights.items():
        is_norm = name.endswith("norm.weight")
        yield name, weight.then(lambda w: 1 + w.astype(np.float32)) if is_norm else weight


def _gemma4_metadata(config: Config) -> dict[str, Any]:
    assume(config, hidden_activation="gelu_pytorch_tanh", use_bidirectional_attention="vision")
    slides = [kind == "sliding_attention" for kind in required_list(config, "layer_types", str)]
    ropes, shared = (
        required(config, "rope_parameters", dict),
        optional(config, "num_kv_shared_layers", 0),
    )
    near, far = required(ropes, "sliding_attention", dict), required(ropes, "full_attention", dict)
    assume(near, rope_type="default", partial_rotary_factor=1)
    assume(far, rope_type="proportional", factor=1)
    if shared and slides[-shared - 2 : -shared] != [True, False]:
        raise UnsupportedError(
            "In GGUF, the shared caches must be a windowed layer's and then a global one's."
        )
    head_dim, kv_heads = _global_heads(config)
    plain = {**config, "head_dim": head_dim, "use_bidirectional_attention": None}
    keys = _metadata(plain, {"rope_theta": required(far, "rope_theta", float)})
    wide = shared if config.get("use_double_wide_mlp") else 0
    keys |= {
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": shared,
        "attention.head_count_kv": [
            keys["attention.head_count_kv"] if s else kv_heads for s in slides
        ],
        "feed_forward_length": [
            keys["feed_forward_length"] * n for n in [1] * (len(slides) - wide) + [2] * wide
        ],
        "embedding_length_per_layer_input": optional(config, "hidden_size_per_layer_input", 0),
        "final_logit_softcapping": optional(config, "final_logit_softcapping", 0.0),
        "rope.freq_base_swa": required(near, "rope_theta", float),
    }
    for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys[f"{name}_swa"] = llama.head_dim(config)
    return keys | (
        llama.expert_keys(config, "num_experts", "top_k_experts")
        if config.get("enable_moe_block")
        else {}
    )


def _global_heads(config: Config) -> tuple[int, int]:
    """The head size and the number of KV heads in the layers that have no window."""
    usual = required(config, "num_key_value_heads", int)
    if listed := list(optional(config, "per_layer_config", dict[str, Any]()).values()):
        return optional(listed[0], "head_dim", llama.head_dim(config)), optional(
            listed[0], "num_key_value_heads", usual
        )
    kv_heads = (
        optional(config, "num_global_key_value_heads", usual)
        if config.get("attention_k_eq_v")
        else usual
    )
    return optional(config, "global_head_dim", llama.head_dim(config)), kv_heads


def _adapt_gemma4(config: Config, weights: Weights) -> Named:
    pairs = _global_heads(config)[0] // 2
    turned = int(
        pairs * optional(config["rope_parameters"]["full_attention"], "partial_rotary_factor", 1.0)
    )
    yield (
        "rope_freqs.weight",
        Weight((pairs,), lambda: np.where(np.arange(pairs) < turned, 1, _NEVER)),
    )
    yield from weights.items()


def _gpt_oss_metadata(config: Config) -> dict[str, Any]:
    assume(config, swiglu_limit=7, swiglu_alpha=1.702)
    rope = llama.rope_settings(config)
    # llama.cpp has no such key. It always rounds YaRN's range to whole pairs, which gpt-oss does not.
    keys = {"rope.scaling.yarn_truncate": bool(rope.pop("truncate", True))}
    return keys | _metadata(config, rope, period=2) | llama.expert_keys(config, "num_local_experts")


def _adapt_gpt_oss(config: Config, weights: Weights) -> Named:
    """Its experts are stored as [inputs, outputs], and the gate's outputs alternate with `up`'s."""
    for name, weight in weights.items():
        if name.endswith("_exps.weight"):
            weight = weight.rearranged(lambda stack: stack.mT)
        if "gate_up" in name:
            yield name.replace("gate_up", "gate"), weight.picked(np.s_[:, 0::2])
            yield name.replace("gate_up", "up"), weight.picked(np.s_[:, 1::2])
        else:
            yield name, weight


def _olmo3_metadata(config: Config) -> dict[str, Any]:
    rope = llama.rope_settings(config)
    near, rope = rope.get("sliding_attention", {}), dict(rope.get("full_attention", rope))
    assume(near, rope_type="default", rope_theta=rope.get("rope_theta"))
    usual = 1 + 0.1 * np.log(optional(rope, "factor", 1.0))
    if np.isclose(optional(rope, "attention_factor", 0.0), usual):
        del rope["attention_factor"]  # it only spells out the usual one
    return _metadata(config, rope, period=4)


GEMMA4 = Recipe(
    architecture="gemma4",
    names=GEMMA4_NAMES,
    metadata=_gemma4_metadata,
    adapt=_adapt_gemma4,
    is_tied=True,
)
GPT_OSS = Recipe(
    architecture="gpt-oss", names=GPT_OSS_NAMES, metadata=_gpt_oss_metadata, adapt=_adapt_gpt_oss
)
OLMO2 = Recipe(architecture="olmo2", names=OLMO_NAMES, metadata=llama.metadata)
OLMO3 = replace(OLMO2, metadata=_olmo3_metadata)
GEMMA3 = Recipe(
    architecture="gemma3",
    names=GEMMA4_NAMES,
    metadata=_gemma3_metadata,
    adapt=_adapt_gemma3,
    is_tied=True,
)
