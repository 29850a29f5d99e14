"""The server's routes, and the thread that serves them."""

import asyncio
import atexit
import logging
import socket
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeAlias

import uvicorn
from starlette.concurrency import run_in_threadpool
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route, Router, request_response
from starlette.types import ASGIApp

from llmlab.errors import LLMLabError, ServerError, gathering_warnings
from llmlab.records.log import Exchange, Traffic
from llmlab.server.generation import Call, ReplyFormat
from llmlab.server.http import (
    Guard,
    Json,
    as_json,
    describe_error,
    parse_body,
    parse_json,
    read_body,
)
from llmlab.server.info import Info
from llmlab.server.other_apis import Messages, Responses
from llmlab.server.replies import ChatCompletion, Native, TextCompletion
from llmlab.server.worker import as_prometheus

GENERATE: dict[str, type[ReplyFormat]] = {
    "/completion": Native,
    "/completions": Native,
    "/v1/completions": TextCompletion,
    "/v1/chat/completions": ChatCompletion,
    "/chat/completions": ChatCompletion,
    "/v1/responses": Responses,
    "/responses": Responses,
    "/v1/messages": Messages,
}
POST: dict[str, Callable[[Info, dict[str, Any]], Any]] = {
    "/tokenize": Info.tokenize,
    "/detokenize": Info.detokenize,
    "/apply-template": Info.apply_template,
    "/v1/messages/count_tokens": Info.count_tokens,
    "/lora-adapters": Info.set_adapters,
}
GET: dict[str, Callable[[Info], Any]] = {
    "/health": lambda info: {"status": "ok"},
    "/v1/health": lambda info: {"status": "ok"},
    "/props": Info.props,
    "/models": Info.models,
    "/v1/models": Info.models,
    "/slots": Info.slots,
    "/lora-adapters": Info.adapters,
}
# llama-server's other routes, by the first part of their path.
LACKING = {"embedding", "embeddings", "infill", "rerank", "reranking"}
LACKING |= {"audio", "slots", "props"}
GRACE = 2  # seconds, for clients to hear that the server is stopping
Handler: TypeAlias = Callable[[Request], Awaitable[Response]]


@dataclass(frozen=True)
class Routes:
    info: Info
    guard: Guard
    traffic: Traffic

    def app(self) -> ASGIApp:
        def route(path: str, handler: Handler, *methods: str) -> Route:
            return Route(path, partial(self._guarded, handler), methods=methods)

        routes = [
            route(path, partial(self._generate, kind), "POST") for path, kind in GENERATE.items()
        ]
        routes += [
            route(path, partial(self._post, answer), "POST") for path, answer in POST.items()
        ]
        routes += [route(path, partial(self._get, answer), "GET") for path, answer in GET.items()]
        routes += [route("/metrics", self._metrics, "GET")]
        refusal = request_response(partial(self._guarded, _refuse))
        router = Router([*routes, Mount("", refusal)], redirect_slashes=False, default=refusal)
        origins = list(self.guard.origins)
        return CORSMiddleware(router, origins, ["GET", "POST"], ["*"]) if origins else router

    async def _guarded(self, handler: Handler, request: Request) -> Response:
        """Run a handler once the guard allows the request. Any error is sent in llama-server's format."""
        path = request.scope["path"]
        try:
            self.guard.check(path, request.headers)
            return await handler(request)
        except Exception as error:
            problem = describe_error(error, self.info.reader.context.n_ctx)
            if not isinstance(error, LLMLabError):
                logging.getLogger("llmlab").exception("A request failed.")
            elif request.method == "POST" and not hasattr(request.state, "call"):
                # A wrong key or address is a fault worth seeing. A `Call` records its own.
                refusal = Exchange(path[:200], problem["code"], None, str(error))
                await run_in_threadpool(self.traffic.record, refusal)
            return as_json({"error": problem}, problem["code"])

    async def _generate(self, kind: type[ReplyFormat], request: Request) -> Response:
        call = request.state.call = Call(request, self.info.reader, self.info.worker, self.traffic)
        return await call.answer(kind, self.info.name)

    async def _post(self, answer: Callable[[Info, Json], Any], request: Request) -> Response:
        def work(body: bytes) -> Response:
            with gathering_warnings() as warnings:
                reply = answer(
                    self.info, (parse_json if answer is Info.set_adapters else parse_body)(body)
                )
            return as_json(reply, warnings=warnings)

        return await run_in_threadpool(work, await read_body(request))

    async def _get(self, answer: Callable[[Info], Any], request: Request) -> Response:
        return as_json(answer(self.info))

    async def _metrics(self, request: Request) -> Response:
        return Response(as_prometheus(self.info.metrics()), media_type="text/plain; version=0.0.4")


async def _refuse(request: Request) -> Response:
    """Answer a request that matches no route, with an error that says why."""
    path = request.scope["path"]
    if path.removeprefix("/v1").removeprefix("/").partition("/")[0] in LACKING:
        raise ServerError(
            f"llama-server has {request.method} {path:.80}, but llmlab does not.", 501
        )
    if path in {*GENERATE, *POST, *GET, "/metrics"}:
        raise ServerError(f"{path} takes {'POST' if path in GENERATE | POST else 'GET'}.", 405)
    advice = " For OpenAI's API, the base URL ends in one /v1." if "/v1/" in path[1:] else ""
    raise ServerError(f"There is no route {path!r:.80}.{advice}", 404)


class _Http(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Hang up on clients that have stopped sending or reading, so that their requests end.

        uvicorn's own time limit would cancel those requests, and log a traceback for each.
        """
        asyncio.get_running_loop().call_later(GRACE, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class Server(Traffic):
    """A server on its own thread. It runs until `stop`, the end of a `with` block, or Python's exit."""

    def __init__(self, listener: socket.socket, info: Info, guard: Guard, keep: int) -> None:
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        super().__init__(f"http://{f'[{host}]' if ':' in host else host}:{port}", keep)
        self.context, self._worker = info.reader.context, info.worker
        config = uvicorn.Config(
            Routes(info, guard, self).app(),
            interface="asgi3",
            loop="asyncio",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
        )
        self._http = _Http(config)
        self._thread = threading.Thread(target=self._http.run, args=[[listener]], daemon=True)
        self._thread.start()
        atexit.register(self.stop)

    def __repr__(self) -> str:
        return f"<Server at {self.url}{'' if self.is_running else ', stopped'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    @property
    def under_way(self) -> int:
        return len(self._worker.tasks)

    def stop(self) -> None:
        """Cancel the requests under way, and free the port. The records stay."""
        self._worker.close()
        self._http.should_exit = True
        self._thread.join()
        self.is_running = False
        atexit.unregister(self.stop)
        self.record()
