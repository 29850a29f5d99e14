"""Following one model's requests through a model of the server's cache."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from llmlab.cache.llama_server import LlamaServer
from llmlab.cache.memory import own_caches, states
from llmlab.cache.server_flags import ServerFlags
from llmlab.cache.server_slots import Held, ServerSlots
from llmlab.doctor.finding import WARNING, Evidence, Finding
from llmlab.errors import LLMLabError
from llmlab.images.tiling import ImageId
from llmlab.phrases import count
from llmlab.prompts.cache_use import Cached, CacheUse, Cause, explain_reuse, with_rollback
from llmlab.prompts.chat import render_chat
from llmlab.prompts.forecast import llama_server_for, memory_of
from llmlab.prompts.images import image_parts
from llmlab.prompts.origins import with_origin
from llmlab.prompts.prompt import Chat, Prompt
from llmlab.templates.environment import LLAMA_CPP, OLLAMA
from llmlab.templates.messages import Message
from llmlab.traffic.conversations import INSTRUCTS, Turns, continued, mark, same_opening
from llmlab.traffic.misses import Why, why_missed
from llmlab.traffic.reader import Reader
from llmlab.traffic.request import Request

USUAL_BYTES = 2**17  # a token, in a model of 8B. It stands in if the header does not say
MOST_CONVERSATIONS = 64  # that are open at once. One that has been silent longest is then forgotten
# A miss is a fault if it costs this many tokens, and also this share of the prompt or else a whole batch.
FEW, SHARE, BATCH = 32, 0.1, 512


@dataclass(eq=False)
class Turn:
    """A request, for as long as a later one may go on from it."""

    request: Request
    prompt: Prompt  # a sketch
    held: Held["Turn"]
    reply: Mapping[str, Any] | None = (
        None  # from the response, or else as the next request quotes it
    )

    @property
    def cached(self) -> Cached:
        text = Message(self.reply).text if self.reply else ""
        return Cached(
            self.held.ids, len(self.held.ids), self.prompt, text, tuple(self.held.checkpoints)
        )


class Follower:
    def __init__(self, reader: Reader, flags: ServerFlags) -> None:
        self.reader, model = reader, reader.model
        self.memory, self.doubts = memory_of(model)
        self.server = LlamaServer(flags, self.memory, flags.n_ctx or 2**31)
        with suppress(LLMLabError):  # a bare vocabulary has no trained length
            self.server = llama_server_for(model, flags, self.memory)
        self._slots: ServerSlots[Turn] = ServerSlots(self.server, self._nbytes)
        self._open: list[tuple[Turns, Turn]] = []  # each conversation's last request, latest last

    def _nbytes(self, held: Held[Turn]) -> int:
        """About what a saved prompt takes in RAM, at 16 bits a number."""
        layers, length = own_caches(self.memory).values(), len(held.ids)
        if not self.memory:
            return length * USUAL_BYTES
        sizes = [(2 * m.kv_heads * (m.key_dim + m.value_dim), m.window) for m in layers]
        part = sum(size * min(window, length) for size, window in sizes if window)
        part += sum(state.nbytes for state in states(self.memory).values())
        return length * sum(size for size, window in sizes if not window) + part * (
            1 + len(held.checkpoints)
        )

    def earlier(self, chat: Chat | None) -> tuple[Turn | None, bool]:
        """The request that a chat should find in the cache, and whether it is of the same conversation."""
        if not chat:
            return None, False
        turns, known = Turns.of(chat), [each for each, _ in self._open]
        if (found := continued(turns, known)) is None:
            found = same_opening(turns, known)
            return None if found is None else self._open[found][1], False
        return self._open[found][1], True

    def follow(
        self, request: Request, prompt: Prompt, earlier: Turn | None, goes_on: bool
    ) -> Why | None:
        """Fill in the request's use of the cache, and give the reason for any miss that matters."""
        if earlier and goes_on and earlier.reply is None:
            self._learn_reply(earlier, prompt)
        ids, wanted = prompt.ids, request.body.get("id_slot")
        number, held = self._slots.choose(ids, wanted if type(wanted) is int else -1)
        is_off = request.body.get("cache_prompt") is False or not self.server.flags.cache_prompt
        request.forecast = 0 if is_off else self.server.reused(held.ids, ids, held.checkpoints)
        reported = request.counts.reused
        reused = request.forecast if reported is None else reported

        use = self._explained(held, prompt, request.forecast)
        seen_before = self._seen_before(earlier, prompt, goes_on) if earlier else 0
        request.reread, why = max(seen_before - reused, 0), None
        if earlier and request.reread >= max(FEW, min(SHARE * len(ids), BATCH)):
            # Some of the loss is a change in the prompt. The rest matched, and was not found.
            use = use if earlier.held is held else self._explained(earlier.held, prompt)
            use, matching = self._with_origin(use, prompt), min(use.reused or 0, seen_before)
            changed, not_found = seen_before - matching, matching - reused
            if not_found > changed or not (earlier.prompt.chat and prompt.chat):
                why = self._why_not_found(is_off, is_foreseen=request.forecast < matching)
                use = replace(use, cause=Cause.EVICTED, evicted=not_found, rollback=None)
            else:
                why = why_missed(use, earlier.prompt.chat, prompt.chat, prompt.text, earlier.reply)
        use = replace(use, cause=Cause.COLD) if is_off else use
        length = request.counts.prompt or len(ids)
        request.cache = replace(use, reused=reused, evaluated=max(length - reused, 0), slot=number)

        checkpoints = self.server.checkpoints(len(ids), request.forecast, held.checkpoints)
        self._remember(
            Turn(request, prompt, Held(ids, checkpoints)), number, earlier if goes_on else None
        )
        return why

    def _remember(self, turn: Turn, slot: int, replaces: Turn | None) -> None:
        turn.held.owner, got = turn, turn.request.reply
        if got and (got.message or got.text):
            turn.reply = got.message or {"content": got.text}
            self._add_reply(turn)
        self._slots.fill(slot, turn.held)
        self._open = [pair for pair in self._open[-MOST_CONVERSATIONS:] if pair[1] is not replaces]
        self._open += [(Turns.of(turn.prompt.chat), turn)] if turn.prompt.chat else []

    def _learn_reply(self, turn: Turn, prompt: Prompt) -> None:
        """With no response on record, the model is taken to have written what the next request quotes."""
        assert turn.prompt.chat and prompt.chat  # noqa: PT018
        last = turn.prompt.chat.messages[-1:]
        after = [n + 1 for n, message in enumerate(prompt.chat.messages) if [message] == last]
        at = len(turn.prompt.chat.messages)
        at = at if at in after or not after else after[-1]
        if quoted := [message for message in prompt.chat.messages[at : at + 1] if message.is_reply]:
            turn.reply = quoted[0]
            self._add_reply(turn)

    def _add_reply(self, turn: Turn) -> None:
        """The last token that is sampled never goes through the model, so the slot lacks it."""
        chat, generated = turn.prompt.chat, turn.request.counts.generated
        assert turn.reply is not None
        with suppress(LLMLabError):
            is_raw = not chat or chat.messages[-1].is_reply
            ids = (
                self.reader.encode(Message(turn.reply).text)
                if is_raw or not chat
                else self.reader.written(chat, turn.reply)
            )
            turn.held.ids += ids[: max(generated - 1, 0)] if generated else ids

    def _explained(self, held: Held[Turn], prompt: Prompt, reused: int | None = None) -> CacheUse:
        """What a slot that holds this gives to the prompt, and why no more."""
        tokenizer, cached = self.reader.tokenizer, held.owner.cached if held.owner else Cached()
        if reused is None:
            reused = self.server.reused(held.ids, prompt.ids, held.checkpoints)
        use = explain_reuse(tokenizer, cached, prompt)
        # With no origins, it cannot tell a lost generation prompt from a lost turn. The length can.
        if (
            use.cause == Cause.EXTENDED
            and use.difference
            and use.difference.position < len(cached.prompt.tokens) - FEW
        ):
            use = replace(use, cause=Cause.HISTORY_REWRITTEN)
        is_rewound = self.server.flags.cache_prompt and (self.server.window or states(self.memory))
        return with_rollback(use, tokenizer, cached, reused, self.memory, "") if is_rewound else use

    def _seen_before(self, earlier: Turn, prompt: Prompt, goes_on: bool) -> int:
        """How many of the prompt's tokens the server has read before, but for small changes."""
        old, new = earlier.prompt.chat, prompt.chat
        assert old and new  # noqa: PT018
        known = {*map(mark, old.messages)} if goes_on else set()
        known |= (
            {mark(Message(earlier.reply, role="assistant"))} if goes_on and earlier.reply else set()
        )
        last = max((n for n, m in enumerate(new.messages) if mark(m) in known), default=None)
        opening = next(
            (n for n, m in enumerate(new.messages) if m.role not in INSTRUCTS), len(new.messages)
        )
        if last is None and goes_on:  # then its first message has only been stamped anew
            last = opening
        fresh = new.messages[opening if last is None else last + 1 :]
        # The new part starts with the first new text that the prompt has.
        at = len(prompt.text)
        for text in (message.text.strip()[:200] for message in reversed(fresh)):
            at = found if text and (found := prompt.text.rfind(text, 0, at)) >= 0 else at
        before = len(prompt.tokens) - len(self.reader.encode(prompt.text[at:]))
        if any(image_parts(fresh)):  # its text does not show where an image starts
            known_images = len(list(image_parts(new.messages))) - len(list(image_parts(fresh)))
            starts = [
                n for n, id in enumerate(prompt.ids) if isinstance(id, ImageId) and not id.index
            ]
            before = min(before, starts[known_images])
        return min(before, len(earlier.held.ids), len(prompt.tokens) - 1)

    def _with_origin(self, use: CacheUse, prompt: Prompt) -> CacheUse:
        """Find the template's line and the request's field for the first token that differs."""
        if not (use.difference and prompt.chat):
            return use
        rest = b"".join(token.piece for token in prompt.tokens[use.difference.position :])
        token = use.difference.token
        start = max(len(prompt.text) - len(rest.decode(errors="ignore")), 0)
        placed = replace(token, start=start, end=start + len(token.text))
        placed = with_origin(placed, render_chat(self.reader.model.tokenizer, prompt.chat))
        return replace(use, difference=replace(use.difference, token=placed))

    def _why_not_found(self, is_off: bool, is_foreseen: bool) -> Why:
        if is_off:
            return Why("cache_prompt", "`cache_prompt` is off", "Leave it on.")
        if not is_foreseen:
            what = "The prompt starts as the last one did, but the server no longer had that"
            return Why(
                "lost", what, "It may have restarted, or served another client. See its log."
            )
        fixes = {
            LLAMA_CPP: "Give each chat a slot with -np, or room to be saved with --cache-ram.",
            OLLAMA: "Give each chat a slot, with OLLAMA_NUM_PARALLEL.",
        }
        fix = fixes.get(self.reader.engine, "Give the server a larger cache.")
        return Why(
            "evicted", "Another request had taken this conversation's place in the cache", fix
        )


def missed(request: Request, prompt: Prompt, why: Why) -> Finding:
    use, fix = request.cache, why.fix
    message = f"{why.what}, so {count(request.reread, 'token')} were read again."
    if back := use.rollback:
        message += (
            f" The first {back.matched:,} matched, but {back.kind} layers cannot rewind to there."
        )
    evidence = Evidence(
        f"Request {request.number} reused {use.reused:,} of {request.length:,} tokens"
    )
    if (first := use.difference) and first.cached and use.cause != Cause.EVICTED:
        at, caption = (
            first.position,
            f"{evidence.caption}. Where the cache had {first.cached.text!r}, it has",
        )
        evidence = Evidence(
            caption, prompt.tokens[max(at - 6, 0) : at + 7], frozenset({min(at, 6)})
        )
    return Finding("cache-missed", WARNING, message, evidence, fix)
