"""Can the user's stop strings ever match?"""

import re
from collections.abc import Iterable, Iterator, Sequence

from llmlab.cache.reuse import common_prefix
from llmlab.doctor.finding import WARNING, Evidence, Finding, named
from llmlab.doctor.remedies import stopping_on_id
from llmlab.doctor.wording import setting
from llmlab.model import Model
from llmlab.templates.probe import looks_like_marker, spelled_in
from llmlab.tokenizer.token import Token

_LABEL = re.compile(r"^[^\n:]{1,40}:|^[^\n]{1,40}$", re.MULTILINE)  # "User:", or a short line
_HEADING = re.compile(r"#{1,6} ?\w{1,30}:")  # wherever it stands
MOST_MARKERS = 2000


def stop_string_hidden(
    words: Sequence[str],
    controls: Iterable[Token],
    stop_ids: frozenset[int],
    model: Model | None = None,
) -> Iterator[Finding]:
    """`controls` are the control tokens that might be spelled in `words`."""
    for token in {token.id: token for token in controls if token.id not in stop_ids}.values():
        for word in [word for word in words if token.text in word][:1]:
            yield Finding(
                "stop-string-hidden",
                WARNING,
                f"The stop string {word!r:.80} can never match. {named(token)} is a control token, "
                "and those print as nothing, while stop strings are sought in the printed text.",
                Evidence("The model would write", (token,), frozenset({0})),
                f"Stop on the token: {stopping_on_id(model, token.id)}",
            )


def stop_string_near_miss(words: Sequence[str], texts: dict[str, str]) -> Iterator[Finding]:
    """`texts` are the prompt, the template's own text and the reply, by what to call them."""
    markers = {where: _markers(text) for where, text in texts.items()} if words else {}
    # A list may spell one marker in several ways, to be safe.
    right = [word.strip() for word in words if word.strip() and _occurs(word, texts)]
    covered = {m for found in markers.values() for m in found if any(word in m for word in right)}
    for word in words:
        if _occurs(word, texts):
            continue
        near = (
            (where, m)
            for where in texts
            for m in markers[where]
            if _is_near(word, m) and m not in covered
        )
        if found := next(near, None):
            where, marker = found
            yield Finding(
                "stop-string-near-miss",
                WARNING,
                f"The stop string {word!r} is not in {where}, but {marker!r} is. They must match "
                "exactly, so it will never fire.",
                Evidence(f"In {where}", text=_around(texts[where], marker)),
                f"Use {setting('stop', marker)}.",
            )


def _occurs(word: str, texts: dict[str, str]) -> bool:
    return any(word in "\n\n" + text for text in texts.values())  # a text starts on a new line


def _markers(text: str) -> list[str]:
    found = [
        *_LABEL.findall(text),
        *_HEADING.findall(text),
        *(spelling for _, spelling in spelled_in(text)),
    ]
    return list(dict.fromkeys(marker.strip() for marker in reversed(found)))[:MOST_MARKERS]


def _is_near(word: str, marker: str) -> bool:
    # A newline that was typed as a backslash and an n counts as white space too.
    ours, theirs = (re.sub(r"\s|\\n", "", text).casefold() for text in (word, marker))
    if not ours or abs(len(ours) - len(theirs)) > 2:
        return False
    start = common_prefix(ours, theirs)
    end = common_prefix(ours[start:][::-1], theirs[start:][::-1])
    a, b = (text[start : len(text) - end] for text in (ours, theirs))
    # "Question 3:" may well follow "Question 2:", </answer> follow <answer>, and <|eom|> be no <|eot|>.
    is_meant = (
        (a + b).isdigit()
        or a + b == "/"
        or (a.isalpha() and b.isalpha() and looks_like_marker(word) and a != b[::-1])
    )
    is_typo = max(len(a), len(b)) <= (2 if len(ours) >= 12 else 1) or (len(a) == 2 and a == b[::-1])
    return ours == theirs or (len(ours) >= 5 and is_typo and not is_meant)


def _around(text: str, marker: str) -> str:
    before, _, after = text.rpartition(marker)
    return before[-20:] + marker + after[:20]
