"""`llmlab bench`"""

import argparse
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from importlib.util import find_spec
from itertools import chain

from llmlab.bench import drafting, images, load, redraws, scoring, speed, stages, traffic, training
from llmlab.bench.measure import Result, machine
from llmlab.cli import options
from llmlab.cli.terminal import show, show_json, tell
from llmlab.errors import InputError
from llmlab.files import as_path, replacing
from llmlab.kernels import KERNEL_NAMES, check_kernels
from llmlab.views.listing import sparkline, table

PARTS = (
    "speed",
    "reading",
    "sampling",
    "doctor",
    "grammar",
    "widgets",
    "traffic",
    "examples",
    "scoring",
    "images",
    "draft",
    "formats",
    "families",
    "load",
)


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    add = parser.add_argument
    add("--only", choices=PARTS, action="append", help="run just this part; may be repeated")
    add("--kernels", choices=KERNEL_NAMES, help="those to generate with (default: auto)")
    add("--large", action="store_true", help="run a 7B-shaped random file instead (4 GB of disk)")
    add("--plot", type=as_path, metavar="FILE", help="draw the load test's metrics there, as a PNG")
    options.add_json(parser)


def main(args: argparse.Namespace) -> None:
    check_kernels(args.kernels)
    if args.plot and (args.large or "load" not in (args.only or PARTS)):
        raise InputError("--plot is for the load test. Add --only load.")
    if args.plot and args.plot.suffix.lower() != ".png":
        raise InputError("--plot needs a name that ends in .png")
    if args.override_kv:
        raise InputError("The peers read the file as it is. Put --override-kv into a copy first.")
    is_chosen = args.source or args.model or args.kernels
    if is_chosen and {*(args.only or PARTS)} <= {"sampling", "doctor", "examples"}:
        tell("Those parts have inputs of their own, so the model and --kernels have no effect.")
    elif (args.source or args.model) and "grammar" in (args.only or ()):
        tell("The part grammar always uses the default model.")
    described, results, trials = machine(), [], list[load.Trial]()
    for result in _results(args, trials):
        tell(f"Measured: {result.name}")
        results.append(result)
    if args.json:
        rows = [asdict(result) | {"ratio": result.ratio} for result in results]
        readings = [reading for trial in trials for reading in trial.readings]
        show_json({"machine": described, "results": rows, "metrics": readings})
    else:
        heading = ("", "llmlab", "peer", "which is", "ratio (above 1, llmlab leads)")
        show(f"{described}\n\n{table([heading, *(result.row() for result in results)])}")
    for trial in trials:
        _draw(trial, args)


def _draw(trial: load.Trial, args: argparse.Namespace) -> None:
    if not args.json:
        lines = [
            (name, sparkline(values), f"up to {max(values):.3g}")
            for name, values in trial.series.items()
        ]
        show(f"\nllmlab's metrics over the {trial.seconds:.0f} s of the load test\n{table(lines)}")
    if args.plot:
        from llmlab.views.figures import over_time  # matplotlib is slow to import

        with replacing(args.plot) as file:
            over_time([reading["seconds"] for reading in trial.readings], trial.series).savefig(
                file, format="png"
            )


def _results(args: argparse.Namespace, trials: list[load.Trial]) -> Iterator[Result]:
    if args.large and (args.only or args.source or args.model):
        raise InputError("--large has its own model and parts. Give it alone.")
    if args.large:
        yield from speed.large(args.kernels)
        return
    parts, model = args.only or PARTS, options.load_model(args)
    if (path := model.file.path) is None:
        raise InputError("bench needs a GGUF file on this machine. Convert or download it first.")
    is_default = not (args.source or args.model)
    if "speed" in parts and is_default:
        yield from speed.usual(args.kernels)
    elif "speed" in parts and not model.file.tensors:
        tell("The file has no weights, so its speed is left out.")
    elif "speed" in parts:
        yield from speed.of_file(path.name, path, args.kernels)
    others: dict[str, Callable[[], Iterable[Result]]] = {
        "reading": lambda: stages.time_reading(model, path),
        "sampling": stages.time_sampling,
        "doctor": stages.time_doctor,
        "grammar": lambda: speed.under_a_schema(args.kernels) if is_default or args.only else (),
        "examples": lambda: training.time_examples() if is_default or args.only else (),
        "scoring": lambda: scoring.time_scoring() if is_default or args.only else (),
        "images": lambda: images.time_encoder() if is_default or args.only else (),
        "draft": lambda: drafting.time_drafts(args.kernels) if is_default or args.only else (),
        "formats": lambda: speed.in_other_formats(args.kernels) if is_default or args.only else (),
        "families": lambda: (
            speed.of_other_families(args.kernels) if is_default or args.only else ()
        ),
        "widgets": lambda: redraws.run(model) if model.file.tensors else (),
        "traffic": lambda: chain(
            traffic.time_proxy(model) if find_spec("uvicorn") else (), traffic.time_replay(model)
        ),
    }
    for part, run in others.items():
        yield from run() if part in parts else ()
    if "load" in parts and not (model.file.tensors and find_spec("uvicorn")):
        tell("The load test needs weights and the extra `server`, so it is left out.")
    elif "load" in parts:
        results, trial = load.load_test(path, args.kernels)
        trials.append(trial)
        yield from (*results, *load.soak_test(args.kernels))
