"""How cached vectors are stored: as floats, or in the same blocks as quantized weights."""

from dataclasses import dataclass

import numpy as np

from llmlab.arrays import Bytes, Floats
from llmlab.checks import check_names, check_type
from llmlab.errors import InputError
from llmlab.quant import dequantize, quantize
from llmlab.quant.table import find_format

CACHE_TYPES = ("F32", "F16", "Q8_0", "Q4_0")


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    key_width: int
    value_width: int

    def rows(self, cache_type: str, limit: int = 0) -> tuple["Rows", "Rows"]:
        """Empty storage for one layer's keys, and for its values."""
        keys, values = split_type(cache_type)
        return (
            Rows(self.kv_heads, self.key_width, keys, limit),
            Rows(self.kv_heads, self.value_width, values, limit),
        )

    def nbytes(self, positions: int, cache_type: str = "F32") -> int:
        return self.layers * positions * sum(rows.data.shape[1] for rows in self.rows(cache_type))


def split_type(cache_type: str) -> tuple[str, str]:
    """The types of the keys and of the values, from "Q8_0" or from a pair such as "F16/Q4_0"."""
    check_type("cache_type", cache_type, str, 'text, such as "Q8_0"')
    keys, _, values = cache_type.upper().partition("/")
    check_names("cache_type", [keys, values or keys], CACHE_TYPES)
    return keys, values or keys


def plain_type(cache_type: str) -> str:
    """The one spelling that records use."""
    return "/".join(dict.fromkeys(split_type(cache_type)))


class Rows:
    """One layer's keys, or its values: a row of bytes for each position, with all heads in it."""

    def __init__(self, heads: int, width: int, type: str, limit: int) -> None:
        format = find_format(type)
        if heads * width % format.block_size:
            raise InputError(
                f"A cache_type of {type} has blocks of {format.block_size}, and this model caches "
                f"rows of {heads * width}. Use F16 or F32."
            )
        self._heads, self._width, self._type, self._limit = heads, width, type, limit
        self._store(np.empty((0, format.row_bytes(heads * width)), np.uint8))

    def append(self, start: int, vectors: Floats) -> Floats:
        """Take [new tokens, heads, width], and give [heads, all tokens so far, width]."""
        self.write(start, vectors)
        return self.read(0, start + len(vectors)).swapaxes(0, 1)

    def write(self, start: int, vectors: Floats) -> None:  # [tokens, heads, width]
        end = start + len(vectors)
        if end > len(self.data):
            self.reserve(end)
        if self._floats is not None:
            self._floats[start:end] = vectors
        elif vectors.size:
            self.data[start:end] = quantize(vectors.reshape(len(vectors), -1), self._type)

    def read(self, start: int, end: int) -> Floats:  # [tokens, heads, width]
        if self._floats is not None:
            return self._floats[start:end]
        rows = dequantize(self.data[start:end], self._type)
        return rows.reshape(end - start, self._heads, self._width)

    def reserve(self, end: int) -> None:
        if end > len(self.data):  # doubling keeps the copying in proportion to the length
            grown = np.empty((max(end, min(2 * end, self._limit)), self.data.shape[1]), np.uint8)
            grown[: len(self.data)] = self.data
            self._store(grown)

    def _store(self, data: Bytes) -> None:
        """F32 needs no encoding, so the same memory can be used as floats."""
        shape = (len(data), self._heads, self._width)
        floats = data.view(np.float32).reshape(shape) if self._type == "F32" else None
        self.data, self._floats = data, floats
