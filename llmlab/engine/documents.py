"""Records to plain JSON values and back, by their fields' names and types.

So those names are part of two file formats. A new field needs a default, and any other change
needs a new version and a migration. Reading builds only the types that the fields name.
"""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import datetime
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, NoReturn, Union, get_args, get_origin, get_type_hints

from llmlab.errors import InputError, LLMLabError
from llmlab.sampling.order import name_of
from llmlab.sampling.settings import SETTINGS, Sampling
from llmlab.templates.messages import plain_data
from llmlab.templates.template import Template
from llmlab.tokenizer.token import NO_ID, Token, TokenType

_UNSPELLED = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}  # JSON has no spelling for them


class BadDocument(Exception):
    """The message completes a sentence that starts with the file's name."""


def to_document(kind: str, version: int, record: Any) -> dict[str, Any]:
    """Tokens come up again and again, so their text is written once, in a table."""
    writer = _Writer()
    plain = writer.write(record)
    return {"format": kind, "version": version, "record": plain, "tokens": writer.table}


def from_document(kind: str, version: int, hint: Any, document: Any) -> Any:
    if not isinstance(document, dict) or document.get("format") != kind:
        raise BadDocument(f"is not a saved {kind}.")
    if document.get("version") not in range(1, version + 1):  # so far, each only adds fields
        raise BadDocument(
            f"has format version {reprlib.repr(document.get('version'))}, and this llmlab reads "
            f"up to version {version}. Upgrade llmlab."
        )
    try:
        return _Reader(document["tokens"]).read(hint, document["record"])
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        OverflowError,
        LLMLabError,
    ) as error:
        raise BadDocument(f"is damaged ({error!s:.200}). Save it again.") from None


@dataclass(frozen=True)
class LeftBehind:
    """Stands for a sampler of the user's own. A file holds its name, and never its code."""

    __name__: str

    def __call__(self, candidates: object, history: object) -> NoReturn:
        raise InputError(
            f"The function {self.__name__} was not saved with this run. Pass samplers= again."
        )


@dataclass
class _Writer:
    table: dict[str, Any] = field(default_factory=dict)

    def write(self, value: Any) -> Any:
        match value:
            case float() if not math.isfinite(value):
                return str(value)
            case None | str() | int() | float():
                return value
            case Token(id=id):
                entry = [value.piece.decode(errors="surrogateescape"), value.type]
                # A server may give no id, or other text for the same one.
                if id == NO_ID or self.table.setdefault(str(id), entry) != entry:
                    return {"id": id, "entry": entry}
                place = [value.start, value.end, value.line, value.path]
                return id if place == [None] * 4 else [id, *place]
            case tuple() | list():
                return [self.write(item) for item in value]
            case frozenset():
                return sorted(value)
            case Mapping():  # a message, or a template's variables
                return plain_data(value, "A template's input")
            case Template():
                return value.source
            case datetime():
                return value.isoformat()
            case _ if callable(value):
                return {"function": name_of(value)}
        record: Any = type(value)
        return {name: self.write(getattr(value, name)) for name in _hints(record)}


class _Reader:
    def __init__(self, table: Mapping[str, Any]) -> None:
        self._tokens = {int(id): _table_token(id, *entry) for id, entry in table.items()}

    def read(self, hint: Any, plain: Any) -> Any:
        if hint is float:
            return _UNSPELLED[plain] if isinstance(plain, str) else float(_of(int | float, plain))
        if hint in (str, int, bool):
            return _of(hint, plain)
        if hint is Token:
            return self._token(plain)
        if hint is Sampling:
            return _sampling(_of(dict, plain))
        if hint in _FROM_TEXT:
            return _FROM_TEXT[hint](_of(str, plain))
        if is_dataclass(hint):
            return self._record(hint, _of(dict, plain))
        if isinstance(hint, type) and issubclass(hint, Enum):
            return hint(plain)
        return self._container(get_origin(hint), get_args(hint), plain)

    def _record(self, kind: Any, plain: dict[str, Any]) -> Any:
        known = [(name, hint) for name, hint in _hints(kind).items() if name in plain]
        return kind(**{name: self.read(hint, plain[name]) for name, hint in known})

    def _container(self, kind: Any, items: tuple[Any, ...], plain: Any) -> Any:
        if kind in (Union, UnionType):  # always `something | None`
            return None if plain is None else self.read(items[0], plain)
        if kind is Mapping:
            return _of(dict, plain)
        if kind is tuple and items[-1] is not ...:
            return tuple(self.read(*pair) for pair in zip(items, _of(list, plain), strict=True))
        make = list if kind is Sequence else kind
        return make(self.read(items[0], item) for item in _of(list, plain))

    def _token(self, plain: Any) -> Token:
        if isinstance(plain, dict):
            return _table_token(plain["id"], *plain["entry"])
        if not isinstance(plain, list):
            return self._tokens[plain]
        id, *numbers, path = plain
        start, end, line = (_of(int | None, number) for number in numbers)
        token = self._tokens[id]
        return Token(token.id, token.piece, token.type, start, end, line, _of(str | None, path))


_FROM_TEXT: dict[Any, Any] = {Template: Template, datetime: datetime.fromisoformat}


def _table_token(id: int | str, text: str, type: int) -> Token:
    return Token(int(id), text.encode(errors="surrogateescape"), TokenType(type))


def _sampling(plain: dict[str, Any]) -> Sampling:
    settings = {name: value for name, value in plain.items() if name in SETTINGS}
    settings["logit_bias"] = [(key, float(amount)) for key, amount in plain["logit_bias"]]
    settings["samplers"] = [
        LeftBehind(_of(str, s["function"])) if isinstance(s, dict) else s for s in plain["samplers"]
    ]
    return Sampling(**settings)


def _of(kind: Any, plain: Any) -> Any:
    if not isinstance(plain, kind):
        raise TypeError(
            f"{reprlib.repr(plain)} is not of the type {getattr(kind, '__name__', kind)}"
        )
    return plain


@cache
def _hints(record: Any) -> dict[str, Any]:
    """The fields to save."""
    hints = get_type_hints(record, localns={"Model": NoneType})
    saved = (each.name for each in fields(record) if each.metadata.get("saved", True))
    return {name: hints[name] for name in saved}
