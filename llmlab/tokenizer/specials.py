"""Cutting special tokens out of a text, before the rest of it is tokenized."""

import re
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from llmlab.habits import Habits
from llmlab.tokenizer.token import HIDDEN, SPECIAL
from llmlab.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Special:
    id: int
    text: str
    is_control: bool
    swallows_before: bool = False  # the white space next to it disappears
    swallows_after: bool = False
    single_word: bool = False  # it is not found inside a word
    is_space: Callable[[str], bool] = string.whitespace.__contains__


class Fragment(NamedTuple):
    start: int
    end: int
    id: int | None  # None for ordinary text


def cut_specials(
    text: str, specials: Sequence[Special], stays_text: Callable[[Fragment], bool] | None = None
) -> Iterator[Fragment]:
    """Split `text` into special tokens and the ordinary text between them.

    Each special in turn claims all its free matches, so where two overlap, the earlier in `specials`
    wins, and not the leftmost. A match is skipped wherever `stays_text` says so.
    """
    taken = bytearray(len(text))
    claims = []
    for special in specials:
        start = text.find(special.text)
        while start >= 0:
            end = start + len(special.text)
            claim = Fragment(start, end, special.id)
            barred = (stays_text and stays_text(claim)) or (
                special.single_word
                and re.search(r"\w", text[start - 1 : start] + text[end : end + 1])
            )
            if not barred and taken.find(1, start, end) < 0:
                claim = _widened(claim, special, text, taken)
                taken[claim.start : claim.end] = b"\1" * (claim.end - claim.start)
                claims.append(claim)
            start = text.find(special.text, start + 1)

    at = 0
    for claim in sorted(claims):
        if at < claim.start:
            yield Fragment(at, claim.start, None)
        yield claim
        at = claim.end
    if at < len(text):
        yield Fragment(at, len(text), None)


def find_specials(
    vocabulary: Vocabulary, metadata: Mapping[str, Any], habits: Habits | None = None
) -> list[Special]:
    """The special tokens, longest first, so that none is taken for a shorter one inside it.

    GGUF cannot say which tokens swallow white space, so llama.cpp goes by the model's name.
    """
    name = str(metadata.get("general.name", "")).lower()
    architecture = str(metadata.get("general.architecture", ""))
    is_phi3 = "phi-3" in name or "phi3" in name
    masks = {"[MASK]"} if "modern-bert" in name else set()
    if vocabulary.pre.startswith("jina-v2-") or architecture in ("nomic-bert-moe", "jina-bert-v3"):
        masks, is_phi3 = {"<mask>"}, False
    specials = [
        Special(
            id,
            text,
            vocabulary.types[id] in HIDDEN,
            text in masks,
            is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for id, text in enumerate(vocabulary.texts)
        if vocabulary.types[id] in SPECIAL
    ]
    if habits:
        specials = [_as_in_checkpoint(special, habits) for special in specials]
    return sorted(specials, key=lambda s: -len(s.text.encode("utf-8", "surrogateescape")))


def _as_in_checkpoint(special: Special, habits: Habits) -> Special:
    before, after, alone = (
        special.id in ids for ids in (habits.lstrip, habits.rstrip, habits.single_word)
    )
    return Special(special.id, special.text, special.is_control, before, after, alone, str.isspace)


def _widened(claim: Fragment, special: Special, text: str, taken: bytearray) -> Fragment:
    def is_free_space(at: int) -> bool:
        return 0 <= at < len(text) and special.is_space(text[at]) and not taken[at]

    start, end, id = claim
    while special.swallows_before and is_free_space(start - 1):
        start -= 1
    while special.swallows_after and is_free_space(end):
        end += 1
    return Fragment(start, end, id)
