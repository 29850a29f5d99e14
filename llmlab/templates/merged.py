"""Putting origins right after a system message was merged into the next one.

The template saw one message fewer than the user gave, and two texts as one.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llmlab.templates.rendered import Rendered, Span

SYSTEM, FIRST = "messages[0].content", "messages[1].content"


def unmerged(rendered: Rendered, system: Any, merged: Any) -> Rendered:
    """`system` is the system message's content, and `merged` the content that begins with it."""
    spans: list[Span] = []
    at = 0  # a template that cuts the text up prints its pieces in order
    for span in rendered.spans:
        if span.path == SYSTEM:
            text = rendered.text[span.start : span.end]
            found = merged.find(text, at) if text in merged[at:] else merged.find(text)
            if found < 0:  # escaped or otherwise changed, so the border is lost
                spans.append(replace(span, path=f"{SYSTEM} + {FIRST}"))
            else:
                spans += _split(span, span.start + len(system) + 1 - found)
                at = found + len(text)
        else:
            parts = 1 if isinstance(system, str) else len(system)
            spans.append(replace(span, path=span.path and _renumbered(span.path, parts)))
    return Rendered(rendered.text, tuple(spans))


def _split(span: Span, border: int) -> Iterator[Span]:
    if border > span.start:
        yield replace(span, end=min(border, span.end))
    if border < span.end:
        yield replace(span, start=max(border, span.start), path=FIRST)


def _renumbered(path: str, system_parts: int) -> str:
    if part := re.fullmatch(r"messages\[0\]\.content\[(\d+)\](.*)", path):
        index = int(part[1]) - system_parts
        return path if index < 0 else f"{FIRST}[{index}]{part[2]}"
    return re.sub(r"^messages\[(\d+)\]", lambda match: f"messages[{int(match[1]) + 1}]", path)
