"""`llmlab replay`"""

import argparse

from llmlab.cli import options
from llmlab.cli.terminal import show, show_json
from llmlab.files import as_path
from llmlab.traffic.session import replay
from llmlab.views.traffic import request_line, session_json


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("log", metavar="LOG", type=as_path, help="JSON Lines, or the output of llama-server -v")
    add("-m", "--model", required=True, help=f"the served model: {options.SOURCES}")
    add(
        "--chat-template-file",
        dest="template",
        type=as_path,
        metavar="FILE",
        help="if it had another",
    )
    add("--requests", action="store_true", help="also print a line for each request")
    options.add_loading(parser)
    options.add_server_flags(parser)
    options.add_engine(parser)
    options.add_verdict(parser)
    options.add_json(parser)
    parser.set_defaults(source=None)


def main(args: argparse.Namespace) -> int:
    """Exit with 1 on an error. With --strict, also on a warning, or on a line that was not read."""
    model, codes = options.load_model(args), options.ignored_codes(args)
    session = replay(args.log, model, args.server or "", engine=args.engine, ignore=codes)
    if args.json:
        show_json(session_json(session))
    else:
        lines = [*map(request_line, session.requests), ""] if args.requests else []
        show("\n".join([*lines, str(session)]))
    return int(bool(session.codes or session.unread) if args.strict else session.has_errors)
