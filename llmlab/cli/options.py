"""Flags that several commands share, spelled as in llama.cpp."""

import argparse
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from llmlab.engine.loading import load
from llmlab.engine.model import Model
from llmlab.errors import InputError
from llmlab.files import as_path, read_text
from llmlab.sampling.settings import Sampling
from llmlab.templates.messages import Message
from llmlab.templates.named import FORMATS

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
    parser.set_defaults(source=None, memory_budget=None, template=None)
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
    model = load(
        args.source or args.model, overrides=overrides(args), memory_budget=args.memory_budget
    )
    return model if args.template is None else model.with_template(args.template)


def add_template(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("chat template")
    which = group.add_mutually_exclusive_group().add_argument
    which(
        "--chat-template",
        dest="template",
        metavar="NAME",
        help=f"Jinja source, or one of: {', '.join(FORMATS)}",
    )
    which(
        "--chat-template-file",
        dest="template",
        type=as_path,
        metavar="FILE",
        help="Jinja, or a tokenizer_config.json",
    )
    group.add_argument(
        "--chat-template-kwargs", metavar="JSON", help='variables, as in {"enable_thinking": false}'
    )
    group.add_argument("-sys", "--system-prompt", metavar="TEXT", help="a system message")
    group.add_argument(
        "--parse-special",
        action="store_true",
        help="read control tokens in messages, as llama.cpp does",
    )
    parser.add_argument(
        "--no-escape", action="store_true", help=r"do not read \n, \r, \t and \\ as escapes"
    )


def system_message(args: argparse.Namespace) -> list[Message]:
    given = args.system_prompt
    return [] if given is None else [{"role": "system", "content": typed(given, args)}]


def prompt_settings(args: argparse.Namespace) -> dict[str, Any]:
    with suppress(ValueError):
        variables = json.loads(args.chat_template_kwargs or "{}")
        if isinstance(variables, dict) and not variables.keys() & {
            "self",
            "messages",
            "add_generation_prompt",
        }:
            return {**variables, "parse_special": args.parse_special}
    raise InputError(
        '--chat-template-kwargs must be a JSON object of extra variables, as in {"enable_thinking": false}.'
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


def add_generation(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--n-predict", "--predict", type=count_or_none, metavar="N",
        help="the most tokens to generate (default: -1, no limit)")  # fmt: skip
    add("-c", "--ctx-size", type=int, default=2048, metavar="N",
        help="tokens for prompt and reply (default: 2048; 0 is the model's most)")  # fmt: skip
    add("-r", "--reverse-prompt", "--stop", action="append", default=[], metavar="TEXT",
        help="stop at this text; may be repeated; write -r=--- for text that starts with -")  # fmt: skip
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


def generation_settings(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(args, name) for name in asdict(Sampling())}
    given |= {
        "max_tokens": args.n_predict,
        "stop": [typed(word, args) for word in args.reverse_prompt],
    }
    return {name: value for name, value in given.items() if value is not None}


def count_or_none(text: str) -> int | None:
    """llama.cpp writes -1 for "none"."""
    if text != "-1" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor -1")
    return None if text == "-1" else int(text)
