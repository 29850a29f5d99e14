"""The `llmlab` command. Results go to stdout, and everything else to stderr."""

import argparse
import errno
import gc
import importlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import llmlab
from llmlab.cli.terminal import refuse_arguments, tell
from llmlab.errors import LLMLabError

# Each is a module here, with `configure(parser)` and `main(args)`. Only the one used is imported.
COMMANDS = {
    "lab": "open JupyterLab on the notebooks",
    "lessons": "write the notebooks to a folder, with or without their solutions",
    "inspect": "show what is in a model file, from its header alone",
    "tokenize": "show the tokens of a text",
    "render": "print the prompt that a chat template makes, or its tokens",
    "chat": "talk to a model in the terminal",
    "run": "continue a prompt, streaming the text to the terminal",
    "doctor": "find what is wrong with a model, a template, a request, a log or a data set",
    "proxy": "stand between a client and its server, and explain each request",
    "replay": "say what a log of requests read again, and why",
    "diff": "compare two templates or two models, with an exit code",
    "convert": "write a Hugging Face model as a GGUF file",
    "quantize": "write a model with its weights in a smaller format",
    "perplexity": "measure how well a model predicts a text, or compare two models on it",
    "evaluate": "measure accuracy on your items, under several prompt formats",
    "serve": "answer HTTP requests as llama-server does",
    "bench": "time llmlab beside the peers that are installed",
}


def as_a_process() -> int:
    """Starting and leaving make or free a million objects, and the collector need not look at each."""
    gc.set_threshold(100_000)
    code = main()
    gc.freeze()
    return code


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _parse(list(sys.argv[1:] if argv is None else argv))
        with warnings.catch_warnings(), _leaving_tidily():
            warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
            return int(args.main(args) or 0)
    except LLMLabError as error:
        tell(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        tell("\nInterrupted.")
        return 130
    except BrokenPipeError:  # the reader left, as `| head` does
        _drop_output()
        return 141
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        _drop_output()
        tell(f"error: Cannot write the output: {error.strerror}.")
        return 1


def _drop_output() -> None:
    """Point stdout at the null device, or Python would try to flush it again on exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _leaving_tidily() -> Iterator[None]:
    """Unwind on SIGTERM and SIGHUP as on Ctrl-C, so that no half-written file is left."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [each for each in signal.Signals if is_main and each.name in ("SIGTERM", "SIGHUP")]
    numbers = [each for each in numbers if signal.getsignal(each) == signal.SIG_DFL]  # not nohup
    for number in numbers:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="llmlab", description="A glass-box llama.cpp.")
    version = (
        llmlab.__version__ if argv and argv[0] not in COMMANDS else ""
    )  # it is slow to look up
    parser.add_argument("--version", action="version", version=f"llmlab {version}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv[:1] == [name]:
            module = importlib.import_module(f"llmlab.cli.{name}")
            module.configure(command)
            command.set_defaults(main=module.main, parser=command)
    args, rest = parser.parse_known_args(argv or ["--help"])
    if rest and "rest" not in args:
        refuse_arguments(args.parser, rest)
    args.rest = rest
    return args
