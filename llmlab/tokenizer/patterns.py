"""The regular expressions that pre-tokenizers are made of.

They are constants of the format, from `src/llama-vocab.cpp` and `src/unicode.cpp` in llama.cpp.
Where its own regex engine departs from Unicode, these follow it, so that the ids are the same.
"""

CONTRACTION = r"(?:'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL]))"
LEAD = r"[^\r\n\p{L}\p{N}]?"  # a word may take the space or the mark before it
WORD = LEAD + r"\p{L}+"
DIGIT, THREE_DIGITS, DIGITS = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
MARKS = r" ?[^\s\p{L}\p{N}]+"
PUNCTUATION = MARKS + r"[\r\n]*"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"  # the last space of a run is left for the next word

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
LINES = r"[^\n]+|\n+"

# Digits in threes from the right, as in 1|234|567. The run is measured once, at its start.
THREES_FROM_RIGHT = r"(?<!\p{N})\p{N}{1,2}(?=(?:\p{N}{3})*+(?!\p{N}))|\p{N}{3}"
THOUSANDS = rf"\P{{N}}*+(?:{THREES_FROM_RIGHT}|\Z)"  # what precedes a number stays with it

DEEPSEEK_WORD = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
DEEPSEEK3 = DEEPSEEK_WORD + r"| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES
DEEPSEEK_SCRIPTS = r"[[\u0800-\u9fa5\uac00-\ud7ff]--\s]+"
HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
HAN = (
    r"[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef"
    r"\U0002f800-\U0002fa1f]"
)
ASIAN_SCRIPTS = (
    r"[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf"
    r"\u4e00-\ufaff\uff65-\uff9f]+"
)
YOUTU_SCRIPTS = (
    r"[\uac00-\ud7a3\u3131-\u318e]+|[\uff01…“”‘’—\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+"
    rf"|[\u3105-\u312f]+|{HAN_AND_KANA}"
)
# The letters that had a case when DeepSeek's first tokenizer was made.
CASED = (
    r"A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    r"\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    r"\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    r"\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    r"\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    r"\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    r"\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    r"\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    r"\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    r"\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"
    r"\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df"
    r"\U0001e900-\U0001e943"
)


def any_of(*patterns: str) -> str:
    return "|".join(patterns)


def gpt4_like(digits: str, word: str = WORD, marks: str = PUNCTUATION, spaces: str = SPACES) -> str:
    return any_of(CONTRACTION, word, digits, marks, spaces)


def gpt4o_like(digits: str, ending: str = CONTRACTION + "?") -> str:
    """A word also ends where lower case turns to upper. Only ASCII letters have a case here."""
    upper, lower = r"[[\p{L}\p{M}]--[a-z]]", r"[[\p{L}\p{M}]--[A-Z]]"
    word = f"{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}"
    return any_of(word, digits, MARKS + r"[\r\n/]*", SPACES)
