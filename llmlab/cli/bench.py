"""`llmlab bench`"""

import argparse
from dataclasses import asdict

from llmlab.bench import reading
from llmlab.bench.measure import machine
from llmlab.cli import options
from llmlab.cli.terminal import show, show_json
from llmlab.views.listing import table


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, positional=True)
    options.add_json(parser)


def main(args: argparse.Namespace) -> None:
    results = list(reading.run(options.load_model(args)))
    if args.json:
        rows = [asdict(result) | {"ratio": result.ratio} for result in results]
        return show_json({"machine": machine(), "results": rows})
    heading = ("", "llmlab", "peer", "", "llmlab is faster by")
    return show(f"{machine()}\n\n{table([heading, *(result.row() for result in results)])}")
