"""`llmlab quantize`"""

import argparse

from llmlab import gguf
from llmlab.cli import options
from llmlab.cli.terminal import show, tell
from llmlab.models.overview import overview
from llmlab.sources.quantizer import TYPES, quantize_model
from llmlab.views import listing


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN", help=options.SOURCES)
    parser.add_argument("output", metavar="OUT", help="the file to write")
    parser.add_argument("type", metavar="TYPE", help=", ".join(TYPES))
    parser.add_argument(
        "--allow-requantize", action="store_true", help="accept weights that are already quantized"
    )
    help = "the format of the matrices whose names have this pattern; may be repeated"
    parser.add_argument(
        "--tensor-type", action="append", default=[], type=_pair, metavar="NAME=TYPE", help=help
    )
    options.add_overrides(parser)
    options.add_force(parser)


def _pair(text: str) -> tuple[str, str]:
    pattern, _, type = text.rpartition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=TYPE, as in attn_v=q8_0")
    return pattern, type


def main(args: argparse.Namespace) -> None:
    path = quantize_model(
        args.source,
        args.output,
        args.type,
        overrides=options.overrides(args),
        tensor_types=dict(args.tensor_type),
        allow_requantize=args.allow_requantize,
        overwrite=args.force,
        progress=True,
    )
    for key, value in options.overrides(args).items():
        tell(f"Set {key} to {value!r}.")
    facts = listing.overview_facts(overview(gguf.read(path)))
    tell(listing.table([row for row in facts if row[0] in ("Size", "Bits a weight", "Tensors")]))
    show(str(path))
