"""The table of routes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import request_response
from starlette.types import ASGIApp

from llmlab.engine.traffic import Exchange, Traffic
from llmlab.errors import LLMLabError, ServerError, gathering_warnings
from llmlab.server import wire
from llmlab.server.about import About
from llmlab.server.call import Call, Shape
from llmlab.server.compatible import ChatCompletion, TextCompletion
from llmlab.server.guard import Guard
from llmlab.server.metrics import as_prometheus
from llmlab.server.native import Native
from llmlab.server.problems import describe

GENERATE: dict[str, type[Shape]] = {
    "/completion": Native,
    "/completions": Native,
    "/v1/completions": TextCompletion,
    "/v1/chat/completions": ChatCompletion,
    "/chat/completions": ChatCompletion,
}
POST: dict[str, Callable[[About, dict[str, Any]], Any]] = {
    "/tokenize": About.tokenize,
    "/detokenize": About.detokenize,
    "/apply-template": About.apply_template,
}
GET: dict[str, Callable[[About], Any]] = {
    "/health": lambda about: {"status": "ok"},
    "/v1/health": lambda about: {"status": "ok"},
    "/props": About.props,
    "/models": About.models,
    "/v1/models": About.models,
    "/slots": About.slots,
    "/metrics": About.metrics,
}
# llama-server's other routes, by the first part of their path.
LACKING = {"embedding", "embeddings", "infill", "rerank", "reranking", "responses", "messages"}
LACKING |= {"audio", "lora-adapters", "slots", "props"}


@dataclass(frozen=True)
class Routes:
    about: About
    guard: Guard
    traffic: Traffic

    def app(self) -> ASGIApp:
        app, origins = request_response(self._respond), list(self.guard.origins)
        return CORSMiddleware(app, origins, ["GET", "POST"], ["*"]) if origins else app

    async def _respond(self, request: Request) -> Response:
        try:
            return await self._route(request)
        except Exception as error:
            if not isinstance(error, LLMLabError):
                logging.getLogger("llmlab").exception("A request failed.")
            problem = describe(error, self.about.desk.context.n_ctx)
            return wire.as_json({"error": problem}, problem["code"])

    async def _route(self, request: Request) -> Response:
        about, path = self.about, request.scope["path"]
        try:
            self.guard.check(path, request.headers)
            _check_route(request.method, path)
            if path in POST:
                return await run_in_threadpool(self._post, path, await wire.read_body(request))
        except LLMLabError as error:
            if request.method == "POST":  # a wrong key or address is a fault worth seeing
                refusal = Exchange(path[:200], describe(error)["code"], None, str(error))
                await run_in_threadpool(self.traffic.record, refusal)
            raise
        if path in GENERATE:
            call = Call(request, about.desk, about.worker, self.traffic)
            return await call.answer(GENERATE[path], about.name)
        if path == "/metrics":
            return Response(as_prometheus(about.metrics()), media_type="text/plain; version=0.0.4")
        return wire.as_json(GET[path](about))

    def _post(self, path: str, body: bytes) -> Response:
        with gathering_warnings() as warnings:
            reply = POST[path](self.about, wire.parse(body))
        return wire.as_json(reply, warnings=warnings)


def _check_route(method: str, path: str) -> None:
    if (method in ("GET", "HEAD") and path in GET) or (
        method == "POST" and path in GENERATE | POST
    ):
        return
    if path.removeprefix("/v1").removeprefix("/").partition("/")[0] in LACKING:
        raise ServerError(f"llama-server has {method} {path:.80}, but llmlab does not.", 501)
    if path in GET | GENERATE | POST:
        raise ServerError(f"{path} takes {'GET' if path in GET else 'POST'}.", 405)
    advice = " For OpenAI's API, the base URL ends in one /v1." if "/v1/" in path[1:] else ""
    raise ServerError(f"There is no route {path!r:.80}.{advice}", 404)
