"""Qwen's checkpoints are laid out as Llama's are, but their Q and K rows keep their order."""

from dataclasses import replace

from llmlab.sources.conversion import llama
from llmlab.sources.conversion.recipe import Config, Shapes, in_every_layer


def _shapes_3(config: Config) -> Shapes:
    head = (llama.head_width(config),)
    norms = in_every_layer(config["num_hidden_layers"], {"attn_q_norm": head, "attn_k_norm": head})
    return llama.shapes(config) | norms


QWEN2 = replace(
    llama.LLAMA, architecture="qwen2", adapt=lambda config, weights: iter(weights.items())
)
QWEN3 = replace(
    QWEN2,
    architecture="qwen3",
    names={**llama.NAMES, "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"},
    shapes=_shapes_3,
)
