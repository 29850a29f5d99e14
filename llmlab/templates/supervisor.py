"""Running templates in a process of their own, which can be stopped.

A template arrives inside a downloaded file. A sandbox cannot bound its time or memory: one filter
call or one comparison can run for ever inside C, where nothing can interrupt it. A process can
always be killed. One is started at first use, and serves every template until it breaks a limit.
"""

import atexit
import json
import os
import pickle
import queue
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from llmlab.errors import TemplateError

MAX_SECONDS = 10.0
MAX_MEMORY = 2**30


class Worker:
    def __init__(self) -> None:
        # It must find the same packages as this process, and nothing in the current folder.
        folders = [str(Path(__file__).parents[2]), *filter(os.path.isabs, sys.path)]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "llmlab.templates.worker", str(MAX_MEMORY)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)},
            start_new_session=True,
        )
        self._parent, self._watched = os.getpid(), psutil.Process(self._process.pid)
        self._answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        atexit.register(self.stop)
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def usable(self) -> bool:
        return self._parent == os.getpid() and self._process.poll() is None  # not after a fork

    def ask(self, task: str, arguments: tuple[Any, ...], seconds: float) -> dict[str, Any]:
        assert self._process.stdin is not None
        request = pickle.dumps((task, arguments, seconds))
        try:
            started = self._seconds_used()
            with suppress(BrokenPipeError):  # then the listener reports that it has gone
                self._process.stdin.write(request)
                self._process.stdin.flush()
            return self._wait(started + seconds)
        except BaseException:  # Ctrl-C too: its late answer must not be taken for the next one's
            self.stop()
            raise

    def stop(self) -> None:
        if self.usable:
            self._process.kill()
            self._process.wait()

    def _seconds_used(self) -> float:
        """The worker's CPU time. By the wall clock, a busy machine would make a template seem to loop."""
        with suppress(psutil.Error):
            return float(sum(self._watched.cpu_times()[:2]))
        return 0.0

    def _wait(self, deadline: float) -> dict[str, Any]:
        while True:
            with suppress(queue.Empty):
                if not (line := self._answers.get(timeout=0.02)).endswith(b"\n"):
                    raise TemplateError("The process that runs the template ended unexpectedly.")
                return json.loads(line)
            with suppress(psutil.Error):
                if self._watched.memory_info().rss > MAX_MEMORY:
                    raise _out_of_memory(None)
            if self._seconds_used() > deadline:
                raise TemplateError(
                    f"The template was still running at the limit of {MAX_SECONDS:g} s. "
                    "It may loop without end: use another template."
                )

    def _listen(self) -> None:
        with suppress(OSError), self._process as process:  # closes the pipes at the end
            for line in process.stdout or ():
                self._answers.put(line)
        self._answers.put(b"")


_worker: Worker | None = None
_lock = threading.RLock()  # re-entrant, since in Python 3.14 Ctrl-C can leave it held


def _new_lock() -> None:
    """Replace the lock in a forked child, which may have inherited it held and would wait for ever."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


def run(task: str, *arguments: Any, seconds: float | None = None) -> Any:
    """Call the function `task` of `worker.py` in the worker process, within the time and memory limits."""
    global _worker
    with _lock:
        if _worker is None or not _worker.usable:
            _worker = Worker()
        answer = _worker.ask(task, arguments, MAX_SECONDS if seconds is None else seconds)
    return value_of(answer)


def value_of(answer: dict[str, Any]) -> Any:
    """A task's result. Raises if it failed."""
    if "value" in answer:
        return answer["value"]
    line = answer["line"]
    if answer["kind"] == "memory":
        raise _out_of_memory(line)
    what = "has a syntax error" if answer["kind"] == "syntax" else "failed"
    raise TemplateError(f"The template {what}{_on(line)}: {answer['message']}", line)


def _out_of_memory(line: int | None) -> TemplateError:
    limit = f"{MAX_MEMORY / 2**30:g} GiB"
    return TemplateError(
        f"The template{_on(line)} needs more memory than the limit of {limit}.", line
    )


def _on(line: int | None) -> str:
    return f" on line {line}" if line else ""
