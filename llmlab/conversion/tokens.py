"""A checkpoint's list of tokens, with the algorithm and the pre-tokenizer that go with it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import regex
from sentencepiece import SentencePieceProcessor

from llmlab.checks import optional
from llmlab.conversion.checkpoint import Checkpoint
from llmlab.errors import FileError
from llmlab.tokenizer.patterns import GPT2
from llmlab.tokenizer.pretokenizers import PRETOKENIZERS, Pretokenizer
from llmlab.tokenizer.token import TokenType

UNKNOWN_PRETOKENIZER = "unknown"
LOWEST_SCORE = -1e9  # the score of a token that no merge makes
# A text that different pre-tokenizers split differently.
PROBE = (
    "Hello  world, it's THEY'RE don't I'LL camelCase HTTPServer naïve cafe\u0301 x1 a_b (a|b) `c`"
    " 1 22 333 4444 1234567 3.14 ٣٤٥٦ ½ $5+6=~7^ !!! ?!\n/ .\n\n/x #tag\ttab \r\n \n  \n\n   end"
    " 你好，世界。abc漢字かなカナ 한국어 Привет हिन्दी ไทย 😀👍🏽 …  "
)


class Entry(NamedTuple):
    text: str
    type: TokenType = TokenType.NORMAL
    score: float = LOWEST_SCORE


Table = tuple[dict[int, Entry], dict[str, Any]]  # the tokens by id, and keys that describe them


def token_keys(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The vocabulary as GGUF metadata, without the keys' prefix "tokenizer.ggml."."""
    entries, keys = _table(checkpoint)
    for id, token in added_tokens(checkpoint, settings):
        # llama.cpp looks for these in the raw text, where a SentencePiece's ▁ is still a space.
        type, text = added_type(token), token["content"]
        spaced = type == TokenType.USER_DEFINED and keys["model"] != "gpt2"
        entries[id] = Entry(text.replace("▁", " ") if spaced else text, type)
    rows = optional(checkpoint.config, "vocab_size", 0)
    # Embeddings are often padded to a round number of rows, and each row needs a token.
    ids = range(max(rows, max(entries) + 1))
    table = [entries.get(id) or Entry(f"[PAD{id}]", TokenType.UNUSED) for id in ids]
    keys |= {"tokens": [e.text for e in table], "token_type": [int(e.type) for e in table]}
    return keys | ({"scores": [float(e.score) for e in table]} if keys["model"] == "llama" else {})


def _table(checkpoint: Checkpoint) -> Table:
    tokenizer, original = checkpoint.tokenizer, checkpoint.folder / "tokenizer.model"
    model = tokenizer.get("model", {})
    if isinstance(model.get("vocab"), list):  # Unigram and WordPiece open, but cannot tokenize
        return {id: Entry(text) for id, (text, _) in enumerate(model["vocab"])}, {"model": "t5"}
    if model and "merges" not in model:
        return _entries(model), {"model": "bert"}
    if model and not model.get("byte_fallback"):
        pre = pretokenizer_name(tokenizer) or UNKNOWN_PRETOKENIZER
        # GGUF has no normalizers. NFC changes little text, so a converted file only names it.
        if rewrites := [
            s["type"] for s in steps_of(tokenizer.get("normalizer")) if s["type"] != "NFC"
        ]:
            pre = f"{UNKNOWN_PRETOKENIZER}: the tokenizer first rewrites text with {rewrites[0]}"
        return _entries(model), {"model": "gpt2", "pre": pre, "merges": _merges(model)}
    if model and checkpoint.model_type.startswith("gemma4"):
        return _entries(model), {"model": "gemma4", "merges": _merges(model)}
    if original.is_file():
        return _sentencepiece(original)
    if model:
        return _sentencepiece_from_merges(tokenizer)
    raise FileError(
        f"{checkpoint.name} has no tokenizer.json or tokenizer.model. "
        "Save its tokenizer beside it with save_pretrained."
    )


def _entries(model: Mapping[str, Any]) -> dict[int, Entry]:
    def is_byte(text: str) -> bool:
        return bool(model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", text))

    return {
        id: Entry(text, TokenType.BYTE if is_byte(text) else TokenType.NORMAL)
        for text, id in model["vocab"].items()
    }


def _merges(model: Mapping[str, Any]) -> list[str]:
    return [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]


def _sentencepiece(path: Path) -> Table:
    try:
        pieces = SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError):
        raise FileError(f"{path} is not a SentencePiece model. Download it again.") from None
    tests = {
        TokenType.UNKNOWN: pieces.is_unknown,
        TokenType.CONTROL: pieces.is_control,
        TokenType.UNUSED: pieces.is_unused,
        TokenType.BYTE: pieces.is_byte,
    }
    entries = {}
    for id in range(pieces.vocab_size()):
        type = next((type for type, test in tests.items() if test(id)), TokenType.NORMAL)
        entries[id] = Entry(pieces.id_to_piece(id), type, pieces.get_score(id))
    adds_space = pieces.encode("a", out_type=str)[0].startswith("▁")
    return entries, {"model": "llama", "pre": "default", "add_space_prefix": adds_space}


def _sentencepiece_from_merges(tokenizer: Mapping[str, Any]) -> Table:
    """Rebuild SentencePiece's scores, which tokenizer.json lacks, from the order of its merges."""
    merges = _merges(tokenizer["model"])
    scores = {line.replace(" ", "", 1): -rank for rank, line in reversed(list(enumerate(merges)))}
    entries = {
        id: entry._replace(score=scores.get(entry.text, LOWEST_SCORE))
        for id, entry in _entries(tokenizer["model"]).items()
    }
    steps = [*steps_of(tokenizer.get("normalizer")), *steps_of(tokenizer.get("pre_tokenizer"))]
    adds_space = any(
        step["type"] == "Prepend"
        or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
        for step in steps
    )
    return entries, {"model": "llama", "pre": "default", "add_space_prefix": adds_space}


def steps_of(step: Mapping[str, Any] | None) -> list[Any]:
    return list(step.get("normalizers", step.get("pretokenizers", [step]))) if step else []


def added_tokens(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> Iterator[tuple[int, Any]]:
    """Each added token and its id, from the three files that may list them, oldest format first."""
    for text, id in checkpoint.optional_json("added_tokens.json").items():
        yield id, {"content": text}
    for id, token in settings.get("added_tokens_decoder", {}).items():
        yield int(id), token
    for token in checkpoint.tokenizer.get("added_tokens", []):
        yield token["id"], token


def added_type(token: Mapping[str, Any]) -> TokenType:
    """CONTROL if a token is flagged special or looks like <|this|>, since publishers forget the flag."""
    text = token["content"]
    is_marker = text[:2] + text[-2:] in ("<||>", "<｜｜>")
    return TokenType.CONTROL if token.get("special") or is_marker else TokenType.USER_DEFINED


def pretokenizer_name(tokenizer: Mapping[str, Any]) -> str | None:
    """llama.cpp's name for the pre-tokenizer of a tokenizer.json, or None if we know of none.

    One pattern can be written in many ways, so patterns are compared by how they split `PROBE`.
    """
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
