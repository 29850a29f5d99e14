"""GLM's hyperparameters and tensors, under GGUF's names."""

from typing import Any

from llmlab.checks import optional, required
from llmlab.conversion import llama
from llmlab.conversion.recipe import Config, Recipe

NAMES = llama.NAMES | {
    "mlp.gate_up_proj": "ffn_up",
    "post_self_attn_layernorm": "post_attention_norm",
    "post_mlp_layernorm": "post_ffw_norm",
}
MOE_NAMES = (
    llama.NAMES
    | llama.HEAD_NORMS
    | llama.expert_names("mlp")
    | {
        "post_attention_layernorm": "post_attention_norm",
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        **{
            f"mlp.shared_experts.{name}_proj": f"ffn_{name}_shexp"
            for name in ("gate", "up", "down")
        },
    }
)


def metadata(config: Config) -> dict[str, Any]:
    return llama.metadata({"partial_rotary_factor": 0.5, **config})


def _moe_metadata(config: Config) -> dict[str, Any]:
    return (
        metadata(config)
        | llama.expert_keys(config, "n_routed_experts")
        | {
            "leading_dense_block_count": required(config, "first_k_dense_replace", int),
            "expert_shared_count": required(config, "n_shared_experts", int),
            "expert_group_count": optional(config, "n_group", 1),
            "expert_group_used_count": optional(config, "topk_group", 1),
            "expert_weights_scale": optional(config, "routed_scaling_factor", 1.0),
            "expert_weights_norm": optional(config, "norm_topk_prob", True),
            "expert_gating_func": 2,  # sigmoid
        }
    )


GLM4 = Recipe(architecture="glm4", names=NAMES, metadata=metadata)
GLM4_MOE = Recipe(architecture="glm4moe", names=MOE_NAMES, metadata=_moe_metadata)
