"""Taking and reporting one timing, and running a server in a process of its own."""

import importlib
import platform
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import httpx
import numpy as np
import psutil

from llmlab.errors import LLMLabError, ServerError
from llmlab.kernels import thread_count

REPEATS = 5
LLMLAB = (sys.executable, "-m", "llmlab", "serve")


@dataclass(frozen=True)
class Result:
    name: str
    ours: float
    peer: str
    theirs: float | None  # None if the peer is not installed, or refused the input
    unit: str = "s"

    @property
    def ratio(self) -> float | None:
        """How many times better llmlab did than the peer. Above 1, llmlab is ahead."""
        if not self.theirs or self.unit == "requests":
            return None
        return self.ours / self.theirs if self.unit == "tok/s" else self.theirs / self.ours

    def row(self) -> tuple[str, ...]:
        ours, theirs = (
            "-" if n is None else f"{n:{'.3g' if n < 100 else ',.0f'}} {self.unit}"
            for n in (self.ours, self.theirs)
        )
        return self.name, ours, theirs, self.peer, f"{self.ratio:.3g}x" if self.ratio else ""


def race(
    name: str,
    ours: Callable[[], object],
    peer: str,
    theirs: Callable[[], object] | None,
    turns: int = REPEATS,
) -> Result:
    """Time both, and keep each one's best turn. They alternate, so that a busy moment hits both alike."""
    try:
        theirs and theirs()
    except Exception:  # a peer that refuses this input is left out
        theirs = None
    times = [(_time(ours), theirs and _time(theirs)) for _ in range(turns)]
    peer_seconds = min((seconds for _, seconds in times if seconds), default=None)
    return Result(name, min(seconds for seconds, _ in times), peer, peer_seconds)


def installed(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def machine() -> str:
    facts = (
        f"{platform.machine()}, {thread_count()} threads, Python {platform.python_version()}, "
        f"memory read at {bandwidth() / 1e9:.0f} GB/s"
    )
    peer = installed("llama_cpp")
    return (
        f"{facts}\nllama.cpp: {peer.llama_print_system_info().decode().strip()}" if peer else facts
    )


def bandwidth() -> float:
    """Memory bandwidth, in bytes a second. Decoding reads every weight, so this bounds its speed."""
    arrays = [np.ones(2**26 // thread_count(), np.float32) for _ in range(2 * thread_count())]
    with ThreadPoolExecutor(thread_count()) as pool:
        seconds = min(_time(lambda: list(pool.map(np.max, arrays))) for _ in range(REPEATS))
    return sum(array.nbytes for array in arrays) / seconds


def _time(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def peak_of(command: Sequence[str]) -> tuple[float, int]:
    """Run a command. Gives its seconds, and the most bytes that it was seen to hold."""
    started, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
    if process.returncode:
        raise LLMLabError(f"This failed. Run it to see why: {' '.join(command)}")
    return time.perf_counter() - started, peak


class Host(NamedTuple):
    client: httpx.Client
    process: psutil.Process


@contextmanager
def hosting(command: Sequence[object]) -> Iterator[Host]:
    """Run a server's command on a free port, wait until it is ready, and stop it after the block."""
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
