"""A server in a process of its own, for as long as a block lasts."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import httpx
import psutil

from llmlab.errors import ServerError

LLMLAB = (sys.executable, "-m", "llmlab", "serve")


class Host(NamedTuple):
    client: httpx.Client
    process: psutil.Process


@contextmanager
def hosting(command: Sequence[object]) -> Iterator[Host]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--port", str(port)]
    fresh = httpx.Limits(max_keepalive_connections=0)  # a server may close one that is idle
    with (
        subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=600, limits=fresh, trust_env=False
        ) as client,
    ):
        try:
            while not _is_ready(client):
                if process.poll() is not None:
                    raise ServerError(
                        f"This server did not start. Run it to see why: {' '.join(words)}"
                    )
                time.sleep(0.1)
            yield Host(client, psutil.Process(process.pid))
        finally:
            process.terminate()


def _is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False
