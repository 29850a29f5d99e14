"""What a request got from the KV cache, and why it did not get more.

`cache/reuse.py` counts the tokens that can be reused. This finds the cause of a miss.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from enum import StrEnum
from itertools import accumulate
from typing import Any, TypeAlias

from llmlab.cache.memory import Memory, own_caches, states
from llmlab.cache.reuse import common_prefix, plan_reuse
from llmlab.checks import some_of
from llmlab.errors import TemplateError
from llmlab.images.tiling import ImageId
from llmlab.prompts.chat import render_chat
from llmlab.prompts.header import Header, as_prompt
from llmlab.prompts.prompt import Chat, Prompt, PromptLike
from llmlab.templates.environment import REASONING
from llmlab.templates.messages import Message, MessageLike
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import Tokenizer

NO_PROMPT = Prompt("", ())
PromptOrChat: TypeAlias = PromptLike | Sequence[MessageLike]


class Cause(StrEnum):
    COLD = "cold"  # the slot was empty, or cache_prompt was off
    EXTENDED = "extended"  # the prompt goes on from the last one
    REPEATED = "repeated"  # the same prompt as before, or a prefix of it
    EDITED = "edited"  # the input changed
    HISTORY_REWRITTEN = "history-rewritten"  # the template renders an earlier turn differently
    RETOKENIZED = "retokenized"  # the same text, cut into other tokens
    CLOCK = "clock"  # the template prints the date or the time
    EVICTED = "evicted"  # another request, or a context shift, has pushed it out
    NO_ROLLBACK = (
        "no-rollback"  # more matches, but a recurrent or windowed layer cannot go back to it
    )


_TO_AVOID = {
    Cause.HISTORY_REWRITTEN: "Have the template write an old turn just as it wrote the last one, "
    "with any thought or its empty markers, so that each prompt only adds to the cache.",
    Cause.CLOCK: "Take the time out of the template, or give it a fixed one.",
    Cause.EDITED: "Put what changes at the very end of the prompt.",
    Cause.EXTENDED: "Send the last reply back whole, so that the prompt only adds to the cache.",
}


@dataclass(frozen=True)
class Rollback:
    """Why less was reused than matched."""

    matched: int  # the tokens that plain attention would have reused
    reused: int
    kind: str  # "recurrent" or "windowed"
    layers: tuple[int, ...]  # those that cannot rewind
    checkpoints: tuple[int, ...]  # where the slot had them
    trigger: Cause  # why it had to go back at all
    advice: str

    def __repr__(self) -> str:
        layers = f"{self.kind} layer{'s' * (len(self.layers) > 1)} {some_of(list(map(str, self.layers)), 6)}"
        if self.reused:
            nearest = f"It went back to a checkpoint, at {self.reused:,}"
        elif self.checkpoints:
            nearest = f"The nearest checkpoint, at {self.checkpoints[0]:,}, is too late"
        else:
            nearest = "There is no checkpoint"
        story = f"The first {self.matched:,} tokens match, but the {layers} cannot rewind to there."
        return f"{story} {nearest}. {self.advice}".strip()


@dataclass(frozen=True)
class Difference:
    """The first token at which the prompt and the cache differ."""

    position: int
    token: Token  # the prompt's, which knows its template line and its message
    cached: Token | None  # what the cache had there; None if it ended

    def __repr__(self) -> str:
        new, old = self.token, self.cached and self.cached.text
        where = "".join(
            [f", {new.path}" if new.path else "", f", line {new.line}" if new.line else ""]
        )
        return f"<{new.text!r} for {old!r} at {self.position}{where}>"


@dataclass(frozen=True)
class CacheUse:
    """How much of a prompt came from the cache. `reused + evaluated + unread` is its length.

    The steps that a branch repeats count as part of its prompt. For a server's run, what the
    server did not report is None, and no server reports a cause.
    """

    reused: int | None = None
    evaluated: int | None = None
    cause: Cause | None = None
    difference: Difference | None = None
    lost: tuple[Token, ...] = field(default=(), repr=False)  # thrown out of the slot
    evicted: int = field(default=0, repr=False)  # of the evaluated, those that were once cached
    shared: int = field(default=0, repr=False)  # of the reused, those of the shared prefix
    reread: int = field(default=0, repr=False)  # evaluated again: it lost its slot while paused
    slot: int | None = field(default=None, repr=False)  # None if it never got one
    unread: int = field(default=0, repr=False)  # not reached, since the request was stopped
    rollback: Rollback | None = None
    notes: tuple[str, ...] = ()  # what a forecast could not model

    def __repr__(self) -> str:
        shown = (each.name for each in fields(self) if each.repr)
        given = (n for n in shown if n not in ("rollback", "notes") or getattr(self, n))
        return f"CacheUse({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"

    @property
    def dropped(self) -> int:
        """How many tokens were thrown out of the slot."""
        return len(self.lost)


@dataclass(frozen=True)
class Cached:
    """What a request left in a slot."""

    ids: Sequence[int] = ()  # its prompt, then its reply, as far as they went through the model
    exact: int = 0  # how many of those can be reused: all, unless the context was shifted
    prompt: Prompt = NO_PROMPT
    reply: str = ""  # as the caller got it
    checkpoints: tuple[int, ...] = ()

    @property
    def intended(self) -> Sequence[int]:
        """The ids that the slot was meant to hold: the whole prompt, even if its prefill was cancelled."""
        return max(self.ids, self.prompt.ids, key=len)


def explain_reuse(
    tokenizer: Tokenizer, cached: Cached, prompt: Prompt, evicted_earlier: Iterable[Cached] = ()
) -> CacheUse:
    """What `prompt` gets from a slot that holds `cached`, and why it gets no more."""
    ids, tokens = prompt.ids, tokenizer.tokens
    plan, evicted = plan_reuse(cached.ids[: cached.exact], ids), 0
    best = max([cached, *evicted_earlier], key=lambda old: common_prefix(old.ids, ids))
    missed = plan_reuse(best.ids, ids).reused - plan.reused
    if missed > 0 and _cause(tokenizer, best, prompt) != Cause.EDITED:
        cause, evicted = Cause.EVICTED, missed
    else:
        cause = _cause(tokenizer, cached, prompt)
    at, difference = common_prefix(cached.intended, ids), None
    if at < min(len(cached.intended), len(ids)):
        difference = Difference(at, prompt.tokens[at], *tokens([cached.intended[at]]))
    elif evicted:
        difference = Difference(plan.reused, prompt.tokens[plan.reused], None)
    lost = tuple(tokens(cached.ids[plan.reused : cached.exact]))
    return CacheUse(plan.reused, plan.evaluated, cause, difference, lost, evicted)


def with_rollback(
    use: CacheUse,
    tokenizer: Tokenizer,
    cached: Cached,
    reused: int,
    memory: Sequence[Memory],
    advice: str,
) -> CacheUse:
    """What is left of `use` if the cache can go on only from its first `reused` tokens."""
    matched = use.reused or 0
    if reused >= matched or use.cause is None:
        return use
    windowed = [layer for layer, each in own_caches(memory).items() if each.window]
    kind, layers = ("recurrent", states(memory)) if states(memory) else ("windowed", windowed)
    advice = " ".join(filter(None, [_TO_AVOID.get(use.cause), advice]))
    return replace(
        use,
        reused=reused,
        evaluated=(use.evaluated or 0) + matched - reused,
        cause=Cause.NO_ROLLBACK,
        lost=tuple(tokenizer.tokens(cached.ids[reused : cached.exact])),
        rollback=Rollback(
            matched, reused, kind, tuple(layers), cached.checkpoints, use.cause, advice
        ),
    )


def _is_chat(given: Any) -> bool:
    return isinstance(given, list | tuple) and any(isinstance(each, Mapping) for each in given[:1])


def as_request(given: Any) -> Any:
    return {"messages": given} if _is_chat(given) else given


def prompt_of(model: Header, given: Any, now: datetime | None = None) -> Prompt:
    """A prompt from a request body, a list of messages, text, ids or a `Prompt`."""
    if isinstance(given, Mapping):  # a request, as an application sends it
        return model.request(given, now=now)
    return as_prompt(model, model.prompt(given, now=now) if _is_chat(given) else given)


def _cause(tokenizer: Tokenizer, cached: Cached, prompt: Prompt) -> Cause:
    """Why the prompt and the cache differ, at the first token where they do."""
    at, old = common_prefix(cached.intended, prompt.ids), cached.prompt
    if not cached.ids:
        return Cause.COLD
    is_all_cached = at == len(prompt.tokens) and at <= len(cached.ids)
    if is_all_cached and at <= len(old.tokens):
        return Cause.REPEATED
    if at in (len(cached.intended), len(prompt.tokens)):
        return Cause.EXTENDED
    tokens = tokenizer.tokens(cached.intended)
    if isinstance(tokens[at].id, ImageId) or isinstance(prompt.tokens[at].id, ImageId):
        return Cause.EDITED  # another picture, whose placeholders are spelled alike
    if _is_retokenized(tokens[at:], prompt.tokens[at:], len(old.tokens) - at):
        return Cause.RETOKENIZED
    if at >= len(old.tokens):
        return _cause_in_reply(cached, tokens[len(old.tokens) :], prompt)
    if _is_clock(tokenizer, old, prompt):
        return Cause.CLOCK
    if not (added := added_messages(old, prompt)):
        return Cause.EDITED
    # If no reply was added, losing only the old generation prompt is not a rewrite.
    only_opening = not any((token.path or "").startswith("messages") for token in old.tokens[at:])
    return Cause.EXTENDED if only_opening and not added[0].is_reply else Cause.HISTORY_REWRITTEN


def _cause_in_reply(cached: Cached, generated: Sequence[Token], prompt: Prompt) -> Cause:
    """The cause of a miss that lies after the last prompt, within the reply that the model wrote."""
    old, new = _bytes(generated), _bytes(prompt.tokens[len(cached.prompt.tokens) :])
    added, agreed = added_messages(cached.prompt, prompt), common_prefix(old, new)
    if cached.reply and cached.reply.encode() in old[:agreed]:
        return Cause.EXTENDED  # the rest is a stop string, which was never meant to come back
    if added and added[0].is_reply and cached.reply:
        return Cause.HISTORY_REWRITTEN if _is_same_reply(added[0], cached.reply) else Cause.EDITED
    # If the reply's ending does come back, its middle was changed. If not, it was left out.
    ending = _bytes(generated[-2:])
    return Cause.EDITED if len(generated) > 2 and ending in new[agreed:] else Cause.EXTENDED


def _is_same_reply(message: Message, reply: str) -> bool:
    """Whether `message` quotes `reply`. A client may move reasoning or tool calls to other fields."""
    is_divided = message.keys() & {*REASONING, "tool_calls"}
    return message.text in reply if is_divided else message.text == reply


def _is_retokenized(old: Sequence[Token], new: Sequence[Token], in_old_prompt: int) -> bool:
    """Whether `old` and `new` start with the same text, cut into different tokens.

    For example, the model wrote "he" and "llo", and the next prompt has the one token "hello".
    """
    agreed = common_prefix(_bytes(old), _bytes(new))
    old_ends, new_ends = (list(accumulate(len(t.piece) for t in side)) for side in (old, new))
    # The two are back in step where both end a token at the same byte.
    in_step = min(set(old_ends) & set(new_ends), default=agreed) < agreed
    # They need not get that far if the old text ends, and the new one has all of it. But a new text
    # that ends in the middle of an old token was cut short, which is an edit.
    last = [old_ends[-1], *old_ends[in_old_prompt - 1 : max(in_old_prompt, 0)]]
    last += [new_ends[-1]] if new_ends[-1] in old_ends else []
    return in_step or 0 < min(last) <= agreed


def _is_clock(tokenizer: Tokenizer, old: Prompt, new: Prompt) -> bool:
    """Whether the clock caused the miss: rendered at the old prompt's time, the new one matches further."""
    if not (old.chat and new.chat and "strftime_now" in new.chat.template.variables):
        return False
    try:
        then = render_chat(tokenizer, replace(new.chat, now=old.chat.now)).text
    except TemplateError:
        return False
    return common_prefix(old.text, new.shared_prefix + then) > common_prefix(old.text, new.text)


def added_messages(old: Prompt, new: Prompt) -> Sequence[Message]:
    """The messages that `new` appends to `old`, if that is all that it changes."""
    if not (old.chat and new.chat) or old.shared_prefix != new.shared_prefix:
        return ()
    count = len(old.chat.messages)
    is_same = (
        _template_inputs(old.chat) == _template_inputs(new.chat)
        and new.chat.messages[:count] == old.chat.messages
    )
    return new.chat.messages[count:] if is_same else ()


def _template_inputs(chat: Chat) -> object:
    return chat.template, chat.variables, chat.parse_special


def _bytes(tokens: Iterable[Token]) -> bytes:
    return b"".join(token.piece for token in tokens)
