"""`llmlab bench`"""

import argparse
from collections.abc import Iterator
from dataclasses import asdict

from llmlab.bench import doctor, reading, sampling, speed
from llmlab.bench.measure import Result, machine
from llmlab.cli import options
from llmlab.cli.terminal import show, show_json, tell
from llmlab.engine.kernels import NAMES, check_kernels
from llmlab.errors import InputError
from llmlab.views.listing import table

PARTS = ("speed", "reading", "sampling", "doctor")


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, positional=True)
    add = parser.add_argument
    add("--only", choices=PARTS, action="append", help="run just this part; may be repeated")
    add("--kernels", choices=NAMES, help="those to generate with (default: auto)")
    add("--large", action="store_true", help="run a 7B-shaped random file instead (4 GB of disk)")
    options.add_json(parser)


def main(args: argparse.Namespace) -> None:
    check_kernels(args.kernels)
    described, results = machine(), []
    for result in _results(args):
        tell(f"Measured: {result.name}")
        results.append(result)
    if args.json:
        rows = [asdict(result) | {"ratio": result.ratio} for result in results]
        return show_json({"machine": described, "results": rows})
    heading = ("", "llmlab", "peer", "which is", "ratio (above 1, llmlab leads)")
    return show(f"{described}\n\n{table([heading, *(result.row() for result in results)])}")


def _results(args: argparse.Namespace) -> Iterator[Result]:
    if args.large and (args.only or args.source or args.model):
        raise InputError("--large has its own model and parts. Give it alone.")
    if args.large:
        yield from speed.large(args.kernels)
        return
    parts, model = args.only or PARTS, options.load_model(args)
    if (path := model.file.path) is None:
        raise InputError("bench needs a GGUF file on this machine. Convert or download it first.")
    if "speed" in parts and not (args.source or args.model):
        yield from speed.usual(args.kernels)
    elif "speed" in parts and not model.file.tensors:
        tell("The file has no weights, so its speed is left out.")
    elif "speed" in parts:
        yield from speed.of_file(path.name, path, args.kernels)
    others = {
        "reading": lambda: reading.run(model, path),
        "sampling": sampling.run,
        "doctor": doctor.run,
    }
    for part, run in others.items():
        yield from run() if part in parts else ()
