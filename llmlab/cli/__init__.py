"""The `llmlab` command. Results go to stdout, and everything else to stderr."""

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from llmlab.cli.terminal import tell
from llmlab.errors import LLMLabError

# Each is a module here, with `configure(parser)` and `main(args)`. Only the one used is imported.
COMMANDS = {
    "lab": "open JupyterLab on the notebooks",
    "inspect": "show what is in a model file, from its header alone",
    "tokenize": "show the tokens of a text",
    "render": "print the prompt that a chat template makes, or its tokens",
    "chat": "talk to a model in the terminal",
    "run": "continue a prompt, streaming the text to the terminal",
    "doctor": "say why a model will not stop, and mend it",
    "convert": "write a Hugging Face model as a GGUF file",
    "quantize": "write a model with its weights in a smaller format",
    "perplexity": "measure how well a model predicts a text, or compare two models on it",
    "serve": "answer HTTP requests as llama-server does",
    "bench": "time llmlab beside the peers that are installed",
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _parse(list(sys.argv[1:] if argv is None else argv))
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
            return int(args.main(args) or 0)
    except LLMLabError as error:
        tell(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        tell("\nInterrupted.")
        return 130
    except BrokenPipeError:  # the reader left, as `| head` does; Python must not flush again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="llmlab", description="A glass-box llama.cpp.")
    parser.add_argument("--version", action="version", version=f"llmlab {version('llmlab')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv[:1] == [name]:
            module = importlib.import_module(f"llmlab.cli.{name}")
            module.configure(command)
            command.set_defaults(main=module.main, parser=command)
    args, rest = parser.parse_known_args(argv or ["--help"])
    if rest and "rest" not in args:
        args.parser.error(f"unrecognized arguments: {' '.join(map(repr, rest))}")
    args.rest = rest
    return args
