"""Where a reply should end, according to the template that the prompt was made with."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from llmlab.templates.template import Template
from llmlab.templates.turns import Turns, after_thought, call_closer, find_turns
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import Tokenizer

_MARKER = re.compile(r"<[^<>\s]+>|\[/?\w+\]|[^\n]+")  # <|like_this|>, [THIS], or else a whole line
Ends = tuple[Turns, str, str | None]  # with what follows a thought, and the closer of a call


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
    found = _plain_ends(template, bos, eos) or _ends(
        template, **{"bos_token": bos, "eos_token": eos, **variables}
    )
    if found is None:
        return TemplateStops()
    turns, within_a_reply, after_call = found
    closer = _first_marker(turns.after_last_reply, tokenizer)
    spelled = closer.text if isinstance(closer, Token) else closer or ""
    rest = turns.after_reply.lstrip().removeprefix(spelled) if closer else turns.after_reply
    opener = _first_marker(rest, tokenizer)
    if closer and opener and (isinstance(opener, Token) or opener in within_a_reply):
        opener = None  # it may come within a reply too, as <|end|> does after gpt-oss's thought
    markers = (closer, opener, _first_marker(after_call or "", tokenizer))
    return TemplateStops(
        tokens=tuple(tokenizer.tokens(m.id for m in markers if isinstance(m, Token))),
        words=tuple(marker for marker in markers if isinstance(marker, str)),
    )


def _ends(template: Template, **variables: Any) -> Ends | None:
    if not (turns := find_turns(template, **variables)):
        return None
    return turns, after_thought(template, **variables), call_closer(template, turns, **variables)


@lru_cache(maxsize=32)
def _plain_ends(template: Template, bos: str, eos: str) -> Ends | None:
    return _ends(template, bos_token=bos, eos_token=eos)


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
