"""The doctor's one door: working out what each file is, from what is in it."""

import argparse
import re
import shlex
from collections.abc import Callable
from enum import Enum
from itertools import islice
from pathlib import Path
from typing import Any

from llmlab import gguf
from llmlab.cli import options
from llmlab.cli.terminal import tell
from llmlab.doctor.training.shapes import COLUMNS
from llmlab.errors import FileError, InputError
from llmlab.files import as_path, first_bytes
from llmlab.gguf.reader import is_adapter, is_projector
from llmlab.parsing.reported import is_from_a_server
from llmlab.records.documents import is_run
from llmlab.rows import Rows, is_message
from llmlab.sources.ollama import is_modelfile
from llmlab.traffic.log import is_of_the_server

SAMPLE = 20  # rows
# A training row has none of these, though it has messages as a request does.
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
        if kind is Kind.MODEL:
            raise InputError(
                f"{args.source} and {name} both look like models. To compare them, use llmlab diff; "
                "an adapter goes after --lora."
            )
        if not (subject or kind is Kind.RUN or args.saved_run):
            raise InputError(
                f"{name} is {kind.words}, so name its model too: llmlab doctor MODEL {shlex.quote(name)}"
            )
        _put(name, kind, args)
        tell(f"Reading {name} as {kind.words}.")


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
    tests: list[tuple[Callable[[], object], Kind]] = [
        (lambda: suffix == ".gguf" or is_modelfile(path), Kind.MODEL),
        (lambda: suffix in (".jinja", ".jinja2", ".j2", ".tmpl", ".gotmpl"), Kind.TEMPLATE),
        (lambda: suffix in (".csv", ".tsv") or start.startswith(b"PAR1"), Kind.EXAMPLES),
        (lambda: is_run(path), Kind.RUN),
        (lambda: re.match(rb"\s*(data:|event:|HTTP/\d)", start), Kind.REPLY),
    ]
    if kind := next((kind for test, kind in tests if test()), None):
        return kind
    if suffix in (".json", ".jsonl") or re.match(rb'\s*(\[\s*)*\{\s*"', start):
        return _of_json(name, path)
    if is_of_the_server(start):
        return Kind.LOG
    if b"\0" in start and not start.startswith((b"\xff\xfe", b"\xfe\xff")):
        return Kind.MODEL
    if b"{{" in start or b"{%" in start:
        return Kind.TEMPLATE
    if suffix in ("", ".txt", ".md", ".log") and not start.startswith(b"version https://git-lfs"):
        raise _unknown(name, "it is not a model, and not Jinja")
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
        raise _unknown(name, rows[0].problem if rows and rows[0].problem else "it holds no object")
    fields = {field for value in values if isinstance(value, dict) for field in value}
    if fields & {"chat_template", "tokenizer_class", "added_tokens_decoder"}:
        return Kind.TEMPLATE
    if "request" in fields:
        return Kind.LOG
    if "answer" in fields and not fields & {"completion", "output", "text"}:
        raise InputError(
            f"{name} has questions and answers. To score a model on them, use llmlab evaluate."
        )
    if not fields & {"messages", "instruction"} and all(map(is_from_a_server, values)):
        return Kind.REPLY
    chats = [chat for value in values if (chat := _chat_in(value))]
    if len(rows) == 1 and chats and len(chats[0]) == 1 and _is_answered(chats[0]):
        return Kind.REPLY  # the assistant's message alone
    is_sent = fields & _OF_A_REQUEST or (chats and not any(map(_is_answered, chats)))
    if len(rows) == 1 and (is_sent or (chats and path.suffix.lower() != ".jsonl")):
        return Kind.REQUEST if chats else Kind.LOG
    if is_sent:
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
        f"The doctor cannot tell what {name} is ({why[0].lower()}{why[1:]}), so name the model, and "
        "put this file after --messages, --reply, --log or --examples."
    )
