"""JSON and events, in and out."""

import json
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from llmlab.errors import InputError, ServerError

Json = dict[str, Any]
MAX_BODY_BYTES = 32 * 2**20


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


def parse(body: bytes) -> dict[str, Any]:
    """As in llama-server, null is the same as leaving a field out, and 40.0 is a whole number."""
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON: {error}.") from None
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


def as_event(value: object) -> str:
    return f"data: {_dump(value)}\n\n"


def _dump(value: object) -> str:
    """In ASCII, so that no character of a reply can be taken for the end of an event's line."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _headers(warnings: Sequence[str]) -> dict[str, str]:
    """As JSON, which keeps a client's own words to one line of ASCII."""
    return {"llmlab-warnings": _dump([text[:300] for text in warnings[:4]])} if warnings else {}


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        limit = f"the limit is {MAX_BODY_BYTES:,}"
        raise ServerError(f"The body has at least {size:,} bytes, and {limit}.", 413)
