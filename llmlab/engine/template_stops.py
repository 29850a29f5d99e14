"""Where a reply should end, according to the template that the prompt was made with."""

import re
from dataclasses import dataclass
from functools import lru_cache

from llmlab.templates.template import Template
from llmlab.templates.turns import find_turns
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import Tokenizer

_MARKER = re.compile(r"<[^<>\s]+>|\[/?\w+\]|[^\n]+")  # <|like_this|>, [THIS], or else a whole line


@dataclass(frozen=True)
class TemplateStops:
    ids: frozenset[int] = frozenset()
    words: tuple[str, ...] = ()


@lru_cache(maxsize=32)
def template_stops(template: Template, tokenizer: Tokenizer) -> TemplateStops:
    """A reply ends at the marker that closes it, or else at the one that opens the user's turn.

    A marker that is one special token in this vocabulary gives an id, and any other a string.
    """
    vocabulary = tokenizer.vocabulary
    turns = find_turns(template, vocabulary.role_text("bos"), vocabulary.role_text("eos"))
    if turns is None:
        return TemplateStops()
    closer = _first_marker(turns.after_last_reply, tokenizer)
    spelled = closer.text if isinstance(closer, Token) else closer or ""
    opener = _first_marker(turns.after_reply.lstrip().removeprefix(spelled), tokenizer)
    if closer and isinstance(opener, Token):
        opener = None  # it opens other things too, as <|start|> does within one gpt-oss reply
    return TemplateStops(
        ids=frozenset(marker.id for marker in (closer, opener) if isinstance(marker, Token)),
        words=tuple(marker for marker in (closer, opener) if isinstance(marker, str)),
    )


def _first_marker(text: str, tokenizer: Tokenizer) -> Token | str | None:
    text = text.lstrip()
    special = next((t for t in tokenizer.tokenize(text, add_special=False) if t.special), None)
    if special and special.start == 0:
        return special
    found = _MARKER.match(text[: special.start] if special else text)
    # A lone mark, such as the comma of a format in JSON, would end almost every reply early.
    return found[0].strip() if found and len(found[0].strip()) >= 3 else None
