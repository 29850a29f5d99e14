"""What one request would get from the cache after another, worked out from a header alone."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeAlias

from llmlab.engine.cache_use import CacheUse
from llmlab.engine.causes import Cached, added_messages, explain, is_reply
from llmlab.engine.chat_prompt import render_chat
from llmlab.engine.prompt import Prompt, PromptLike, as_prompt
from llmlab.engine.run import Run
from llmlab.errors import InputError, TemplateError
from llmlab.templates.messages import Message, text_of

if TYPE_CHECKING:
    from llmlab.engine.model import Model

Asked: TypeAlias = PromptLike | Sequence[Message]


def forecast(
    model: "Model", first: Asked | Run, second: Asked, reply: str | Iterable[int] | None
) -> CacheUse:
    now = datetime.now()
    later = prompt_of(model, second, now)
    if isinstance(first, Run):
        if reply is not None:
            raise InputError("first is a run, which has its own reply. Leave out reply.")
        earlier = as_prompt(model, first.prompt)
        ids = earlier.ids + first.ids[:-1]
        exact = first.shifts[0].kept if first.shifts else len(ids)
        return explain(model, Cached(ids, exact, earlier, first.text), later)
    earlier = prompt_of(model, first, now)
    if reply is None:
        text, written = _quoted_reply(model, earlier, later)
        ids = _as_generated(model, earlier, written)
    elif isinstance(reply, str):
        text, ids = reply, _as_generated(model, earlier, reply)
    else:
        ids = model.tokenizer.check_ids(reply, "reply")
        text = b"".join(t.printed for t in model.tokenizer.tokens(ids)).decode(errors="replace")
    ids = earlier.ids + ids
    return explain(model, Cached(ids, len(ids), earlier, text), later)


def prompt_of(model: "Model", asked: Any, now: datetime | None = None) -> Prompt:
    is_list = isinstance(asked, list | tuple) and asked and isinstance(asked[0], Mapping)
    if isinstance(asked, Mapping):  # a request, as an application sends it
        return model.request(asked, now=now)
    return as_prompt(model, model.prompt(asked, now=now) if is_list else asked)


def _quoted_reply(model: "Model", earlier: Prompt, later: Prompt) -> tuple[str, str]:
    """The reply that the second chat quotes, if any, and what the model would have written for it.

    That is how the template shows it as the last turn: with its reasoning, or a space before it.
    """
    added, chat = added_messages(earlier, later), earlier.chat
    if not (chat and added and is_reply(added[0])):
        return "", ""
    content, whole = text_of(added[0]), ""
    with suppress(TemplateError):
        finished = replace(chat, messages=[*chat.messages, added[0]], add_generation_prompt=False)
        whole = render_chat(model, finished).text
    end = whole.rfind(content, len(earlier.text)) if content else -1
    is_shown = whole.startswith(earlier.text) and end >= 0
    return content, whole[len(earlier.text) : end] + content if is_shown else content


def _as_generated(model: "Model", prompt: Prompt, reply: str) -> list[int]:
    """A model tends to write the tokens that it read in training: those of the text in its place."""
    encode = model.tokenizer.encode
    before, together = encode(prompt.text, False), encode(prompt.text + reply, False)
    return together[len(before) :] if together[: len(before)] == before else encode(reply, False)
