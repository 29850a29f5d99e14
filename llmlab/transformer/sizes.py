"""How large a KV cache would be, from the metadata of a model of any architecture."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llmlab.checks import check_count, check_names
from llmlab.errors import UnsupportedError
from llmlab.quant.table import find_format
from llmlab.transformer.keys import Keys

# Those that llama.cpp has.
CACHE_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL")


@dataclass(frozen=True)
class KVSize:
    """In bytes."""

    keys: int
    values: int
    upper_bound: bool  # some layers have a window or share a cache, so an engine may need less

    @property
    def total(self) -> int:
        return self.keys + self.values


def kv_size(metadata: Mapping[str, Any], n_ctx: int, type: str) -> KVSize:
    """Every layer keeps one key and one value for each of its KV heads at each position."""
    check_count("n_ctx", n_ctx, low=1)
    check_names("cache type", [str(type).upper()], CACHE_TYPES)
    format, keys = find_format(type), Keys(metadata)
    layers = keys.layers
    heads = keys.per_layer("attention.head_count", layers, default=0)
    if not any(heads):
        raise UnsupportedError("This file describes no attention layers, so it has no KV cache.")
    kv_heads = keys.per_layer("attention.head_count_kv", layers, default=heads)
    # Hybrid models attend in every nth layer only, and keep a small fixed state in the others.
    every = keys.size("full_attention_interval", 1)
    vectors = int(n_ctx) * sum(kv_heads[every - 1 :: every])
    usual = max(1, keys.size("embedding_length") // max(heads))
    key_width = keys.size("attention.key_length", usual)
    # In the newer layout of latent attention, the value is a part of the key and is not stored.
    latent = "attention.key_length_mla" in keys
    value_width = 0 if latent else keys.size("attention.value_length", usual)
    smaller = any(f"attention.{name}" in keys for name in ("sliding_window", "shared_kv_layers"))
    return KVSize(
        format.row_bytes(vectors * key_width), format.row_bytes(vectors * value_width), smaller
    )
