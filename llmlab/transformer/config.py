"""The sizes and constants of a model, from its metadata."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llmlab.cache.kv import CacheShape
from llmlab.checks import optional, required, required_list
from llmlab.errors import FileError, UnsupportedError

MAX_LAYERS = 512  # as in llama.cpp


@dataclass(frozen=True)
class Keys:
    """The metadata of one architecture, such as `llama.block_count`, by the part after the dot."""

    metadata: Mapping[str, Any]

    @property
    def architecture(self) -> str:
        return required(self.metadata, "general.architecture", str)

    @property
    def layers(self) -> int:
        if (layers := self.size("block_count")) > MAX_LAYERS:
            raise FileError(f"The model declares {layers:,} layers, and the limit is {MAX_LAYERS}.")
        return layers

    def __contains__(self, name: str) -> bool:
        return f"{self.architecture}.{name}" in self.metadata

    def per_layer(self, name: str, layers: int, default: int | list[int]) -> list[int]:
        """A size that is either the same in every layer, or listed for each."""
        key = f"{self.architecture}.{name}"
        if isinstance(self.metadata.get(key), list):
            return required_list(self.metadata, key, int)
        size = required(self.metadata, key, int) if name in self else default
        return size if isinstance(size, list) else [size] * layers

    def size(self, name: str, default: int | None = None) -> int:
        key = f"{self.architecture}.{name}"
        size = (
            optional(self.metadata, key, default) if default else required(self.metadata, key, int)
        )
        if size <= 0:
            raise FileError(f"The model's {key} should be above 0, not {size}.")
        return size

    def number(self, name: str, default: float | None = None) -> float:
        key = f"{self.architecture}.{name}"
        if default is None:
            return required(self.metadata, key, float)
        return optional(self.metadata, key, default)

    def text(self, name: str, default: str) -> str:
        return optional(self.metadata, f"{self.architecture}.{name}", default)


@dataclass(frozen=True)
class Config:
    vocabulary_size: int
    layers: int
    width: int  # of the residual stream
    hidden_width: int  # inside the feed-forward network
    heads: int
    kv_heads: int
    key_width: int  # of one head
    value_width: int
    epsilon: float
    rope_width: int  # how many of a head's features are turned
    rope_base: float
    rope_stretch: float  # positions are divided by this

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(self.layers, self.kv_heads, self.key_width, self.value_width)


def read_config(keys: Keys) -> Config:
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    kv_heads = keys.size("attention.head_count_kv", heads)
    key_width = keys.size("attention.key_length", width // heads)
    rope_width = keys.size("rope.dimension_count", key_width)
    if heads % kv_heads:
        raise FileError(f"The model's {heads} heads cannot share {kv_heads} KV heads evenly.")
    if rope_width % 2 or rope_width > key_width:
        raise FileError(f"RoPE cannot turn {rope_width} features, in pairs, of {key_width}.")
    return Config(
        vocabulary_size=len(required_list(keys.metadata, "tokenizer.ggml.tokens", str)),
        layers=keys.layers,
        width=width,
        hidden_width=keys.size("feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        key_width=key_width,
        value_width=keys.size("attention.value_length", width // heads),
        epsilon=keys.number("attention.layer_norm_rms_epsilon"),
        rope_width=rope_width,
        rope_base=keys.number("rope.freq_base", 10_000.0),
        rope_stretch=_rope_stretch(keys),
    )


def _rope_stretch(keys: Keys) -> float:
    kind = keys.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear"):
        raise UnsupportedError(f"llmlab cannot run RoPE scaling of the kind {kind!r}.")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0.0))
    return factor if kind == "linear" and factor else 1.0
