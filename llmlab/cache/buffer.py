"""Where one layer's keys, or its values, are stored."""

from typing import Any

import numpy as np

from llmlab.arrays import Bytes, Floats
from llmlab.checks import check_names, check_type
from llmlab.errors import InputError
from llmlab.quant import dequantize, quantize
from llmlab.quant.table import find_format

CACHE_TYPES = ("F32", "F16", "Q8_0", "Q4_0")


def split_type(cache_type: str) -> tuple[str, str]:
    """The types of the keys and of the values, from "Q8_0" or from a pair such as "F16/Q4_0"."""
    check_type("cache_type", cache_type, str, 'text, such as "Q8_0"')
    keys, _, values = cache_type.upper().partition("/")
    check_names("cache_type", [keys, values or keys], CACHE_TYPES)
    return keys, values or keys


def plain_type(cache_type: str) -> str:
    """The one spelling that records use."""
    return "/".join(dict.fromkeys(split_type(cache_type)))


class Buffer:
    """A row of bytes for each position, with all heads in it: floats, or blocks as in quantized weights."""

    def __init__(self, heads: int, dim: int, type: str, limit: int) -> None:
        format = find_format(type)
        if heads * dim % format.block_size:
            raise InputError(
                f"A cache_type of {type} has blocks of {format.block_size}, and this model caches "
                f"rows of {heads * dim}. Use F16 or F32."
            )
        self.type, self.width, self.row_bytes = type, heads * dim, format.row_bytes(heads * dim)
        self._shape, self._limit = (heads, dim), limit
        self.load(0, np.empty((0, self.row_bytes), np.uint8))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has its own memory, at another address."""
        vars(self).update(state)
        self.load(*self._held[:2])

    def load(self, first: int, data: Bytes) -> None:
        """Take `data` as the rows from position `first` on."""
        # F32 needs no encoding, so the same memory can be used as floats.
        floats = (
            data.view(np.float32).reshape(len(data), *self._shape) if self.type == "F32" else None
        )
        # One assignment, so that Ctrl-C cannot come between them.
        self._held = first, data, floats, data.ctypes.data

    def make_room(self, start: int, end: int, oldest: int = 0) -> int:
        """For the rows from `start` to `end`. It may drop those before `oldest`. Gives its address."""
        first, data, _, _ = self._held
        if not first <= start <= end <= first + len(data):
            needed = end - oldest  # doubling keeps the copying in proportion to the length
            grown = np.empty(
                (max(needed, min(max(2 * needed, 64), self._limit)), self.row_bytes), np.uint8
            )
            grown[: start - oldest] = self.rows(oldest, start)
            self.load(oldest, grown)
        return self._held[3]

    def write(self, start: int, vectors: Floats, oldest: int = 0) -> None:  # [tokens, heads, dim]
        self.make_room(start, end := start + len(vectors), oldest)
        first, data, floats, _ = self._held
        if floats is not None:
            floats[start - first : end - first] = vectors
        elif vectors.size:
            data[start - first : end - first] = quantize(
                vectors.reshape(len(vectors), -1), self.type
            )

    def rows(self, start: int, end: int) -> Bytes:
        first, data, _, _ = self._held
        return data[start - first : end - first]

    def read(self, start: int, end: int) -> Floats:  # [tokens, heads, dim]
        first, _, floats, _ = self._held
        if floats is not None:
            return floats[start - first : end - first]
        return dequantize(self.rows(start, end), self.type).reshape(end - start, *self._shape)
