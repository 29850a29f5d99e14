"""`llmlab.proxy`: starts the relay, and explains each request that has passed through it."""

import atexit
import json
import logging
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import httpx

from llmlab.checks import check_text
from llmlab.client.connection import Connection, address
from llmlab.errors import InputError, ServerError, UnsupportedError, warn
from llmlab.files import without_secrets
from llmlab.model import Model
from llmlab.server.http import is_loopback
from llmlab.templates.environment import LLAMA_CPP, OLLAMA, TRANSFORMERS
from llmlab.traffic import asked
from llmlab.traffic.following import Follower
from llmlab.traffic.log import BadRow, Row, as_row
from llmlab.traffic.reader import Reader
from llmlab.traffic.session import Session

CLOSING_SECONDS = 20  # to finish explaining
MOST_WAITING = 256  # requests that are yet to be explained. Any more are only passed on and logged


class Proxy(Session):
    """A running proxy. It goes on until `close`, the end of a `with` block, or Python's exit."""

    def __init__(
        self,
        url: str,
        model: Model | None,
        server: str | None,
        where: Mapping[str, Any],
        log: Path | None,
        keep: int,
    ) -> None:
        super().__init__(model, server, keep=keep)
        self.upstream, self.is_running = _root(url), True
        self._is_abandoned = False
        self._key: str | None = None  # the client's, with which we may ask the server too
        self._kind: tuple[str, Mapping[str, Any]] | None = None  # its engine, and its /props
        self._waiting: queue.Queue[Any] = queue.Queue()
        folders = [str(Path(__file__).parents[2]), *filter(os.path.isabs, sys.path)]
        self._relay = subprocess.Popen(
            [sys.executable, "-P", "-m", "llmlab.server.relay"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)},
            text=True,
        )
        assert self._relay.stdin and self._relay.stdout  # noqa: PT018
        settings = {**where, "url": self.upstream, "log": log and str(log)}
        print(json.dumps(settings, default=str), file=self._relay.stdin, flush=True)
        started = json.loads(
            self._relay.stdout.readline() or '{"error": "The proxy did not start."}'
        )
        if "error" in started:
            self._relay.communicate()
            raise ServerError(started["error"])
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(started["host"], started["host"])
        self.url = str(httpx.URL(scheme="http", host=host, port=started["port"]))
        self._threads = [
            threading.Thread(target=work, daemon=True) for work in (self._listen, self._explain)
        ]
        for thread in self._threads:
            thread.start()
        atexit.register(self.close)
        if self.url == self.upstream.replace("localhost", "127.0.0.1"):
            self.close()
            raise InputError(
                f"{url} is the proxy's own address. Give the server's, or another port."
            )
        if not is_loopback(started["host"]):
            warn(f"Anyone who can reach {started['host']} can now use {self.upstream}.")

    def __repr__(self) -> str:
        return f"<Proxy at {self.url} for {self.upstream}{'' if self.is_running else ', closed'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def wait(self, requests: int, seconds: float = 60) -> None:
        """Return when that many requests in all have been explained."""
        deadline = time.monotonic() + seconds
        while self.requests.total < requests:
            if time.monotonic() > deadline:
                raise ServerError(
                    f"After {seconds:g} s, the proxy has seen {self.requests.total:,} requests."
                )
            time.sleep(0.01)

    def close(self) -> None:
        """Free the port, and explain the requests that have passed. The records stay."""
        assert self._relay.stdin is not None
        with suppress(OSError, ValueError):  # a line, since a forked child may hold the pipe open
            print(file=self._relay.stdin, flush=True)
        for thread in self._threads:
            thread.join(CLOSING_SECONDS)
        if self._threads[1].is_alive():
            self._is_abandoned = True
            self._gaps["the last requests, which were still waiting when the proxy closed"] = None
        atexit.unregister(self.close)

    def _listen(self) -> None:
        with suppress(OSError), self._relay:
            for line in self._relay.stdout or ():
                if self._waiting.qsize() < MOST_WAITING:
                    self._waiting.put(line)
                else:
                    self._gaps["some requests, which came faster than they could be explained"] = (
                        None
                    )
        self.is_running = False
        self._waiting.put(None)

    def _explain(self) -> None:
        for line in iter(self._waiting.get, None):
            if self._is_abandoned:
                return
            try:
                self._add_message(json.loads(line))
                self.requests.announce()
            except Exception as error:  # a fault of ours, which must not end the proxy
                logging.getLogger("llmlab").exception("A request could not be explained.")
                self._gaps[f"a request on which llmlab failed with {type(error).__name__}"] = None

    def _add_message(self, message: Mapping[str, Any]) -> None:
        given, self._key = message["row"], message["key"] or self._key
        self._gaps |= dict.fromkeys(filter(None, [message["problem"]]))
        row = as_row(given, 0, datetime.now())
        if isinstance(row, BadRow):
            row = Row(None, {}, given["response"], given["route"], given["status"])
        self.add(replace(row, line=None))

    def _follower(self, row: Row) -> Follower:
        if not row.body:
            raise InputError("Its body is not a request in JSON of up to 32 MiB.")
        connection = Connection(self.upstream, self._key, timeout=60, trusts_environment=False)
        with connection.reporting():
            engine, props = self._kind = self._kind or _kind_of(connection)
            name = str(row.body.get("model")) if engine == OLLAMA else ""
            if name not in self._followers:
                slots = props.get("total_slots", 4)
                n_ctx = props.get("default_generation_settings", {}).get("n_ctx") or 0
                usual = f"-c {n_ctx}" if slots == 4 else f"-np {slots} -c {n_ctx * slots}"
                reader = self._reader(connection, engine, props, name)
                self._followers[name] = self._new_follower(reader, usual)
        return self._followers[name]

    def _reader(
        self, connection: Connection, engine: str, props: Mapping[str, Any], name: str
    ) -> Reader:
        if engine == OLLAMA and not (self._model and self._model.modelfile):
            return asked.of_ollama(connection, name)  # a GGUF alone lacks Ollama's template
        if self._model:
            served = props.get("chat_template") if not self._model.chosen_template else None
            is_other = served and served.strip() != self._model.templates.get("default", "").strip()
            return Reader(
                self._model.with_template(served) if served and is_other else self._model, engine
            )
        if engine == LLAMA_CPP and props.get("chat_template"):
            return asked.of_llama_server(connection, props)
        raise UnsupportedError("This server does not show its template. Name its model, with -m.")


def _root(url: str) -> str:
    check_text("url", url)
    root, _, query = address(url)
    with suppress(httpx.InvalidURL):
        parsed = httpx.URL(root.removesuffix("/api"))
        if parsed.userinfo or query:
            raise InputError(
                "The server's URL cannot have a password or a query. The client sends those."
            )
        if parsed.scheme in ("http", "https") and parsed.host:
            return str(parsed).rstrip("/")
    raise InputError(f"{without_secrets(url)!r:.200} is not a URL, such as http://127.0.0.1:8080")


def _kind_of(connection: Connection) -> tuple[str, Mapping[str, Any]]:
    """llama-server and Ollama each have a route of their own. Others run templates as transformers does."""
    if "default_generation_settings" in (props := connection.if_there("/props")):
        return LLAMA_CPP, props
    return OLLAMA if connection.if_there("/api/version").keys() == {"version"} else TRANSFORMERS, {}
