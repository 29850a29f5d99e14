"""A context: the place where requests are made, and where their cache lives between them."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from llmlab.cache.storage import plain_type
from llmlab.checks import check_count, check_memory, check_type
from llmlab.engine.cache_use import CacheUse
from llmlab.engine.forecast import Asked, prompt_of
from llmlab.engine.job import Job
from llmlab.engine.log import Log
from llmlab.engine.model import Model
from llmlab.engine.pool import Pool
from llmlab.engine.prompt import Prompt, PromptLike, as_prompt, check_whole
from llmlab.engine.reply import Reply
from llmlab.engine.request import make_request, settings_of
from llmlab.engine.run import Run
from llmlab.engine.scheduler import Scheduler
from llmlab.engine.shared_prefix import SharedPrefix, evaluate_prefix
from llmlab.engine.slot import Slot
from llmlab.engine.slot_file import read_slot, write_slot
from llmlab.engine.step import Step
from llmlab.engine.stream import Stream
from llmlab.errors import InputError, gathering_warnings, warn
from llmlab.files import PathLike, as_path
from llmlab.templates.messages import Message

MAX_SLOTS = 256


class Context:
    """Generates with `model`, and reuses what it can of one request for the next.

    `n_ctx` is the most tokens that a prompt and its reply may have together. As in llama-server,
    it is cut down to the length that the model was trained on. Each of the `slots` has a cache of
    that size, stored as `cache_type`. `shared_prefix` is text that goes before every prompt.
    """

    def __init__(
        self,
        model: Model,
        n_ctx: int = 2048,
        slots: int = 1,
        shared_prefix: str | None = None,
        *,
        cache_type: str = "F32",
    ) -> None:
        check_type("model", model, Model, "what llmlab.load() gives")
        check_count("n_ctx", n_ctx, low=2)
        check_count("slots", slots, low=1, high=MAX_SLOTS)
        shape = model.decoder.config.cache_shape
        self.model, self.cache_type = model, plain_type(cache_type)
        self.n_ctx = min(int(n_ctx), model.trained_length)
        tokens = self.n_ctx * int(slots)
        advice = "Lower n_ctx (-c)" + (" or slots." if slots > 1 else ".")
        check_memory(f"A cache of {tokens:,} tokens", shape.nbytes(tokens, cache_type), advice)
        self.runs: Log[Run] = Log()
        self.pool = Pool(model, self.n_ctx, slots, self.cache_type)
        self.scheduler = Scheduler(self.pool, self.runs)
        self._prefix: SharedPrefix | None = None
        self.shared_prefix = shared_prefix

    def __repr__(self) -> str:
        lengths = ", ".join(str(len(slot.cache)) for slot in self.slots)
        return f"<Context on {self.model.name!r}: {lengths} of {self.n_ctx} tokens>"

    @property
    def slots(self) -> tuple[Slot, ...]:
        """Each has a KV cache, and the request that last used it."""
        return self.pool.slots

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
        - for the cache: `cache_prompt`, `id_slot`, `context_shift`, `n_keep` and `n_discard`.
        """
        return self.stream(prompt, **settings).result()

    def chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Run:
        """Answer `messages`. This is `complete` on what `model.prompt` makes of them."""
        if not messages:
            raise InputError("messages is empty, so there is nothing to answer.")
        with gathering_warnings() as notes:
            prompt = self.model.prompt(messages, tools=tools, variables=variables)
        check_whole("The prompt", prompt.dropped)
        for note in notes:
            warn(note)
        return self.complete(prompt, **settings)

    def complete_many(self, prompts: Iterable[PromptLike], **settings: Any) -> list[Run]:
        """Like `complete` for each. As many as there are slots go through the model together."""
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise InputError("prompts must be a list of prompts. For just one, use complete.")
        # All are checked before any runs. Only some queue at once, since each pass reads the queue.
        jobs = self.jobs((prompt, settings) for prompt in prompts)
        streams, runs = (Stream(job, self.scheduler).start() for job in jobs), []
        try:
            queued = deque(islice(streams, 2 * MAX_SLOTS))
            while queued:
                runs.append(queued.popleft().result())
                queued.extend(islice(streams, 1))
        except BaseException:
            for job in jobs:
                job.cancelled = True
            self.scheduler.tidy()
            raise
        return runs

    def stream(self, prompt: PromptLike, **settings: Any) -> Stream:
        """Like `complete`, but gives each step as soon as it is made."""
        return Stream(self._job(self._prefix, prompt, settings), self.scheduler)

    def branch(self, run: Run, step: int, token_id: int) -> Stream:
        """What if `run` had taken another token at `step`? It samples and stops as before."""
        check_type("run", run, Run, "a Run")
        check_count("step", step, high=len(run.steps) - 1)
        check_count("token_id", token_id, high=len(self.model.tokenizer) - 1)
        settings = settings_of(run.request, self.model)
        prefix = self._prefix  # its steps were made after its own prefix, so it keeps that one
        prefix = prefix if prefix and prefix.text == run.prompt.shared_prefix else None
        job = self._job(prefix, run.prompt, settings, run.steps[:step], int(token_id))
        if (room := job.request.rules.room) is not None:
            check_count("step", step, high=room - 1)
        return Stream(job, self.scheduler)

    def forecast(self, prompt: Asked) -> CacheUse:
        """What `prompt`, or a list of messages, would get from the cache. Nothing is run."""
        prefix = self._prefix
        whole = self._with_prefix(prompt_of(self.model, prompt), prefix)

        def look() -> CacheUse:
            slot = self.pool.choose(self.scheduler.free_slots() or self.slots, whole)
            return self.pool.forecast(slot, whole, prefix)

        return self.scheduler.alone(look)

    def save_slot(
        self, path: PathLike, slot: int | None = None, *, overwrite: bool = False
    ) -> Path:
        """Write a slot to a file: by default, the one that was used last.

        Without `overwrite`, it replaces nothing but another saved slot.
        """
        file, newest = as_path(path), max(self.slots, key=lambda slot: slot.last_used)
        self.scheduler.alone(
            lambda: write_slot(file, self.model, self._slot(slot, newest), overwrite)
        )
        return file

    def restore_slot(self, path: PathLike, slot: int | None = None) -> Slot:
        """Read a saved slot into one of these: by default, the one that has waited longest."""
        cached, stored = read_slot(as_path(path), self.model, self.pool.new_cache())

        def restore() -> Slot:
            among = self.scheduler.free_slots() or self.slots
            target = self._slot(slot, min(reversed(among), key=lambda slot: slot.last_used))
            self.scheduler.vacate(target)
            self.pool.restore(target, cached, stored)
            return target

        return self.scheduler.alone(restore)

    def jobs(
        self, asked: Iterable[tuple[PromptLike, Mapping[str, Any]]], prefix: str | None = None
    ) -> list[Job]:
        """For a caller that drives the scheduler. A new `prefix` is kept only if all are sound."""
        shared = self._prefix if prefix is None else self._evaluated(prefix)
        jobs = [self._job(shared, prompt, settings) for prompt, settings in asked]
        if prefix is not None:
            self._prefix = shared
        return jobs

    def _evaluated(self, text: str | None) -> SharedPrefix | None:
        check_type("shared_prefix", text, str | None, "text")
        if not text:
            return None
        if (current := self._prefix) and current.text == text:
            return current
        cache = self.pool.new_cache()
        return self.scheduler.alone(lambda: evaluate_prefix(self.model, text, cache))

    def _slot(self, number: int | None, default: Slot) -> Slot:
        if number is None:
            return default
        check_count("slot", number, high=len(self.slots) - 1)
        return self.slots[number]

    def _with_prefix(self, prompt: Prompt, prefix: SharedPrefix | None) -> Prompt:
        return prefix.before(prompt, self.model.tokenizer) if prefix else prompt

    def _job(
        self,
        prefix: SharedPrefix | None,
        prompt: PromptLike,
        settings: Mapping[str, Any],
        earlier: Sequence[Step] = (),
        force: int | None = None,
    ) -> Job:
        whole = self._with_prefix(as_prompt(self.model, prompt), prefix)
        request = make_request(self.model, self.n_ctx, len(self.slots), whole, settings)
        return Job(Reply(request, self.model.tokenizer, earlier, force), self.pool, prefix)
