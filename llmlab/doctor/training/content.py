"""Faults in what a training chat says, and in what the template makes of that."""

import re
from collections.abc import Iterator
from typing import Any

from llmlab.doctor.finding import named
from llmlab.doctor.training import kinds
from llmlab.doctor.training.kinds import Fault, said
from llmlab.doctor.training.shapes import Example
from llmlab.doctor.training.trainer import Trained
from llmlab.templates.environment import REASONING
from llmlab.templates.messages import Message
from llmlab.tokenizer.tokenizer import Tokenizer

_INLINE_THOUGHT = re.compile(r"(?s)\s*(?:<think>)?(.*?)</think>(.*)")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


class ContentJudge:
    """`markers` are those that a reply may spell, such as <think>."""

    def __init__(self, tokenizer: Tokenizer, markers: Any) -> None:
        self._tokenizer, self._markers = tokenizer, markers
        controls = tokenizer.tokens(tokenizer.vocabulary.control_ids)
        self._initials = {token.text[0] for token in controls if token.text}  # for a quick test

    def faults(self, trained: Trained) -> Iterator[Fault]:
        example = trained.example
        for index, message in enumerate(example.messages):
            yield from self._of_a_message(message, f"messages[{index}]")
        if trained.text is not None:
            yield from _thoughts_lost(example, trained.text)
            if example.text is None:
                yield from _dropped(example, trained.text)

    def _of_a_message(self, message: Message, path: str) -> Iterator[Fault]:
        answer = thought_and_answer(message)[1]
        if message.role not in _ROLES:
            yield kinds.ODD_ROLE, said(f"{path} is from {message.role!r:.40}")
        if message.is_reply and not (answer or message.get("tool_calls")):
            yield kinds.EMPTY, said(f"{path} has no answer")
        if message.is_reply and answer.startswith("<think>"):
            yield kinds.UNFINISHED, said(f"{path} ends", answer[-60:])
        if not self._initials.isdisjoint(message.text):
            for token in self._tokenizer.control_tokens_in(message.text):
                if not (message.is_reply and token.text in self._markers):
                    yield kinds.CONTROL_TOKEN, said(f"{path} spells {named(token)}")


def thought_and_answer(message: Message) -> tuple[str, str]:
    """A message's reasoning, from its own field or from within its content, and the rest."""
    text = message.text
    if not message.is_reply:
        return "", text.strip()
    if "</think>" in text and (inline := _INLINE_THOUGHT.match(text)):
        return inline[1].strip(), inline[2].strip()
    return next((str(message[n]).strip() for n in REASONING if n in message), ""), text.strip()


def functions_in(listed: Any) -> list[dict[str, Any]]:
    """The function of each tool or tool call, whether or not it has OpenAI's wrapper."""
    items = listed if isinstance(listed, list) else []
    inner = (item.get("function", item) for item in items if isinstance(item, dict))
    return [function for function in inner if isinstance(function, dict)]


def _thoughts_lost(example: Example, text: str) -> Iterator[Fault]:
    for index, message in enumerate(example.messages):
        if (thought := thought_and_answer(message)[0]) and thought not in text:
            kind = kinds.THOUGHT_LOST if index == example.last_reply else kinds.OLD_THOUGHT_LOST
            yield kind, said(f"messages[{index}] has", thought)


def _dropped(example: Example, text: str) -> Iterator[Fault]:
    at = 0  # the end of the last question. The list of tools comes before it, and has their names too
    for index, message in enumerate(example.messages):
        path, answer = f"messages[{index}]", thought_and_answer(message)[1]
        if answer not in text and not _has_its_words(text, answer):
            yield kinds.DROPPED, said(f"{path}, from {message.role!r:.40}, has", answer)
        elif message.role == "user" and (found := text.find(answer, at)) >= 0:
            at = found + len(answer)
        for function in functions_in(message.get("tool_calls")):
            if text.find(name := str(function.get("name", "")), at) < 0:
                yield kinds.TOOLS_DROPPED, said(f"{path} calls", name)
    for function in functions_in(example.variables.get("tools")):
        if (name := str(function.get("name", ""))) not in text:
            yield kinds.TOOLS_DROPPED, said("It has the tool", name)


def _has_its_words(text: str, content: str) -> bool:
    """A template may escape or rearrange a message, and still have it."""
    words = re.findall(r"[A-Za-z0-9]+", content)
    return not words or 2 * len({*words} & {*re.findall(r"[A-Za-z0-9]+", text)}) > len({*words})
