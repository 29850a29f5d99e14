"""What a template writes around a reply, found by rendering a conversation of marks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llmlab.templates.messages import Message
from llmlab.templates.normalising import suited_content
from llmlab.templates.template import Template

ASKS, ANSWERS, ASKS_AGAIN = "zq7first", "zq7reply", "zq7second"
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
