"""Keeping a growing conversation within the context."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from llmlab.engine.prompt import Prompt
from llmlab.templates.messages import Message


def drop_oldest_turns(
    messages: Sequence[Message], to_prompt: Callable[[Sequence[Message]], Prompt], room: int
) -> tuple[list[Message], int]:
    """The messages that fit in `room` tokens, and how many turns went. The latest always stays.

    A turn is a user's message with all that answers it. What precedes the first, such as the system
    message, stays too.
    """
    starts = [index for index, message in enumerate(messages) if message["role"] == "user"]

    def without(turns: int) -> list[Message]:
        return [*messages[: starts[0]], *messages[starts[turns] :]] if turns else list(messages)

    def fits(turns: int) -> bool:
        return len(to_prompt(without(turns)).tokens) <= room

    dropped = 0 if fits(0) else bisect_left(range(len(starts) - 1), True, key=fits)
    return without(dropped), dropped
