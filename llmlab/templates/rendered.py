"""A template's output, with the origin of every character, and how to leave its last message open."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from llmlab.errors import InputError, TemplateError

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
class Rendered:
    """A template's output. The spans cover the text in order, with no gaps or overlaps."""

    text: str
    spans: tuple[Span, ...] = field(repr=False)

    def part(self, start: int, end: int) -> "Rendered":
        spans = (
            replace(span, start=max(span.start, start) - start, end=min(span.end, end) - start)
            for span in overlapping(self.spans, start, end)
        )
        return Rendered(self.text[start:end], tuple(spans))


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
