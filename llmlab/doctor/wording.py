"""A fix is given in the words of the place that asked: Python, the command line, or a request."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

Place = Literal["python", "flags", "request"]
_place: ContextVar[Place] = ContextVar("place", default="python")
_FLAGS = {
    "stop": "-r",
    "n_ctx": "-c",
    "n_keep": "--keep",
    "max_tokens": "-n",
    "template": "--chat-template",
}
_FLAGS |= {"dry_sequence_breakers": "--dry-sequence-breaker", "temperature": "--temp"}
_OF_THE_SERVER = ("n_ctx", "template")  # which no request can set


@contextmanager
def asked_from(place: Place) -> Iterator[None]:
    before = _place.set(place)
    try:
        yield
    finally:
        _place.reset(before)


def is_python() -> bool:
    return _place.get() == "python"


def setting(name: str, value: Any = None) -> str:
    """A setting's name there, with its value if one is given."""
    if is_python():
        return name if value is None else f"{name}={value!r}"
    if _place.get() == "request" and name not in _OF_THE_SERVER:
        return f'"{name}"' + ("" if value is None else f": {json.dumps(value, ensure_ascii=False)}")
    flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
    if isinstance(value, dict):  # a bias
        return " ".join(f"{flag} {id}{amount:+}" for id, amount in value.items())
    return flag if value is None else f"{flag} {value!r}"
