"""Reading one architecture's metadata, with a check on each value."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from llmlab.checks import optional, required, required_list
from llmlab.errors import FileError

T = TypeVar("T")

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
        """Not counting any at the end that only guess further tokens, to speed up decoding."""
        layers = self.size("block_count") - self.count("nextn_predict_layers")
        if not 0 < layers <= MAX_LAYERS:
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
