"""A template's markers, as tokens of one vocabulary: which end a reply, and which could forge a turn."""

import re
from collections.abc import Mapping
from typing import Any

from llmlab.cache.reuse import common_prefix
from llmlab.prompts.prompt import TemplateStops
from llmlab.templates.probe import (
    TOKENS,
    Probe,
    belongs_within_a_reply,
    looks_like_marker,
    spelled_in,
)
from llmlab.templates.template import Template
from llmlab.tokenizer.token import SPECIAL, Token, TokenType
from llmlab.tokenizer.tokenizer import Tokenizer

BRACKETED = re.compile(r"\W.*\w.*\W")  # a special token may also be a plain word
_MARKER = re.compile(r"<[^<>\s]+>|\[/?\w+\]|[^\n]+")  # <|like_this|>, [THIS], or else a whole line
_THOUGHT = re.compile("think|thought", re.IGNORECASE)


def markers_in(text: str, tokenizer: Tokenizer) -> list[Token]:
    """The marker tokens in `text`, in order, including any that the vocabulary fails to mark as special."""
    vocabulary = tokenizer.vocabulary
    specials = tokenizer.special_tokens_in(text)
    found = [t for t in specials if t.type == TokenType.CONTROL or looks_like_marker(t.text)]
    for start, spelling in spelled_in(text):
        id = vocabulary.ids.get(spelling)
        if id is not None and vocabulary.types[id] not in SPECIAL:
            end = start + len(spelling)
            found.append(Token(id, spelling.encode(), vocabulary.types[id], start, end))
    return sorted(found, key=lambda token: token.start or 0)


def probe_for(template: Template, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> Probe:
    """The template's probe, with this vocabulary's BOS and EOS."""
    roles = {f"{role}_token": tokenizer.vocabulary.role_text(role) for role in ("bos", "eos")}
    return template.probe({**roles, **variables})


def reply_openers(probe: Probe, tokenizer: Tokenizer) -> list[int]:
    """The markers that a generation prompt adds."""
    closed, opened = ([t.id for t in markers_in(text, tokenizer)] for text in probe.after_question)
    return opened[common_prefix(closed, opened) :]


def reply_enders(probe: Probe, tokenizer: Tokenizer) -> list[Token]:
    """The markers that follow a reply, as the last turn or in history. The first one closes the reply."""
    if not (turns := probe.turns):
        return []
    last, later, before = (
        markers_in(text, tokenizer)
        for text in (turns.after_last_reply, turns.after_reply, turns.before_reply)
    )
    # Of several in a row, the one that also closes the user's turn is the turn's own.
    own = [token for token in last if before and token.id == before[0].id]
    openers = reply_openers(probe, tokenizer)
    later = [token for token in later if token.id not in openers]
    if last:  # gpt-oss's <|end|> also ends a thought, so it ends no reply
        later = [token for token in later if token.text not in probe.after_thought]
    markers = {token.id: token for token in (*own, *last, *later)}
    return sorted(markers.values(), key=lambda token: belongs_within_a_reply(token.text))


def template_stops(
    template: Template, tokenizer: Tokenizer, variables: Mapping[str, Any]
) -> TemplateStops:
    """Where a reply ends: at the marker that closes it, or else at the one that opens the user's turn.

    A marker that is one special token in this vocabulary gives an id, and any other a string.
    """
    probe = probe_for(template, tokenizer, {n: v for n, v in variables.items() if n in TOKENS})
    if not probe.turns:  # some templates render nothing without their tools or other variables
        probe = probe_for(template, tokenizer, variables)
    if not (turns := probe.turns):
        return TemplateStops()
    closer = _first_marker(turns.after_last_reply, tokenizer)
    spelled = closer.text if isinstance(closer, Token) else closer or ""
    rest = turns.after_reply.lstrip().removeprefix(spelled) if closer else turns.after_reply
    # Of several markers in a row, the first ends the text, and the one that the doctor checks the turn.
    of_turn = reply_enders(probe, tokenizer)[:1] if isinstance(closer, Token) else []
    of_turn = [
        t for t in of_turn if t.special and t.text != spelled and t.text in turns.after_last_reply
    ]
    opener = _first_marker(rest, tokenizer)
    if closer and opener and (isinstance(opener, Token) or opener in probe.after_thought):
        opener = None  # it may come within a reply too, as <|end|> does after gpt-oss's thought
    markers = (closer, *of_turn, opener, _first_marker(probe.call_closer or "", tokenizer))
    thought = probe.reply_format.thought  # a marker that also closes a thought ends no reply
    tokens = [
        m for m in markers if isinstance(m, Token) and m.text != str(thought and thought.closes)
    ]
    return TemplateStops(
        tokens=tuple(tokenizer.tokens(token.id for token in tokens)),
        words=tuple(marker for marker in markers if isinstance(marker, str)),
    )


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


def forging_markers(
    template: Template, tokenizer: Tokenizer, variables: Mapping[str, Any]
) -> frozenset[int]:
    """The tokens with which a message could end its turn, or speak as somebody else.

    They are the control tokens and the template's markers, except those that belong inside a reply. A
    marker whose use the probe does not show counts too, since it may open a role that was not tried.
    """
    frames = probe_for(template, tokenizer, variables).frames

    def markers(text: str) -> list[Token]:
        return [token for token in tokenizer.special_tokens_in(text) if token.text.strip()]

    spelled = markers(template.source)
    others = markers(frames.with_instructions)
    if frames.is_complete:
        in_call = {token.id for token in markers(frames.call)[:-1]}  # the last may close the turn
        others += [token for token in spelled if BRACKETED.fullmatch(token.text)]
        others = [t for t in others if t.id not in in_call and not belongs_within_a_reply(t.text)]
    else:
        others += spelled
    found = markers(frames.between_turns) + others
    return tokenizer.vocabulary.control_ids | {t.id for t in found if not _THOUGHT.search(t.text)}
