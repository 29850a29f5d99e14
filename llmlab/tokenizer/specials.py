"""Cutting special tokens out of a text, before the rest of it is tokenized."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Special:
    id: int
    text: str


class Fragment(NamedTuple):
    start: int
    end: int
    id: int | None  # None for ordinary text


def cut_specials(text: str, specials: Sequence[Special]) -> Iterator[Fragment]:
    """Tile `text` with fragments. Each special in turn claims all the places that are still free.

    That is not a scan from left to right: where two overlap, the earlier in `specials` wins.
    """
    taken = bytearray(len(text))
    claims = []
    for special in specials:
        start = text.find(special.text)
        while start >= 0:
            end = start + len(special.text)
            if taken.find(1, start, end) < 0:
                taken[start:end] = b"\1" * (end - start)
                claims.append(Fragment(start, end, special.id))
            start = text.find(special.text, start + 1)

    at = 0
    for claim in sorted(claims):
        if at < claim.start:
            yield Fragment(at, claim.start, None)
        yield claim
        at = claim.end
    if at < len(text):
        yield Fragment(at, len(text), None)
