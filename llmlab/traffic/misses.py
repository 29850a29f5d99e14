"""Putting a cache miss into words: the place in the request, the cause, and the fix."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llmlab.cache.reuse import common_prefix
from llmlab.prompts.cache_use import CacheUse, Cause
from llmlab.prompts.llama_cpp import PRESERVING
from llmlab.prompts.prompt import Chat
from llmlab.templates.environment import REASONING
from llmlab.templates.messages import Message
from llmlab.traffic.conversations import INSTRUCTS, common_ends, mark, tool_names

_KEEP = "Keep what was sent before as it was, and only add to the end."
_TO_THE_END = "Keep that text the same, and put what changes into the last message."


@dataclass(frozen=True)
class Why:
    place: str  # the same for every miss that one fault causes
    what: str
    fix: str


def why_missed(
    use: CacheUse, old: Chat, new: Chat, text: str, reply: Mapping[str, Any] | None
) -> Why:
    """Why `new`, whose prompt is `text`, did not go on from `old` and its reply.

    `use` is what a slot that held those would give.
    """
    cause = use.rollback.trigger if use.rollback else use.cause
    token = use.difference.token if use.difference else None
    line = f", at its line {token.line}" if token and token.line else ""
    if new.ollama and (new.ollama.skipped or new.ollama.cut):
        return Why(
            "num_ctx", "Ollama dropped the start of the chat, and the rest moved", "Raise num_ctx."
        )
    if cause == Cause.CLOCK:
        return Why(
            "clock", f"The template prints the date or the time{line}", "Give it a fixed one."
        )
    # Of several changes, the one that the prompt comes to first is the cause.
    changes = list(_changes(old, new, reply))
    at = re.match(r"tools|messages\[\d+\]|\w*", (token and token.path) or "")
    first = next((why for path, why in changes if at and path == at[0]), None)
    if changes and cause != Cause.HISTORY_REWRITTEN:
        return first or changes[0][1]
    if cause == Cause.RETOKENIZED:
        what = "The model wrote its reply in other tokens than the tokenizer cuts it into"
        return Why("retokenized", what, "Nothing can be done about this one.")
    if thought := next((why for _, why in changes if why.place == "thought"), None):
        return thought
    if token and cause in (Cause.HISTORY_REWRITTEN, Cause.EDITED):
        what = f"The template writes an earlier turn differently once another follows{line}"
        lost = b"".join(each.piece for each in use.lost).decode(errors="replace")
        thoughts = (str(_thought(m)).strip() for m in (*old.messages, Message(reply or {})))
        if any(each in lost and each not in text for each in thoughts):
            what = f"The template drops earlier thoughts once a user's message follows{line}"
        fix = "Use a template that keeps old turns as they were, or send no user's message in mid-task."
        if new.template.variables & PRESERVING.keys():
            fix = 'Send "chat_template_kwargs": {"preserve_reasoning": true}.'
        return Why("template", what, fix)
    return Why("reply", "The last reply was not sent back as the model wrote it", _KEEP)


def _changes(old: Chat, new: Chat, reply: Mapping[str, Any] | None) -> Iterator[tuple[str, Why]]:
    """Each input that differs, in the order in which most templates write them."""
    of_messages = [*_of_messages(old.messages, new.messages, reply)][:1]
    is_first = (
        of_messages and of_messages[0][0] == "messages[0]" and old.messages[0].role in INSTRUCTS
    )
    yield from of_messages if is_first else ()
    before, after = (chat.variables.get("tools") or [] for chat in (old, new))
    if json.dumps(before) != json.dumps(after):
        yield "tools", _of_tools(before, after)
    for name in sorted({*old.variables, *new.variables} - {"tools"}):
        if (was := old.variables.get(name)) != (now := new.variables.get(name)):
            yield name, _changed(name, was, now, "Send the same value with every request.")
    yield from () if is_first else of_messages


def _of_tools(old: list[Any], new: list[Any]) -> Why:
    names, now = tool_names(old), tool_names(new)
    if names != now and sorted(names) == sorted(now):
        at = common_prefix(names, now)
        what = f"Only the order of `tools` changed (`{names[at]:.40}` to `{now[at]:.40}` at `tools[{at}]`)"
        return Why("order of tools", what, "Send the tools in a fixed order, such as by name.")
    if names != now:
        moved = [
            f"`{name:.40}` was {'added' if name in now else 'removed'}"
            for name in sorted({*names} ^ {*now})
        ]
        fix = "Offer the same tools every time, and limit the choice in a message."
        return Why(
            "set of tools", f"`tools` changed ({', '.join(moved[:3]) or 'one is repeated'})", fix
        )
    if old == new:
        return Why(
            "order of keys", "Only the order of the keys inside `tools` changed", "Sort the keys."
        )
    return _changed("tools", old, new, _TO_THE_END)


def _of_messages(
    old: list[Message], new: list[Message], reply: Mapping[str, Any] | None
) -> Iterator[tuple[str, Why]]:
    answered = [*old, Message(reply, role="assistant")] if reply else old
    for index, (was, now) in enumerate(zip(answered, new, strict=False)):
        path, is_echo = f"messages[{index}]", index == len(old)
        if was == now:
            continue
        # If the next two agree again, this one was only changed.
        has_moved = (
            mark(was) != mark(now)
            and (old[index + 1 : index + 2] or None) != new[index + 1 : index + 2]
        )
        if has_moved and mark(now) in map(mark, answered[index + 1 :]):
            fix = "Drop old messages seldom, and many at a time."
            yield path, Why("removed", f"The client removed `{path}`, and the rest moved", fix)
        elif has_moved and mark(was) in map(mark, new[index + 1 :]):
            yield path, Why("inserted", f"The client put a new message in at `{path}`", _KEEP)
        elif (thought := _thought(was)) and thought != _thought(now):
            yield (
                path,
                Why(
                    "thought",
                    f"`{path}` came back without its thought",
                    "Send each reply back whole.",
                ),
            )
        elif was.text != now.text:
            fix = _TO_THE_END if index == 0 else _KEEP
            yield path, _changed(f"{path}.content", was.text, now.text, fix)
        elif not is_echo:  # an echo's other fields differ harmlessly
            yield path, _changed(path, dict(was), dict(now), _KEEP)


def _thought(message: Message) -> Any:
    return next(filter(None, map(message.get, REASONING)), "")


def _changed(path: str, old: Any, new: Any, fix: str) -> Why:
    """Name the first text or value that differs inside these two."""
    if isinstance(old, list) and isinstance(new, list):
        if (at := common_prefix(old, new)) < min(len(old), len(new)):
            return _changed(f"{path}[{at}]", old[at], new[at], fix)
    elif isinstance(old, dict) and isinstance(new, dict):
        key = next(
            key for key in (*old, *new) if (key in old, old.get(key)) != (key in new, new.get(key))
        )
        return _changed(f"{path}.{key:.40}", old.get(key), new.get(key), fix)
    place = re.sub(r"\[[1-9]\d*\]", "[n]", path)
    if not (isinstance(old, str) and isinstance(new, str)):
        return Why(
            place, f"`{path}` changed (`{json.dumps(old):.40}` to `{json.dumps(new):.40}`)", fix
        )
    at, shared = common_ends(old, new)
    start = re.search(r"\S{0,20}\Z", old[max(at - 20, 0) : at])  # from the start of the word
    first = at - len(start[0] if start else "")

    def shown(text: str) -> str:
        rest = re.match(r"\w{0,20}", text[len(text) - shared :])
        part = text[first : len(text) - shared] + (rest[0] if rest else "")
        return f"`{repr(part[:40])[1:-1]}{'…' * (len(part) > 40)}`" if part else "nothing"

    return Why(place, f"`{path}` changed at character {at:,} ({shown(old)} to {shown(new)})", fix)
