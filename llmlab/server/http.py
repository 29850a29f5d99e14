"""HTTP helpers: bodies, JSON, server-sent events, errors in llama-server's format, and access control."""

import errno
import hmac
import ipaddress
import json
import re
import socket
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from llmlab.checks import check_count, check_text
from llmlab.errors import InputError, LLMLabError, LongPromptError, ServerError

Json = dict[str, Any]
MAX_BODY_BYTES = 32 * 2**20
PUBLIC = {"/health", "/v1/health", "/models", "/v1/models"}  # need no key, as in llama-server
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


async def read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async for chunk in request.stream():  # a chunked body does not say how long it is
            body += chunk
            _check_size(len(body))
    except ClientDisconnect:
        raise InputError("The connection closed before the whole body had come.") from None
    return bytes(body)


def parse_json(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON: {error}.") from None


def parse_body(body: bytes) -> dict[str, Any]:
    """A body's JSON object. As in llama-server, null is a missing field, and 40.0 is a whole number."""
    given = parse_json(body)
    if not isinstance(given, dict):
        raise InputError(f"The body must be a JSON object, not {type(given).__name__}.")
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in given.items()
        if value is not None
    }


def as_json(value: object, status: int = 200, warnings: Sequence[str] = ()) -> Response:
    return Response(_dump(value), status, _headers(warnings), "application/json; charset=utf-8")


def as_stream(events: AsyncIterator[str], warnings: Sequence[str]) -> Response:
    return StreamingResponse(events, 200, _headers(warnings), "text/event-stream")


def as_event(value: Json, is_named: bool = False) -> str:
    name = f"event: {value['type']}\n" if is_named else ""
    return f"{name}data: {_dump(value)}\n\n"


def _dump(value: object) -> str:
    """Compact JSON, in ASCII so that no character of a reply can be taken for the end of a line."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _headers(warnings: Sequence[str]) -> dict[str, str]:
    """The llmlab-warnings header. It is JSON, which keeps any quoted input to one line of ASCII."""
    return {"llmlab-warnings": _dump([text[:300] for text in warnings[:4]])} if warnings else {}


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        limit = f"the limit is {MAX_BODY_BYTES:,}"
        raise ServerError(f"The body has at least {size:,} bytes, and {limit}.", 413)


def describe_error(error: Exception, n_ctx: int = 0) -> dict[str, Any]:
    if not isinstance(error, LLMLabError):
        error = ServerError(f"llmlab failed with {type(error).__name__}: {error}", 500)
    code = (error.status or 500) if isinstance(error, ServerError) else 400
    problem = {
        "code": code,
        "message": str(error),
        "type": _ERROR_TYPES.get(code, "invalid_request_error"),
    }
    if isinstance(error, LongPromptError):
        sizes = {"n_prompt_tokens": error.tokens, "n_ctx": n_ctx}
        return problem | {"type": "exceed_context_size_error", **sizes}
    return problem


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True, repr=False)
class Guard:
    """Access control: checks a request's Host, its Origin if it is from a web page, and its API key."""

    keys: Collection[str]
    origins: Collection[str]
    hosts: Collection[str]  # the names that it answers to, beside those of loopback

    def check(self, path: str, headers: Headers) -> None:
        # A web page can point its own name at 127.0.0.1. It then sends no Origin, but that name.
        host = re.sub(r":\d*$", "", headers.get("host", "localhost")).strip("[]").lower()
        if not is_loopback(host) and not {host, "*"} & {*self.hosts}:
            advice = "To allow it, start the server with --allowed-hosts."
            raise ServerError(
                f"This server does not answer to the name {host!r:.200}. {advice}", 403
            )
        # A browser would hide the reply from such a page, but it would still send the request.
        origin = headers.get("origin")
        if origin is not None and not {origin, "*"} & {*self.origins}:
            advice = "To allow it, start the server with --cors-origins."
            raise ServerError(f"The origin {origin!r:.200} may not use this server. {advice}", 403)
        if self.keys and path not in PUBLIC and not self._has_key(headers):
            raise ServerError("Invalid API Key. Send it as: Authorization: Bearer KEY", 401)

    def _has_key(self, headers: Headers) -> bool:
        given = headers.get("authorization") or headers.get("x-api-key", "")
        given = given[7:] if given.lower().startswith("bearer ") else given
        return any(hmac.compare_digest(given.strip().encode(), key.encode()) for key in self.keys)


def listen(host: str, port: int) -> socket.socket:
    """Open the listening socket. This is not left to uvicorn's thread, so that the caller gets any error."""
    check_count("port", port, high=65535)
    check_text("host", host)
    if not (host := host.strip()) or not host.isascii():
        raise InputError("host must be ASCII text, and not empty.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        advice = "Stop the server that has it, or choose another port; 0 takes any that is free."
        advice = advice if error.errno == errno.EADDRINUSE else "Check the host and the port."
        raise ServerError(f"Cannot listen on {host}:{port}: {error.strerror}. {advice}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token goes out at once
    return listener
