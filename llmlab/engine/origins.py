"""Tokenizing a rendered prompt so that tokens keep their origins, and user text stays text."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from llmlab.errors import warn
from llmlab.templates.rendered import Rendered, Span, overlapping
from llmlab.tokenizer.token import HIDDEN, Token
from llmlab.tokenizer.tokenizer import Tokenizer


def tokens_with_origins(
    rendered: Rendered, tokenizer: Tokenizer, parse_special: bool
) -> tuple[Token, ...]:
    """Unless `parse_special` is set, a control token is read only where the template wrote it."""

    def stays_text(start: int, end: int) -> bool:
        return not parse_special and typed_by_user(rendered, start, end) is not None

    tokens = tokenizer.tokenize(rendered.text, stays_text=stays_text)
    return tuple(_with_origin(token, rendered) for token in tokens)


def typed_by_user(rendered: Rendered, start: int, end: int) -> Span | None:
    """The input that has a part in these characters, if any has.

    Templates build markers such as <|user|> around a role, so a role counts only if it is all of them.
    """
    spans = list(overlapping(rendered.spans, start, end))
    inputs = (s for s in spans if s.path and (len(spans) == 1 or not s.path.endswith("].role")))
    return next(inputs, None)


@dataclass(frozen=True)
class Spelling:
    """A place where the input spells a control token."""

    token: Token  # with its place in the prompt, and the path of the input
    is_read: bool  # as that token, as llama.cpp would; otherwise it stayed text


def spellings(rendered: Rendered, tokenizer: Tokenizer, is_read: bool) -> Iterator[Spelling]:
    for token in tokenizer.control_tokens_in(rendered.text):
        if span := typed_by_user(rendered, token.start or 0, token.end or 0):
            yield Spelling(replace(token, line=span.line, path=span.path), is_read)


def warn_if_unsure(tokens: tuple[Token, ...], rendered: Rendered, inputs: str) -> None:
    """`inputs` is all the text that the template was given."""
    for token in (token for token in tokens if token.type in HIDDEN and token.start is not None):
        spans = overlapping(rendered.spans, token.start or 0, token.end or 0)
        by_merging = typed_by_user(rendered, token.start or 0, token.end or 0)
        if by_merging or (any(span.computed for span in spans) and token.text in inputs):
            warn(
                f"A message spells {token.text}, and llmlab cannot keep it apart from the template's "
                "own text here. The model may read it as the control token.",
                stacklevel=4,
            )
            return


def _with_origin(token: Token, rendered: Rendered) -> Token:
    """A token that straddles the template and the input is put down to the input."""
    if token.start is None or token.end is None:
        return token
    first = next(overlapping(rendered.spans, token.start, max(token.end, token.start + 1)), None)
    span = typed_by_user(rendered, token.start, token.end) or first
    return token if span is None else replace(token, line=span.line, path=span.path)
