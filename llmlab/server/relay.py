"""The proxy's own process, which passes bytes on and does nothing else.

Explaining a long request takes time, and Python runs one thread at a time. In a process apart, no
token has to wait for that. It reads its settings from stdin, writes a line of JSON to stdout for each
request that asked for a reply, and ends at the next line on stdin, or when that closes.
"""

import asyncio
import json
import os
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import httpx
import uvicorn
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from llmlab.errors import FileError, LLMLabError, ServerError
from llmlab.files import first_bytes, reporting
from llmlab.parsing.reported import stream_lines
from llmlab.server.http import MAX_BODY_BYTES, Guard, as_json, describe_error, is_loopback, listen
from llmlab.traffic.log import VERSION, VERSION_KEY, error_events, is_for_a_reply

# These headers are about one connection, so each side of a proxy has its own.
HOP_BY_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-connection",
    b"te",
    b"upgrade",
    b"expect",
    b"host",
}
_SECRET = re.compile("authorization|cookie|key|token|secret|password", re.IGNORECASE)
_KEY_FIELD = re.compile("api.?key|authorization|(extra_)?headers|cookies?", re.IGNORECASE)


@dataclass
class Seen:
    """A copy of what passed, up to the limit on a body."""

    route: str
    headers: Headers
    query: str
    status: int = 0
    encoding: str = "identity"
    request: bytearray = field(default_factory=bytearray)
    response: bytearray = field(default_factory=bytearray)
    has_left: bool = False
    time: datetime = field(default_factory=datetime.now)


class Relay:
    def __init__(self, url: str, guard: Guard, log: int | None) -> None:
        self._url, self._guard, self._log = httpx.URL(url), guard, log
        # A bare transport follows no redirect, keeps no cookie, and heeds no proxy in the environment.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._transport = httpx.AsyncHTTPTransport(limits=limits)
        self.recorder = ThreadPoolExecutor(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        seen = Seen(scope["path"], Headers(scope=scope), scope["query_string"].decode("latin-1"))
        try:
            self._guard.check(seen.route, seen.headers)
            await self._pass_on(scope, receive, send, seen)
        except (LLMLabError, httpx.HTTPError) as error:
            if (
                not seen.status
            ):  # if it had begun, the client sees the reply break off, as it would have
                if not isinstance(error, LLMLabError):
                    error = ServerError(f"The proxy got no answer from {self._url} ({error}).", 502)
                refusal = as_json({"error": describe_error(error)}, error.status or 400)
                seen.status, seen.response = refusal.status_code, bytearray(refusal.body)
                await refusal(scope, receive, send)
        finally:
            if scope["method"] == "POST" and is_for_a_reply(seen.route):
                self.recorder.submit(self._record, seen)

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send, seen: Seen) -> None:
        prefix, query = self._url.raw_path.rstrip(b"/"), scope["query_string"]
        if not seen.route.startswith("/") or (prefix and ".." in seen.route.split("/")):
            raise ServerError(f"This proxy passes requests on only to {self._url}.", 400)
        target = prefix + scope["raw_path"] + (b"?" + query if query else b"")
        pieces: asyncio.Queue[bytes | None] = asyncio.Queue(16)

        async def watch() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                _copy(seen.request, message.get("body", b""))
                await pieces.put(message.get("body", b""))
                if not message.get("more_body"):
                    await pieces.put(None)

        async def body() -> Any:
            while (piece := await pieces.get()) is not None:
                yield piece

        headers = [
            (b"Host", self._url.netloc),
            *(h for h in scope["headers"] if h[0] not in HOP_BY_HOP),
        ]
        request = httpx.Request(scope["method"], self._url, headers=headers, stream=_Stream(body()))
        request.extensions = {"target": target, "timeout": {"connect": 10}}
        watcher, answer = (
            asyncio.create_task(watch()),
            asyncio.create_task(self._answer(request, send, seen)),
        )
        await asyncio.wait([watcher, answer], return_when=asyncio.FIRST_COMPLETED)
        watcher.cancel()
        seen.has_left = answer.cancel()  # which hangs up on the server, so that it stops generating
        with suppress(asyncio.CancelledError):
            await answer

    async def _answer(self, request: httpx.Request, send: Send, seen: Seen) -> None:
        response = await self._transport.handle_async_request(request)
        try:
            headers = [(k, v) for k, v in response.headers.raw if k.lower() not in HOP_BY_HOP]
            seen.status, seen.encoding = (
                response.status_code,
                response.headers.get("content-encoding", ""),
            )
            await send({"type": "http.response.start", "status": seen.status, "headers": headers})
            async for piece in response.aiter_raw():
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                _copy(seen.response, piece)
        finally:
            await response.aclose()
        await send({"type": "http.response.body"})

    def _record(self, seen: Seen) -> None:
        """Append the row to the log in one write, so that a kill cuts at most that line."""
        row: dict[str, Any] = {
            VERSION_KEY: VERSION,
            "time": seen.time.isoformat(),
            "route": seen.route,
        }
        row |= {"status": seen.status or None, "left": seen.has_left}
        body = _values(seen.request, seen.headers.get("content-encoding", ""))
        row["request"] = (
            _without_key_fields(body) if isinstance(body, dict) else "(not a JSON object)"
        )
        row["response"] = _values(seen.response, seen.encoding)
        if seen.status >= 400 or error_events(row["response"]):  # which may quote the key
            row["response"] = _blanked(row["response"], _secrets_of(seen))
        line, problem = (json.dumps(row) + "\n").encode(), None
        try:
            while line and self._log is not None:
                line = line[os.write(self._log, line) :]
        except OSError as error:
            problem = f"the log, which could not be written ({error.strerror})"
        key = seen.headers.get("authorization", "").rpartition(" ")[2] or seen.headers.get(
            "x-api-key"
        )
        print(json.dumps({"row": row, "key": key, "problem": problem}), flush=True)


class _Stream(httpx.AsyncByteStream):
    def __init__(self, pieces: Any) -> None:
        self._pieces = pieces

    def __aiter__(self) -> Any:
        return self._pieces


def _copy(kept: bytearray, piece: bytes) -> None:
    if len(kept) <= MAX_BODY_BYTES:
        kept += piece


def _values(data: bytearray, encoding: str) -> Any:
    """A body's JSON, or a stream's events as a list, or else its start as text."""
    if len(data) > MAX_BODY_BYTES:
        return f"(more than {MAX_BODY_BYTES:,} bytes)"
    try:
        text = httpx.Response(200, headers={"content-encoding": encoding}, content=bytes(data)).text
    except httpx.DecodingError:
        return f"(bytes in {encoding:.40})"
    events = []
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, RecursionError):  # the last event may be cut
        for line in stream_lines(text):
            events.append(json.loads(line))
    return events or text[:2000]


def _without_key_fields(body: dict[str, Any]) -> dict[str, Any]:
    """Some clients put a key in the body, or in a tool that the server is to call for them."""
    kept = {name: value for name, value in body.items() if not _KEY_FIELD.fullmatch(name)}
    for name, value in kept.items():
        if name == "tools" and isinstance(value, list):
            kept[name] = [_without_key_fields(t) if isinstance(t, dict) else t for t in value]
        elif name in ("extra_body", "metadata", "options") and isinstance(value, dict):
            kept[name] = _without_key_fields(value)
    return kept


def _secrets_of(seen: Seen) -> list[str]:
    headers = "; ".join(value for name, value in seen.headers.items() if _SECRET.search(name))
    words = (each.rpartition(" ")[2] for each in re.split("[;&]", f"{headers};{seen.query}"))
    values = {part for word in words for part in (word, word.partition("=")[2])}
    return sorted((v for each in values for v in {each, unquote(each)} if len(v) > 3), key=len)[
        ::-1
    ]


def _blanked(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {name: _blanked(item, secrets) for name, item in value.items()}
    if isinstance(value, list):
        return [_blanked(item, secrets) for item in value]
    for secret in secrets if isinstance(value, str) else ():
        value = value.replace(secret, "***")
    return value


def open_log(path: Path) -> int:
    """Open a log to append to. A new one is for its owner alone, since it holds whole conversations."""
    if first_bytes(path, 1) not in (b"", b"{"):
        raise FileError(f"{path} is there already, and is not a log. Choose another name.")
    with reporting("write", path):
        log = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        if (
            os.fstat(log).st_size
            and os.lseek(log, -1, os.SEEK_END) >= 0
            and os.read(log, 1) != b"\n"
        ):
            os.write(log, b"\n")  # after a line that a kill has cut
    return log


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the program that started this one
    settings = json.loads(sys.stdin.readline())
    try:
        listener = listen(settings["host"], settings["port"])
        log = open_log(Path(settings["log"])) if settings["log"] else None
    except LLMLabError as error:
        print(json.dumps({"error": str(error)}), flush=True)
        return
    host, port = listener.getsockname()[:2]
    guard = Guard((), ["*"], [settings["host"].lower() if is_loopback(host) else "*"])
    relay = Relay(settings["url"], guard, log)
    config = uvicorn.Config(
        relay,
        interface="asgi3",
        loop="asyncio",
        http="h11",
        lifespan="off",
        ws="none",
        log_config=None,
        server_header=False,  # the server's own pass through
        date_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listener]])
    thread.start()
    print(json.dumps({"host": host, "port": port}), flush=True)
    sys.stdin.readline()
    server.should_exit = True
    thread.join()
    relay.recorder.shutdown()


if __name__ == "__main__":
    main()
