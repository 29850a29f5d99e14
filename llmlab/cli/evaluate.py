"""`llmlab evaluate`"""

import argparse
import math
import re
from typing import Any

from llmlab.cli import options
from llmlab.cli.terminal import show, show_json
from llmlab.client.connect import connect
from llmlab.errors import InputError, gathering_warnings
from llmlab.experiments.evaluation.result import Evaluation
from llmlab.experiments.evaluation.running import evaluate
from llmlab.files import as_path, check_not_input, check_output, read_text, replacing, starts_with
from llmlab.tables import SUFFIXES
from llmlab.templates.messages import json_values
from llmlab.views.evaluation import evaluation_plot

PLOTS = (".svg", ".pdf", ".png")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "items", metavar="FILE", type=as_path, help="the items, as JSON Lines, JSON, CSV or Parquet"
    )
    options.add_model(parser, runs=True)
    add("--url", help="ask the server there; MODEL then gives only the header")
    which = parser.add_mutually_exclusive_group().add_argument
    which(
        "--formats", metavar="FILE", type=as_path, help="JSON: a list of formats, or a dict by name"
    )
    help = "a template to try, or own; may be repeated"
    which("--chat-template", dest="templates", action="append", metavar="NAME", help=help)
    add("--shots", metavar="FILE", type=as_path, help="items to show first, as solved examples")
    add("--by-length", action="store_true", help="divide a choice's score by its characters")
    add("--match", metavar="PATTERN", help="the part of a reply that is compared with the answer")
    add("-n", "--n-predict", type=int, metavar="N", help="the most tokens in a reply (default: 32)")
    add(
        "-c",
        "--ctx-size",
        type=int,
        default=2048,
        metavar="N",
        help="for generating (default: 2048)",
    )
    add("--resume", metavar="FILE", type=as_path, help="keep progress there, and go on from it")
    help = f"write a table or a plot: {', '.join(SUFFIXES + PLOTS)}; may be repeated"
    add("-o", "--output", action="append", default=[], type=as_path, metavar="FILE", help=help)
    options.add_force(parser)
    options.add_json(parser)


def main(args: argparse.Namespace) -> int:
    """Exit with 1 if some answer is missing, as after Ctrl-C."""
    if starts_with(args.items, b"GGUF") or re.match("hf:|ollama:", str(args.items)):
        raise InputError("The items come first, and then the model: llmlab evaluate FILE MODEL")
    for path in args.output:
        if path.suffix.lower() not in SUFFIXES + PLOTS:
            raise InputError(f"-o takes a name that ends in {', '.join(SUFFIXES + PLOTS)}.")
        check_not_input(path, filter(None, (args.items, args.shots, args.formats, args.resume)))
        check_output(path, args.force)
    formats: Any = args.templates
    if args.formats:
        values = json_values(read_text(args.formats), args.formats)
        formats = values if values[1:] else values[0]
    model = options.load_model(args) if args.source or args.model or not args.url else None
    how = {"shots": args.shots or (), "by_length": args.by_length, "match": args.match}
    how |= {"resume": args.resume, "n_ctx": args.ctx_size}
    how |= {} if args.n_predict is None else {"max_tokens": args.n_predict}
    with gathering_warnings():  # the result prints them
        result = evaluate(
            connect(args.url, model) if args.url else model, args.items, formats, **how
        )
    show_json(_as_json(result)) if args.json else show(str(result))
    for path in args.output:
        if path.suffix.lower() in SUFFIXES:
            result.save(path, overwrite=args.force)
            continue
        with replacing(path, args.force) as file:
            evaluation_plot(result).savefig(file, format=path.suffix.lower()[1:])
    return int(any(row["unanswered"] for row in result.rows))


def _as_json(result: Evaluation) -> dict[str, Any]:
    rows = [
        {n: None if isinstance(v, float) and math.isnan(v) else v for n, v in row.items()}
        for row in result.rows
    ]
    facts = {"verdicts": result.verdicts, "notes": result.notes, "made_with": result.made_with}
    return {"rows": rows, **facts, "answers": result.answers}
