"""Printing, with control characters escaped so that a model or a file cannot command the terminal."""

import argparse
import difflib
import json
import re
import signal
import sys
import threading
from contextlib import suppress
from typing import NoReturn, TextIO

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


def refuse_arguments(parser: argparse.ArgumentParser, words: list[str]) -> NoReturn:
    flags = re.findall(r"--[\w-]+", parser.format_usage())
    near = difflib.get_close_matches(words[0].partition("=")[0], flags, 1)
    advice = "For several values, repeat the flag; quote a value that has spaces."
    if words[0].startswith("-"):
        advice = f"Did you mean {near[0]}?" if near else f"See {parser.prog} --help."
    parser.error(f"unrecognized arguments: {' '.join(map(repr, words))}. {advice}")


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
