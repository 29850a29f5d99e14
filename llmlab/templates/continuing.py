"""Leaving the last message open, for the model to go on with.

A template always closes a message. So, as in transformers, a marker is put at the end of its text,
and the result is cut there.
"""

from typing import Any

from llmlab.errors import InputError, TemplateError
from llmlab.templates.rendered import Rendered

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
