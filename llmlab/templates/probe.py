"""What a template does, found by rendering made-up chats and looking for their words in the result.

Stop rules, the reply parser, the guard against forged turns and the doctor all read this one record.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from typing import Any

from llmlab.cache.reuse import common_prefix
from llmlab.parsing.format import ReplyFormat
from llmlab.templates.environment import REASONING
from llmlab.templates.messages import Message, MessageLike
from llmlab.templates.reply_format import derive

# Nonsense words for the made-up chats. No template has them, so they are easy to find again.
ASKS, ANSWERS, ASKS_AGAIN = "zq7first", "zq7reply", "zq7second"
THINKS, MARK = "zq7thought", "zq7probe"
PROBE = [
    Message(role="user", content=ASKS),
    Message(role="assistant", content=ANSWERS),
    Message(role="user", content=ASKS_AGAIN),
]
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

# Markers, such as <|im_end|>, are told from ordinary text by their spelling.
# The lookahead lets matches overlap, so that the marker in "[[INST]" or "<<s>" is found too.
_BRACKETED = re.compile(r"(?=(<[^<>\s]{1,60}>|[\[\]][^\[\]\s]{1,60}[\[\]]))")
# Nobody writes these as plain text by chance. <human> or [INST] may well be meant as text.
_UNMISTAKABLE = re.compile(r"<[^<>]*[|｜_][^<>]*>|</?s>|<[be]os>|\[e~\[")
_CAPITALS = re.compile(r"\[/?[A-Z_]{3,}\]")
_WITHIN_A_REPLY = re.compile("think|thought|reason|tool|function|channel", re.IGNORECASE)


@dataclass(frozen=True)
class Turns:
    """The text that a template writes around a reply."""

    before_reply: str  # from the user's text to the assistant's
    after_reply: str  # from the assistant's text to the user's next
    after_last_reply: str  # the same, when nothing follows


@dataclass(frozen=True)
class Frames:
    """The text that a template writes around each kind of message."""

    between_turns: str
    with_instructions: str  # a system or developer message, and any text that the template adds
    call: str  # a turn that calls a tool
    is_complete: bool  # false if the template refused one of the made-up chats


@dataclass(eq=False)
class Probe:
    """What a template accepts and writes, under one set of variables. Each fact is found once."""

    source: str
    try_render: Callable[..., str | None]
    variables: Mapping[str, Any]
    plain: "Probe | None"  # the same template's probe with no variables, unless this is that one

    def text(self, *chat: MessageLike, opens_reply: bool = False) -> str:
        """The text that the template renders for `chat`, or "" if it refuses."""
        return self.try_render(self.suited(chat), opens_reply, **self.variables) or ""

    def suited(self, chat: Iterable[MessageLike]) -> list[Message]:
        """The messages, with their text wrapped in content parts if the template takes nothing else."""
        if not (self.plain or self).needs_parts:
            return list(map(Message, chat))
        return [
            Message(m, content=[{"type": "text", "text": m["content"]}])
            if isinstance(m["content"], str)
            else Message(m)
            for m in chat
        ]

    # What it can be given

    @cached_property
    def takes_text(self) -> bool:
        return self._shows_mark([{"role": "user", "content": MARK}])

    @cached_property
    def takes_parts(self) -> bool:
        return self._shows_mark([{"role": "user", "content": [{"type": "text", "text": MARK}]}])

    @property
    def needs_parts(self) -> bool:
        return not self.takes_text and self.takes_parts

    @cached_property
    def takes_system(self) -> bool:
        if not (self.takes_text or self.takes_parts):
            return True  # it fails even without a system message, and is left to give its own error
        return self._shows_mark(self.suited([{"role": "system", "content": MARK}, PROBE[0]]))

    @cached_property
    def takes_object_arguments(self) -> bool:
        """Whether a tool call's arguments should be a dict, and not JSON text."""
        as_object = [PROBE[0], _tool_call_message({"a": MARK})]
        as_text = [PROBE[0], _tool_call_message(json.dumps({"a": MARK}))]
        return self._shows_mark(as_object) or not self._shows_mark(as_text)

    def _shows_mark(self, chat: Sequence[MessageLike]) -> bool:
        """Whether the template prints `MARK` as text, and not inside a content part dumped as a dict."""
        text = self.try_render(chat, True, **self.variables) or ""
        return MARK in text and f"'text': '{MARK}" not in text and f'"text": "{MARK}' not in text

    # What it writes

    @cached_property
    def turns(self) -> Turns | None:
        """The text around a reply. None if the template refuses a plain chat, or drops a part of it."""
        whole, finished = self.text(*PROBE), self.text(*PROBE[:2])
        if (
            not all(mark in whole for mark in (ASKS, ANSWERS, ASKS_AGAIN))
            or ANSWERS not in finished
        ):
            return None
        before, _, after = whole.rpartition(ASKS)[2].partition(ANSWERS)
        return Turns(before, after.partition(ASKS_AGAIN)[0], finished.rpartition(ANSWERS)[2])

    @cached_property
    def after_question(self) -> tuple[str, str]:
        """What follows the user's text: without a generation prompt, and with one."""
        closed, opened = (self.text(PROBE[0], opens_reply=opens) for opens in (False, True))
        return closed.partition(ASKS)[2], opened.partition(ASKS)[2]

    @cached_property
    def after_thought(self) -> str:
        """The text between the reasoning and the answer. A marker there cannot end a reply."""
        text = self.text(PROBE[0], PROBE[1] | dict.fromkeys(REASONING, THINKS))
        return text.partition(THINKS)[2].partition(ANSWERS)[0] if ANSWERS in text else ""

    @cached_property
    def call_closer(self) -> str | None:
        """The marker that ends a turn of tool calls, if that has one of its own, as in gpt-oss."""
        if "tool_calls" not in self.source or not self.turns:
            return None
        tail = (
            self.text(PROBE[0], _tool_call_message({"a": ANSWERS})).partition(ANSWERS)[2].rstrip()
        )
        last = next((marker for marker in turn_markers(tail) if tail.endswith(marker)), None)
        return None if last is None or last in "".join(astuple(self.turns)) else last

    @cached_property
    def reply_format(self) -> ReplyFormat:
        """The markers around a reply's thought, its answer and its tool calls."""

        def render(chat: list[dict[str, Any]], opens_reply: bool, **more: Any) -> str | None:
            return self.try_render(self.suited(chat), opens_reply, **{**self.variables, **more})

        return derive(self.source, render)

    @cached_property
    def frames(self) -> Frames:
        asks, answers, _ = PROBE
        calls = _tool_call_message({"x": "y"}, ANSWERS)
        result = {"role": "tool", "content": "zq7result", "tool_call_id": "call00001", "name": "f"}
        opened = partial(self.text, opens_reply=True)
        plain = opened(*PROBE)
        with_call, with_result = self.text(asks, calls), opened(asks, calls, result)
        shared = with_result[: common_prefix(with_call, with_result)]
        shared = re.sub(r"[<\[][^<>\[\]\s]*\Z", "", shared)  # two markers may start alike
        after_call = with_result[len(shared) :].rpartition(ANSWERS)[2]
        old_style = opened(asks, answers, result | {"role": "function"}).partition(ASKS)[2]
        instructed = (opened({"role": r, "content": "zq7"}, asks) for r in ("system", "developer"))
        return Frames(
            between_turns="\n".join([plain.partition(ASKS)[2], after_call, old_style]),
            with_instructions="\n".join([plain, *instructed]),
            call=with_call.rpartition(ASKS)[2],
            is_complete=ASKS in plain and bool(with_call and with_result),
        )


def _tool_call_message(arguments: Any, content: str = "") -> dict[str, Any]:
    function = {"name": "f", "arguments": arguments}
    call = {"id": "call00001", "type": "function", "function": function}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def spelled_in(text: str) -> Iterator[tuple[int, str]]:
    """Each piece of `text` that looks like a marker, as (offset, spelling)."""
    found = ((match.start(), match[1]) for match in _BRACKETED.finditer(text))
    return ((start, spelling) for start, spelling in found if re.search("[A-Za-z]", spelling))


def looks_like_marker(text: str) -> bool:
    return (0, text) in spelled_in(text)


def is_unmistakable(text: str) -> bool:
    return bool(_UNMISTAKABLE.fullmatch(text))


def is_in_capitals(text: str) -> bool:
    return bool(_CAPITALS.fullmatch(text))


def belongs_within_a_reply(text: str) -> bool:
    return bool(_WITHIN_A_REPLY.search(text))


def turn_markers(text: str) -> list[str]:
    """The spellings in `text` that are meant to be tokens of their own, whatever the vocabulary."""
    spellings = dict.fromkeys(spelling for _, spelling in spelled_in(text))
    meant = (s for s in spellings if is_unmistakable(s) or is_in_capitals(s))
    return [spelling for spelling in meant if not belongs_within_a_reply(spelling)]
