"""Flags that several commands share, spelled as in llama.cpp."""

import argparse
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from llmlab.engine.model import Model, load
from llmlab.errors import InputError
from llmlab.files import as_path, read_text
from llmlab.sampling.settings import Sampling

SOURCES = "a GGUF file, a Hugging Face folder, hf:org/repo[:Q4_K_M], a URL or ollama:name:tag"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}
_OVERRIDE_TYPES: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "bool": lambda text: {"true": True, "false": False}[text.lower()],
    "str": str,
}


def add_model(
    parser: argparse.ArgumentParser, positional: bool = False, runs: bool = False
) -> None:
    """A command that is about the model itself also takes it without the flag."""
    group = parser.add_mutually_exclusive_group()
    if positional:
        group.add_argument("source", nargs="?", metavar="MODEL", help="the same as -m")
    group.add_argument("-m", "--model", help=f"{SOURCES} (default: SmolLM2-135M-Instruct)")
    add_overrides(parser)
    parser.set_defaults(source=None, memory_budget=None)
    if runs:
        help = (
            "the most memory for decoded weights, such as 4G (default: a quarter of this machine's)"
        )
        parser.add_argument("--memory-budget", metavar="SIZE", help=help)


def add_json(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--override-kv",
        action="append",
        default=[],
        metavar="KEY=TYPE:VALUE",
        help="replace a metadata value; TYPE is int, float, bool or str; may be repeated",
    )


def load_model(args: argparse.Namespace) -> Model:
    return load(
        args.source or args.model, overrides=overrides(args), memory_budget=args.memory_budget
    )


def overrides(args: argparse.Namespace) -> dict[str, Any]:
    # As in llama.cpp, one flag may hold several, with commas between them.
    texts = [part for text in args.override_kv for part in re.split(r",(?=[\w.-]+=\w+:)", text)]
    return dict(map(_override, texts))


def _override(text: str) -> tuple[str, Any]:
    key, _, typed_value = text.partition("=")
    kind, colon, value = typed_value.partition(":")
    if key and colon:
        with suppress(KeyError, ValueError):
            return key, _OVERRIDE_TYPES[kind](value)
    raise InputError(
        f"--override-kv {text} is not KEY=TYPE:VALUE with a value of that type. The types are "
        "int, float, bool and str, as in tokenizer.ggml.add_bos_token=bool:false"
    )


def add_prompt(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("-p", "--prompt", metavar="TEXT", help="the text")
    source.add_argument("-f", "--file", help="a UTF-8 file, less its last newline; - is stdin")
    parser.add_argument(
        "--no-escape", action="store_true", help=r"do not read \n, \r, \t and \\ as escapes"
    )


def prompt_text(args: argparse.Namespace) -> str:
    if args.file is not None:
        return read_text(as_path("/dev/stdin" if args.file == "-" else args.file)).removesuffix(
            "\n"
        )
    return typed(args.prompt, args)


def typed(text: str, args: argparse.Namespace) -> str:
    """A shell makes it awkward to type a newline, so `\\n` stands for one, as in llama.cpp."""
    if args.no_escape:
        return text
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), text)


def add_sampling(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    for flags, name, kind, meaning in (
        (["--temp", "--temperature"], "temperature", float, "0 always takes the best token"),
        (["--top-k"], "top_k", int, "0 is off"),
        (["--top-p"], "top_p", float, "1 is off"),
        (["--min-p"], "min_p", float, "0 is off"),
    ):
        help = f"{meaning} (default: {getattr(Sampling(), name)})"
        group.add_argument(*flags, dest=name, type=kind, metavar="N", help=help)
    group.add_argument("-s", "--seed", type=count_or_none, metavar="N", help="(default: random)")


def sampling_settings(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(args, name) for name in asdict(Sampling())}
    return {name: value for name, value in given.items() if value is not None}


def count_or_none(text: str) -> int | None:
    """llama.cpp writes -1 for "none"."""
    if text != "-1" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor -1")
    return None if text == "-1" else int(text)
