"""Telling which named format a template is, from what it renders and not from how it is written."""

import re
from difflib import SequenceMatcher

from llmlab.templates.named import FORMATS, named
from llmlab.templates.normalising import TOKENS
from llmlab.templates.template import Template
from llmlab.templates.turns import PROBE, find_turns

# One template writes `eos_token` where another spells it out. Reasoning models add an empty thought.
_THOUGHT_OR_SPACE = re.compile(r"\s|</?think>|<s>")
_EOS = re.compile(r"</s>|<\|endoftext\|>|<｜end▁of▁sentence｜>")


def detect_family(template: Template) -> str | None:
    if (markers := _markers(template)) is None:
        return None
    alike = [name for name in FORMATS if _markers(named(name)) == markers]
    # Llama 2 and the Mistrals have the same markers, and differ in spaces and in the system message.
    return max(alike, key=lambda name: _likeness(template, named(name)), default=None)


def _markers(template: Template) -> tuple[str, str] | None:
    turns = find_turns(template, **TOKENS) or find_turns(template, tools=[], **TOKENS)
    if turns is None:
        return None
    before, after = (
        _EOS.sub("</s>", _THOUGHT_OR_SPACE.sub("", t))
        for t in (turns.before_reply, turns.after_reply)
    )
    return before, after


def _likeness(one: Template, other: Template) -> float:
    chats = (PROBE, [{"role": "system", "content": "zq7system"}, *PROBE])
    pairs = (
        [(t.probe(chat, False, **TOKENS) or "")[-400:] for t in (one, other)] for chat in chats
    )
    return sum(SequenceMatcher(None, a, b, autojunk=False).ratio() for a, b in pairs)
