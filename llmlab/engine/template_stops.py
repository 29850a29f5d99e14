"""Where a reply should end, according to the template that the prompt was made with."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from llmlab.templates.template import Template
from llmlab.templates.turns import Turns, find_turns
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import Tokenizer

_MARKER = re.compile(r"<[^<>\s]+>|\[/?\w+\]|[^\n]+")  # <|like_this|>, [THIS], or else a whole line


@dataclass(frozen=True)
class TemplateStops:
    tokens: tuple[Token, ...] = ()
    words: tuple[str, ...] = ()

    @property
    def ids(self) -> frozenset[int]:
        return frozenset(token.id for token in self.tokens)


def template_stops(
    template: Template, tokenizer: Tokenizer, variables: Mapping[str, Any]
) -> TemplateStops:
    """A reply ends at the marker that closes it, or else at the one that opens the user's turn.

    A marker that is one special token in this vocabulary gives an id, and any other a string.
    """
    bos, eos = (
        str(variables.get(f"{role}_token", tokenizer.vocabulary.role_text(role)))
        for role in ("bos", "eos")
    )
    # Some templates render nothing without their tools or other variables.
    turns = _plain_turns(template, bos, eos) or find_turns(
        template, **{"bos_token": bos, "eos_token": eos, **variables}
    )
    if turns is None:
        return TemplateStops()
    closer = _first_marker(turns.after_last_reply, tokenizer)
    spelled = closer.text if isinstance(closer, Token) else closer or ""
    rest = turns.after_reply.lstrip().removeprefix(spelled) if closer else turns.after_reply
    opener = _first_marker(rest, tokenizer)
    if closer and isinstance(opener, Token):
        opener = None  # it opens other things too, as <|start|> does within one gpt-oss reply
    return TemplateStops(
        tokens=tuple(tokenizer.tokens(m.id for m in (closer, opener) if isinstance(m, Token))),
        words=tuple(marker for marker in (closer, opener) if isinstance(marker, str)),
    )


@lru_cache(maxsize=32)
def _plain_turns(template: Template, bos: str, eos: str) -> Turns | None:
    return find_turns(template, bos_token=bos, eos_token=eos)


def _first_marker(text: str, tokenizer: Tokenizer) -> Token | str | None:
    if short_label := re.match(r"\s*(\n\w:)", text):  # "Q:" is a marker only where a line starts
        return short_label[1]
    text = text.lstrip()
    special = next((t for t in tokenizer.tokenize(text, add_special=False) if t.special), None)
    if special and special.start == 0:
        return special
    found = _MARKER.match(text[: special.start] if special else text)
    # A lone mark, such as the comma of a format in JSON, would end almost every reply early.
    return found[0].strip() if found and len(found[0].strip()) >= 3 else None
