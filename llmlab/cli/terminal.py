"""Printing, with control characters escaped so that a model or a file cannot command the terminal."""

import json
import signal
import sys
import threading
from contextlib import suppress
from typing import TextIO

from llmlab.phrases import printable


def show(text: str, end: str = "\n") -> None:
    """Print a result."""
    _write(sys.stdout, text + end)


def show_json(value: object) -> None:
    """Print a result as JSON. NaN and infinity, which JSON lacks, become null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    show(json.dumps(finite, indent=2))


def tell(text: str, end: str = "\n") -> None:
    """Print a remark, a warning or an error."""
    _write(sys.stderr, text + end)


def announce_and_wait(line: str) -> None:
    """Print `line`, and wait for SIGTERM or Ctrl-C. The handler is set first, as either may come at once."""
    asked = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: asked.set())
    with suppress(KeyboardInterrupt):
        tell(line)
        while not asked.wait(0.5):
            pass


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()
