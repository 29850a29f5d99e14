"""A reply, read as a message."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Kind(StrEnum):
    CONTENT = "content"
    REASONING = "reasoning"
    TOOL_CALL = "tool_call"
    MARKER = "marker"  # the format's own text, and the white space around it
    UNPARSED = "unparsed"  # a call that could not be read. It stays in the content, as text
    END = "end"  # the marker that ends the turn, and all that follows it


@dataclass(frozen=True)
class ReplySpan:
    """What `text[start:end]` was read as."""

    kind: Kind
    start: int
    end: int


@dataclass(frozen=True)
class Problem:
    """Something that did not parse. `code` is the doctor's name for it."""

    code: str
    at: int  # the character, counted from 0
    message: str

    def __str__(self) -> str:
        return f"At character {self.at:,}: {self.message}"


@dataclass(frozen=True)
class ToolCall:
    id: str  # the model's own or, if its format has none, one made from a hash
    name: str
    arguments: dict[str, Any]
    start: int = field(default=0, repr=False, compare=False)  # its place in the reply's text
    end: int = field(default=0, repr=False, compare=False)
    # The arguments as the model spelled them, if in JSON. Some templates print that back unchanged.
    written: str = field(default="", repr=False, compare=False)

    def as_openai(self) -> dict[str, Any]:
        arguments = self.written or json.dumps(self.arguments, ensure_ascii=False)
        function = {"name": self.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class Reply:
    """What `prompt.parse(text)` and `run.reply` give. The spans cover `text` in order, with no gaps."""

    content: str
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    text: str = field(default="", repr=False)
    spans: list[ReplySpan] = field(default_factory=list, repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)  # what the parser could not look for
    # The `Run` or `Prompt` that it answers, or None. Those classes are in a higher layer.
    source: Any = field(default=None, repr=False, compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message in OpenAI's format, ready to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_openai() for call in self.tool_calls]
        return message
