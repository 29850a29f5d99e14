"""The keys and values of one sequence, kept so that no token is evaluated twice."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llmlab.arrays import Floats


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    key_width: int
    value_width: int

    def nbytes(self, positions: int) -> int:
        return 4 * self.layers * self.kv_heads * positions * (self.key_width + self.value_width)


class KVCache:
    """Entries count only once their ids are in `ids`.

    A forward pass writes past the end, layer by layer, and calls `commit` last. If it is
    interrupted, the cache is just as it was.
    """

    def __init__(self, shape: CacheShape, limit: int) -> None:
        self.ids: list[int] = []
        self.limit = limit  # it grows as it fills, up to this many positions
        self._keys = [_empty(shape.kv_heads, 0, shape.key_width)] * shape.layers
        self._values = [_empty(shape.kv_heads, 0, shape.value_width)] * shape.layers

    def __len__(self) -> int:
        return len(self.ids)

    def write(self, layer: int, keys: Floats, values: Floats) -> tuple[Floats, Floats]:
        """Take [new tokens, kv heads, width], and give [kv heads, all tokens so far, width]."""
        return self._append(self._keys, layer, keys), self._append(self._values, layer, values)

    def commit(self, ids: Sequence[int]) -> None:
        self.ids.extend(ids)

    def keep(self, count: int) -> None:
        """Forget everything after the first `count` tokens."""
        del self.ids[count:]

    def _append(self, layers: list[Floats], layer: int, new: Floats) -> Floats:
        start, end = len(self), len(self) + len(new)
        heads, capacity, width = layers[layer].shape
        if end > capacity:  # doubling keeps the copying in proportion to the length
            grown = _empty(heads, max(end, min(2 * end, self.limit)), width)
            grown[:, :start] = layers[layer][:, :start]
            layers[layer] = grown
        layers[layer][:, start:end] = new.swapaxes(0, 1)
        return layers[layer][:, :end]


def _empty(heads: int, positions: int, width: int) -> Floats:
    return np.empty((heads, positions, width), np.float32)
