"""The exercises on replies: tool calls, and constrained decoding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from llmlab.context import Context
from llmlab.exercises.marking import Hint, exercise, is_dict, is_text, list_of
from llmlab.experiments.reciter import reciter
from llmlab.experiments.round_trip import round_trip
from llmlab.model import Model
from llmlab.prompts.prompt import Prompt
from llmlab.records.run import Run
from llmlab.templates.messages import MessageLike

TIMES, NOT_TIMES = (
    ("00:00", "09:05", "19:30", "23:59"),
    ("24:00", "12:60", "7:15", "31:00", "12:345"),
)


@exercise("a reply's text", is_text)
def two_calls(text: str, prompt: Prompt) -> Hint:
    reply = prompt.parse(text)
    if reply.problems:
        return str(reply.problems[0])
    if not reply.tool_calls:
        return "The parser finds no call. Each needs the template's tags around it."
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    if calls != [("weather", {"city": city}) for city in ("Rome", "Lima")]:
        return f"The parser finds {calls}. It should find weather for Rome, and then for Lima."
    trip = round_trip(reply)
    return f"Both calls parse. {trip.summary}" if trip.lost else None


@exercise("a list of messages", list_of(is_dict))
def next_turn(messages: Sequence[MessageLike], run: Run) -> Hint:
    if (
        not messages
        or messages[-1].get("role") != "tool"
        or "Snow" not in str(messages[-1].get("content"))
    ):
        return 'End with a message whose role is "tool", and whose content is "Snow".'
    model = run.require_model()
    later = model.request({"messages": messages, "tools": run.prompt.variables["tools"]})
    if list(messages[: len(run.prompt.messages)]) != run.prompt.messages:
        return "Start with the messages of the first request, unchanged."
    if model.forecast(run.prompt, later, run.ids).reused < len(run.prompt.ids) + len(run.ids):
        return "The cache is lost within the reply. Send its whole message back, with its thought."
    return None


@exercise("an array of True and False", lambda given: isinstance(given, np.ndarray | list))
def mask_of_digits(given: Any, model: Model) -> Hint:
    tokens, mask = model.tokenizer.tokens(range(len(model.tokenizer))), np.array(given, object)
    if mask.shape != (len(tokens),):
        return (
            f"A mask has a flag for each of the {len(tokens):,} tokens, and is not a list of ids."
        )
    for token, flag in zip(tokens, mask, strict=True):
        if bool(flag) != token.piece.isdigit():
            return f"It {'allows' if flag else 'bans'} {token.text!r}."
    return None


@exercise("a grammar, as text", is_text)
def time_of_day(grammar: str) -> Hint:
    """A reciter tries to write each text. It can do so only if the grammar allows that."""
    script = {"." * (1 + 8 * number): text for number, text in enumerate(TIMES + NOT_TIMES)}
    context = Context(reciter("chatml", list(script.items())))
    for prompt, text in script.items():
        run = context.complete(prompt, grammar=grammar, temperature=0, max_tokens=8)
        if (run.text == text) != (text in TIMES):
            return f"It {'does not allow' if text in TIMES else 'allows'} {text}."
    return None
