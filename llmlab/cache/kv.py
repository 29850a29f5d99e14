"""The KV cache: the keys and values of one sequence, kept so that no token is evaluated twice."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from llmlab.arrays import Bytes, Floats
from llmlab.checks import check_names, check_type
from llmlab.errors import InputError
from llmlab.quant import dequantize, quantize
from llmlab.quant.table import find_format

CACHE_TYPES = ("F32", "F16", "Q8_0", "Q4_0")


@dataclass(frozen=True)
class KVMemory:
    """What one layer must remember of each token."""

    kv_heads: int
    key_dim: int
    value_dim: int  # 0 if the values are a part of the keys, as in latent attention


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
    """One layer's keys, or its values: a row of bytes for each position, with all heads in it.

    They are stored as floats, or in the same blocks as quantized weights.
    """

    def __init__(self, heads: int, dim: int, type: str, limit: int) -> None:
        format = find_format(type)
        if heads * dim % format.block_size:
            raise InputError(
                f"A cache_type of {type} has blocks of {format.block_size}, and this model caches "
                f"rows of {heads * dim}. Use F16 or F32."
            )
        self._heads, self._dim, self._type, self._limit = heads, dim, type, limit
        self._store(np.empty((0, format.row_bytes(heads * dim)), np.uint8))

    def append(self, start: int, vectors: Floats) -> Floats:
        """Take [new tokens, heads, dim], and give [heads, all tokens so far, dim]."""
        self.write(start, vectors)
        return self.read(0, start + len(vectors)).swapaxes(0, 1)

    def write(self, start: int, vectors: Floats) -> None:  # [tokens, heads, dim]
        end = start + len(vectors)
        if end > len(self.data):
            self.reserve(end)
        if self._floats is not None:
            self._floats[start:end] = vectors
        elif vectors.size:
            self.data[start:end] = quantize(vectors.reshape(len(vectors), -1), self._type)

    def read(self, start: int, end: int) -> Floats:  # [tokens, heads, dim]
        if self._floats is not None:
            return self._floats[start:end]
        rows = dequantize(self.data[start:end], self._type)
        return rows.reshape(end - start, self._heads, self._dim)

    def reserve(self, end: int) -> None:
        if end > len(self.data):  # doubling keeps the copying in proportion to the length
            grown = np.empty((max(end, min(2 * end, self._limit)), self.data.shape[1]), np.uint8)
            grown[: len(self.data)] = self.data
            self._store(grown)

    def _store(self, data: Bytes) -> None:
        """F32 needs no encoding, so the same memory can be used as floats."""
        shape = (len(data), self._heads, self._dim)
        floats = data.view(np.float32).reshape(shape) if self._type == "F32" else None
        self.data, self._floats = data, floats


class KVCache:
    """The keys and values of every layer, for the tokens in `ids`.

    A forward pass writes past the end, layer by layer, and calls `commit` last. If it is
    interrupted, the cache is just as it was.
    """

    def __init__(self, memory: Sequence[KVMemory], limit: int, type: str = "F32") -> None:
        self.ids: list[int] = []  # every token that has gone in
        self.gap = range(0)  # those of them that context shifts have since thrown out
        self.memory, self.type = memory, plain_type(type)
        self.limit = limit  # it grows as it fills, up to this many positions
        key_type, value_type = split_type(type)
        self._layers = [
            (
                Buffer(m.kv_heads, m.key_dim, key_type, limit),
                Buffer(m.kv_heads, m.value_dim, value_type, limit),
            )
            for m in memory
        ]

    def __len__(self) -> int:
        return len(self.ids) - len(self.gap)

    @property
    def exact_ids(self) -> list[int]:
        """The ids that a later prompt may reuse: all of them, or those before a context shift."""
        return self.ids[: self.gap.start if self.gap else None]

    @property
    def bytes_per_token(self) -> int:
        return sum(buffer.data.shape[1] for buffer in self._buffers())

    def append(self, layer: int, keys: Floats, values: Floats) -> tuple[Floats, Floats]:
        """Take [new tokens, kv heads, dim], and give [kv heads, all tokens so far, dim]."""
        (key_buffer, value_buffer), start = self._layers[layer], len(self)
        return key_buffer.append(start, keys), value_buffer.append(start, values)

    def commit(self, ids: Sequence[int]) -> None:
        self.ids.extend(ids)

    def keep(self, count: int) -> None:
        """Forget all but the first `count` ids. Cutting into a shift's gap forgets the whole gap."""
        if count < self.gap.stop:
            count, self.gap = min(count, self.gap.start), range(0)
        del self.ids[count:]

    def shift(self, keep: int, discard: int, rotate_back: Callable[[int, Floats], Floats]) -> None:
        """Throw out `discard` entries after the first `keep`, and slide the rest down.

        `rotate_back(layer, keys)` gives keys the RoPE of their new positions. But what they learnt
        from the discarded tokens stays in them, so from here on the cache is only approximate.
        """
        ids, end, gap = self.ids, len(self), range(keep, keep + len(self.gap) + discard)
        self.ids, self.gap = ids[:keep], range(0)  # true even if the move is interrupted
        for layer, (keys, values) in enumerate(self._layers):
            keys.write(keep, rotate_back(layer, keys.read(keep + discard, end)))
            values.data[keep : end - discard] = values.data[keep + discard : end]
        self.ids, self.gap = ids, gap

    def stored(self) -> list[Bytes]:
        """The exact entries' bytes: the keys of layer 0, its values, the keys of layer 1..."""
        count = len(self.exact_ids)
        return [buffer.data[:count] for buffer in self._buffers()]

    def fill(self, ids: Sequence[int], stored: Sequence[Bytes]) -> None:
        """Replace everything with a copy of what another cache of this shape and type had."""
        self.keep(0)
        for buffer, data in zip(self._buffers(), stored, strict=True):
            buffer.reserve(len(ids))
            buffer.data[: len(ids)] = data
        self.commit(ids)

    def _buffers(self) -> list[Buffer]:
        return [buffer for layer in self._layers for buffer in layer]
