"""`llmlab convert`"""

import argparse

from llmlab.cli import options
from llmlab.cli.terminal import show
from llmlab.conversion.converter import OUTTYPES, convert


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a Hugging Face folder, or hf:org/repo")
    parser.add_argument("-o", "--outfile", required=True, metavar="OUT", help="the file to write")
    parser.add_argument(
        "--outtype", type=str.lower, choices=OUTTYPES, default="f16", help="(default: f16)"
    )
    options.add_force(parser)


def main(args: argparse.Namespace) -> None:
    show(str(convert(args.source, args.outfile, args.outtype, overwrite=args.force, progress=True)))
