"""Cutting text into words before BPE, so that no token spans two of them.

A GGUF file holds only a name for its way of cutting. The names are constants
of the format, from `src/llama-vocab.cpp` in llama.cpp.
"""

from dataclasses import dataclass
from functools import cache
from itertools import chain

import regex

from llmlab.tokenizer import patterns as p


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
    return regex.compile(f"({pattern})", regex.V1)  # with a group, `split` keeps the matches


def _cuts(*patterns: str, ignore_merges: bool = False, add_bos: bool = False) -> Pretokenizer:
    return Pretokenizer(patterns, ignore_merges, add_bos)


_HALVING_SPACES = p.any_of(*(rf"\s{{{2**n}}}(?!\S)" for n in range(9, 1, -1)), r"\s{1,2}(?!\S)|\s")
_MARKED_WORD = p.LEAD + r"[\p{L}\p{M}]+"


def _any_case(digits: str) -> str:
    return p.any_of(_MARKED_WORD + p.CONTRACTION + "?", digits, p.MARKS + r"[\r\n/]*", p.SPACES)


# The first name of a group is the one that conversion writes.
_GROUPS = {
    "gpt-2 phi-2 jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe "
    "gigachat a.x-4.0 mellum modern-bert exaone4 mpt olmo jais trillion granite-docling":
        _cuts(p.GPT2),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2":
        _cuts(p.DIGIT, p.GPT2),
    "falcon":
        _cuts(r"[\p{P}$+<=>^~|`]+", p.GPT2, "[0-9]{3}"),
    "default":
        _cuts(r"[\p{P}$+<=>^~|]+", p.GPT2, p.DIGITS, "[0-9]{3}"),
    "chameleon":
        _cuts("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", p.DIGIT,
              r"[\p{P}!-/:-@\[-`{-~]", p.GPT2, add_bos=True),
    "bloom poro-chat gpt3-finnish":
        _cuts(p.BLOOM),
    "viking":
        _cuts(p.BLOOM, p.DIGIT),

    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano":
        _cuts(p.gpt4_like(p.THREE_DIGITS), ignore_merges=True, add_bos=True),
    "glm4 glm5":
        _cuts(p.gpt4_like(p.THREE_DIGITS), ignore_merges=True),
    "smaug-bpe dbrx chatglm-bpe":
        _cuts(p.gpt4_like(p.THREE_DIGITS)),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open grok-2 domyn-edge":
        _cuts(p.gpt4_like(p.DIGIT)),
    "ufakzeka":
        _cuts(p.any_of(p.WORD, p.DIGIT, p.PUNCTUATION, p.SPACES)),
    "k2-horizon":
        _cuts("'ſ|" + p.gpt4_like(p.THREE_DIGITS, p.LEAD + r"[\p{L}\p{M}\u200c\u200d]+")),
    "zonos3":
        _cuts(p.THREE_DIGITS + r"| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"),
    "qwen35":
        _cuts(p.gpt4_like(p.DIGIT, _MARKED_WORD, marks=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")),
    "bailingmoe bailingmoe2 llada-moe":
        _cuts(p.gpt4_like(p.DIGIT, spaces=r"\s*[\r\n]|\s+(?!\S)|\s+")),
    "seed-coder":
        _cuts(p.gpt4_like(p.DIGIT, marks=p.MARKS)),
    "laguna":
        _cuts(p.LINES, p.gpt4_like(p.DIGIT)),
    "minicpm5":
        _cuts(p.THREE_DIGITS, p.gpt4_like(p.DIGITS), ignore_merges=True),
    "jais-2":
        _cuts(p.gpt4_like(p.THREE_DIGITS, spaces=r"(?<![^\S\r\n]{2})\s*[\r\n]+|" + _HALVING_SPACES)),
    "exaone-moe":
        _cuts(p.gpt4_like(p.DIGIT, p.LEAD + r"\p{L}(?: ?\p{L}|\p{M})*", p.MARKS + r"[\r\n/]?")),

    "gpt-4o llama4 kanana2 talkie minimax-m2":
        _cuts(p.gpt4o_like(p.THREE_DIGITS)),
    "tekken-num3":
        _cuts(p.gpt4o_like(p.THREES_FROM_RIGHT, ending=""), ignore_merges=True, add_bos=True),
    "tekken pixtral":
        _cuts(p.gpt4o_like(p.DIGIT, ending=""), ignore_merges=True, add_bos=True),
    "granite-embed-multi-97m inkling2":
        _cuts(p.gpt4o_like(p.THREE_DIGITS), ignore_merges=True),
    "tiny_aya cohere2moe":
        _cuts(p.THOUSANDS, _any_case(p.THREE_DIGITS)),
    "youtu":
        _cuts(p.YOUTU_SCRIPTS, _any_case(p.DIGIT), ignore_merges=True),
    "kimi-k2":
        _cuts(p.any_of(p.HAN + "+", rf"{p.LEAD}[\p{{L}}--{p.HAN}]+{p.CONTRACTION}?", p.THREE_DIGITS,
                       p.PUNCTUATION, p.SPACES)),

    "deepseek-llm":
        _cuts(r"[\r\n]", rf"\s?[{p.CASED}]+", r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e‘-‟、。]+",
              r"(?<!\s)\s+\Z", p.DEEPSEEK_SCRIPTS, p.DIGITS),
    "deepseek-coder":
        _cuts(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", p.DEEPSEEK_SCRIPTS, p.DIGIT),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4":
        _cuts(p.THREE_DIGITS, p.HAN_AND_KANA, p.DEEPSEEK3),
    "spark2_5":
        _cuts(p.THREE_DIGITS, p.HAN_AND_KANA,
              p.DEEPSEEK_WORD + r"| ?[\p{P}\p{S}]+|[\r\n]|\s+(?!\S)|\s+", p.DIGIT),
    "afmoe":
        _cuts(p.THOUSANDS, p.ASIAN_SCRIPTS, p.DEEPSEEK3),
}  # fmt: skip

# These names mean another algorithm altogether, which cuts at runs of newlines alone.
CHARACTER_LEVEL = ("gemma4", "granite-embed-multi-311m", "sarvam-moe")

PRETOKENIZERS = {name: group for names, group in _GROUPS.items() for name in names.split()}
