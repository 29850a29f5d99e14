"""`Context`, the second of the two objects that a user holds: it takes requests, and keeps their caches."""

import threading
from collections import abc, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

from llmlab.arrays import Ints
from llmlab.cache.buffer import plain_type
from llmlab.cache.checkpoints import OWN_RULE
from llmlab.cache.kv import KVCache
from llmlab.checks import check_count, check_memory, check_type
from llmlab.engine.drafting import drafter_for
from llmlab.engine.prefill import prefill, prompt_bar
from llmlab.engine.request import make_request, settings_of
from llmlab.engine.scheduler import Scheduler
from llmlab.engine.sequence import Sequence
from llmlab.engine.slots import SharedPrefix, Slot, SlotPool
from llmlab.errors import InputError, taking_notes
from llmlab.files import PathLike, as_path
from llmlab.interpret.parts import UserHooks, as_hooks
from llmlab.model import Model
from llmlab.parsing.parser import Parser
from llmlab.prompts.cache_use import CacheUse, PromptOrChat, prompt_of
from llmlab.prompts.header import as_prompt
from llmlab.prompts.prompt import Prompt, PromptLike, check_whole
from llmlab.records.run import Run, parts_in_words
from llmlab.records.slot_file import SlotSetup, read_slot, write_slot
from llmlab.records.step import Step
from llmlab.sampling.parsing import dropped
from llmlab.templates.messages import MessageLike
from llmlab.tokenizer.tokenizer import warn_of_dropped

MAX_SLOTS = 256


class Stream:
    """The steps of a reply, computed as they are asked for."""

    def __init__(self, sequence: Sequence, scheduler: Scheduler) -> None:
        self.progress = True  # whether a long prompt shows a progress bar
        self._sequence, self._scheduler = sequence, scheduler
        self._lock = threading.RLock()  # for the same reason as the scheduler's
        scheduler.add(sequence)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        try:
            step = self._next()
        except KeyboardInterrupt:
            self.close()
            raise
        if step:
            return step
        error = self._sequence.error
        if isinstance(error, StopIteration):  # it would pass for the stream's end
            raise RuntimeError("A sampler raised StopIteration.") from error
        raise error or StopIteration

    @property
    def steps(self) -> tuple[Step, ...]:
        """The steps so far."""
        return tuple(self._sequence.steps)

    def parser(self, thoughts: bool = True) -> Parser:
        """A parser to feed each step's text to. Without `thoughts`, a thought stays in the content."""
        return self._sequence.request.parser(thoughts)

    def start(self) -> Self:
        """Let it run to its end, in the same passes as the context's other requests.

        It keeps its slot until then, and its steps wait to be read.
        """
        self._sequence.run_to_end()
        return self

    def cancel(self) -> None:
        """Stop before the next token. Any thread may call this."""
        self._sequence.cancel()

    def close(self) -> None:
        """Cancel, and wait until the slot is free."""
        self.cancel()
        self._scheduler.finish_cancelled()

    def result(self) -> Run:
        """Generate whatever is left, and give the record of the whole reply."""
        try:
            for _ in self.start():
                pass
        except KeyboardInterrupt:
            self.close()
            raise
        assert self._sequence.run is not None
        return self._sequence.run

    def _next(self) -> Step | None:
        sequence = self._sequence
        with self._lock:
            sequence.steps_wanted = max(sequence.steps_wanted, sequence.steps_read + 1)
            if sequence.is_prefilling:
                with prompt_bar(sequence.prompt_length, self.progress) as bar:
                    while sequence.is_prefilling and not sequence.has_news:
                        self._scheduler.step(lambda: not sequence.has_news)
                        bar.advance(sequence.reused + sequence.evaluated - bar.done)
            while not sequence.has_news:
                self._scheduler.step(lambda: not sequence.has_news)
            if sequence.steps_read == len(sequence.steps):
                return None
            sequence.steps_read += 1
            return sequence.steps[sequence.steps_read - 1]


class Context:
    """Generates with `model`, and reuses what it can of one request for the next.

    `n_ctx` is the most tokens that a prompt and its reply may have together. As in llama-server,
    it is cut down to the length that the model was trained on. Each of the `slots` has a cache of
    that size, stored as `cache_type`. `shared_prefix` is text that goes before every prompt.
    If the model has recurrent or windowed layers, a slot keeps up to `checkpoints` copies of those.

    `hooks` act on every request. `evict` is a rule for a full cache: from the positions that it holds,
    it picks those to keep. `draft` is "lookup" or a smaller model, to guess tokens ahead.
    """

    # Whether to choose slots as llama-server does, and to go on past a character that has no token.
    as_llama_server = False

    def __init__(
        self,
        model: Model,
        n_ctx: int = 2048,
        slots: int = 1,
        shared_prefix: str | None = None,
        *,
        cache_type: str = "F32",
        checkpoints: int = OWN_RULE.most,
        hooks: UserHooks | None = None,
        evict: Callable[[Ints], Any] | None = None,
        draft: Model | str | None = None,
    ) -> None:
        check_type("model", model, Model, "what llmlab.load() gives")
        check_count("n_ctx", n_ctx, low=2)
        check_count("slots", slots, low=1, high=MAX_SLOTS)
        check_count("checkpoints", checkpoints)
        check_type("evict", evict, (Callable, type(None)), "a function of an array of positions")
        self._hooks, self._evict = as_hooks(hooks, model.decoder), evict
        self._parts = (*model.parts, *parts_in_words(self._hooks, evict))
        self._rule = replace(OWN_RULE, most=int(checkpoints))
        self.model, self.cache_type = model, plain_type(cache_type)
        self.n_ctx = min(int(n_ctx), model.trained_length)
        tokens = self.n_ctx * int(slots)
        advice = "Lower n_ctx (-c)" + (" or slots." if slots > 1 else ".")
        check_memory(
            f"A cache of {tokens:,} tokens", slots * self._new_cache().nbytes(self.n_ctx), advice
        )
        pool = SlotPool(
            model.tokenizer, [self._new_cache() for _ in range(slots)], self.as_llama_server
        )
        self.scheduler = Scheduler(model, pool, drafter_for(model, draft, self.n_ctx))
        self.runs = self.scheduler.runs
        self._prefix: SharedPrefix | None = None
        self.shared_prefix = shared_prefix

    def __repr__(self) -> str:
        lengths = ", ".join(str(len(slot.cache)) for slot in self.slots)
        return f"<Context on {self.model.name!r}: {lengths} of {self.n_ctx} tokens>"

    @property
    def slots(self) -> tuple[Slot, ...]:
        """Each has a KV cache, and the request that last used it."""
        return self.scheduler.pool.slots

    @property
    def shared_prefix(self) -> str | None:
        """Setting it evaluates the new one. Requests that were already made keep the old."""
        return self._prefix.text if self._prefix else None

    @shared_prefix.setter
    def shared_prefix(self, text: str | None) -> None:
        self._prefix = self._evaluated(text)

    def complete(self, prompt: PromptLike, **settings: Any) -> Run:
        """Continue `prompt`, which is text, ids or a `Prompt`.

        The settings are the fields of `Sampling`, one by one or together as `sampling`, and:
        - to stop: `max_tokens`, `stop`, `stop_ids`, `extra_stop_ids` and `template_stops`;
        - to constrain: `json_schema`, `grammar`, `tool_choice`, `parallel_tool_calls`, `tool_grammar`
          and `reasoning_budget`;
        - for the cache: `cache_prompt`, `id_slot`, `context_shift`, `n_keep` and `n_discard`;
        - `lora`, a scale for each of the model's adapters.
        """
        return self.stream(prompt, **settings).result()

    def chat(
        self,
        messages: abc.Sequence[MessageLike],
        *,
        tools: abc.Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Run:
        """Answer `messages`. This is `complete` on what `model.prompt` makes of them."""
        if not messages:
            raise InputError("messages is empty, so there is nothing to answer.")
        with taking_notes():  # so that a refusal comes without warnings about the same thing
            prompt = self.model.prompt(messages, tools=tools, variables=variables)
            check_whole("The prompt", prompt.dropped)
        return self.complete(prompt, **settings)

    def complete_many(self, prompts: Iterable[PromptLike], **settings: Any) -> list[Run]:
        """Like `complete` for each. As many as there are slots go through the model together."""
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise InputError("prompts must be a list of prompts. For just one, use complete.")
        # All are checked before any runs. Only some queue at once, since each pass reads the queue.
        sequences = self.sequences((prompt, settings) for prompt in prompts)
        streams, runs = (Stream(sequence, self.scheduler).start() for sequence in sequences), []
        try:
            queued = deque(islice(streams, 2 * MAX_SLOTS))
            while queued:
                runs.append(queued.popleft().result())
                queued.extend(islice(streams, 1))
        except BaseException:
            for sequence in sequences:
                sequence.cancel()
            self.scheduler.finish_cancelled()
            raise
        return runs

    def stream(self, prompt: PromptLike, **settings: Any) -> Stream:
        """Like `complete`, but gives each step as soon as it is made."""
        return Stream(self._sequence(self._prefix, prompt, settings), self.scheduler)

    def branch(self, run: Run, step: int, token_id: int) -> Stream:
        """What if `run` had taken another token at `step`? It samples and stops as before."""
        check_type("run", run, Run, "a Run")
        check_count("step", step, high=len(run.steps) - 1)
        check_count("token_id", token_id, high=len(self.model.tokenizer) - 1)
        if run.request.parts != self._parts or (run.request.hooks or self._hooks) != self._hooks:
            made = " and ".join(run.request.parts) or "no parts of your own"
            raise InputError(
                f"That run was made with {made}. Branch it in a context that has the same."
            )
        settings = settings_of(run.request, self.model)
        prefix = self._prefix  # its steps were made after its own prefix, so it keeps that one
        prefix = prefix if prefix and prefix.text == run.prompt.shared_prefix else None
        sequence = self._sequence(prefix, run.prompt, settings, run.steps[:step], int(token_id))
        if (room := sequence.request.rules.room) is not None:
            check_count("step", step, high=room - 1)
        return Stream(sequence, self.scheduler)

    def forecast(self, prompt: PromptOrChat) -> CacheUse:
        """What `prompt`, or a list of messages, would get from the cache. Nothing is run."""
        prefix = self._prefix
        whole = self._with_prefix(replace(prompt_of(self.model, prompt), model=self.model), prefix)

        def look() -> CacheUse:
            slot = self.scheduler.pool.choose(self.scheduler.free_slots() or self.slots, whole)
            return self.scheduler.pool.forecast(slot, whole, prefix)

        return self.scheduler.locked(look)

    def save_slot(
        self, path: PathLike, slot: int | None = None, *, overwrite: bool = False
    ) -> Path:
        """Write a slot to a file: by default, the one that was used last.

        Without `overwrite`, it replaces nothing but another saved slot.
        """
        file, newest = as_path(path), max(self.slots, key=lambda slot: slot.last_used)
        target = self._slot(slot, newest)

        def save() -> None:
            if not target.ids:
                raise InputError(
                    f"Slot {target.number} holds nothing that could be reused, so it is not saved."
                )
            model = self.model.with_lora_scales(target.lora)
            write_slot(file, model, target.cache, target.cached, self._slot_setup, overwrite)

        self.scheduler.locked(save)
        return file

    def restore_slot(self, path: PathLike, slot: int | None = None) -> Slot:
        """Read a saved slot into one of these: by default, the one that has waited longest."""
        cached, stored = read_slot(as_path(path), self.model, self._new_cache(), self._slot_setup)

        def restore() -> Slot:
            among = self.scheduler.free_slots() or self.slots
            target = self._slot(slot, min(reversed(among), key=lambda slot: slot.last_used))
            self.scheduler.vacate(target)
            self.scheduler.pool.restore(target, cached, stored, self.model.lora_scales)
            return target

        return self.scheduler.locked(restore)

    def sequences(
        self, asked: Iterable[tuple[PromptLike, Mapping[str, Any]]], prefix: str | None = None
    ) -> list[Sequence]:
        """Check requests, for a caller that runs the scheduler itself. `prefix` replaces the shared one."""
        shared = self._prefix if prefix is None else self._evaluated(prefix)
        sequences = [self._sequence(shared, prompt, settings) for prompt, settings in asked]
        if prefix is not None:
            self._prefix = shared
        return sequences

    def _evaluated(self, text: str | None) -> SharedPrefix | None:
        check_type("shared_prefix", text, str | None, "text")
        if not text:
            return None
        if (current := self._prefix) and current.text == text:
            return current
        prefix = SharedPrefix.of(text, self.model.tokenizer, self._new_cache())
        decoder, kernels, ids = (
            self.model.decoder,
            self.model.kernels,
            [t.id for t in prefix.tokens],
        )
        with prompt_bar(len(ids)) as bar:
            passes = prefill(decoder, kernels, [prefix.cache], [ids], bar, hooks=self._hooks)
            self.scheduler.locked(lambda: list(passes))
        return prefix

    def _new_cache(self) -> KVCache:
        return self.model.decoder.new_cache(self.n_ctx, self.cache_type, self._rule)

    @property
    def _slot_setup(self) -> SlotSetup:
        if self._hooks or self.model.parts:
            raise InputError(
                f"A slot is not saved or restored under {self._parts[0]}, which no file can hold."
            )
        rope = self.model.decoder.rope
        short = rope.short_context if rope else 0
        return SlotSetup(self.model.kernels_name == "rounded", 0 < short < self.n_ctx, short)

    def _slot(self, number: int | None, default: Slot) -> Slot:
        if number is None:
            return default
        check_count("slot", number, high=len(self.slots) - 1)
        return self.slots[number]

    def _with_prefix(self, prompt: Prompt, prefix: SharedPrefix | None) -> Prompt:
        return prefix.before(prompt, self.model.tokenizer) if prefix else prompt

    def _sequence(
        self,
        prefix: SharedPrefix | None,
        prompt: PromptLike,
        settings: Mapping[str, Any],
        earlier: Iterable[Step] = (),
        force: int | None = None,
    ) -> Sequence:
        scales = settings.get("lora")
        model = self.model if scales is None else self.model.with_lora_scales(scales)
        whole = self._with_prefix(as_prompt(model, prompt), prefix)
        prefix = prefix if model is self.model else None  # its cache is of other scales
        can_shift = model.decoder.embedding.positions is None
        if self._evict:
            settings = {"context_shift": True, **settings}
        request = make_request(model, self.n_ctx, len(self.slots), can_shift, whole, settings)
        shift = request.shift and replace(request.shift, evict=self._evict)
        request = replace(request, hooks=self._hooks, shift=shift)
        request = replace(request, parts=(*model.parts, *request.context_parts))
        sequence = Sequence(request, model.tokenizer, prefix, earlier, force)
        # If the vocabulary lacks "-", a bias on "-5" would fall on "5".
        unknown = dropped(sequence.sampling.logit_bias, model.tokenizer)
        if not self.as_llama_server:
            check_whole("logit_bias", unknown)
        for character in unknown:
            warn_of_dropped(character)
        return sequence
