"""`llmlab proxy`"""

import argparse
import textwrap

from llmlab.cli import options
from llmlab.cli.terminal import announce_and_wait, show
from llmlab.errors import InputError
from llmlab.files import as_path
from llmlab.model import load
from llmlab.server.launch import proxy
from llmlab.traffic.session import Session
from llmlab.views.traffic import request_line


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="the server's, such as http://127.0.0.1:8080")
    add(
        "-m",
        "--model",
        help="the served model (default: ask the server for its template and tokens)",
    )
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8081, help="(default: 8081; 0 is any that is free)")
    add(
        "--log",
        type=as_path,
        metavar="FILE",
        help="append each request and its reply, as JSON Lines",
    )
    options.add_mmproj(parser)
    options.add_server_flags(parser)


def main(args: argparse.Namespace) -> None:
    if args.mmproj and not args.model:
        raise InputError("--mmproj needs the model too, as -m.")
    model = args.model and load(args.model, mmproj=args.mmproj)
    with proxy(
        args.url, model, args.port, args.log, host=args.host, server=args.server, keep=1
    ) as running:
        printer = _Printer(running)
        running.requests.follow(printer.note)
        announce_and_wait(
            f"Passing {running.url} on to {running.upstream}. Use it in place of that."
        )
    if running.requests:
        show(f"\n{running}")


class _Printer:
    """Prints a line for each request. A finding's fix, and what was not checked, come only once."""

    def __init__(self, session: Session) -> None:
        self._session, self._said = session, set[str]()

    def note(self) -> None:
        request = self._session.requests[-1]
        show(request_line(request))
        lines = [f"error: {request.error}"] if request.error else []
        for finding in request.findings:
            lines += [f"{finding.code}: {finding.message}", *self._once(f"Fix: {finding.fix}")]
        for note in request.notes:
            lines += self._once(note) if note.startswith("Not checked") else [note]
        for line in lines:
            show(textwrap.indent(line, " " * 6))

    def _once(self, line: str) -> list[str]:
        is_new = line not in self._said
        self._said.add(line)
        return [line] * is_new
