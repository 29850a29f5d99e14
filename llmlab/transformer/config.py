"""The sizes that every model has. A part that needs more reads its own keys."""

from dataclasses import dataclass

from llmlab.cache.storage import CacheShape
from llmlab.checks import required
from llmlab.errors import FileError, UnsupportedError
from llmlab.ops.attention import Scoring
from llmlab.transformer.keys import Keys
from llmlab.transformer.positions import Rope, read_rope
from llmlab.transformer.weights import Weights


@dataclass(frozen=True)
class Config:
    keys: Keys
    vocabulary_size: int
    layers: int
    width: int  # of the residual stream
    heads: int
    kv_heads: int
    key_width: int  # of one head
    value_width: int
    # A family may set these differently for each layer.
    rope: Rope
    scoring: Scoring
    layer: int = 0
    caches_values: bool = (
        True  # in the newer layout of latent attention, a value is part of its key
    )

    @property
    def cache_shape(self) -> CacheShape:
        value_width = self.value_width if self.caches_values else 0
        return CacheShape(self.layers, self.kv_heads, self.key_width, value_width)


def read_config(keys: Keys, weights: Weights) -> Config:
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    kv_heads = keys.size("attention.head_count_kv", heads)
    key_width = keys.size("attention.key_length", width // heads)
    if not keys.flag("attention.causal", True):
        raise UnsupportedError(
            "This model's tokens see later ones too: it embeds, and cannot generate."
        )
    if heads % kv_heads:
        raise FileError(f"The model's {heads} heads cannot share {kv_heads} KV heads evenly.")
    return Config(
        keys=keys,
        vocabulary_size=len(required(keys.metadata, "tokenizer.ggml.tokens", list)),
        layers=keys.layers,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        key_width=key_width,
        value_width=keys.size("attention.value_length", width // heads),
        rope=read_rope(keys, weights, key_width),
        scoring=Scoring(scale=key_width**-0.5),  # a product of n features is about sqrt(n) in size
    )
