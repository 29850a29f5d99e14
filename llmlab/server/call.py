"""One request for replies, from its body to its last event."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from llmlab.checks import some_of
from llmlab.engine.run import Run
from llmlab.engine.step import Step
from llmlab.engine.traffic import MOST_CHARACTERS, Exchange, Traffic
from llmlab.errors import ServerError, gathering_warnings, warn
from llmlab.server import wire
from llmlab.server.compatible import TextCompletion
from llmlab.server.fields import Chat, Completion, read
from llmlab.server.native import Native
from llmlab.server.orders import Desk, count_replies
from llmlab.server.problems import describe
from llmlab.server.worker import Ticket, Worker

Shape = Native | TextCompletion
Event = tuple[Ticket, Step | None]  # None is the end


class Call:
    def __init__(self, request: Request, desk: Desk, worker: Worker, traffic: Traffic) -> None:
        self._request, self._desk, self._worker, self._traffic = request, desk, worker, traffic
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._tickets: list[Ticket] = []
        self._warnings: list[str] = []
        self._body = ""
        self._watcher: asyncio.Task[None] | None = None

    async def answer(self, kind: type[Shape], name: str) -> Response:
        try:
            body = await wire.read_body(self._request)
            shape = kind(await run_in_threadpool(self._order, kind, body), name)
        except Exception as error:
            await run_in_threadpool(self._record, None, error)
            raise
        self._watcher = asyncio.create_task(self._watch())
        events = self._each_event()
        first = await anext(events)  # an error by then can still have its own status
        if shape.fields.stream:
            return wire.as_stream(_lines(shape, first, events), self._warnings)
        async for _ in events:
            pass
        return await run_in_threadpool(
            lambda: wire.as_json(shape.whole(self._tickets), 200, self._warnings)
        )

    def _order(self, kind: type[Shape], body: bytes) -> Chat | Completion:
        """On a thread of the pool, since templates and tokenizers take time."""
        self._body = body[: 4 * MOST_CHARACTERS].decode(errors="replace")[:MOST_CHARACTERS]
        with gathering_warnings() as self._warnings:
            fields = read(kind.takes, wire.parse(body))
            assert isinstance(fields, Chat | Completion)
            with self._worker.places(count_replies(fields)) as fill:
                jobs = self._desk.jobs(fields)
                if unused := [*fields.unused(), *kind.unused(fields)]:
                    warn(f"These fields have no effect here: {some_of(unused)}.")
                self._tickets = [Ticket(job, index, self._tell) for index, job in enumerate(jobs)]
                fill(self._tickets)
        self._traffic.record()
        return fields

    def _tell(self, ticket: Ticket, step: Step | None) -> None:
        """On the worker's thread. A request is on record by the time that its client has a reply."""
        if step is None:
            self._record(ticket.job.run, ticket.job.error)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._events.put_nowait, (ticket, step))

    def _record(self, run: Run | None, error: Exception | None) -> None:
        problem: dict[str, Any] = describe(error) if error else {"code": 200, "message": None}
        facts = (problem["code"], run, problem["message"], tuple(self._warnings), self._body)
        self._traffic.record(Exchange(self._request.scope["path"], *facts))

    async def _watch(self) -> None:
        """A client that leaves frees its slots, or its places in the queue."""
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        for ticket in self._tickets:  # this also comes once the response is whole
            ticket.job.cancelled = True

    async def _each_event(self) -> AsyncIterator[Event]:
        left = len(self._tickets)
        while left:
            ticket, step = await self._events.get()
            if step is None:
                left -= 1
                _check_ending(ticket)
            yield ticket, step


def _check_ending(ticket: Ticket) -> None:
    job = ticket.job
    if job.error:
        raise job.error
    if job.run and job.run.stop.kind == "cancelled":
        raise ServerError("The server is stopping.", 503)  # or the client has left, and cannot hear


async def _lines(shape: Shape, first: Event, rest: AsyncIterator[Event]) -> AsyncIterator[str]:
    counts: Counter[int] = Counter()

    def lines_of(ticket: Ticket, step: Step | None) -> str:
        counts[ticket.index] += 1
        chunks = shape.chunks(ticket, step, counts[ticket.index]) if step else shape.endings(ticket)
        return "".join(map(wire.as_event, chunks))

    try:
        yield lines_of(*first)
        async for event in rest:
            yield lines_of(*event)
        yield shape.last_line
    except Exception as error:
        yield wire.as_event({"error": describe(error)})
