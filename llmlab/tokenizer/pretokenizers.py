"""Cutting text into words before BPE, so that no token spans two of them.

A GGUF file holds only a name for its way of cutting. The names and their patterns are constants
of the format, from `src/llama-vocab.cpp` in llama.cpp.
"""

from dataclasses import dataclass, replace
from functools import cache
from itertools import chain

import regex


@dataclass(frozen=True)
class Pretokenizer:
    patterns: tuple[str, ...]  # each one cuts the pieces that the one before it left
    ignore_merges: bool = False  # a word that is already a token is taken whole
    add_bos: bool = False  # unless the file says otherwise

    def split(self, text: str) -> list[str]:
        """The words of `text`. What lies between two matches is a word too."""
        words = [text]
        for pattern in self.patterns:
            cut = _compiled(pattern).split
            parts = {word: list(filter(None, cut(word))) for word in set(words)}
            words = list(chain.from_iterable(map(parts.__getitem__, words)))
        return words


@cache
def _compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(f"({pattern})")  # with a group, `split` keeps the matches


CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
LEAD = r"[^\r\n\p{L}\p{N}]?"  # a word may take the space or the mark before it
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"  # the last space of a run is left for the next word
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _gpt4_like(digits: str) -> str:
    return rf"{CONTRACTION}|{LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"


_THREE_DIGITS = Pretokenizer((_gpt4_like(r"\p{N}{1,3}"),))

# The first name of a group is the one that conversion writes.
_GROUPS = {
    "gpt-2 phi-2 jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe "
    "gigachat a.x-4.0 mellum modern-bert exaone4 mpt olmo jais trillion granite-docling":
        Pretokenizer((GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2":
        Pretokenizer((r"\p{N}", GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano":
        replace(_THREE_DIGITS, ignore_merges=True, add_bos=True),
    "smaug-bpe dbrx glm4 chatglm-bpe":
        _THREE_DIGITS,
    "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open grok-2":
        Pretokenizer((_gpt4_like(r"\p{N}"),)),
    "default":
        Pretokenizer((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", r"[0-9]{3}")),
}  # fmt: skip

PRETOKENIZERS = {name: group for names, group in _GROUPS.items() for name in names.split()}
