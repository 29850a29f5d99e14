"""BPE for a very long word. Its twin is `merge` in `tokenizer/bpe.py`, which explains the method."""

from collections.abc import Callable, Mapping
from heapq import heapify, heappop, heappush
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


@helper
def _code(word: Any, middle: int, separator: int, at: int) -> Any:
    """The word's character `at`, as it would be with the separator put in at `middle`."""
    if at < middle or separator == NONE:
        return word[at]
    return separator if at == middle else word[at - 1]


@helper
def _find(word: Any, start: int, middle: int, end: int, table: Any) -> Any:
    """The order of the pair word[start:middle], word[middle:end]."""
    keys, edges, orders, places, separator = table
    length, at = end - start + (separator != NONE), np.int64(0)
    for i in range(length):
        at = _hashed(at, _code(word, middle, separator, start + i))
    while places[at & (len(places) - 1)] != NONE:
        key = places[at & (len(places) - 1)]
        same = 0
        for i in range(length if edges[key + 1] - edges[key] == length else 0):
            same += keys[edges[key] + i] == _code(word, middle, separator, start + i)
        if same == length:
            return orders[key]
        at += 1
    return NONE


@kernel(TEXT, TEXT, INTS, INTS, INTS, INT)
def _merge(word: Any, keys: Any, edges: Any, orders: Any, places: Any, separator: int) -> Any:
    """For each character, where the symbol that starts there ends, if one does."""
    size, table = len(word), (keys, edges, orders, places, separator)
    end_of, start_before = np.arange(1, size + 1), np.arange(-1, size)
    order_at = np.full(size, NONE, np.int64)  # of the pair that starts there
    for start in range(size - 1):
        order_at[start] = _find(word, start, start + 1, start + 2, table)
    waiting = [order_at[start] << 32 | start for start in range(size) if order_at[start] != NONE]
    heapify(waiting)
    while waiting:
        order, start = divmod(heappop(waiting), 2**32)
        if order_at[start] != order:
            continue
        middle = end_of[start]
        end = end_of[middle]
        end_of[start], end_of[middle], start_before[end] = end, NONE, start
        order_at[start] = order_at[middle] = NONE
        for left in (start_before[start], start):
            if left >= 0 and end_of[left] < size:
                middle = end_of[left]
                order_at[left] = _find(word, left, middle, end_of[middle], table)
                if order_at[left] != NONE:
                    heappush(waiting, order_at[left] << 32 | left)
    return end_of
