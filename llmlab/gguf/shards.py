"""Split models: NAME-00001-of-00003.gguf has the metadata, and each shard has some of the tensors."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llmlab.checks import Named, optional
from llmlab.errors import DamagedFileError, FileError, MissingFileError
from llmlab.gguf.file import GGUFFile, Part
from llmlab.gguf.tensor import Tensor
from llmlab.gguf.values import to_plain

_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf\Z)", re.IGNORECASE)


def whole_model(name: str, open_part: Callable[[str], Part]) -> GGUFFile:
    """The model that the file `name` is, or is any shard of."""
    given = open_part(name)
    count = _split_key(given, "count")
    if count <= 1:
        return GGUFFile(str(given.location), given.header.stored, _tensors([given]), (given,))
    parts = _open_all(
        _shard_names(name, given, count), lambda n: given if n == name else open_part(n)
    )
    tensors = _tensors(parts)
    numbers = [(_split_key(part, "no"), _split_key(part, "count")) for part in parts]
    in_order = numbers == [(number, count) for number in range(count)]
    if not in_order or any(_split_key(part, "tensors.count") != len(tensors()) for part in parts):
        raise DamagedFileError(
            f"The shards of {given.location} are not of one set. Download them again."
        )
    # Joined, it is no longer split, and a copy of it must not say that it is.
    stored = {k: v for k, v in parts[0].header.stored.items() if not k.startswith("split.")}
    return GGUFFile(str(parts[0].location), stored, tensors, tuple(parts))


def first_shards(names: Iterable[str]) -> list[str]:
    """The names of the GGUF files, with one name for all the shards of a split one."""
    first_of: dict[str, str] = {}
    for name in sorted(name for name in names if name.lower().endswith(".gguf")):
        first_of.setdefault(_SUFFIX.sub("", name), name)
    return list(first_of.values())


def _shard_names(name: str, given: Part, count: int) -> list[str]:
    match = _SUFFIX.search(name)
    if not match or int(match[2]) != count:
        number = _split_key(given, "no") + 1
        raise FileError(
            f"{given.location} is shard {number} of {count}, and the others are found by name. "
            f"Give it back its ending, -{number:05}-of-{count:05}.gguf."
        )
    return [_SUFFIX.sub(f"-{number:05}-of-{count:05}", name) for number in range(1, count + 1)]


def _open_all(names: list[str], open_part: Callable[[str], Part]) -> list[Part]:
    parts, missing = [], []
    for name in names:
        try:
            parts.append(open_part(name))
        except MissingFileError:
            missing.append(name)
    if missing:
        raise DamagedFileError(
            f"This model is split into {len(names)} files, and these are missing: "
            f"{', '.join(missing)}. Put all of them in one folder."
        )
    return parts


def _tensors(parts: Sequence[Part]) -> Callable[[], Named[Tensor]]:
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    named = Named("tensor", tensors)
    return lambda: named


def _split_key(part: Part, name: str) -> int:
    stored: Any = part.header.stored
    plain = {key: to_plain(stored[key]) for key in stored if key.startswith("split.")}
    return optional(plain, f"split.{name}", 0)
