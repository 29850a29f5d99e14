"""A prompt, as text and as tokens."""

from collections.abc import Iterator

from markupsafe import Markup

from llmlab.engine.prompt import Prompt
from llmlab.views.page import fill

MOST_CHARACTERS = 20_000


def prompt_view(prompt: Prompt, ids: bool = True) -> Markup:
    left_out = max(0, len(prompt.text) - MOST_CHARACTERS)
    return fill("prompt", prompt=prompt, parts=_parts(prompt), left_out=left_out, ids=ids)


def _parts(prompt: Prompt) -> Iterator[tuple[str, bool]]:
    """The text in parts, with whether each one is a special token."""
    text, at = prompt.text[:MOST_CHARACTERS], 0
    for token in prompt.tokens:
        if token.special and token.start is not None and token.end and token.start < len(text):
            yield text[at : token.start], False
            yield text[token.start : token.end], True
            at = token.end
    yield text[at:], False
