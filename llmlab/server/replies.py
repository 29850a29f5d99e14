"""Replies in llama-server's three formats: its own, and OpenAI's text and chat completions.

Each format has `whole` for a single response, and `chunks` and then `endings` for a stream.
"""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from importlib.metadata import version
from operator import getitem
from typing import Any, ClassVar

from llmlab.parsing.parser import Delta, Parser
from llmlab.parsing.reply import Reply
from llmlab.records.run import Request, Run
from llmlab.records.step import Step
from llmlab.sampling.chain import Sampling
from llmlab.sampling.parsing import by_id, name_of
from llmlab.sampling.settings import SETTINGS
from llmlab.server.fields import Chat, Completion, Generation
from llmlab.server.http import Json
from llmlab.server.worker import Task
from llmlab.stopping import StopKind
from llmlab.tokenizer.token import Token

BUILD = f"llmlab-{version('llmlab')}"
LOWEST = -3.4e38  # stands for -inf, which JSON lacks
# These may hold a client's own words, so only that client is shown them.
_PRIVATE = {"logit_bias", "dry_sequence_breakers", "cfg_negative_prompt"}
# llama-server does not report these, so they are shown only if they are set.
_OURS_ALONE = {"tfs_z", "cfg_scale", "adaptive_target", "adaptive_decay"}
# What llama-server reports of features that llmlab lacks.
_OFF = {
    "chat_format": "Content-only",
    "reasoning_format": "none",
    "reasoning_in_content": False,
    "generation_prompt": "",
    "backend_sampling": False,
    "lora": [],
}
_NO_TRIGGERS = {"grammar_lazy": False, "grammar_triggers": [], "preserved_tokens": []}
_OPENING = {"role": "assistant", "content": None}


@dataclass
class Native:
    """llama-server's own format, for /completion."""

    takes: ClassVar[type[Generation]] = Completion
    last_line: ClassVar[str] = ""
    fields: Generation
    name: str

    @staticmethod
    def unused(fields: Generation) -> Iterator[str]:
        """The request's fields that have no effect in this format."""
        if fields.verbose:
            yield "verbose"

    def whole(self, tasks: Sequence[Task]) -> Any:
        replies = list(map(self.final, tasks))
        return replies if len(replies) > 1 else replies[0]

    def chunks(self, task: Task, step: Step, count: int) -> Iterator[Json]:
        """The stream's events for one step, which is the reply's token number `count`, from 1."""
        chunk = self._start(task, step.text, [step.token.id], count) | {"id_slot": -1}
        if self.fields.timings_per_token:
            chunk["timings"] = timings(task)
        yield chunk | self._probabilities([step])

    def endings(self, task: Task) -> Iterator[Json]:
        yield self.final(task)

    def _start(self, task: Task, text: str, ids: list[int], count: int) -> Json:
        return {
            "index": task.index,
            "content": text,
            "tokens": ids,
            "stop": False,
            "tokens_predicted": count,
            "tokens_evaluated": len(task.sequence.request.prompt.tokens),
        }

    def final(self, task: Task) -> Json:
        run, fields = run_of(task), self.fields
        assert run.cache.slot is not None
        is_full, whole = run.stop.kind == StopKind.CONTEXT, not fields.stream
        ids = run.ids if whole and fields.return_tokens else []
        reply = self._start(task, run.text if whole else "", ids, len(run.steps)) | {
            "id_slot": run.cache.slot,
            "stop": True,
            "model": self.name,
            "generation_settings": all_settings(run.request, fields)
            | {"speculative.types": task.sequence.draft_type},
            # The system prompt is left out, since it is not this client's.
            "prompt": joined(run.prompt.tokens[run.prompt.shared :]),
            "has_new_line": "\n" in run.text,
            "truncated": is_full or bool(run.shifts),
            "stop_type": "limit" if is_full else run.stop.kind,
            "stopping_word": run.stop.word or "",
            "tokens_cached": run.slot_lengths[run.cache.slot],
            "timings": timings(task),
            **(self._probabilities(steps_of_text(run)) if whole else {}),
        }
        paths = fields.response_fields if isinstance(fields, Completion) else []
        return _only(reply, paths) if paths else reply

    def _probabilities(self, steps: Sequence[Step]) -> Json:
        if not self.fields.alternatives or not steps:
            return {}
        return {"completion_probabilities": probabilities(steps, self.fields)}


@dataclass
class TextCompletion:
    """OpenAI's format for /v1/completions."""

    takes: ClassVar[type[Generation]] = Completion
    last_line: ClassVar[str] = "data: [DONE]\n\n"
    fields: Generation
    name: str
    id: str = field(default_factory=lambda: f"chatcmpl-{secrets.token_hex(16)}")

    @staticmethod
    def unused(fields: Generation) -> Iterator[str]:
        """The request's fields that have no effect in this format."""
        for name in ("return_tokens", "response_fields"):
            if getattr(fields, name, None) and not fields.verbose:
                yield f"{name} (without verbose)"

    def whole(self, tasks: Sequence[Task]) -> Any:
        choices = list(map(self._whole_choice, tasks))
        first = tasks[0]  # as in llama-server, the rest is about the first reply alone
        reply = self._reply(choices, usage=self._usage(first), timings=timings(first))
        return reply | self._verbose(first)

    def chunks(self, task: Task, step: Step, count: int) -> Iterator[Json]:
        timed = {"timings": timings(task)} if self.fields.timings_per_token else {}
        yield self._reply([self._choice(task, step.text, [step])], **timed)

    def endings(self, task: Task) -> Iterator[Json]:
        choice = self._choice(task, "", [], finish_reason(run_of(task)))
        last = self._reply([choice], usage=self._usage(task), timings=timings(task))
        yield last | self._verbose(task)

    def _whole_choice(self, task: Task) -> Json:
        run = run_of(task)
        return self._choice(task, run.text, steps_of_text(run), finish_reason(run))

    def _verbose(self, task: Task) -> Json:
        """If `verbose` is set, the same reply in llama-server's own format, which says more."""
        native = Native(self.fields, self.name)
        return {"__verbose": native.final(task)} if self.fields.verbose else {}

    def _kind(self) -> str:
        return "text_completion"

    def _choice(
        self, task: Task, text: str, steps: Sequence[Step], reason: str | None = None
    ) -> Json:
        is_wanted = steps and self.fields.alternatives
        logprobs = {"content": probabilities(steps, self.fields)} if is_wanted else None
        return {"index": task.index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _reply(self, choices: list[Json], **more: Any) -> Json:
        head = {"id": self.id, "object": self._kind(), "created": int(time.time())}
        return {**head, "model": self.name, "system_fingerprint": BUILD, "choices": choices, **more}

    def _usage(self, task: Task) -> Json:
        run = run_of(task)
        return {
            "prompt_tokens": len(run.prompt.tokens),
            "completion_tokens": len(run.steps),
            "total_tokens": len(run.prompt.tokens) + len(run.steps),
            "prompt_tokens_details": {"cached_tokens": run.cache.reused},
        }


@dataclass
class ChatCompletion(TextCompletion):
    """OpenAI's format for /v1/chat/completions, in which the reply is parsed into a message."""

    takes = Chat
    parsers: dict[int, Parser] = field(default_factory=dict)  # by each reply's index

    def chunks(self, task: Task, step: Step, count: int) -> Iterator[Json]:
        if count == 1:
            yield self._chunk(task, _OPENING)
        deltas = _deltas(self._parser(task).feed(step.text))
        if not deltas and self.fields.alternatives:  # which need a chunk to travel in
            deltas = [{"content": ""}]
        timed = {"timings": timings(task)} if self.fields.timings_per_token else {}
        for delta in deltas:
            yield self._chunk(task, delta, [step] if delta is deltas[-1] else []) | timed

    def endings(self, task: Task) -> Iterator[Json]:
        if not run_of(task).steps:
            yield self._chunk(task, _OPENING)
        parser = self._parser(task)
        yield from (self._chunk(task, delta) for delta in _deltas(parser.finish()))
        last = self._chunk(
            task, {}, reason=finish_reason(run_of(task), parser.reply)
        ) | self._verbose(task)
        if self.fields.stream_options.include_usage:
            yield last
            last = self._reply([], usage=self._usage(task))
        yield last | {"timings": timings(task)}

    def _kind(self) -> str:
        return "chat.completion.chunk" if self.fields.stream else "chat.completion"

    def _parser(self, task: Task) -> Parser:
        if task.index not in self.parsers:
            has_thoughts = getattr(self.fields, "reasoning_format", None) != "none"
            self.parsers[task.index] = task.sequence.request.parser(has_thoughts)
        return self.parsers[task.index]

    def _whole_choice(self, task: Task) -> Json:
        run = run_of(task)
        reply = self._parser(task).read(run.text)
        part = {"message": reply.message}
        return self._with(
            part, self._choice(task, "", steps_of_text(run), finish_reason(run, reply))
        )

    def _chunk(
        self, task: Task, delta: Json, steps: Sequence[Step] = (), reason: str | None = None
    ) -> Json:
        return self._reply([self._with({"delta": delta}, self._choice(task, "", steps, reason))])

    @staticmethod
    def _with(part: Json, choice: Json) -> Json:
        """A text completion's choice, with a message or a delta in place of its text."""
        unwanted = ("text",) if choice["logprobs"] else ("text", "logprobs")
        return {name: value for name, value in choice.items() if name not in unwanted} | part


def _deltas(delta: Delta) -> list[Json]:
    """What the parser has just found, as OpenAI streams it. Each call comes whole."""
    texts = {"reasoning_content": delta.reasoning, "content": delta.content}
    calls = [{"index": index, **call.as_openai()} for index, call in enumerate(delta.tool_calls)]
    deltas: list[Json] = [{name: text} for name, text in texts.items() if text]
    return deltas + [{"tool_calls": [call]} for call in calls]


def _only(reply: Json, paths: Sequence[str]) -> Json:
    """The parts of `reply` at paths such as "timings/cache_n". A path that leads nowhere is left out."""
    found = {}
    for path in paths:
        with suppress(KeyError, TypeError):
            found[path] = reduce(getitem, path.split("/"), reply)
    return found


def run_of(task: Task) -> Run:
    assert task.sequence.run is not None
    return task.sequence.run


def finish_reason(run: Run, reply: Reply | None = None) -> str:
    if run.stop.kind not in (StopKind.EOS, StopKind.WORD):
        return "length"
    return "tool_calls" if reply and reply.tool_calls else "stop"


def timings(task: Task) -> dict[str, float]:
    work = task.work
    report: dict[str, float] = {"cache_n": task.sequence.reused}
    for name, tokens, seconds in (("prompt", *work[:2]), ("predicted", *work[2:])):
        report |= {
            f"{name}_n": tokens,
            f"{name}_ms": 1000 * seconds,
            f"{name}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
            f"{name}_per_second": tokens / seconds if seconds else 0.0,
        }
    if guessed := task.sequence.guessed:
        accepted = sum(step.drafted for step in task.sequence.steps)
        report |= {"draft_n": guessed, "draft_n_accepted": accepted}
    return report


def probabilities(steps: Sequence[Step], fields: Generation) -> list[dict[str, Any]]:
    return [_token_probabilities(step, fields) for step in steps]


def _token_probabilities(step: Step, fields: Generation) -> dict[str, Any]:
    if fields.post_sampling_probs:
        key, own = "prob", step.choice.chance
        unsampled = [(choice.token, choice.chance) for choice in step.alternatives]
        top = [pair for pair in (step.samplers[-1].top if step.samplers else unsampled) if pair[1]]
    else:
        key, own = "logprob", step.logprob
        top = [(choice.token, choice.logprob) for choice in step.alternatives]

    def entry(token: Token, value: float) -> dict[str, Any]:
        text = token.printed.decode(errors="replace")
        return {"id": token.id, "token": text, "bytes": [*token.printed], key: max(value, LOWEST)}

    others = [entry(*pair) for pair in top[: fields.alternatives]]
    return entry(step.token, own) | {f"top_{key}s": others}


def steps_of_text(run: Run) -> Sequence[Step]:
    """The run's steps, without those that lie wholly in a stop string."""
    if run.stop.kind != StopKind.WORD:
        return run.steps
    kept, left = [], len(run.text.encode())
    for step in run.steps[:-1] if not run.steps[-1].text else run.steps:
        if left > 0:
            kept.append(step)
        left -= len(run.request.rules.printed(step.token))
    return kept


def public_settings(request: Request, fields: Generation) -> dict[str, Any]:
    sampling, shift = request.sampling, request.shift
    assert sampling is not None
    limit = -1 if request.rules.max_tokens is None else request.rules.max_tokens
    off = {name for name in _OURS_ALONE if getattr(sampling, name) == getattr(Sampling, name)}
    names = [name_of(sampler) for sampler in sampling.samplers]
    return {
        **{name: getattr(sampling, name) for name in SETTINGS if name not in _PRIVATE | off},
        "samplers": [name for name in names if name not in off],
        "max_tokens": limit,
        "n_predict": limit,
        "n_keep": shift.keep if shift else 0,
        "n_discard": shift.discard if shift else 0,
        "n_probs": fields.alternatives,
        **fields.model_dump(include={"stream", "timings_per_token", "post_sampling_probs"}),
        **_OFF,
    }


def all_settings(request: Request, fields: Generation) -> dict[str, Any]:
    assert request.sampling is not None
    tokenizer = request.prompt.model.tokenizer
    biases = by_id(request.sampling.logit_bias, tokenizer, len(tokenizer))
    return public_settings(request, fields) | {
        "stop": request.rules.words,
        "dry_sequence_breakers": request.sampling.dry_sequence_breakers,
        "logit_bias": [{"bias": max(bias, LOWEST), "token": id} for id, bias in biases],
        "grammar": request.constraint.grammar or "",
        **_NO_TRIGGERS,
    }


def joined(tokens: Sequence[Token]) -> str:
    return b"".join(token.piece for token in tokens).decode(errors="replace")
