"""Saving records as JSON, under their fields' names, and telling which model a saved one came from.

Those names are part of the file formats. A new field needs a default, and any other change needs a
new version and a migration. Reading builds only the types that the fields name.
"""

import hashlib
import json
import math
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from datetime import datetime
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, get_args, get_origin
from weakref import WeakKeyDictionary

from llmlab.arrays import Bytes
from llmlab.errors import FileError, InputError, LLMLabError
from llmlab.files import first_bytes, read_json_object, replacing, reporting, starts_with
from llmlab.gguf import GGUFFile
from llmlab.gguf.values import MAGIC
from llmlab.images.picture import Picture
from llmlab.images.tiling import PLACEHOLDER, ImageId, Tiling
from llmlab.sampling.chain import Sampling
from llmlab.sampling.parsing import name_of, read_biases
from llmlab.sampling.settings import SETTINGS
from llmlab.templates.messages import Message, plain_data
from llmlab.templates.template import Template
from llmlab.tokenizer.token import NO_ID, Token, TokenType

if TYPE_CHECKING:
    from cattrs import Converter

RUN, REMOTE_RUN, RUN_VERSION = "llmlab run", "llmlab remote run", 4
MAX_BYTES = 2**30
T = TypeVar("T")
_DAMAGED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, LLMLabError)

_fingerprints: WeakKeyDictionary[GGUFFile, str] = WeakKeyDictionary()
_run_fingerprints: WeakKeyDictionary[GGUFFile, str] = WeakKeyDictionary()


class BadDocumentError(Exception):
    """A saved file cannot be used. The message completes a sentence that starts with the file's name."""


@dataclass(frozen=True)
class UnsavedSampler:
    """Stands for a sampler of the user's own. A file holds its name, and never its code."""

    __name__: str

    def __call__(self, candidates: object, history: object) -> NoReturn:
        raise InputError(
            f"The function {self.__name__} was not saved with this run. Pass samplers= again."
        )


def is_run(path: Path) -> bool:
    return bool(re.match(rb'\s*{\s*"format"\s*:\s*"llmlab (remote )?run"', first_bytes(path, 200)))


def write_run(path: Path, name: str, run: object, overwrite: bool) -> None:
    data = json.dumps(to_document(name, RUN_VERSION, run), separators=(",", ":")).encode()
    _check_size(path, len(data))
    with replacing(path, overwrite, is_run, private=True) as file:
        file.write(data)


def read_run(path: Path, kind: type[T]) -> T:
    if starts_with(path, MAGIC):
        raise FileError(f"{path} is a GGUF file, such as a model or a saved slot, and not a run.")
    with reporting("read", path):
        _check_size(path, path.stat().st_size)
    document = read_json_object(path)
    name = REMOTE_RUN if document.get("format") == REMOTE_RUN else RUN
    try:
        return from_document(name, RUN_VERSION, kind, document)
    except BadDocumentError as problem:
        raise FileError(f"{path} {problem}") from None


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise FileError(
            f"{path} comes to {size:,} bytes, and the limit for a run is {MAX_BYTES:,}."
        )


def to_document(kind: str, version: int, record: Any) -> dict[str, Any]:
    """A record as plain JSON values. Tokens repeat, so each one's text is written once, in a table."""
    table: dict[str, Any] = {}
    # Only its own: what it pushed out of the cache may have been somebody else's picture.
    ids = (token.id for token in record.prompt.tokens)
    images = {
        id.picture.digest[:16]: {"url": id.picture.url, "tiling": asdict(id.tiling)}
        for id in ids
        if isinstance(id, ImageId) and not id.index
    }
    plain = _writer(table, images).unstructure(record)
    return {"format": kind, "version": version, "record": plain, "tokens": table, "images": images}


def from_document(kind: str, version: int, hint: Any, document: Any) -> Any:
    if not isinstance(document, dict) or document.get("format") != kind:
        raise BadDocumentError(f"is not a saved {kind}.")
    if document.get("version") not in range(1, version + 1):  # each version only adds fields
        raise BadDocumentError(
            f"has format version {reprlib.repr(document.get('version'))}, and this llmlab reads "
            f"up to version {version}. Upgrade llmlab."
        )
    try:
        return _reader(document["tokens"], document.get("images", {})).structure(
            document["record"], hint
        )
    except _DAMAGED as error:
        raise BadDocumentError(f"is damaged ({error!s:.200}). Save it again.") from None


def _writer(table: dict[str, Any], images: dict[str, Any]) -> "Converter":
    """A cattrs converter from records to JSON values. It adds each token that it meets to `table`."""
    import cattrs.gen  # only when needed, since every command imports this file

    def write_token(token: Token) -> Any:
        place = [token.start, token.end, token.line, token.path]
        if isinstance(id := token.id, ImageId) and (name := id.picture.digest[:16]) in images:
            return {"id": int(id), "image": name, "index": id.index, "place": place}
        entry = [token.piece.decode(errors="surrogateescape"), token.type]
        # A server may give no id, or other text for the same one.
        if (
            token.id == NO_ID
            or isinstance(token.id, ImageId)
            or table.setdefault(str(token.id), entry) != entry
        ):
            return {"id": token.id, "entry": entry}
        return token.id if place == [None] * 4 else [token.id, *place]

    def write_sampling(sampling: Sampling) -> dict[str, Any]:
        return {name: getattr(sampling, name) for name in SETTINGS} | {
            "logit_bias": [(key, _write_float(n)) for key, n in read_biases(sampling.logit_bias)],
            "samplers": [{"function": name_of(s)} if callable(s) else s for s in sampling.samplers],
        }

    writer = cattrs.Converter(unstruct_collection_overrides={frozenset: sorted})
    writer.register_unstructure_hook_factory(
        is_dataclass,
        lambda kind: cattrs.gen.make_dict_unstructure_fn(kind, writer, **_overrides(kind)),
    )
    writer.register_unstructure_hook_func(
        _is_free_form, lambda v: plain_data(v, "A template's input")
    )
    writer.register_unstructure_hook(float, _write_float)
    writer.register_unstructure_hook(Token, write_token)
    writer.register_unstructure_hook(Sampling, write_sampling)
    writer.register_unstructure_hook(Template, lambda template: template.source)
    writer.register_unstructure_hook(datetime, datetime.isoformat)
    return writer


def _reader(table: Mapping[str, Any], images: Mapping[str, Any]) -> "Converter":
    """A cattrs converter from JSON values to records. A value of the wrong type is refused, not coerced."""
    import cattrs.gen

    tokens = {int(id): _table_token(id, *entry) for id, entry in table.items()}

    def read_token(plain: Any, _: object) -> Token:
        if isinstance(plain, list):
            return _placed(tokens[plain[0]], *plain[1:])
        if not isinstance(plain, dict):
            return tokens[plain]
        if "image" not in plain:
            return _table_token(plain["id"], *plain["entry"])
        picture, tiling = read_image(plain["image"])
        id = ImageId(_exactly(plain["id"], int), picture, tiling, _exactly(plain["index"], int))
        return _placed(Token(id, PLACEHOLDER.encode(), TokenType.CONTROL), *plain["place"])

    @cache
    def read_image(name: str) -> tuple[Picture, Tiling]:
        return Picture.of(images[name]["url"], "An image"), reader.structure(
            images[name]["tiling"], Tiling
        )

    def read_sampling(plain: Any, _: object) -> Sampling:
        settings = {name: value for name, value in plain.items() if name in SETTINGS}
        settings["logit_bias"] = [(key, float(amount)) for key, amount in plain["logit_bias"]]
        settings["samplers"] = [
            UnsavedSampler(_exactly(s["function"], str)) if isinstance(s, dict) else s
            for s in plain["samplers"]
        ]
        return Sampling(**settings)

    def record_reader(kind: Any) -> Callable[[Any, Any], Any]:
        read = cattrs.gen.make_dict_structure_fn(kind, reader, **_overrides(kind))
        return lambda plain, kind: read(_exactly(plain, dict), kind)

    def read_items(plain: Any, kind: Any) -> Any:  # cattrs's own would take "ab" for ["a", "b"]
        item, make = get_args(kind)[0], get_origin(kind)
        read = reader.get_structure_hook(item)
        return (list if make is Sequence else make)(
            read(each, item) for each in _exactly(plain, list)
        )

    reader = cattrs.Converter(detailed_validation=False)
    reader.register_structure_hook_factory(is_dataclass, record_reader)
    reader.register_structure_hook_func(_is_collection, read_items)
    reader.register_structure_hook_func(_is_free_form, lambda plain, _: _exactly(plain, dict))
    for kind in (str, int, bool):
        reader.register_structure_hook(kind, _exactly)
    reader.register_structure_hook(StrEnum, lambda plain, kind: kind(plain))
    reader.register_structure_hook(float, _read_float)
    reader.register_structure_hook(Token, read_token)
    reader.register_structure_hook(Sampling, read_sampling)
    reader.register_structure_hook(Message, lambda plain, _: Message(_exactly(plain, dict)))
    reader.register_structure_hook(Template, lambda source, _: Template(source))
    reader.register_structure_hook(datetime, lambda text, _: datetime.fromisoformat(text))
    return reader


def _overrides(kind: Any) -> dict[str, Any]:
    """cattrs's options for a record's fields, whose metadata can omit or rename them in the file."""
    from cattrs import override

    return {
        each.name: override(
            omit=not each.metadata.get("saved", True), rename=each.metadata.get("saved_as")
        )
        for each in fields(kind)
    }


def _is_collection(kind: Any) -> bool:
    return get_origin(kind) in (list, frozenset, Sequence) or get_args(kind)[1:] == (...,)


def _is_free_form(kind: Any) -> bool:
    return kind is Message or get_origin(kind) is Mapping


def _write_float(number: float) -> float | str:
    return number if math.isfinite(number) else str(number)  # JSON has no infinity, and no NaN


def _read_float(plain: Any, _: object) -> float:
    return float(plain if plain in ("inf", "-inf", "nan") else _exactly(plain, int | float))


def _placed(token: Token, *place: Any) -> Token:
    *numbers, path = place
    start, end, line = (_exactly(number, int | None) for number in numbers)
    return replace(token, start=start, end=end, line=line, path=_exactly(path, str | None))


def _table_token(id: int | str, text: str, type: int) -> Token:
    return Token(int(id), text.encode(errors="surrogateescape"), TokenType(type))


def _exactly(plain: Any, kind: Any) -> Any:
    if not isinstance(plain, kind):
        raise TypeError(
            f"{reprlib.repr(plain)} is not of the type {getattr(kind, '__name__', kind)}"
        )
    return plain


def fingerprint(file: GGUFFile) -> str:
    """A hash of all that the logits depend on: every weight and adapter, and the architecture's settings.

    A fine-tune has its base's name and shapes, so every weight counts. Saved files store this hash.
    """
    if file not in _fingerprints:
        architecture = file.metadata["general.architecture"]
        prefixes = (f"{architecture}.", "adapter.lora.")
        settings = {k: v for k, v in file.metadata.items() if k.startswith(prefixes)}
        tensors = [file.tensors[name] for name in sorted(file.tensors)]
        facts: list[object] = [settings, [(t.name, t.type_id) for t in tensors]]
        facts += [(fingerprint(each.file), each.scale) for each in file.adapters if each.scale]
        facts += [(fingerprint(each.file), each.scale) for each in file.control_vectors]
        facts += [fingerprint(file.projector)] if file.projector else []
        described = json.dumps(facts, sort_keys=True)
        _fingerprints[file] = checksum(described, (tensor.read() for tensor in tensors))
    return _fingerprints[file]


def run_fingerprint(file: GGUFFile) -> str:
    """A hash of all that a run depends on: the logits, the tokenizer, and the file's defaults."""
    if file not in _run_fingerprints:
        prefixes = ("tokenizer.", "general.sampling.")
        settings = {k: v for k, v in file.metadata.items() if k.startswith(prefixes)}
        described = json.dumps([fingerprint(file), settings], sort_keys=True)
        _run_fingerprints[file] = checksum(described, ())
    return _run_fingerprints[file]


def checksum(text: str, arrays: Iterable[Bytes]) -> str:
    digest = hashlib.sha256(text.encode(errors="surrogateescape"))
    for array in arrays:
        digest.update(array.ravel().data)
    return digest.hexdigest()
