"""Finding llama.cpp's name for the way that a `tokenizer.json` cuts text into words.

One pattern can be written in many ways, so patterns are compared by what they do to a probe.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import regex

from llmlab.tokenizer.patterns import GPT2
from llmlab.tokenizer.pretokenizers import PRETOKENIZERS, Pretokenizer

PROBE = (
    "Hello  world, it's THEY'RE don't I'LL camelCase HTTPServer naïve cafe\u0301 x1 a_b (a|b) `c`"
    " 1 22 333 4444 1234567 3.14 ٣٤٥٦ ½ $5+6=~7^ !!! ?!\n/ .\n\n/x #tag\ttab \r\n \n  \n\n   end"
    " 你好，世界。abc漢字かなカナ 한국어 Привет हिन्दी ไทย 😀👍🏽 …  "
)


def pretokenizer_name(tokenizer: Mapping[str, Any]) -> str | None:
    """None if llama.cpp has no name for it, as far as we know."""
    patterns = list(_patterns(tokenizer.get("pre_tokenizer") or {}))
    if None in patterns:
        return None
    try:
        words = Pretokenizer(tuple(filter(None, patterns))).split(PROBE)
    except regex.error:
        return None
    ignore_merges = bool(tokenizer["model"].get("ignore_merges"))
    same = [name for name, known in PRETOKENIZERS.items() if known.split(PROBE) == words]
    # Taking known words whole seldom changes the ids, so it only chooses among equals.
    return min(same, key=lambda n: PRETOKENIZERS[n].ignore_merges != ignore_merges, default=None)


def _patterns(step: Mapping[str, Any]) -> Iterator[str | None]:
    """The patterns that a step amounts to. None is a step that no pattern describes."""
    match step:
        case {"type": "Sequence", "pretokenizers": steps}:
            for inner in steps:
                yield from _patterns(inner)
        case {"type": "ByteLevel", "add_prefix_space": True}:
            yield None
        case {"type": "ByteLevel"}:
            yield from [GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits"}:
            yield r"\p{N}" if step.get("individual_digits") else r"\p{N}+"
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            yield r"[\p{P}$+<=>^~|`]+"
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
            yield pattern
        case {
            "type": "Split",
            "pattern": {"Regex": pattern},
            "behavior": "Removed",
            "invert": True,
        }:
            yield pattern
        case _:
            yield None
