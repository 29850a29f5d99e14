"""Replies in llama-server's own shape."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any, ClassVar

from llmlab.engine.step import Step
from llmlab.server import parts
from llmlab.server.fields import Completion, Generation
from llmlab.server.wire import Json
from llmlab.server.worker import Ticket
from llmlab.stopping.rules import StopKind


@dataclass
class Native:
    """Every shape has these methods: `whole`, or for a stream `chunks` and then `endings`."""

    takes: ClassVar[type[Generation]] = Completion
    last_line: ClassVar[str] = ""
    fields: Generation
    name: str

    @staticmethod
    def unused(fields: Generation) -> Iterator[str]:
        """The fields that only another shape has a place for."""
        if fields.verbose:
            yield "verbose"

    def whole(self, tickets: Sequence[Ticket]) -> Any:
        replies = list(map(self.final, tickets))
        return replies if len(replies) > 1 else replies[0]

    def chunks(self, ticket: Ticket, step: Step, count: int) -> Iterator[Json]:
        """`step` is the reply's token number `count`, from 1."""
        chunk = self._start(ticket, step.text, [step.token.id], count) | {"id_slot": -1}
        if self.fields.timings_per_token:
            chunk["timings"] = parts.timings(ticket)
        yield chunk | self._probabilities([step])

    def endings(self, ticket: Ticket) -> Iterator[Json]:
        yield self.final(ticket)

    def _start(self, ticket: Ticket, text: str, ids: list[int], count: int) -> Json:
        return {
            "index": ticket.index,
            "content": text,
            "tokens": ids,
            "stop": False,
            "tokens_predicted": count,
            "tokens_evaluated": len(ticket.job.request.prompt.tokens),
        }

    def final(self, ticket: Ticket) -> Json:
        run, fields = ticket.job.run, self.fields
        assert run is not None
        assert run.cache.slot is not None
        is_full, whole = run.stop.kind == StopKind.CONTEXT, not fields.stream
        ids = run.ids if whole and fields.return_tokens else []
        reply = self._start(ticket, run.text if whole else "", ids, len(run.steps)) | {
            "id_slot": run.cache.slot,
            "stop": True,
            "model": self.name,
            "generation_settings": parts.all_settings(run.request, fields),
            # The system prompt is left out, since it is not this client's.
            "prompt": parts.joined(run.prompt.tokens[run.prompt.shared :]),
            "has_new_line": "\n" in run.text,
            "truncated": is_full or bool(run.shifts),
            "stop_type": "limit" if is_full else run.stop.kind,
            "stopping_word": run.stop.word or "",
            "tokens_cached": run.slot_lengths[run.cache.slot],
            "timings": parts.timings(ticket),
            **(self._probabilities(parts.steps_of_text(run)) if whole else {}),
        }
        paths = fields.response_fields if isinstance(fields, Completion) else []
        return _only(reply, paths) if paths else reply

    def _probabilities(self, steps: Sequence[Step]) -> Json:
        if not self.fields.alternatives or not steps:
            return {}
        return {"completion_probabilities": parts.probabilities(steps, self.fields)}


def _only(reply: Json, paths: Sequence[str]) -> Json:
    """A path is like "timings/cache_n". One that leads nowhere is left out."""
    found = {}
    for path in paths:
        with suppress(KeyError, TypeError):
            found[path] = reduce(getitem, path.split("/"), reply)
    return found
