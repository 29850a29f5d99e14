"""Which earlier request a request goes on from. A log does not say, so it is judged by the messages."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from llmlab.cache.reuse import common_prefix
from llmlab.prompts.images import image_parts
from llmlab.prompts.prompt import Chat
from llmlab.templates.messages import Message

INSTRUCTS = ("system", "developer")


class Turns(NamedTuple):
    """What tells one conversation from another."""

    opening: str  # its system messages
    tools: frozenset[str]  # by name
    first: str  # the first other message
    marks: frozenset[int]  # one for each of the other messages
    length: int

    @classmethod
    def of(cls, chat: Chat) -> "Turns":
        said = [message for message in chat.messages if message.role not in INSTRUCTS]
        opening = "".join(message.text for message in chat.messages if message.role in INSTRUCTS)
        tools = frozenset(tool_names(chat.variables.get("tools")))
        return cls(
            opening, tools, said[0].text if said else "", frozenset(map(mark, said)), len(said)
        )


def mark(message: Message) -> int:
    """A hash of what a message says. A client may well drop its thought, or respell its calls."""
    calls = (
        call.get("function") for call in message.get("tool_calls") or () if isinstance(call, dict)
    )
    images = (str(part) for _, part in image_parts([message]))
    return hash(
        (message.role, message.text.strip(), *images, *tool_names([{"function": f} for f in calls]))
    )


def tool_names(tools: Any) -> list[str]:
    functions = (tool.get("function", tool) for tool in tools or () if isinstance(tool, Mapping))
    return [str(function.get("name")) for function in functions if isinstance(function, Mapping)]


def continued(new: Turns, earlier: Sequence[Turns]) -> int | None:
    """The index of the chat of which most comes again, if that is half or more. The latest wins a tie."""

    def likeness(old: Turns) -> tuple[bool, int, bool]:
        is_restamped = _has_new_stamp(old.first, new.first) and new.length >= old.length
        shared = len(new.marks & old.marks) + is_restamped
        same_start = new.first == old.first or is_restamped
        is_enough = 2 * shared >= len(old.marks) and shared > (0 if same_start else 1)
        return is_enough, shared, new.opening == old.opening

    best = max(reversed(range(len(earlier))), key=lambda n: likeness(earlier[n]), default=None)
    return best if best is not None and likeness(earlier[best])[0] else None


def same_opening(new: Turns, earlier: Sequence[Turns]) -> int | None:
    """The latest chat with these tools, and with this system message but for a stamp."""
    alike = (
        n
        for n, old in enumerate(earlier)
        if old.tools == new.tools
        and (old.opening == new.opening or _has_new_stamp(old.opening, new.opening))
    )
    return max(alike, default=None) if new.opening or new.tools else None


def _has_new_stamp(old: str, new: str) -> bool:
    """Whether a long text is the same but for a small part with a digit in it, such as a time or an id."""
    start, end = common_ends(old, new)
    changed = old[start : len(old) - end] + new[start : len(new) - end]
    is_small = start + end >= max(0.8 * max(len(old), len(new)), 80)
    return is_small and any(map(str.isdigit, changed))


def common_ends(a: str, b: str) -> tuple[int, int]:
    """How many characters two texts share at the start, and how many more at the end."""
    start = common_prefix(a, b)
    return start, common_prefix(a[start:][::-1], b[start:][::-1])
