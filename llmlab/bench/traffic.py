"""Timings of the proxy, and of replaying a long agent's log."""

import json
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import httpx

from llmlab.bench.measure import Result
from llmlab.bench.stages import ordinary_text
from llmlab.model import Model
from llmlab.server.launch import proxy
from llmlab.traffic.session import replay

REQUESTS, TOKENS = 200, 100_000


class _Instant(BaseHTTPRequestHandler):
    """A server that answers at once, so that all of any delay is the proxy's."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.wfile.write(
            b'HTTP/1.0 200 OK\r\n\r\ndata: {"choices":[{"delta":{"content":"a"}}]}\n\n'
        )

    def do_GET(self) -> None:
        self.send_error(404)

    def log_message(self, *_: Any) -> None:
        pass


def time_proxy(model: Model) -> Iterator[Result]:
    """The median time to the first token. The proxy explains each request meanwhile, as it always does."""
    body = {"messages": [{"role": "user", "content": ordinary_text(20_000)}], "stream": True}
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), _Instant) as server,
        httpx.Client(trust_env=False) as client,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def first_token(url: str) -> float:
            started = time.perf_counter()
            with client.stream("POST", f"{url}/v1/chat/completions", json=body) as response:
                pieces = response.iter_raw()
                next(pieces)
                waited = time.perf_counter() - started
                list(pieces)
            return 1000 * waited

        with proxy(direct := f"http://127.0.0.1:{server.server_port}", model) as running:
            pairs = []
            for number in range(1, 101):
                pairs.append((first_token(direct), first_token(running.url)))
                running.wait(number)  # or this process, which is also the client, would be busy
        server.shutdown()
    theirs, ours = map(statistics.median, zip(*pairs, strict=True))
    yield Result("First token through the proxy", ours, "no proxy", theirs, "ms")


def time_replay(model: Model) -> Iterator[Result]:
    """No peer replays a log. For scale, there is the time to make every twentieth prompt, times twenty."""
    sample = ordinary_text(100_000)
    text = ordinary_text(TOKENS * len(sample) // len(model.tokenizer.encode(sample)))
    size = len(text) // (2 * REQUESTS)
    said = [
        {"role": ("user", "assistant")[n % 2], "content": text[n * size : (n + 1) * size]}
        for n in range(2 * REQUESTS)
    ]

    def request(number: int, clock: int) -> dict[str, Any]:
        system = {"role": "system", "content": f"You are an agent. It is {clock:04}."}
        return {"messages": [system, *said[: 2 * number + 1]]}

    started = time.perf_counter()
    for number in range(10, REQUESTS, 20):
        model.request(request(number, 0), parse_special=True)
    whole = 20 * (time.perf_counter() - started)
    for name, ticks in (("grow", 0), ("grow, and all miss", 1)):
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder) / "log.jsonl"
            log.write_text(
                "".join(json.dumps(request(n, n * ticks)) + "\n" for n in range(REQUESTS))
            )
            started = time.perf_counter()
            replay(log, model)
            seconds = time.perf_counter() - started
        yield Result(
            f"Replay {REQUESTS} requests that {name}", seconds, "each prompt in full", whole
        )
