"""Answering the routes that generate, as one reply or as a stream of events."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from llmlab.checks import some_of
from llmlab.errors import ServerError, gathering_warnings, warn
from llmlab.records.log import MOST_CHARACTERS, Exchange, Traffic
from llmlab.records.run import Run
from llmlab.records.step import Step
from llmlab.server.fields import Chat, Completion, read
from llmlab.server.http import as_event, as_json, as_stream, describe_error, parse_body, read_body
from llmlab.server.other_apis import InBlocks
from llmlab.server.replies import Native, TextCompletion
from llmlab.server.requests import RequestReader, count_replies
from llmlab.server.worker import Task, Worker

ReplyFormat = Native | TextCompletion
Event = tuple[Task, Step | None]  # None is the end


class Call:
    """One HTTP request to a route that generates, from its body to its last event."""

    def __init__(
        self, request: Request, reader: RequestReader, worker: Worker, traffic: Traffic
    ) -> None:
        self._request, self._reader, self._worker, self._traffic = request, reader, worker, traffic
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._tasks: list[Task] = []
        self._warnings: list[str] = []
        self._body = ""
        self._watcher: asyncio.Task[None] | None = None

    async def answer(self, kind: type[ReplyFormat], name: str) -> Response:
        try:
            body = await read_body(self._request)
            writer = kind(await run_in_threadpool(self._read, kind, body), name)
        except Exception as error:
            await run_in_threadpool(self._record, None, error)
            raise
        self._watcher = asyncio.create_task(self._watch())
        events = self._each_event()
        first = await anext(events)  # awaited here, so that an early error gets its HTTP status
        if writer.fields.stream:
            return as_stream(_lines(writer, first, events), self._warnings)
        async for _ in events:
            pass
        return await run_in_threadpool(
            lambda: as_json(writer.whole(self._tasks), 200, self._warnings)
        )

    def _read(self, kind: type[ReplyFormat], body: bytes) -> Chat | Completion:
        """Parse the body, and queue its sequences. It runs in the thread pool, since prompts take time."""
        self._body = body[: 4 * MOST_CHARACTERS].decode(errors="replace")[:MOST_CHARACTERS]
        with gathering_warnings() as self._warnings:
            given = parse_body(body)
            fields = read(kind.takes, kind.as_chat(given) if issubclass(kind, InBlocks) else given)
            assert isinstance(fields, Chat | Completion)
            with self._worker.places(count_replies(fields)) as fill:
                sequences = self._reader.sequences(fields)
                if unused := [*fields.unused(), *kind.unused(fields)]:
                    warn(f"These fields have no effect here: {some_of(unused)}.")
                self._tasks = [
                    Task(sequence, index, self._notify) for index, sequence in enumerate(sequences)
                ]
                fill(self._tasks)
        self._traffic.record()
        return fields

    def _notify(self, task: Task, step: Step | None) -> None:
        """Pass a step from the worker's thread to the event loop. A finished request is recorded first."""
        if step is None:
            self._record(task.sequence.run, task.sequence.error)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._events.put_nowait, (task, step))

    def _record(self, run: Run | None, error: Exception | None) -> None:
        problem: dict[str, Any] = describe_error(error) if error else {"code": 200, "message": None}
        facts = (problem["code"], run, problem["message"], tuple(self._warnings), self._body)
        self._traffic.record(Exchange(self._request.scope["path"], *facts))

    async def _watch(self) -> None:
        """Cancel the request when its client disconnects, which frees its slots or places in the queue."""
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        for task in self._tasks:  # a disconnect also follows a finished response
            task.sequence.cancel()

    async def _each_event(self) -> AsyncIterator[Event]:
        left = len(self._tasks)
        while left:
            task, step = await self._events.get()
            if step is None:
                left -= 1
                _check_ending(task)
            yield task, step


def _check_ending(task: Task) -> None:
    sequence = task.sequence
    if sequence.error:
        raise sequence.error
    if sequence.run and sequence.run.stop.kind == "cancelled":
        raise ServerError("The server is stopping.", 503)  # or the client has left, and cannot hear


async def _lines(
    writer: ReplyFormat, first: Event, rest: AsyncIterator[Event]
) -> AsyncIterator[str]:
    counts: Counter[int] = Counter()
    is_named = isinstance(writer, InBlocks)

    def lines_of(task: Task, step: Step | None) -> str:
        counts[task.index] += 1
        chunks = writer.chunks(task, step, counts[task.index]) if step else writer.endings(task)
        return "".join(as_event(chunk, is_named) for chunk in chunks)

    try:
        yield lines_of(*first)
        async for event in rest:
            yield lines_of(*event)
        yield writer.last_line
    except Exception as error:
        failure = {"type": "error"} if is_named else {}
        yield as_event(failure | {"error": describe_error(error)}, is_named)
