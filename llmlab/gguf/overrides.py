"""Checking changes to metadata. A mistyped key or a wrong id would otherwise do nothing, or worse.

`keys.txt` has the keys that GGUF defines, by namespace. ARCH stands for the file's architecture,
and N for a number. `llama_cpp_architectures.txt` has the architectures that llama.cpp knows.
"""

import re
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path

from llmlab.errors import InputError
from llmlab.gguf.values import Stored, to_plain

INNER_NAMESPACES = ("sampling", "ggml", "rope", "attention")  # never at the start of a key
# What Hugging Face's config.json and llama.cpp's code call some of the keys.
OTHER_NAMES = {
    "rope_theta": "rope.freq_base",
    "stop_token_id": "eos_token_id",
    "pad_token_id": "padding_token_id",
    "n_ctx": "context_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}


def check_new_key(key: str, stored: Mapping[str, Stored], architecture: str) -> None:
    """Refuse a key that nothing would read, unless it is in a namespace of the user's own."""
    known = [*stored, *(name.replace("ARCH", architecture) for name in _defined())]
    if key in known or re.sub(r"\.\d+\.", ".N.", key) in known:
        return
    if key.startswith(("tokenizer.chat_template.", "clip.")) or _is_foreign(key, architecture):
        return
    meant = _nearest(key, known)
    advice = f"Did you mean {meant}?" if meant else "Give a key of your own a prefix, as in my.key."
    raise InputError(f"There is no metadata key {key!r}. {advice}")


def check_token_ids(changed: Collection[str], stored: Mapping[str, Stored]) -> None:
    """Refuse a token id outside the vocabulary. llama.cpp would ignore it, and use its default."""
    if not isinstance(tokens := stored.get("tokenizer.ggml.tokens"), list):
        return
    for key in changed:
        if key in stored and key.endswith(("_token_id", ".suppress_tokens")):
            ids = plain if isinstance(plain := to_plain(stored[key]), list) else [plain]
            if wrong := [id for id in ids if id not in range(len(tokens))]:
                raise InputError(
                    f"{key} cannot be {wrong[0]!r}: the ids run from 0 to {len(tokens) - 1:,}."
                )


def _is_foreign(key: str, architecture: str) -> bool:
    namespace, _, name = key.strip().lower().partition(".")
    if not name or namespace in (*INNER_NAMESPACES, *_read("llama_cpp_architectures.txt").split()):
        return False
    return not any(_is_like(namespace, ours) for ours in ("general", "tokenizer", architecture))


def _nearest(key: str, known: list[str]) -> str | None:
    """The known key that shares the most words with `key`. Ties go to the closest spelling."""
    plain = key.strip().lower()
    for theirs, ours in OTHER_NAMES.items():
        plain = re.sub(rf"\b{theirs}$", ours, plain)

    def shared(text: str, name: str) -> int:
        others = _words(name)
        return sum(any(_is_same_word(word, other) for other in others) for word in _words(text))

    last_part = plain.rpartition(".")[2]
    related = [name for name in known if shared(last_part, name)]
    return max(related, key=lambda n: (shared(plain, n), _likeness(plain, n)), default=None)


def _words(key: str) -> list[str]:
    return re.findall(r"[^._\s]+", key)


def _is_same_word(a: str, b: str) -> bool:
    """Whether two words match, allowing for a misspelling or an abbreviation such as "temp"."""
    short, long = sorted((a, b), key=len)
    return _is_like(a, b) or (len(short) >= 3 and long.startswith(short))


def _is_like(a: str, b: str) -> bool:
    return _likeness(a, b) >= 0.8


def _likeness(a: str, b: str) -> float:
    return SequenceMatcher(None, a, b).ratio()


@cache
def _defined() -> list[str]:
    groups = (paragraph.split(":") for paragraph in _read("keys.txt").split("\n\n"))
    return [f"{namespace}.{name}" for namespace, names in groups for name in names.split()]


@cache
def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
