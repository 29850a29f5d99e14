"""What a template writes around a reply, found by rendering a conversation of marks."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

from llmlab.templates.environment import REASONING
from llmlab.templates.markers import turn_markers
from llmlab.templates.messages import Message
from llmlab.templates.normalising import suited_content
from llmlab.templates.template import Template

ASKS, ANSWERS, ASKS_AGAIN, THINKS = "zq7first", "zq7reply", "zq7second", "zq7thought"
PROBE = [
    {"role": "user", "content": ASKS},
    {"role": "assistant", "content": ANSWERS},
    {"role": "user", "content": ASKS_AGAIN},
]


@dataclass(frozen=True)
class Turns:
    before_reply: str  # from the user's text to the assistant's
    after_reply: str  # from the assistant's text to the user's next
    after_last_reply: str  # the same, when nothing follows


def suited(chat: Sequence[Message], template: Template) -> list[Message]:
    """Some templates take content only as a list of parts."""
    return [{**m, "content": suited_content(m["content"], "", template)} for m in chat]


def find_turns(template: Template, **variables: Any) -> Turns | None:
    """None if the template refuses a plain conversation, or drops a part of it."""
    chat = suited(PROBE, template)
    whole, finished = (template.probe(chat[:n], False, **variables) or "" for n in (3, 2))
    if not all(mark in whole for mark in (ASKS, ANSWERS, ASKS_AGAIN)) or ANSWERS not in finished:
        return None
    before, _, after = whole.rpartition(ASKS)[2].partition(ANSWERS)
    return Turns(before, after.partition(ASKS_AGAIN)[0], finished.rpartition(ANSWERS)[2])


def after_thought(template: Template, **variables: Any) -> str:
    """What stands between a thought and its answer, and so cannot be the end of a reply."""
    chat = suited([PROBE[0], {**PROBE[1], **dict.fromkeys(REASONING, THINKS)}], template)
    text = template.probe(chat, False, **variables) or ""
    return text.partition(THINKS)[2].partition(ANSWERS)[0] if ANSWERS in text else ""


def call_closer(template: Template, turns: Turns, **variables: Any) -> str | None:
    """The marker that ends a turn of tool calls, if that has one of its own, as in gpt-oss."""
    if "tool_calls" not in template.source:
        return None
    function = {"name": "f", "arguments": {"a": ANSWERS}}
    calls = [{"id": "call00001", "type": "function", "function": function}]
    chat = suited([PROBE[0], {**PROBE[1], "content": "", "tool_calls": calls}], template)
    tail = (template.probe(chat, False, **variables) or "").partition(ANSWERS)[2].rstrip()
    last = next((marker for marker in turn_markers(tail) if tail.endswith(marker)), None)
    return None if last is None or last in "".join(astuple(turns)) else last
