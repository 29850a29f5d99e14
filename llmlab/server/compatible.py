"""Replies in the shapes of OpenAI's API, as llama-server writes them."""

import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, ClassVar

from llmlab.engine.run import Run
from llmlab.engine.step import Step
from llmlab.server import parts
from llmlab.server.fields import Chat, Completion, Generation
from llmlab.server.native import Native
from llmlab.server.wire import Json
from llmlab.server.worker import Ticket
from llmlab.stopping.rules import StopKind

BUILD = f"llmlab-{version('llmlab')}"


@dataclass
class TextCompletion:
    takes: ClassVar[type[Generation]] = Completion
    last_line: ClassVar[str] = "data: [DONE]\n\n"
    fields: Generation
    name: str
    id: str = field(default_factory=lambda: f"chatcmpl-{secrets.token_hex(16)}")

    @staticmethod
    def unused(fields: Generation) -> Iterator[str]:
        """The fields that only llama-server's own shape has a place for."""
        for name in ("return_tokens", "response_fields"):
            if getattr(fields, name, None) and not fields.verbose:
                yield f"{name} (without verbose)"

    def whole(self, tickets: Sequence[Ticket]) -> Any:
        choices = [
            self._choice(ticket, run.text, parts.steps_of_text(run), _reason(run))
            for ticket, run in zip(tickets, map(_run, tickets), strict=True)
        ]
        first = tickets[0]  # as in llama-server, the rest is about the first reply alone
        reply = self._reply(choices, usage=self._usage(first), timings=parts.timings(first))
        return reply | self._verbose(first)

    def chunks(self, ticket: Ticket, step: Step, count: int) -> Iterator[Json]:
        timed = {"timings": parts.timings(ticket)} if self.fields.timings_per_token else {}
        yield self._reply([self._choice(ticket, step.text, [step])], **timed)

    def endings(self, ticket: Ticket) -> Iterator[Json]:
        choice = self._choice(ticket, "", [], _reason(_run(ticket)))
        last = self._reply([choice], usage=self._usage(ticket), timings=parts.timings(ticket))
        yield last | self._verbose(ticket)

    def _verbose(self, ticket: Ticket) -> Json:
        """The same reply in llama-server's own shape, which says more."""
        native = Native(self.fields, self.name)
        return {"__verbose": native.final(ticket)} if self.fields.verbose else {}

    def _kind(self) -> str:
        return "text_completion"

    def _choice(
        self, ticket: Ticket, text: str, steps: Sequence[Step], reason: str | None = None
    ) -> Json:
        is_wanted = steps and self.fields.alternatives
        logprobs = {"content": parts.probabilities(steps, self.fields)} if is_wanted else None
        return {"index": ticket.index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _reply(self, choices: list[Json], **more: Any) -> Json:
        about = {"id": self.id, "object": self._kind(), "created": int(time.time())}
        return {
            **about,
            "model": self.name,
            "system_fingerprint": BUILD,
            "choices": choices,
            **more,
        }

    def _usage(self, ticket: Ticket) -> Json:
        run = _run(ticket)
        return {
            "prompt_tokens": len(run.prompt.tokens),
            "completion_tokens": len(run.steps),
            "total_tokens": len(run.prompt.tokens) + len(run.steps),
            "prompt_tokens_details": {"cached_tokens": run.cache.reused},
        }


class ChatCompletion(TextCompletion):
    takes = Chat

    def chunks(self, ticket: Ticket, step: Step, count: int) -> Iterator[Json]:
        if count == 1:
            yield self._opening(ticket)
        if step.text or self.fields.alternatives:
            yield from super().chunks(ticket, step, count)

    def endings(self, ticket: Ticket) -> Iterator[Json]:
        if not _run(ticket).steps:
            yield self._opening(ticket)
        last = self._reply([self._choice(ticket, "", [], _reason(_run(ticket)))])
        last |= self._verbose(ticket)
        if self.fields.stream_options.include_usage:
            yield last
            last = self._reply([], usage=self._usage(ticket))
        yield last | {"timings": parts.timings(ticket)}

    def _kind(self) -> str:
        return "chat.completion.chunk" if self.fields.stream else "chat.completion"

    def _opening(self, ticket: Ticket) -> Json:
        delta = {"role": "assistant", "content": None}
        return self._reply([self._choice(ticket, "", []) | {"delta": delta}])

    def _choice(
        self, ticket: Ticket, text: str, steps: Sequence[Step], reason: str | None = None
    ) -> Json:
        choice = super()._choice(ticket, text, steps, reason)
        del choice["text"]
        if not choice["logprobs"]:
            del choice["logprobs"]
        if self.fields.stream:
            return choice | {"delta": {"content": text} if steps else {}}
        return choice | {"message": {"role": "assistant", "content": text}}


def _run(ticket: Ticket) -> Run:
    assert ticket.job.run is not None
    return ticket.job.run


def _reason(run: Run) -> str:
    return "stop" if run.stop.kind in (StopKind.EOS, StopKind.WORD) else "length"
