"""The loop at the heart of BPE: join the best-ranked pair of neighbours, again and again."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from typing import TypeAlias

Rank: TypeAlias = Callable[[str, str], float | None]  # lower goes first; None never joins
Join: TypeAlias = tuple[float, int, int, int]  # rank, then word[start:middle] + word[middle:end]


def merge(word: str, rank: Rank) -> tuple[list[str], list[Join]]:
    """The symbols that the characters of `word` end up in, and the joins that made them.

    Looking at every pair again after each join would be quadratic. A heap keeps the waiting
    pairs in order instead, with the leftmost first among equals.
    """
    size = len(word)
    end_of = list(range(1, size + 1))  # for the symbol that starts at i; -1 once it is swallowed
    start_before = list(range(-1, size))  # for the symbol that ends at i
    waiting = [
        (order, i, i + 1, i + 2)
        for i in range(size - 1)
        if (order := rank(word[i], word[i + 1])) is not None
    ]
    heapify(waiting)
    joins = []
    while waiting:
        _, start, middle, end = join = heappop(waiting)
        if end_of[start] != middle or end_of[middle] != end:
            continue  # one of the two has joined another symbol in the meantime
        joins.append(join)
        end_of[start], end_of[middle], start_before[end] = end, -1, start
        symbol, left = word[start:end], start_before[start]
        if left >= 0 and (order := rank(word[left:start], symbol)) is not None:
            heappush(waiting, (order, left, start, end))
        if end < size and (order := rank(symbol, word[end : end_of[end]])) is not None:
            heappush(waiting, (order, start, end, end_of[end]))
    return [word[start:end] for start, end in enumerate(end_of) if end >= 0], joins
