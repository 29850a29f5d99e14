"""BPE for a very long word. Its twin is `merge` in `tokenizer/bpe.py`, which explains the method."""

from collections.abc import Callable, Mapping
from heapq import heappop, heappush
from typing import Any

import numba
import numpy as np

from llmlab.kernels.numba.compiling import INT, INTS, helper, interruptible, kernel

TEXT = numba.types.Array(numba.int32, 1, "C", readonly=True)  # a code point for each character
NONE = -1


def merger(ranks: Mapping[str, float], separator: str) -> Callable[[str], list[str]]:
    """A function from a word to its symbols. A pair's key in `ranks` is left + separator + right."""
    keys, edges = _code_points("".join(ranks)), np.cumsum([0, *map(len, ranks)], dtype=np.int64)
    orders = np.unique(list(ranks.values()), return_inverse=True)[1].astype(np.int64)
    table = (keys, edges, orders, _hash_table(keys, edges), ord(separator) if separator else NONE)

    def symbols(word: str) -> list[str]:
        ends = _merge(_code_points(word), *table).tolist()
        return [word[start:end] for start, end in enumerate(ends) if end != NONE]

    return interruptible(symbols)


def _code_points(text: str) -> Any:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.int32)


@helper
def _hashed(so_far: int, code: int) -> int:
    mixed = (so_far ^ code) * 0x5851F42D4C957F2D
    return mixed ^ (mixed >> 32)


@kernel(TEXT, INTS)
def _hash_table(keys: Any, edges: Any) -> Any:
    """Each key's number, at its hash or the first free place after that."""
    size = 4
    while size < 4 * len(edges):
        size *= 2
    places = np.full(size, NONE, np.int64)
    for key in range(len(edges) - 1):
        at = 0
        for i in range(edges[key], edges[key + 1]):
            at = _hashed(at, keys[i])
        while places[at & (size - 1)] != NONE:
            at += 1
        places[at & (size - 1)] = key
    return places


@kernel(TEXT, TEXT, INTS, INTS, INTS, INT)
def _merge(word: Any, keys: Any, edges: Any, orders: Any, places: Any, separator: int) -> Any:
    """For each character, where the symbol that starts there ends, if one does."""
    size, gap = len(word), int(separator != NONE)
    end_of, start_before = np.arange(1, size + 1), np.arange(-1, size)
    order_at = np.full(size, NONE, np.int64)  # of the pair that starts there
    waiting = [np.int64(0) for _ in range(0)]  # a pair's order in the high bits, and its start

    def code(start: int, middle: int, i: int) -> Any:
        """Character i of a pair's key."""
        at = start + i
        return word[at] if at < middle else separator if at < middle + gap else word[at - gap]

    def queue(start: int) -> None:
        order_at[start], middle = NONE, end_of[start]
        length, at = end_of[min(middle, size - 1)] - start + gap if middle < size else 0, 0
        for i in range(length):
            at = _hashed(at, code(start, middle, i))
        while length and (key := places[at & (len(places) - 1)]) != NONE:
            same = 0 if edges[key + 1] - edges[key] == length else length + 1
            while same < length and keys[edges[key] + same] == code(start, middle, same):
                same += 1
            if same == length:
                order_at[start] = orders[key]
                heappush(waiting, orders[key] << 32 | start)
                break
            at += 1

    for start in range(size):
        queue(start)
    while waiting:
        order, start = divmod(heappop(waiting), 2**32)
        if order_at[start] != order:
            continue
        middle = end_of[start]
        end = end_of[middle]
        end_of[start], end_of[middle], order_at[middle], start_before[end] = end, NONE, NONE, start
        queue(start)
        if start > 0:
            queue(start_before[start])
    return end_of
