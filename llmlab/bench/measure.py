"""Taking and reporting one timing."""

import importlib
import os
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

REPEATS = 5


@dataclass(frozen=True)
class Result:
    name: str
    seconds: float
    peer: str
    peer_seconds: float | None  # None if it is not installed, or was not asked

    @property
    def ratio(self) -> float | None:
        return self.peer_seconds and self.peer_seconds / self.seconds

    def row(self) -> tuple[str, ...]:
        theirs = (
            ("-", "")
            if self.ratio is None
            else (f"{self.peer_seconds:.3f} s", f"{self.ratio:.2f}x")
        )
        return self.name, f"{self.seconds:.3f} s", theirs[0], self.peer, theirs[1]


def race(
    name: str, ours: Callable[[], object], peer: str, theirs: Callable[[], object] | None
) -> Result:
    """The best of a few turns each. They alternate, so that a busy moment hits both alike."""
    try:
        theirs and theirs()
    except Exception:  # a peer that refuses this input is left out
        theirs = None
    turns = [(_time(ours), theirs and _time(theirs)) for _ in range(REPEATS)]
    peer_seconds = min((seconds for _, seconds in turns if seconds), default=None)
    return Result(name, min(seconds for seconds, _ in turns), peer, peer_seconds)


def installed(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def machine() -> str:
    return f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"


def _time(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
