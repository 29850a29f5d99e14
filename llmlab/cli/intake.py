"""The doctor's one door: working out what each file is, from what is in it."""

import argparse
import difflib
import os
import re
import shlex
from enum import Enum
from itertools import islice
from pathlib import Path
from typing import Any

from llmlab import gguf
from llmlab.cli import options
from llmlab.cli.terminal import tell
from llmlab.doctor.training.shapes import COLUMNS
from llmlab.errors import FileError, InputError
from llmlab.files import as_path, first_bytes, read_text
from llmlab.gguf.reader import is_adapter, is_projector
from llmlab.parsing.reported import is_from_a_server
from llmlab.records.documents import is_run
from llmlab.rows import MAX_ROW, Rows, is_message
from llmlab.sources.ollama import is_modelfile
from llmlab.templates.messages import json_values
from llmlab.traffic.log import is_of_the_server

SAMPLE = 20  # rows
TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".tmpl", ".gotmpl")
# A training row and a request may both have messages. These fields tell them apart.
_OF_AN_EXAMPLE = {"chosen", "rejected", "instruction", "completion", "input_ids", "labels"}
_OF_A_REQUEST = {"model", "stream", "temperature", "max_tokens", "options", "n_predict"}
_OF_A_CHECKPOINT = r"(adapter_|generation_)?config\.json|tokenizer\.(json|model)|.*\.safetensors"


class Kind(Enum):
    """What a file is, in words, and the argument that takes it."""

    MODEL = "a model", "source"
    TEMPLATE = "a chat template", "template"
    REQUEST = "a request", "messages"
    REPLY = "a server's reply", "reply"
    LOG = "a log of requests", "log"
    EXAMPLES = "a data set", "examples"
    RUN = "a saved run", "saved_run"
    ADAPTER = "a LoRA adapter", "lora"
    PROJECTOR = "an image encoder", "mmproj"

    def __init__(self, words: str, argument: str) -> None:
        self.words, self.argument = words, argument


def sort_out(names: list[str], args: argparse.Namespace) -> None:
    """Put each name where its flag would have put it. `args.source` becomes the model or the template."""
    found = [(name, kind_of(name)) for name in map(_whole_checkpoint, names)]
    subject = _subject(found)
    args.source = subject and subject[0]
    for name, kind in (each for each in found if each is not subject):
        _check_is_there(name)
        if kind is Kind.MODEL:
            _check_is_there(args.source)
            raise InputError(
                f"{args.source} and {name} were both taken for models. To compare two, use llmlab diff; "
                "or put the other file after its flag: --lora, --messages, --reply, --log or --examples."
            )
        is_guess = as_path(name).suffix.lower() not in (*TEMPLATE_SUFFIXES, ".json")
        if kind is Kind.TEMPLATE and is_guess and args.redact:
            raise InputError(
                f"{name} may be a template, which the page would show whole. If it is one, give it "
                "after --chat-template-file."
            )
        if not (subject or kind is Kind.RUN or args.saved_run):
            raise InputError(
                f"{name} is {kind.words}, so name its model too: llmlab doctor MODEL {shlex.quote(name)}"
            )
        _put(name, kind, args)
        tell(f"Reading {name} as {kind.words}.")


def _check_is_there(name: str) -> None:
    path = as_path(name)
    if not re.match(r"\w\w+:", name) and not os.path.exists(path):  # noqa: PTH110 (never raises)
        near = difflib.get_close_matches(
            path.name, [each.name for each in path.parent.glob("*")], 1
        )
        advice = f"Did you mean {path.with_name(near[0])}?" if near else "Check its name."
        raise InputError(f"There is no file {name}. {advice}")
    if os.path.isfile(path) and not first_bytes(path, 1):  # noqa: PTH113
        raise InputError(f"{name} is empty.")


def _subject(found: list[tuple[str, Kind]]) -> tuple[str, Kind] | None:
    """The model. Failing that, a PEFT folder, which names its base, or a template by itself."""
    choices = [each for each in found if each[1] is Kind.MODEL]
    choices += [each for each in found if each[1] is Kind.ADAPTER and as_path(each[0]).is_dir()]
    choices += [each for each in found if each[1] is Kind.TEMPLATE]
    return next(iter(choices), None)


def _put(name: str, kind: Kind, args: argparse.Namespace) -> None:
    if kind is Kind.ADAPTER:
        args.lora = [*args.lora, name]
    elif earlier := getattr(args, kind.argument):
        raise InputError(f"{name} is {kind.words}, and so is {earlier}. Give one at a time.")
    else:
        setattr(args, kind.argument, as_path(name))


def _whole_checkpoint(name: str) -> str:
    """One file of a Hugging Face folder stands for the folder."""
    path = as_path(name)
    is_part = re.fullmatch(_OF_A_CHECKPOINT, path.name) and first_bytes(path, 1)
    configs = (path.with_name(each) for each in ("config.json", "adapter_config.json"))
    return str(path.parent) if is_part and any(map(Path.is_file, configs)) else name


def kind_of(name: str) -> Kind:
    """Whatever is not recognised is taken for a model, since `load` says best what is wrong with it."""
    path = as_path(name)
    if first_bytes(path / "adapter_config.json", 1):
        return Kind.ADAPTER
    start = first_bytes(path, 2**16).removeprefix(b"\xef\xbb\xbf")
    if start.startswith(b"GGUF"):
        return _of_a_gguf(path)
    if not start:
        return Kind.TEMPLATE if options.is_template_file(name) else Kind.MODEL
    suffix = path.suffix.lower()
    if suffix in TEMPLATE_SUFFIXES:
        return Kind.TEMPLATE
    if suffix in (".csv", ".tsv") or start.startswith(b"PAR1"):
        return Kind.EXAMPLES
    if suffix == ".gguf":
        return Kind.MODEL
    if is_run(path):
        return Kind.RUN
    if re.match(rb"\s*(data:|event:|HTTP/\d)", start):
        return Kind.REPLY
    if suffix in (".json", ".jsonl") or re.match(rb'\s*(\[\s*)*\{\s*"', start):
        return _of_json(name, path)
    if is_modelfile(path):
        return Kind.MODEL
    if is_of_the_server(start):
        return Kind.LOG
    if b"\0" in start and not start.startswith((b"\xff\xfe", b"\xfe\xff")):
        return Kind.MODEL
    if re.search(rb"\{[{%][^}]{0,200}(messages|\.Messages|\.Prompt)", start):
        return Kind.TEMPLATE
    if suffix in ("", ".txt", ".md", ".log") and not start.startswith(b"version https://git-lfs"):
        raise _unknown(name, "it is not a model, and not Jinja that reads messages")
    return Kind.MODEL


def _of_a_gguf(path: Path) -> Kind:
    try:
        file = gguf.read(path)
    except FileError:  # the report will say so
        return Kind.MODEL
    return (
        Kind.ADAPTER if is_adapter(file) else Kind.PROJECTOR if is_projector(file) else Kind.MODEL
    )


def _of_json(name: str, path: Path) -> Kind:
    rows = list(islice(Rows(name, path, COLUMNS, is_json=True), SAMPLE))
    values = [row.value for row in rows if isinstance(row.value, dict | list) and row.value]
    if not values:
        if rows and rows[0].problem and path.stat().st_size <= MAX_ROW:
            json_values(read_text(path), path)  # which raises, with the line and the column
        raise _unknown(name, rows[0].problem if rows and rows[0].problem else "it holds no object")
    fields = {field for value in values if isinstance(value, dict) for field in value}
    chats = [chat for value in values if (chat := _chat_in(value))]
    answered, has_lines = list(map(_is_answered, chats)), path.suffix.lower() == ".jsonl"
    is_one = len(rows if has_lines else values) == 1
    if "request" in fields:
        return Kind.LOG
    if is_one and answered == [True] and len(chats[0]) == 1:
        return Kind.REPLY  # the assistant's message alone
    if fields & _OF_AN_EXAMPLE or (not is_one and chats and all(answered)):
        return Kind.EXAMPLES
    if not chats and fields & {"chat_template", "tokenizer_class", "added_tokens_decoder"}:
        return Kind.TEMPLATE
    if "answer" in fields and not any(answered) and not fields & {"output", "text"}:
        raise InputError(
            f"{name} has questions and answers. To score a model on them, use llmlab evaluate."
        )
    if "messages" not in fields and all(map(is_from_a_server, values)):
        return Kind.REPLY
    if is_one and not chats and "prompt" in fields:
        raise InputError(
            f"{name} has a raw prompt. Give its text after -p, and each stop string after -r."
        )
    is_sent = fields & _OF_A_REQUEST or (chats and not any(answered))
    if is_one and (is_sent or (chats and not has_lines) or fields == {"input"}):
        return Kind.REQUEST
    if is_sent and (chats or "text" not in fields):
        return Kind.LOG
    if chats or {field.strip().lower() for field in fields} & set(COLUMNS):
        return Kind.EXAMPLES
    raise _unknown(name, "it has no messages, and no chat_template")


def _chat_in(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, dict):
        value = value.get("messages") or value.get("conversations")
    return list(filter(is_message, value)) if isinstance(value, list) else []


def _is_answered(chat: list[dict[str, Any]]) -> bool:
    return str(chat[-1].get("role", chat[-1].get("from"))).lower() in ("assistant", "gpt", "model")


def _unknown(name: str, why: str) -> InputError:
    return InputError(
        f"The doctor cannot tell what {name} is ({why[0].lower()}{why[1:]}), so give it beside a "
        "model, after --messages, --reply, --log or --examples."
    )
