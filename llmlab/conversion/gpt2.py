"""GPT-2's hyperparameters and tensors, under GGUF's names."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from llmlab.checks import optional, required
from llmlab.conversion.checkpoint import Weight
from llmlab.conversion.recipe import Config, Recipe, Weights
from llmlab.errors import UnsupportedError

NAMES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "lm_head": "output",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
# Settings that a GGUF has no key for, with the values that it takes for granted.
ASSUMED = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
}


def metadata(config: Config) -> dict[str, Any]:
    for name, values in ASSUMED.items():
        if config.get(name, values[0]) not in values:
            raise UnsupportedError(f"A gpt2 GGUF cannot say that {name} is {config[name]}.")
    width = required(config, "n_embd", int)
    return {
        "block_count": required(config, "n_layer", int),
        "context_length": required(config, "n_positions", int),
        "embedding_length": width,
        "feed_forward_length": optional(config, "n_inner", 4 * width),
        "attention.head_count": required(config, "n_head", int),
        "attention.layer_norm_epsilon": optional(config, "layer_norm_epsilon", 1e-5),
    }


def adapt(config: Config, weights: Weights) -> Iterator[tuple[str, Weight]]:
    """Transpose the layers' matrices, which GPT-2 alone stores as [inputs, outputs]."""
    for name, weight in weights.items():
        if name.startswith("blk.") and len(weight.shape) == 2:
            weight = weight.rearranged(np.transpose)
        yield name, weight


GPT2 = Recipe(architecture="gpt2", names=NAMES, metadata=metadata, adapt=adapt, is_tied=True)
