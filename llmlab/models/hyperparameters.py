"""A model's hyperparameters: its sizes and settings, read from the header and checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from llmlab.checks import optional, required, required_list
from llmlab.errors import FileError, UnsupportedError

T = TypeVar("T")

MAX_LAYERS = 512  # as in llama.cpp


@dataclass(frozen=True)
class Hyperparameters:
    """The metadata of one architecture. `size("block_count")` reads `llama.block_count`, and so on.

    The properties have llama.cpp's names.
    """

    metadata: Mapping[str, Any]
    asked: set[str] = field(default_factory=set)  # the names that have been read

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
        if isinstance(self.metadata.get(self._key("attention.head_count")), list):
            return max(*self.per_layer("attention.head_count", 0), 1)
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

    @property
    def original_context(self) -> int:
        """The length that it was trained on before any RoPE scaling."""
        return self.count("rope.scaling.original_context_length") or self.size("context_length")

    def rope_dim(self, name: str, head_dim: int) -> int:
        if (size := self.size(name, head_dim)) % 2 or not 4 <= size <= head_dim:
            raise FileError(
                f"RoPE cannot rotate {size} features, in pairs, of a head's {head_dim}."
            )
        return size

    def rope_base(self, name: str) -> float:
        if (base := self.number(name, 10_000.0)) <= 1:
            raise FileError(
                f"The model's {self.architecture}.{name} should be above 1, not {base}."
            )
        return base

    def __contains__(self, name: str) -> bool:
        return f"{self.architecture}.{name}" in self.metadata

    def per_layer(self, name: str, default: int | list[int]) -> list[int]:
        """A size that is either the same in every layer, or listed for each."""
        key = self._key(name)
        if not isinstance(self.metadata.get(key), list):
            size = self.count(name) if name in self else default
            return size if isinstance(size, list) else [size] * self.n_layer
        sizes = required_list(self.metadata, key, int)
        if len(sizes) < self.n_layer or min(sizes) < 0:
            raise FileError(
                f"The model's {key} should have a size for each of its {self.n_layer} layers."
            )
        return sizes[: self.n_layer]

    def numbers(self, name: str) -> list[int] | None:
        """A list of whole numbers or of flags. None if the file has no such list."""
        listed = self.metadata.get(key := self._key(name))
        if not isinstance(listed, list):
            return None
        if not all(isinstance(each, int) and each >= 0 for each in listed):
            raise FileError(f"The model's {key} should list whole numbers of at least 0.")
        return listed

    def size(self, name: str, default: int | None = None) -> int:
        """A whole number above 0."""
        key = self._key(name)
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
        key = self._key(name)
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
        return optional(self.metadata, self._key(name), default)

    def _key(self, name: str) -> str:
        self.asked.add(name)
        return f"{self.architecture}.{name}"
