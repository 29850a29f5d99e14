"""The sizes that nearly every config.json has, under GGUF's names."""

from collections.abc import Mapping
from typing import Any

_NAMES = {
    "block_count": ("num_hidden_layers", "n_layer", "num_layers"),
    "context_length": ("max_position_embeddings", "n_positions", "seq_length"),
    "embedding_length": ("hidden_size", "n_embd", "d_model"),
    "feed_forward_length": ("intermediate_size", "n_inner"),
    "vocab_size": ("vocab_size",),
    "attention.head_count": ("num_attention_heads", "n_head", "num_heads"),
    "attention.head_count_kv": (
        "num_key_value_heads",
        "num_kv_heads",
        "n_head_kv",
        "multi_query_group_num",
    ),
    "attention.key_length": ("head_dim", "d_kv", "kv_channels"),
    "attention.value_length": ("v_head_dim", "head_dim", "d_kv", "kv_channels"),
    "attention.sliding_window": ("sliding_window",),
    "full_attention_interval": ("full_attention_interval",),
}


def sizes(config: Mapping[str, Any]) -> dict[str, int]:
    """Those that `config` has. It need not be of an architecture that llmlab knows."""
    found = {}
    for key, names in _NAMES.items():
        if values := [
            config[name] for name in names if type(config.get(name)) is int and config[name] > 0
        ]:
            found[key] = values[0]
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        found["attention.head_count_kv"] = 1
    latent = [config.get("qk_nope_head_dim"), config.get("qk_rope_head_dim")]
    if all(type(width) is int for width in latent):
        found["attention.key_length"] = sum(filter(None, latent))
    return found
