"""`llmlab convert`"""

import argparse

from llmlab.cli import options
from llmlab.cli.terminal import show
from llmlab.conversion.converter import OUTTYPES
from llmlab.sources.converting import convert


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a Hugging Face or PEFT folder, or hf:org/repo")
    parser.add_argument("-o", "--outfile", required=True, metavar="OUT", help="the file to write")
    parser.add_argument(
        "--outtype", type=str.lower, choices=OUTTYPES, default="f16", help="(default: f16)"
    )
    help = "for an adapter: the model that it was trained on (default: the one that it names)"
    parser.add_argument("--base", metavar="MODEL", help=help)
    options.add_force(parser)


def main(args: argparse.Namespace) -> None:
    how = {"base": args.base, "overwrite": args.force, "progress": True}
    show(str(convert(args.source, args.outfile, args.outtype, **how)))
