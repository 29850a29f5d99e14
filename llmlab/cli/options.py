"""Flags that several commands share, spelled as in llama.cpp."""

import argparse
import csv
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from llmlab.errors import InputError
from llmlab.files import as_path, read_text
from llmlab.kernels import KERNEL_NAMES
from llmlab.model import Model, load
from llmlab.prompts.images import image_part
from llmlab.sources.ollama import is_modelfile
from llmlab.templates.environment import ENGINES
from llmlab.templates.messages import MessageLike, as_messages
from llmlab.templates.template import FORMATS, check_variables

SOURCES = "a GGUF file, a Hugging Face folder, hf:org/repo[:Q4_K_M], a URL, a Modelfile or ollama:name:tag"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}
_OVERRIDE_TYPES: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "bool": lambda text: {"true": True, "false": False}[text.lower()],
    "str": str,
}


def add_model(parser: argparse.ArgumentParser, runs: bool = False) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("source", nargs="?", metavar="MODEL", help="the same as -m")
    group.add_argument("-m", "--model", help=f"{SOURCES} (default: SmolLM2-135M-Instruct)")
    add_loading(parser, runs)


def add_loading(parser: argparse.ArgumentParser, runs: bool = False) -> None:
    """The flags that say how a model is loaded. With `runs`, also those for its weights."""
    add_mmproj(parser)
    add_overrides(parser)
    parser.set_defaults(memory_budget=None, template=None, kernels="auto")
    parser.set_defaults(lora=[], control_vector=[], control_vector_layer_range=None)
    if runs:
        help = (
            "the most memory for decoded weights, such as 4G (default: a quarter of this machine's)"
        )
        parser.add_argument("--memory-budget", metavar="SIZE", help=help)
        help = "auto (the default) generates with numba if that is installed"
        parser.add_argument("--kernels", choices=KERNEL_NAMES, help=help)
        several = partial(parser.add_argument, action="extend", dest="lora")
        help = "a LoRA adapter, as a PEFT folder or a GGUF; commas part several"
        several("--lora", type=_listed, metavar="PATH", help=help)
        several("--lora-scaled", type=_scaled, metavar="PATH:SCALE", help="the same, with a scale")
        several = partial(parser.add_argument, action="extend", dest="control_vector")
        several(
            "--control-vector", type=_listed, metavar="FILE", help="a GGUF of directions to add"
        )
        several("--control-vector-scaled", type=_scaled, metavar="FILE:SCALE", help="with a scale")
        parser.add_argument(
            "--control-vector-layer-range", type=int, nargs=2, metavar=("FIRST", "LAST")
        )


def add_mmproj(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-mm", "--mmproj", metavar="FILE", help="the model's image encoder")


def _listed(text: str) -> list[str]:
    """As in llama.cpp, commas part the items, and quotes keep one whole."""
    return next(csv.reader([text]), [])


def _images(text: str) -> list[str]:
    return [text] if os.path.isfile(text) else _listed(text)  # noqa: PTH113 (never raises)


def _scaled(text: str) -> list[tuple[str, float]]:
    with suppress(ValueError):
        items = [item.rpartition(":") for item in _listed(text)]
        if items and all(name for name, _, _ in items):
            return [(name, float(scale)) for name, _, scale in items]
    raise argparse.ArgumentTypeError(f"{text!r} is not PATH:SCALE, as in tune.gguf:0.5")


def add_json(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_verdict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--strict", action="store_true", help="exit with 1 on a warning too")
    help = "leave out these findings; commas part them"
    parser.add_argument("--ignore", action="append", default=[], metavar="CODES", help=help)


def ignored_codes(args: argparse.Namespace) -> list[str]:
    return [code for codes in args.ignore for code in codes.replace(",", " ").split()]


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    help = 'the flags that llama-server runs with, as in --server="-np 2 -c 32768"'
    parser.add_argument("--server", metavar="FLAGS", help=help)


def add_force(parser: argparse.ArgumentParser, what: str = "the output") -> None:
    parser.add_argument("--force", action="store_true", help=f"let {what} replace any file")


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--override-kv",
        action="append",
        default=[],
        metavar="KEY=TYPE:VALUE",
        help="replace a metadata value; TYPE is int, float, bool or str; may be repeated",
    )


def is_template_file(name: str | None) -> bool:
    """Whether the name ends as a template's file does. One with a scheme, like hf:org/repo, is a model."""
    is_file = re.fullmatch(
        r"(?!\w\w+:).*\.(jinja2?|j2|json|txt|(go)?tmpl)", name or "", re.IGNORECASE
    )
    path = as_path(name or "")
    return bool(is_file) and not path.is_dir() and not is_modelfile(path)


def load_model(args: argparse.Namespace) -> Model:
    if re.search(r"\.(jinja2?|j2)$", name := args.source or args.model or ""):
        raise InputError(f"{name} is a template, and not a model. Give it as --chat-template-file.")
    return load(
        args.source or args.model,
        template=args.template,
        overrides=overrides(args),
        mmproj=args.mmproj,
        lora=args.lora,
        control_vector=args.control_vector,
        control_vector_layers=args.control_vector_layer_range,
        kernels=args.kernels,
        memory_budget=args.memory_budget,
    )


def add_template(parser: argparse.ArgumentParser, system: str = "a system message") -> None:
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
    group.add_argument("-sys", "--system-prompt", metavar="TEXT", help=system)
    group.add_argument(
        "--parse-special",
        action="store_true",
        help="read control tokens in messages, as llama.cpp does",
    )
    _add_no_escape(parser)


def add_images(parser: argparse.ArgumentParser) -> None:
    help = "an image, which goes before the first message's text; commas part several"
    parser.add_argument(
        "--image", action="extend", type=_images, default=[], metavar="FILE", help=help
    )


def user_message(text: str, images: list[str]) -> MessageLike:
    parts = [*map(image_part, images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


def system_message(args: argparse.Namespace) -> list[MessageLike]:
    given = args.system_prompt
    return [] if given is None else [{"role": "system", "content": typed(given, args)}]


def prompt_settings(args: argparse.Namespace) -> dict[str, Any]:
    with suppress(ValueError):
        variables = json.loads(args.chat_template_kwargs or "{}")
        if isinstance(variables, dict):
            check_variables("--chat-template-kwargs", variables)
            return {**variables, "parse_special": args.parse_special}
    raise InputError(
        '--chat-template-kwargs must be a JSON object of extra variables, as in {"enable_thinking": false}.'
    )


def add_engine(parser: argparse.ArgumentParser) -> None:
    help = "render as this engine does (for a whole request, the default is the model's own)"
    parser.add_argument("--engine", choices=ENGINES, help=help)


def request_body(args: argparse.Namespace, given: dict[str, Any]) -> dict[str, Any]:
    """A request, with the system message and the variables that the flags add to it."""
    variables = {n: v for n, v in prompt_settings(args).items() if n != "parse_special"}
    body = dict(given)
    if first := system_message(args):
        if "input" in given and "messages" not in given:
            raise InputError(
                "This request is for Responses. Put the system text in its instructions."
            )
        body |= {"system": None, "messages": [*first, *as_messages(given)]}
    body |= {"tools": variables.pop("tools")} if "tools" in variables else {}
    own = given.get("chat_template_kwargs") or {}
    return body | {"chat_template_kwargs": own | variables if isinstance(own, dict) else own}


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
    _add_no_escape(parser)


def _add_no_escape(parser: argparse.ArgumentParser) -> None:
    help = r"do not read \n, \r, \t and \\ as escapes"
    parser.add_argument("--no-escape", action="store_true", help=help)


def prompt_text(args: argparse.Namespace) -> str:
    if args.file is not None:
        path = as_path("/dev/stdin" if args.file == "-" else args.file)
        return read_text(path).removesuffix("\n")
    return typed(args.prompt, args)


def typed(text: str, args: argparse.Namespace) -> str:
    """Expand escapes such as `\\n` in a flag's text, as llama.cpp does, unless --no-escape is given."""
    if args.no_escape:
        return text
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), text)


def add_cache_type(parser: argparse._ActionsContainer) -> None:
    for short, half in (("k", "keys"), ("v", "values")):
        help = f"how the cache stores {half}: f32 (the default), f16, q8_0 or q4_0"
        flags = (f"-ct{short}", f"--cache-type-{short}")
        parser.add_argument(*flags, default="F32", metavar="TYPE", help=help)


def cache_type(args: argparse.Namespace) -> str:
    return f"{args.cache_type_k}/{args.cache_type_v}"


def count_or_none(text: str) -> int | None:
    """Parse a whole number, or -1, which llama.cpp writes for "none", as None."""
    if text != "-1" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor -1")
    return None if text == "-1" else int(text)
