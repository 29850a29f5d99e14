"""A template's output, with the origin of every character, and how to leave its last message open."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from llmlab.errors import InputError, TemplateError
from llmlab.parsing.format import ReplyFormat, schemas_of
from llmlab.parsing.parser import Parser
from llmlab.parsing.reply import Reply

# A template always closes a message. To leave the last one open (continue_final_message), this is
# put at the end of its text and the result is cut there, as in transformers.
MARKER = "CONTINUE_FROM_THIS_POINT "  # its last space shows whether the template trims


@dataclass(frozen=True, slots=True)
class Span:
    """A range of characters with one origin: a line of the template, and perhaps a field of the input."""

    start: int
    end: int
    line: int | None  # of the template: where a literal stands, or where a value was printed
    path: str | None = None  # into the input, such as "messages[1].content"
    computed: bool = False  # from a number, the clock, or an operation that cannot be traced
    generated: bool = False  # inside the template's {% generation %} tag


@dataclass(frozen=True)
class ReplyContext:
    """What it takes to parse the reply to a prompt, beside that prompt's text."""

    format: Callable[[], ReplyFormat] = ReplyFormat  # derived only when it is first needed
    tools: Any = None
    is_prefill: bool = False  # whether the last message is the assistant's, and is left open


@dataclass(frozen=True)
class Rendered:
    """A template's output. The spans cover the text in order, with no gaps or overlaps."""

    text: str
    spans: tuple[Span, ...] = field(repr=False)
    context: ReplyContext = field(default=ReplyContext(), repr=False, compare=False)

    def parse(self, text: str) -> Reply:
        """Read the text that a model wrote after this as a message: content, reasoning and calls."""
        return self.parser().read(text)

    def parser(self, format: ReplyFormat | None = None) -> Parser:
        """A parser for a reply that comes in pieces."""
        format = format or self.context.format()
        return Parser(format, schemas_of(self.context.tools), self._begun(format), self.text)

    def _begun(self, format: ReplyFormat) -> str:
        """The part of the reply that the prompt has written: an opened thought, say, or a prefill."""
        start = len(self.text)
        if self.context.is_prefill and self.spans and (path := self.spans[-1].path):
            message = path.partition(".")[0]
            own = (s for s in self.spans if (s.path or "").startswith(f"{message}."))
            start = next((s.start for s in own if s.path != f"{message}.role"), start)
        before, prefill = self.text[max(start - 200, 0) : start].rstrip(), self.text[start:]
        if (thought := format.thought) and before.endswith(thought.opens.text.strip()):
            return thought.opens.text + prefill
        if thought and not thought.repeats and before.endswith(thought.closes.text.strip()):
            return thought.opens.text + thought.closes.text + prefill
        return prefill or format.lead * before.endswith(format.lead)

    def part(self, start: int, end: int) -> "Rendered":
        spans = (
            replace(span, start=max(span.start, start) - start, end=min(span.end, end) - start)
            for span in overlapping(self.spans, start, end)
        )
        return Rendered(self.text[start:end], tuple(spans), self.context)


def overlapping(spans: Sequence[Span], start: int, end: int) -> Iterator[Span]:
    index = bisect_right(spans, start, key=lambda span: span.end)
    while index < len(spans) and spans[index].start < end and start < end:
        yield spans[index]
        index += 1


def with_marker(
    messages: list[dict[str, Any]], field: bool | str
) -> tuple[list[dict[str, Any]], str]:
    """Append `MARKER` to the last message, in place. Gives the messages, and that message's text."""
    name = field if isinstance(field, str) else "content"
    holder = messages[-1] if messages else {}
    if isinstance(parts := holder.get(name), list):
        holder, name = (
            next((p for p in parts[::-1] if isinstance(p, dict) and "text" in p), {}),
            "text",
        )
    if not isinstance(text := holder.get(name), str):
        raise InputError(f"continue_final_message is set, but the last message has no {name}.")
    holder[name] = text + MARKER
    return messages, text


def cut_at_marker(rendered: Rendered, open_text: str) -> Rendered:
    text = rendered.text
    end = text.rfind(MARKER.strip())
    if end < 0 or open_text.strip() not in text:
        raise TemplateError(
            "The last message cannot be continued, because the template leaves it out."
        )
    return rendered.part(0, end if text.startswith(MARKER, end) else len(text[:end].rstrip()))
