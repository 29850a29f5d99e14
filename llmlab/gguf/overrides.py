"""Checking changes to metadata. A mistyped key or a wrong id would otherwise do nothing, or worse.

`keys.txt` has the keys that GGUF defines, by namespace. ARCH stands for the file's architecture.
"""

import difflib
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path

from llmlab.errors import InputError, warn
from llmlab.gguf.values import Stored, to_plain


def check_new_key(key: str, stored: Mapping[str, Stored]) -> None:
    """Refuse a key that looks like a slip. One that is like no other may be the user's own."""
    architecture = str(stored.get("general.architecture", "ARCH"))
    known = [*stored, *(name.replace("ARCH", architecture) for name in _defined())]
    if key in known or key.startswith("tokenizer.chat_template."):
        return
    if meant := _nearest(key, known):
        raise InputError(f"There is no metadata key {key!r}. Did you mean {meant}?")
    if key.partition(".")[0] in ("tokenizer", architecture) or "." not in key:
        warn(f"{key} is not a key that llmlab knows, so setting it changes nothing here.")


def check_token_ids(changed: Collection[str], stored: Mapping[str, Stored]) -> None:
    """llama.cpp would ignore an id past the vocabulary, and stop on its own default instead."""
    if not isinstance(tokens := stored.get("tokenizer.ggml.tokens"), list):
        return
    for key in changed:
        if key in stored and key.endswith(("_token_id", ".suppress_tokens")):
            ids = plain if isinstance(plain := to_plain(stored[key]), list) else [plain]
            if wrong := [id for id in ids if id not in range(len(tokens))]:
                raise InputError(
                    f"{key} cannot be {wrong[0]!r}: the ids run from 0 to {len(tokens) - 1:,}."
                )


def _nearest(key: str, known: list[str]) -> str | None:
    """One that it is the end of, one that has its ending, or one that is spelled nearly the same."""
    plain = key.strip().lower()
    ending = plain.partition(".")[2]
    same_end = [name for name in known if f".{name}".endswith((f".{plain}", f".{plain}_id"))]
    same_end += [name for name in known if "_" in ending and name.endswith(f".{ending}")]
    return next(iter(same_end or difflib.get_close_matches(plain, known, 1, 0.85)), None)


@cache
def _defined() -> list[str]:
    text = Path(__file__).with_name("keys.txt").read_text(encoding="utf-8")
    groups = (paragraph.split(":") for paragraph in text.split("\n\n"))
    return [f"{namespace}.{name}" for namespace, names in groups for name in names.split()]
