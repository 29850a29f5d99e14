"""The keys and values of one sequence, kept so that no token is evaluated twice."""

from collections.abc import Callable, Sequence

from llmlab.arrays import Bytes, Floats
from llmlab.cache.storage import CacheShape, Rows, plain_type


class KVCache:
    """Entries count only once their ids are in `ids`.

    A forward pass writes past the end, layer by layer, and calls `commit` last. If it is
    interrupted, the cache is just as it was.
    """

    def __init__(self, shape: CacheShape, limit: int, type: str = "F32") -> None:
        self.ids: list[int] = []  # every token that has gone in
        self.gap = range(0)  # those of them that context shifts have since thrown out
        self.shape, self.type = shape, plain_type(type)
        self.limit = limit  # it grows as it fills, up to this many positions
        self._layers = [shape.rows(type, limit) for _ in range(shape.layers)]

    def __len__(self) -> int:
        return len(self.ids) - len(self.gap)

    @property
    def exact_ids(self) -> list[int]:
        """Those whose entries are what a new cache would hold. Only these may be reused."""
        return self.ids[: self.gap.start if self.gap else None]

    def write(self, layer: int, keys: Floats, values: Floats) -> tuple[Floats, Floats]:
        """Take [new tokens, kv heads, width], and give [kv heads, all tokens so far, width]."""
        (key_rows, value_rows), start = self._layers[layer], len(self)
        return key_rows.append(start, keys), value_rows.append(start, values)

    def commit(self, ids: Sequence[int]) -> None:
        self.ids.extend(ids)

    def keep(self, count: int) -> None:
        """Forget all but the first `count` ids. A cut that reaches the gap falls back to its start."""
        if count < self.gap.stop:
            count, self.gap = min(count, self.gap.start), range(0)
        del self.ids[count:]

    def shift(self, keep: int, discard: int, turn_back: Callable[[int, Floats], Floats]) -> None:
        """Throw out `discard` entries after the first `keep`, and slide the rest down.

        `turn_back(layer, keys)` gives keys the RoPE of their new positions. But what they learnt
        from the discarded tokens stays in them, so from here on the cache is only approximate.
        """
        ids, end, gap = self.ids, len(self), range(keep, keep + len(self.gap) + discard)
        self.ids, self.gap = ids[:keep], range(0)  # true even if the move is interrupted
        for layer, (keys, values) in enumerate(self._layers):
            keys.write(keep, turn_back(layer, keys.read(keep + discard, end)))
            values.data[keep : end - discard] = values.data[keep + discard : end]
        self.ids, self.gap = ids, gap

    def stored(self) -> list[Bytes]:
        """The exact entries' bytes: the keys of layer 0, its values, the keys of layer 1..."""
        count = len(self.exact_ids)
        return [rows.data[:count] for rows in self._all_rows()]

    def fill(self, ids: Sequence[int], stored: Sequence[Bytes]) -> None:
        """Replace everything with a copy of what another cache of this shape and type had."""
        self.keep(0)
        for rows, data in zip(self._all_rows(), stored, strict=True):
            rows.reserve(len(ids))
            rows.data[: len(ids)] = data
        self.commit(ids)

    def _all_rows(self) -> list[Rows]:
        return [rows for layer in self._layers for rows in layer]
