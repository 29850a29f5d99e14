"""Finding stop strings in text that arrives a token at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llmlab.checks import check_text, one_or_many
from llmlab.errors import InputError

MAX_STOP_STRINGS = 256
MAX_STOP_BYTES = 4096


@dataclass(frozen=True)
class Scan:
    send: str  # can no longer become part of a stop string
    held: str = ""  # still could
    word: str | None = None  # the stop string that was found


def scan(unsent: str, words: Sequence[str]) -> Scan:
    """Divide the text not yet sent. The earliest stop string wins, and is cut with all after it."""
    found = [(unsent.find(word), len(word), word) for word in words if word in unsent]
    if found:
        start, _, word = min(found)
        return Scan(unsent[:start], word=word)
    for start in range(len(unsent)):
        tail = unsent[start:]
        if any(word.startswith(tail) for word in words):
            return Scan(unsent[:start], held=tail)
    return Scan(unsent)


def stop_strings(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    """The `stop` setting, checked. An empty string would match at once, so it is skipped."""
    if stop is None:
        return ()
    words = one_or_many(stop)
    if len(words) > MAX_STOP_STRINGS:
        raise InputError(f"stop has {len(words):,} strings, and the limit is {MAX_STOP_STRINGS}.")
    for word in words:
        check_text("stop", word)
        if (size := len(word.encode())) > MAX_STOP_BYTES:
            raise InputError(
                f"stop has a string of {size:,} bytes, and the limit is {MAX_STOP_BYTES:,}."
            )
    return tuple(dict.fromkeys(word for word in words if word))
