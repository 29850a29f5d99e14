"""A rendered prompt, in which every character knows where it came from."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace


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
