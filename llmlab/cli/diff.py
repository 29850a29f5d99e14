"""`llmlab diff`"""

import argparse
import re
from dataclasses import replace

from llmlab.cli import options
from llmlab.cli.terminal import show, show_json, tell
from llmlab.errors import LLMLabError, TemplateError
from llmlab.files import as_path
from llmlab.model import load
from llmlab.prompts.diff import Side, differences
from llmlab.templates.loading import find_template, read_sources
from llmlab.templates.template import Template


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("left", metavar="A", help=f"a template's file or name, {options.SOURCES}")
    parser.add_argument("right", metavar="B", help="another")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="NAME",
        help="leave out a conversation, or the metadata keys that start so; may be repeated",
    )
    options.add_json(parser)


def main(args: argparse.Namespace) -> int:
    """Exit as Unix's diff does: 0 if they agree, 1 if they differ, and 2 on an error."""
    try:
        found = differences(_side(args.left), _side(args.right), args.ignore)
    except LLMLabError as error:
        tell(f"error: {error}")
        return 2
    found = replace(found, names=(args.left, args.right))
    if args.json:
        rows = [{"where": d.where, "left": d.left, "right": d.right} for d in found.differences]
        show_json({"differences": rows, "compared": found.compared, "unchecked": found.unchecked})
    else:
        show(str(found))
    return int(bool(found.differences))


def _side(name: str) -> Side:
    if options.is_template_file(name):
        sources = read_sources(as_path(name))
        try:
            Template(sources["default"])
        except TemplateError as error:
            raise TemplateError(f"{name}: {error}") from None
        return sources
    is_bare_word = re.fullmatch(r"[\w-]+", name) and not as_path(name).exists()
    return find_template(name) if is_bare_word else load(name)
