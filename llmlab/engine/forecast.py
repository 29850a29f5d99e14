"""What one request would get from the cache after another, worked out from a header alone."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeAlias

from llmlab.engine.cache_use import CacheUse
from llmlab.engine.causes import Cached, added_messages, explain
from llmlab.engine.prompt import Prompt, PromptLike, as_prompt
from llmlab.engine.run import Run
from llmlab.errors import InputError
from llmlab.templates.messages import Message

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
        ids = (earlier.ids + first.ids[:-1])[: first.shifts[0].kept if first.shifts else None]
        return explain(model, Cached(ids, earlier, first.text), later)
    earlier = prompt_of(model, first, now)
    if reply is None:
        reply = _reply_in(added_messages(earlier, later))
    if isinstance(reply, str):
        text, ids = reply, _as_generated(model, earlier, reply)
    else:
        ids = model.tokenizer.check_ids(reply, "reply")
        text = b"".join(t.printed for t in model.tokenizer.tokens(ids)).decode(errors="replace")
    return explain(model, Cached(earlier.ids + ids, earlier, text), later)


def prompt_of(model: "Model", asked: Any, now: datetime | None = None) -> Prompt:
    is_chat = isinstance(asked, list | tuple) and asked and isinstance(asked[0], Mapping)
    return as_prompt(model, model.prompt(asked, now=now) if is_chat else asked)


def _reply_in(added: Sequence[Message]) -> str:
    """If the second chat quotes a reply to the first, take it that the model wrote just that."""
    content = added[0].get("content") if added and added[0]["role"].lower() == "assistant" else ""
    return content if isinstance(content, str) else ""


def _as_generated(model: "Model", prompt: Prompt, reply: str) -> list[int]:
    """A model tends to write the tokens that it read in training: those of the text in its place."""
    encode = model.tokenizer.encode
    before, together = encode(prompt.text, False), encode(prompt.text + reply, False)
    return together[len(before) :] if together[: len(before)] == before else encode(reply, False)
