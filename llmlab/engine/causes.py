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
from llmlab.templates.messages import Message, text_of
from llmlab.tokenizer.token import Token

if TYPE_CHECKING:
    from llmlab.engine.model import Model

NOTHING = Prompt("", ())


@dataclass(frozen=True)
class Cached:
    """What a request left in a slot."""

    ids: Sequence[int] = ()  # its prompt, then its reply, as far as they went through the model
    exact: int = 0  # how many of those can be reused: all, unless the context was shifted
    prompt: Prompt = NOTHING
    reply: str = ""  # as the caller got it

    @property
    def meant(self) -> Sequence[int]:
        """The ids, with the rest of a prompt that was cancelled on the way in."""
        return max(self.ids, self.prompt.ids, key=len)


def explain(
    model: "Model", cached: Cached, prompt: Prompt, gone: Iterable[Cached] = ()
) -> CacheUse:
    """What `prompt` gets from a slot. `gone` is what was in the cache once, and is not any more."""
    ids, tokens = prompt.ids, model.tokenizer.tokens
    plan, evicted = plan_reuse(cached.ids[: cached.exact], ids), 0
    best = max([cached, *gone], key=lambda old: common_prefix(old.ids, ids))
    missed = plan_reuse(best.ids, ids).reused - plan.reused
    if missed > 0 and _cause(model, best, prompt) != Cause.EDITED:
        cause, evicted = Cause.EVICTED, missed
    else:
        cause = _cause(model, cached, prompt)
    at, difference = common_prefix(cached.meant, ids), None
    if at < min(len(cached.meant), len(ids)):
        difference = Difference(at, prompt.tokens[at], *tokens([cached.meant[at]]))
    elif evicted:
        difference = Difference(plan.reused, prompt.tokens[plan.reused], None)
    lost = tuple(tokens(cached.ids[plan.reused : cached.exact]))
    return CacheUse(plan.reused, plan.evaluated, cause, difference, lost, evicted)


def _cause(model: "Model", cached: Cached, prompt: Prompt) -> Cause:
    at, old = common_prefix(cached.meant, prompt.ids), cached.prompt
    if not cached.ids:
        return Cause.COLD
    if at == len(prompt.tokens) <= min(len(old.tokens), len(cached.ids)):
        return Cause.REPEATED
    if at in (len(cached.meant), len(prompt.tokens)):
        return Cause.EXTENDED
    tokens = model.tokenizer.tokens(cached.meant)
    if _is_retokenized(tokens[at:], prompt.tokens[at:], len(old.tokens) - at):
        return Cause.RETOKENIZED
    if at >= len(old.tokens):
        return _cause_in_reply(cached, tokens[len(old.tokens) :], prompt)
    if _is_clock(model, old, prompt):
        return Cause.CLOCK
    if not (added := added_messages(old, prompt)):
        return Cause.EDITED
    # With no reply to follow it, the opening of the assistant's turn goes, and nothing else.
    only_opening = not any((token.path or "").startswith("messages") for token in old.tokens[at:])
    return Cause.EXTENDED if only_opening and not is_reply(added[0]) else Cause.HISTORY_REWRITTEN


def _cause_in_reply(cached: Cached, generated: Sequence[Token], prompt: Prompt) -> Cause:
    """The whole of the last prompt is there, but not all that the model wrote after it."""
    old, new = _bytes(generated), _bytes(prompt.tokens[len(cached.prompt.tokens) :])
    added, agreed = added_messages(cached.prompt, prompt), common_prefix(old, new)
    if cached.reply and cached.reply.encode() in old[:agreed]:
        return Cause.EXTENDED  # the rest is a stop string, which was never meant to come back
    if added and is_reply(added[0]) and cached.reply:
        return Cause.HISTORY_REWRITTEN if _is_same_reply(added[0], cached.reply) else Cause.EDITED
    # If the reply's ending does come back, its middle was changed. If not, it was set aside.
    ending = _bytes(generated[-2:])
    return Cause.EDITED if len(generated) > 2 and ending in new[agreed:] else Cause.EXTENDED


def is_reply(message: Message) -> bool:
    return bool(message["role"].strip().lower() == "assistant")


def _is_same_reply(message: Message, reply: str) -> bool:
    """A client may have moved the reasoning or the tool calls to fields of their own."""
    is_divided = message.keys() & {"reasoning_content", "thinking", "reasoning", "tool_calls"}
    return text_of(message) in reply if is_divided else text_of(message) == reply


def _is_retokenized(old: Sequence[Token], new: Sequence[Token], in_old_prompt: int) -> bool:
    """The two start with different tokens. Is it the same text, up to where they fall back in step?"""
    agreed = common_prefix(_bytes(old), _bytes(new))
    old_ends, new_ends = (list(accumulate(len(t.piece) for t in side)) for side in (old, new))
    in_step = min(set(old_ends) & set(new_ends), default=agreed) < agreed
    # They need not get that far if the old text ends, and the new one has all of it. But a new text
    # that ends in the middle of an old token was cut short, which is an edit.
    last = [old_ends[-1], *old_ends[in_old_prompt - 1 : max(in_old_prompt, 0)]]
    last += [new_ends[-1]] if new_ends[-1] in old_ends else []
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
