"""An engine in a process of its own, so that it has its own peak memory and no threads in common."""

import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, Self

import psutil

from llmlab.bench.engines import Engine

SETTLE = 0.2  # seconds: for the other engine's threads to stop spinning
_here: dict[str, Any] = {"peak": 0}  # in the engine's process


class Apart:
    def __init__(self, make: Callable[[], Engine]) -> None:
        self._make, self._pool = make, ProcessPoolExecutor(1, get_context("spawn"))

    def __enter__(self) -> Self:
        self._pool.submit(_start, self._make).result()
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown()

    def seconds(self, work: str, *arguments: int) -> float:
        time.sleep(SETTLE)
        return self._pool.submit(_call, work, *arguments).result()

    @property
    def peak_bytes(self) -> int:
        """The resident size, which includes the mapped file."""
        return self._pool.submit(_peak).result()


def _start(make: Callable[[], Engine]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, with no traceback

    def watch() -> None:
        while _peak():
            time.sleep(0.1)

    threading.Thread(target=watch, daemon=True).start()
    _here["engine"] = make()
    _call("write", 1, 0, 1)  # reads the weights from the disk, and compiles or decodes what it must


def _call(work: str, *arguments: int) -> float:
    return getattr(_here["engine"], work)(*arguments)


def _peak() -> int:
    _here["peak"] = max(_here["peak"], psutil.Process().memory_info().rss)
    return _here["peak"]
