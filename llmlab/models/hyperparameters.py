"""A model's hyperparameters: its sizes and settings, read from the header and checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from llmlab.cache.kv import KVMemory
from llmlab.checks import check_count, check_names, optional, required, required_list
from llmlab.errors import FileError, UnsupportedError
from llmlab.quant.table import find_format

T = TypeVar("T")

MAX_LAYERS = 512  # as in llama.cpp


@dataclass(frozen=True)
class Hyperparameters:
    """The metadata of one architecture. `size("block_count")` reads `llama.block_count`, and so on.

    The properties have llama.cpp's names.
    """

    metadata: Mapping[str, Any]

    @property
    def architecture(self) -> str:
        return required(self.metadata, "general.architecture", str)

    @cached_property
    def n_layer(self) -> int:
        """Not counting any multi-token prediction layers at the end, which do not affect the logits."""
        layers = self.size("block_count") - self.count("nextn_predict_layers")
        if not 0 < layers <= MAX_LAYERS:
            raise FileError(f"The model declares {layers:,} layers, and the limit is {MAX_LAYERS}.")
        return layers

    @property
    def n_vocab(self) -> int:
        return len(required(self.metadata, "tokenizer.ggml.tokens", list))

    @property
    def n_embd(self) -> int:
        """The width of the residual stream."""
        return self.size("embedding_length")

    @property
    def n_head(self) -> int:
        return self.size("attention.head_count")

    @property
    def head_dim(self) -> int:
        return self.size("attention.key_length", self.n_embd // self.n_head)

    @property
    def n_ff_expert(self) -> int:
        """The hidden width of one expert."""
        return self.count("expert_feed_forward_length") or self.size("feed_forward_length")

    @property
    def rope_factor(self) -> float:
        """How many times longer RoPE scaling has made the context."""
        kind = self.text("rope.scaling.type", "linear")
        if kind not in ("none", "linear", "yarn", "longrope"):
            raise UnsupportedError(f"llmlab cannot run RoPE scaling of the kind {kind!r}.")
        factor = self.number("rope.scaling.factor", self.number("rope.scale_linear", 0.0))
        return factor if factor and kind != "none" else 1.0

    @property
    def is_yarn(self) -> bool:
        return self.text("rope.scaling.type", "") == "yarn"

    def yarn_magnitude(self, rate: float = 0.1) -> float:
        return 1 + rate * math.log(max(self.rope_factor, 1))

    def rope_base(self, name: str) -> float:
        if (base := self.number(name, 10_000.0)) <= 1:
            raise FileError(
                f"The model's {self.architecture}.{name} should be above 1, not {base}."
            )
        return base

    @cached_property
    def memory(self) -> list[KVMemory]:
        """What each layer caches. This works for any architecture, even one that llmlab cannot run."""
        heads = self.per_layer("attention.head_count", default=0)
        if not any(heads):
            raise UnsupportedError(
                "This file describes no attention layers, so it has no KV cache."
            )
        usual = max(1, self.n_embd // max(heads))
        key_dim = self.size("attention.key_length", usual)
        is_latent = "attention.key_length_mla" in self
        value_dim = 0 if is_latent else self.size("attention.value_length", usual)
        # Hybrid models attend in every nth layer only, and keep a small fixed state in the others.
        every = self.size("full_attention_interval", 1)
        return [
            KVMemory(0 if number % every else kv_heads, key_dim, value_dim)
            for number, kv_heads in enumerate(self.per_layer("attention.head_count_kv", heads), 1)
        ]

    def __contains__(self, name: str) -> bool:
        return f"{self.architecture}.{name}" in self.metadata

    def per_layer(self, name: str, default: int | list[int]) -> list[int]:
        """A size that is either the same in every layer, or listed for each."""
        key = f"{self.architecture}.{name}"
        if isinstance(self.metadata.get(key), list):
            return required_list(self.metadata, key, int)
        size = required(self.metadata, key, int) if name in self else default
        return size if isinstance(size, list) else [size] * self.n_layer

    def size(self, name: str, default: int | None = None) -> int:
        """A whole number above 0."""
        key = f"{self.architecture}.{name}"
        size = (
            optional(self.metadata, key, default) if default else required(self.metadata, key, int)
        )
        if size <= 0:
            raise FileError(f"The model's {key} should be above 0, not {size}.")
        return size

    def count(self, name: str, default: int = 0) -> int:
        """Like `size`, for something that a model may have none of."""
        if (count := self._get(name, default)) < 0:
            raise FileError(f"The model's {self.architecture}.{name} cannot be {count}.")
        return count

    def number(self, name: str, default: float | None = None) -> float:
        key = f"{self.architecture}.{name}"
        number = (
            required(self.metadata, key, float) if default is None else self._get(name, default)
        )
        if not 0 <= number < math.inf:
            raise FileError(
                f"The model's {key} should be a finite number of at least 0, not {number}."
            )
        return number

    def flag(self, name: str, default: bool = False) -> bool:
        return self._get(name, default)

    def text(self, name: str, default: str) -> str:
        return self._get(name, default)

    def _get(self, name: str, default: T) -> T:
        return optional(self.metadata, f"{self.architecture}.{name}", default)


LLAMA_CPP_CACHE_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL")


@dataclass(frozen=True)
class KVSize:
    """The bytes that a KV cache takes."""

    keys: int
    values: int
    upper_bound: bool  # some layers have a window or share a cache, so an engine may need less

    @property
    def total(self) -> int:
        return self.keys + self.values


def kv_size(metadata: Mapping[str, Any], n_ctx: int, type: str) -> KVSize:
    """Every layer keeps one key and one value for each of its KV heads at each position."""
    check_count("n_ctx", n_ctx, low=1)
    check_names("cache type", [str(type).upper()], LLAMA_CPP_CACHE_TYPES)
    format, hp = find_format(type), Hyperparameters(metadata)
    keys = format.row_bytes(int(n_ctx) * sum(m.kv_heads * m.key_dim for m in hp.memory))
    values = format.row_bytes(int(n_ctx) * sum(m.kv_heads * m.value_dim for m in hp.memory))
    may_be_less = any(f"attention.{name}" in hp for name in ("sliding_window", "shared_kv_layers"))
    return KVSize(keys, values, may_be_less)
