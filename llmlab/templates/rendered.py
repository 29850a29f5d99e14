"""A rendered prompt, in which every character knows where it came from."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from llmlab.errors import InputError, TemplateError


@dataclass(frozen=True, slots=True)
class Span:
    start: int
    end: int
    line: int | None  # of the template: where a literal stands, or where a value was printed
    path: str | None = None  # into the input, such as "messages[1].content"
    computed: bool = (
        False  # from a number, the clock, or an operation that hides each character's source
    )
    generated: bool = False  # inside the template's {% generation %} tag


@dataclass(frozen=True)
class Rendered:
    """What `Template.render` gives. The spans tile the text."""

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


# To leave the last message open, a marker is put at the end of its text and the result is cut there,
# as in transformers.
MARKER = "CONTINUE_FROM_THIS_POINT "  # its last space shows whether the template trims


def with_marker(
    messages: list[dict[str, Any]], field: bool | str
) -> tuple[list[dict[str, Any]], str]:
    """The marked messages, and the text that is left open. `messages` is our own copy."""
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
