"""Why did the cache miss? Everything here needs a tokenizer and a template, but no weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING

from llmlab.cache.plan import common_prefix, plan_reuse
from llmlab.engine.cache_use import CacheUse, Cause, Difference
from llmlab.engine.chat_prompt import render_chat
from llmlab.engine.prompt import Chat, Prompt
from llmlab.errors import TemplateError
from llmlab.templates.messages import Message
from llmlab.tokenizer.token import Token

if TYPE_CHECKING:
    from llmlab.engine.model import Model

NOTHING = Prompt("", ())


@dataclass(frozen=True)
class Cached:
    """What a request left in a slot."""

    ids: Sequence[int] = ()  # its prompt, then its reply, as far as they got
    prompt: Prompt = NOTHING
    reply: str = ""  # as the caller got it


def explain(
    model: "Model", cached: Cached, prompt: Prompt, gone: Iterable[Cached] = ()
) -> CacheUse:
    """What `prompt` gets from a slot. `gone` is what was in the cache once, and is not any more."""
    ids = prompt.ids
    plan, evicted = plan_reuse(cached.ids, ids), 0
    best = max(gone, key=lambda old: common_prefix(old.ids, ids), default=Cached())
    missed = plan_reuse(best.ids, ids).reused - plan.reused
    if missed > 0 and _cause(model, best, prompt) != Cause.EDITED:
        cause, evicted = Cause.EVICTED, missed
    else:
        cause = _cause(model, cached, prompt)
    lost = tuple(model.tokenizer.tokens(cached.ids[plan.reused :]))
    difference = None
    if plan.shared < len(ids) and (lost or evicted):
        difference = Difference(plan.shared, prompt.tokens[plan.shared], next(iter(lost), None))
    return CacheUse(plan.reused, plan.evaluated, cause, difference, lost, evicted)


def _cause(model: "Model", cached: Cached, prompt: Prompt) -> Cause:
    at, old = common_prefix(cached.ids, prompt.ids), cached.prompt
    if not cached.ids:
        return Cause.COLD
    if at == len(prompt.tokens) <= len(old.tokens):
        return Cause.REPEATED
    if at in (len(cached.ids), len(prompt.tokens)):
        return Cause.EXTENDED
    tokens = model.tokenizer.tokens(cached.ids)
    if _is_retokenized(tokens[at:], prompt.tokens[at:], len(old.tokens) - at):
        return Cause.RETOKENIZED
    if at >= len(old.tokens):
        return _cause_in_reply(cached, tokens[len(old.tokens) :], prompt)
    if _is_clock(model, old, prompt):
        return Cause.CLOCK
    return Cause.HISTORY_REWRITTEN if added_messages(old, prompt) else Cause.EDITED


def _cause_in_reply(cached: Cached, generated: Sequence[Token], prompt: Prompt) -> Cause:
    """The whole of the last prompt is there, but not all that the model wrote after it."""
    added = added_messages(cached.prompt, prompt)
    agreed = common_prefix(_bytes(generated), _bytes(prompt.tokens[len(cached.prompt.tokens) :]))
    if not added or added[0]["role"].lower() != "assistant":
        return Cause.EXTENDED  # the caller goes on in another way, which loses none of the input
    if not _is_same_reply(added[0], cached.reply):
        return Cause.EDITED
    # What follows the reply's text is a stop string, which was never meant to come back.
    return Cause.EXTENDED if agreed >= len(cached.reply.encode()) else Cause.HISTORY_REWRITTEN


def _is_same_reply(message: Message, reply: str) -> bool:
    """A client may have moved the reasoning or the tool calls to fields of their own."""
    content = message.get("content", "")
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content if isinstance(part, dict))
    is_divided = message.keys() & {"reasoning_content", "thinking", "tool_calls"}
    return content == reply or bool(is_divided and str(content) in reply)


def _is_retokenized(old: Sequence[Token], new: Sequence[Token], in_old_prompt: int) -> bool:
    """The two start with different tokens. Is it the same text, up to where they fall back in step?"""
    agreed = common_prefix(_bytes(old), _bytes(new))
    old_ends, new_ends = (list(accumulate(len(t.piece) for t in side)) for side in (old, new))
    in_step = min(set(old_ends) & set(new_ends), default=agreed) < agreed
    # They need not get that far, if one text ends in the middle of the other's token.
    last = [old_ends[-1], new_ends[-1], *old_ends[in_old_prompt - 1 : max(in_old_prompt, 0)]]
    return in_step or 0 < min(last) <= agreed


def _is_clock(model: "Model", old: Prompt, new: Prompt) -> bool:
    """Would the new request have matched for longer, had it come at the same moment as the old?"""
    if not (old.chat and new.chat and "strftime_now" in new.chat.template.variables):
        return False
    try:
        then = render_chat(model, replace(new.chat, now=old.chat.now)).text
    except TemplateError:
        return False
    return common_prefix(old.text, new.shared_prefix + then) > common_prefix(old.text, new.text)


def added_messages(old: Prompt, new: Prompt) -> Sequence[Message]:
    """The messages that `new` appends to `old`, if that is all that it changes."""
    if not (old.chat and new.chat) or old.shared_prefix != new.shared_prefix:
        return ()
    count = len(old.chat.messages)
    is_same = (
        _setup(old.chat) == _setup(new.chat) and new.chat.messages[:count] == old.chat.messages
    )
    return new.chat.messages[count:] if is_same else ()


def _setup(chat: Chat) -> object:
    return chat.template, chat.variables, chat.parse_special


def _bytes(tokens: Iterable[Token]) -> bytes:
    return b"".join(token.piece for token in tokens)
