"""Tokenizing a rendered prompt so that tokens keep their origins, and user text stays text."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from llmlab.errors import TemplateError
from llmlab.prompts.markers import BRACKETED
from llmlab.prompts.prompt import Spelling
from llmlab.templates.rendered import Rendered, Span, overlapping
from llmlab.tokenizer.specials import Fragment
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import Tokenizer


def tokens_with_origins(
    rendered: Rendered,
    tokenizer: Tokenizer,
    guarded: Collection[int],
    on_drop: Callable[[str], None],
    add_special: bool,
) -> tuple[Token, ...]:
    """Tokenize, and give each token its origin. A `guarded` token that the input spells stays text."""

    def stays_text(found: Fragment) -> bool:
        return found.id in guarded and typed_by_user(rendered, found.start, found.end) is not None

    last = None

    def origin(start: int, end: int) -> tuple[int | None, str | None]:
        nonlocal last
        if not (last and last.start <= start < end <= last.end):  # most follow one in the same span
            last = _origin(rendered, start, end)
        return (last.line, last.path) if last else (None, None)

    return tuple(
        tokenizer.tokenize(
            rendered.text, add_special, stays_text=stays_text, on_drop=on_drop, origin=origin
        )
    )


def typed_by_user(rendered: Rendered, start: int, end: int) -> Span | None:
    """The first span of input, as against template text, in this range of characters. None if there is none.

    Templates build markers such as <|user|> around a role, so a role counts only if it fills the range.
    """
    spans = list(overlapping(rendered.spans, start, end))
    inputs = (s for s in spans if s.path and (len(spans) == 1 or not s.path.endswith("].role")))
    return next(inputs, None)


def spellings(
    rendered: Rendered, tokenizer: Tokenizer, markers: Collection[int], parse_special: bool
) -> Iterator[Spelling]:
    """Each place where the input spells a special token. `markers` are those that can forge a turn."""
    for token in tokenizer.special_tokens_in(rendered.text):
        can_forge = token.id in markers
        span = typed_by_user(rendered, *_core(token, rendered))
        if span and (can_forge or BRACKETED.fullmatch(token.text)):
            found = replace(token, line=span.line, path=span.path)
            yield Spelling(found, parse_special or not can_forge, can_forge)


def check_not_forged(
    tokens: tuple[Token, ...],
    rendered: Rendered,
    markers: Collection[int],
    tokenizer: Tokenizer,
    render_with: Callable[[Callable[[Any], Any]], Rendered],
) -> None:
    """Refuse a prompt in which a marker token may have come from the input, and not the template.

    Where origins are unknown, `render_with(change)` renders it again from input that cannot spell
    any marker. A marker that is still there then is the template's own.
    """
    read = [token for token in tokens if token.id in markers and token.start is not None]
    places = [_core(token, rendered) for token in read]
    forged = [t for t, at in zip(read, places, strict=True) if typed_by_user(rendered, *at)]
    if not forged and any(s.computed for at in places for s in overlapping(rendered.spans, *at)):
        spelled = [token.text for token in tokenizer.tokens(markers)]
        own = tokenizer.special_tokens_in(render_with(_defuser(spelled)).text)
        forged = _unmatched(read, own)
    if forged:
        raise TemplateError(
            f"The input may spell {forged[0].text}, and with this template llmlab cannot keep that "
            "apart from the template's own markers, so it could forge a turn. Take it out, or let "
            "it be read as in llama.cpp with parse_special=True.",
            forged[0].line,
        )


def _unmatched(read: Sequence[Token], own: Sequence[Token]) -> list[Token]:
    """Match `read` with `own` in order. Gives what is left of `read` when `own` runs out."""
    matched = 0
    for token in own:
        if matched < len(read) and token.id == read[matched].id:
            matched += 1
    return list(read[matched:])


def _defuser(spelled: list[str]) -> Callable[[Any], Any]:
    """A function that replaces the markers' punctuation with "x", so that no input can spell one.

    Replacing whole markers is not enough, since a template may join one up from pieces.
    """
    marks = set(re.sub(r"[\w\s]", "", "".join(spelled)))
    wordy = [text for text in spelled if not marks.intersection(text)]
    pattern = re.compile("|".join(map(re.escape, [*wordy, *marks])))

    def defused(value: Any) -> Any:
        if isinstance(value, dict):
            return type(value)({defused(key): defused(item) for key, item in value.items()})
        if isinstance(value, list | tuple):
            return type(value)(map(defused, value))
        return pattern.sub("x", value) if isinstance(value, str) else value

    return defused


def _core(token: Token, rendered: Rendered) -> tuple[int, int]:
    """The range of a special token's own characters, without any white space that it swallowed."""
    start, end = token.start or 0, token.end or 0
    found = rendered.text.find(token.text, start, end)
    return (start, end) if found < 0 else (found, found + len(token.text))


def with_origin(token: Token, rendered: Rendered) -> Token:
    """The token with its line and path."""
    if token.start is None or token.end is None:
        return token
    span = _origin(rendered, token.start, token.end)
    return token if span is None else replace(token, line=span.line, path=span.path)


def _origin(rendered: Rendered, start: int, end: int) -> Span | None:
    """A range that straddles template and input counts as input."""
    first = next(overlapping(rendered.spans, start, max(end, start + 1)), None)
    return typed_by_user(rendered, start, end) or first
