"""Where a reply should end, according to the template that the prompt was made with."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from llmlab.cache.plan import common_prefix
from llmlab.templates.messages import Message
from llmlab.templates.template import Template
from llmlab.templates.turns import ANSWERS, ASKS, PROBE, Turns, find_turns, suited
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import Tokenizer

_MARKER = re.compile(r"<[^<>\s]+>|\[/?\w+\]|[^\n]+")  # <|like_this|>, [THIS], or else a whole line
_THOUGHT = re.compile("think|thought", re.IGNORECASE)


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


def forging_markers(template: Template, tokenizer: Tokenizer) -> frozenset[int]:
    """The tokens with which a message could end its turn, or speak as somebody else.

    They are the control tokens, and any others that the template puts between one turn and the next.
    """
    vocabulary = tokenizer.vocabulary
    frames = _frames(template, vocabulary.role_text("bos"), vocabulary.role_text("eos"))
    found = (token for frame in frames for token in tokenizer.special_tokens_in(frame))
    own = {token.id for token in found if token.text.strip() and not _THOUGHT.search(token.text)}
    return vocabulary.control_ids | own


@lru_cache(maxsize=32)
def _frames(template: Template, bos: str, eos: str) -> list[str]:
    """What it writes around each role's text. Its own system text is left out: that may cite tags."""
    asks, answers, asks_again = PROBE
    system, result = ({"role": role, "content": f"zq7{role}"} for role in ("system", "tool"))
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
    calling = answers | {"tool_calls": [call]}
    variables = {"bos_token": bos, "eos_token": eos}

    def text_of(*chat: Message) -> str:
        messages = suited(chat, template)
        plain = template.probe(messages, True, **variables)
        return plain or template.probe(messages, True, tools=[], **variables) or ""

    plain, with_system = text_of(asks, answers, asks_again), text_of(system, asks)
    with_tool = text_of(asks, calling, result | {"tool_call_id": "call00001", "name": "f"})
    before_result = template.probe(suited([asks, calling], template), False, **variables) or ""
    before_system, _, after_system = with_system.partition("zq7system")
    return [
        plain.partition(ASKS)[2],
        before_system[:40] + after_system,
        with_tool[common_prefix(before_result, with_tool) :].rpartition(ANSWERS)[2],
    ]
