"""Logs of requests: JSON Lines, or what `llama-server -v` prints."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from llmlab.errors import FileError
from llmlab.files import reporting
from llmlab.prompts import apis

MAX_ROW_BYTES = 32 * 2**20
VERSION_KEY, VERSION = "llmlab_log", 1  # in each row that the proxy writes
_STAMP = rb"(?:\x1b\[[\d;]*m|[\d.]+ |[A-Z] )*"  # a colour, a time and a level
_OF_THE_SERVER = re.compile(
    _STAMP + rb"srv +\S+ (?:http: )?(done request|request|response|streamed chunk): *"
)


@dataclass(frozen=True)
class Row:
    """One request, and what is known of its answer."""

    line: int | None  # in the log
    body: Mapping[str, Any]
    response: Any = None  # an object, a stream's events, or text
    route: str | None = None
    status: int | None = None
    time: datetime = field(default_factory=datetime.now)
    has_left: bool = False  # whether the client hung up first


@dataclass(frozen=True)
class BadRow:
    line: int
    why: str

    def __str__(self) -> str:
        return f"Line {self.line} {self.why}"


def read_log(path: Path) -> Iterator[Row | BadRow]:
    """The rows, one at a time. Those with no time of their own all get the same one."""
    with reporting("read", path), path.open("rb") as file:
        start = file.peek(2**16)
        if start.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise FileError(f"{path} is not UTF-8. Save it as UTF-8.")
        read = _server_log if is_of_the_server(start) else _json_lines
        yield from read(_lines(file), datetime.now())


def is_of_the_server(start: bytes) -> bool:
    """Whether a file that starts so was printed by llama-server."""
    return bool(
        re.search(rb"(?m)^" + _STAMP + rb"(srv  |llama_|ggml_|load_|main: |build: )", start)
    )


def _lines(file: BinaryIO) -> Iterator[tuple[int, bytes | None]]:
    """Each line with its number. One that is too long is None, and is never held whole."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), b""), 1):
        rest = line if len(line) > MAX_ROW_BYTES else b""
        while rest and not rest.endswith(b"\n"):
            rest = file.readline(2**20)
        yield number, None if len(line) > MAX_ROW_BYTES else line


def _json_lines(lines: Iterator[tuple[int, bytes | None]], now: datetime) -> Iterator[Row | BadRow]:
    for number, line in lines:
        if line is None or line.strip(b"\xef\xbb\xbf \t\r\n"):
            value = _parsed(number, line)
            yield value if isinstance(value, BadRow) else as_row(value, number, now)


def _parsed(number: int, line: bytes | None) -> Any:
    if line is None:
        return BadRow(number, f"is longer than the limit of {MAX_ROW_BYTES:,} bytes.")
    try:
        return json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        return BadRow(number, "is not UTF-8. Save the log as UTF-8.")
    except (ValueError, RecursionError) as error:
        return BadRow(
            number, f"is not valid JSON: {getattr(error, 'msg', 'it is nested too deeply')}."
        )


def as_row(value: Any, number: int, now: datetime) -> Row | BadRow:
    """From a request's body, or from {"request": ..., "response": ...}."""
    whole = value if isinstance(value, dict) and "request" in value else {"request": value}
    if whole.get(VERSION_KEY, VERSION) != VERSION:
        return BadRow(number, "was written by a later llmlab. Upgrade to read it.")
    body, route, status = whole["request"], whole.get("route"), whole.get("status")
    with suppress(ValueError, RecursionError):
        body = json.loads(body) if isinstance(body, str) else body
    if not isinstance(body, dict) or not body.keys() & {"messages", "input", "prompt"}:
        return BadRow(number, "is not a request: it has no messages, input or prompt.")
    with suppress(ValueError):
        now = datetime.fromisoformat(str(whole.get("time")))
    facts = (route if isinstance(route, str) else None, status if type(status) is int else None)
    return Row(number, body, whole.get("response"), *facts, now, whole.get("left") is True)


def error_events(response: Any) -> list[Any]:
    """The errors in a response, or among a stream's events."""
    events = response if isinstance(response, list) else [response]
    return [event for event in events if isinstance(event, dict) and event.get("error")]


def first_event(row: Row) -> Mapping[str, Any]:
    first = row.response[0] if isinstance(row.response, list) and row.response else row.response
    return first if isinstance(first, dict) else {}


def api_of(row: Row) -> str | None:
    """The request's API: by its route, or else by its response, or else by its fields."""
    if row.route:
        return next(
            (each for each in apis.ROUTES if row.route.endswith(each.removeprefix("/v1"))), None
        )
    answer, fields = first_event(row), row.body.keys()
    if "choices" in answer:
        return apis.CHAT
    looks_like_openais = fields & {"max_tokens", "temperature", "stream_options", "input"}
    if "done" in answer or (fields & {"options", "think", "keep_alive"} and not looks_like_openais):
        return apis.OLLAMA_CHAT if "messages" in fields else apis.OLLAMA_GENERATE
    is_anthropics = str(answer.get("type")).startswith("message") or fields >= {
        "system",
        "max_tokens",
    }
    return apis.MESSAGES if is_anthropics and "messages" in fields else None


def is_for_a_reply(route: str) -> bool:
    return bool(re.search(r"/(completions?|responses|messages|api/chat|api/generate)/?$", route))


def _server_log(lines: Iterator[tuple[int, bytes | None]], now: datetime) -> Iterator[Row | BadRow]:
    """The server logs a request's route, its body and its response. A stream's events come after those."""
    row: dict[str, Any] = {}
    texts, at = list[bytes](), 0
    for number, kind, text in chain(_entries(lines), [(0, b"end", b"")]):
        done = re.match(rb"POST (\S+) \S+ (\d+)", text or b"") if kind == b"done request" else None
        route = done[1].decode(errors="replace") if done else ""
        if "request" in row and (is_for_a_reply(route) or kind == b"end"):
            response = b"\n".join(texts).decode(errors="replace").strip()
            is_mixed = (
                len(set(re.findall(r'"id":"(chatcmpl-\w+)', response))) > 1
            )  # with another stream
            row["response"] = None if is_mixed else response
            yield row["request"] if isinstance(row["request"], BadRow) else as_row(row, at, now)
        if done and is_for_a_reply(route):
            row, texts = {"route": route, "status": int(done[2])}, []
        elif kind == b"request" and row and "request" not in row:
            row["request"], at = _parsed(number, text), number
        elif kind == b"streamed chunk" or (kind == b"response" and not texts):
            texts.append(text or b"")


def _entries(
    lines: Iterator[tuple[int, bytes | None]],
) -> Iterator[tuple[int, bytes, bytes | None]]:
    """The entries that we read: each one's line, kind and text. A body may run over several lines."""
    number, kind, parts = 0, b"", list[bytes]()
    for at, line in chain(lines, [(0, b"the end")]):
        if kind and line is not None and re.match(rb'[\s{}\[\]"]|data:|event:', line):
            parts.append(line)
            continue
        if kind:
            yield number, kind, re.sub(rb"\x1b\[[\d;]*m", b"", b"".join(parts)).strip()
        if line is None:
            yield at, b"request", None
        start = _OF_THE_SERVER.match(line or b"")
        number, kind, parts = (
            (at, start[1], [start.string[start.end() :]]) if start else (0, b"", [])
        )
