"""When a template refuses a conversation: the message at fault, and the least change that renders."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from llmlab.templates.messages import Message, MessageLike

MOST_TRIES = 60
Messages = list[MessageLike]


class Cure(NamedTuple):
    fault: str
    change: str
    messages: Messages  # after the change


def smallest_cure(
    messages: Sequence[MessageLike], renders: Callable[[Messages], bool]
) -> Cure | None:
    tries = islice(_cures(list(messages)), MOST_TRIES)
    return next((cure for cure in tries if renders(cure.messages)), None)


def _cures(messages: Messages) -> Iterator[Cure]:
    """The changes to try. Those that lose nothing come first, starting with misplaced messages."""
    roles = [message["role"] for message in messages]
    odd = [at for at in range(len(roles)) if _is_out_of_place(roles, at)]
    if "user" not in roles:
        yield Cure("None of them is the user's.", "Add a user message.", [*messages, _says("user")])
    for at in odd:
        yield from (_cure(at, *each) for each in _moves(messages, at))
    for at, message in enumerate(messages):
        for change, changed in _rewordings(message):
            yield _cure(at, change, [*messages[:at], changed, *messages[at + 1 :]])
        if any(len(str(call.get("id"))) != 9 for call in _calls(message)):
            yield _cure(
                at,
                "Give each call of {} an id of nine letters or digits.",
                list(map(_with_id, messages)),
            )
    for at in dict.fromkeys([*odd, *reversed(range(len(roles)))]):
        yield _cure(at, "Leave {} out.", [*messages[:at], *messages[at + 1 :]])


def _cure(at: int, change: str, messages: Messages) -> Cure:
    return Cure(
        f"messages[{at}] is at fault.", change.replace("{}", f"messages[{at}]", 1), messages
    )


def _is_out_of_place(roles: list[str], at: int) -> bool:
    may_follow: dict[str, list[str | None]] = {
        "system": [None],
        "user": [None, "system", "assistant"],
        "assistant": ["user", "tool"],
        "tool": ["assistant", "tool"],
    }
    return (roles[at - 1] if at else None) not in may_follow.get(roles[at], [])


def _moves(messages: Messages, at: int) -> Iterator[tuple[str, Messages]]:
    message, before, after = messages[at], messages[:at], messages[at + 1 :]
    role = message["role"]
    same = [n for n in range(at) if before[n]["role"] == role and (role == "system" or n == at - 1)]
    for n in same[:1]:
        joined = {**before[n], "content": f"{Message(before[n]).text}\n\n{Message(message).text}"}
        yield f"Join {{}} to messages[{n}].", [*before[:n], joined, *before[n + 1 :], *after]
    if role == "system" and not same:
        yield "Move {} to the start.", [message, *before, *after]
    if role in ("user", "assistant"):
        other = "assistant" if role == "user" else "user"
        yield (
            f"Put a message from the {other} before {{}}.",
            [*before, _says(other), message, *after],
        )
    else:
        for other in ("system", "user", "assistant"):
            yield f"Give {{}} the role {other}.", [*before, {**message, "role": other}, *after]


def _rewordings(message: MessageLike) -> Iterator[tuple[str, MessageLike]]:
    calls = _calls(message)
    if not isinstance(message.get("content"), str):
        yield "Send the content of {} as a string.", {**message, "content": Message(message).text}
    if calls:
        yield (
            "Send the arguments in {} in the other form: object or JSON text.",
            {**message, "tool_calls": list(map(_other_form, calls))},
        )
    if len(calls) > 1:
        yield "Split {}, so that each turn has one call.", {**message, "tool_calls": calls[:1]}
    if message["role"] in ("tool", "system"):
        yield "Give {} the role user.", {**message, "role": "user"}
    for name in sorted(message.keys() - {"role", "content", "tool_calls"}):
        yield f"Send {{}} without its {name}.", {k: v for k, v in message.items() if k != name}


def _calls(message: MessageLike) -> list[dict[str, Any]]:
    calls = message.get("tool_calls")
    return [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []


def _other_form(call: dict[str, Any]) -> dict[str, Any]:
    try:
        given = call["function"]["arguments"]
        arguments = json.loads(given) if isinstance(given, str) else json.dumps(given)
    except (KeyError, TypeError, ValueError):
        return call
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_id(message: MessageLike) -> MessageLike:
    if message["role"] == "tool":
        return {**message, "tool_call_id": "abcdefghi"}
    calls = [call | {"id": "abcdefghi"} for call in _calls(message)]
    return {**message, "tool_calls": calls} if calls else message


def _says(role: str) -> MessageLike:
    return {"role": role, "content": "Hello."}
