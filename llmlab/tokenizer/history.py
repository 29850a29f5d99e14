"""How a token was made, merge by merge."""

from dataclasses import dataclass

from llmlab.tokenizer.algorithm import Algorithm
from llmlab.tokenizer.merging import merge


@dataclass(frozen=True)
class Merge:
    rank: float  # the merge's line in the list, or minus the token's score: lower goes first
    pieces: tuple[bytes, ...]  # the state of things after it
    index: int  # which of those it made


@dataclass(frozen=True)
class History:
    """A special token or a byte has no merges. Neither has a word that was taken whole."""

    start: tuple[bytes, ...]
    merges: tuple[Merge, ...] = ()


def replay(spelling: str, algorithm: Algorithm) -> History:
    """No merge crossed the token's edges, so its own spelling merges as it did within the text."""
    symbols, joins = merge(spelling, algorithm.rank)
    if len(symbols) > 1:
        return History((algorithm.unspell(spelling),))
    starts, pieces = list(range(len(spelling))), [algorithm.unspell(c) for c in spelling]
    start, merges = tuple(pieces), []
    for rank, _, middle, _ in joins:
        right = starts.index(middle)
        pieces[right - 1 : right + 1] = [pieces[right - 1] + pieces[right]]
        del starts[right]
        merges.append(Merge(rank + 0, tuple(pieces), right - 1))
    return History(start, tuple(merges))
