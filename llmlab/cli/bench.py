"""`llmlab bench`"""

import argparse
from dataclasses import asdict
from itertools import chain

from llmlab.bench import doctor, large, reading, sampling
from llmlab.bench.measure import machine
from llmlab.cli import options
from llmlab.cli.terminal import show, show_json
from llmlab.views.listing import table


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, positional=True)
    parser.add_argument(
        "--large", action="store_true", help="run a 7B-shaped random file instead (4 GB of disk)"
    )
    options.add_json(parser)


def main(args: argparse.Namespace) -> None:
    results = list(
        large.run()
        if args.large
        else chain(reading.run(options.load_model(args)), sampling.run(), doctor.run())
    )
    if args.json:
        rows = [asdict(result) | {"ratio": result.ratio} for result in results]
        return show_json({"machine": machine(), "results": rows})
    heading = ("", "llmlab", "peer", "", "peer / llmlab")
    return show(f"{machine()}\n\n{table([heading, *(result.row() for result in results)])}")
