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
    ours: float
    peer: str
    theirs: float | None  # None if the peer is not installed, or refused the input
    unit: str = "s"

    @property
    def ratio(self) -> float | None:
        """Less is better in every unit here, so above 1 llmlab is ahead."""
        return self.theirs and self.theirs / self.ours

    def row(self) -> tuple[str, ...]:
        ours, theirs = (
            "-" if n is None else f"{n:.3f} {self.unit}" for n in (self.ours, self.theirs)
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
    return f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"


def _time(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
