"""Taking and reporting one timing."""

import importlib
import platform
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from llmlab.kernels import thread_count

REPEATS = 5


@dataclass(frozen=True)
class Result:
    name: str
    ours: float
    peer: str
    theirs: float | None  # None if the peer is not installed, or refused the input
    unit: str = "s"

    @property
    def ratio(self) -> float | None:
        """Above 1, llmlab is ahead. More is better for a speed, and less for all else."""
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
    """The best of a few turns each. They alternate, so that a busy moment hits both alike."""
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
    """Bytes a second. A token must read every weight, so this bounds how fast any engine generates."""
    arrays = [np.ones(2**26 // thread_count(), np.float32) for _ in range(2 * thread_count())]
    with ThreadPoolExecutor(thread_count()) as pool:
        seconds = min(_time(lambda: list(pool.map(np.max, arrays))) for _ in range(REPEATS))
    return sum(array.nbytes for array in arrays) / seconds


def _time(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
