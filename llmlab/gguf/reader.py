"""Opening a GGUF on disk, and telling a model from the other kinds of GGUF, such as adapters.

Only the header is parsed, and the weights are memory-mapped. A model may be split into shards:
NAME-00001-of-00003.gguf has the metadata, and each shard has some of the tensors.
"""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from llmlab.arrays import Bytes
from llmlab.checks import Named, optional, some_of
from llmlab.errors import DamagedFileError, FileError, MissingFileError
from llmlab.files import PathLike, as_path, reporting
from llmlab.gguf.file import GGUFFile, Part
from llmlab.gguf.header import ParsedHeader, parse_header
from llmlab.gguf.tensor import MappedFile, Tensor
from llmlab.gguf.values import BadHeader, CutHeader, to_plain

_SHARD_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf\Z)", re.IGNORECASE)


def read(path: PathLike) -> GGUFFile:
    """Open a GGUF file. Only the header is read, so this is quick whatever the file's size.

    Any shard of a split model opens the whole model, and so does a folder that holds just one.
    """
    path = as_path(path)
    with reporting("read", path):
        path = _only_model(path) if path.is_dir() else path
    return whole_model(path.name, lambda name: read_part(path.parent / name))


def read_part(path: Path) -> Part:
    mapped = map_file(path)
    try:
        header = parse_header(mapped.data)
    except BadHeader as problem:
        kind = DamagedFileError if isinstance(problem, CutHeader) else FileError
        raise kind(f"{path} {problem}") from None
    mapped.watch(header.data_start + entry.offset for entry in header.entries)
    return replace(make_part(path, len(mapped.data), header, mapped.contents), mapped=mapped)


def map_file(path: Path) -> MappedFile:
    with reporting("read", path):
        if path.is_symlink() and not path.exists():
            raise MissingFileError(f"{path} is a broken link, to {path.readlink()}.{_nearby(path)}")
        if not path.exists():
            raise MissingFileError(f"There is no file {path}.{_nearby(path)}")
        if not path.is_file():
            raise FileError(f"{path} is not a plain file. Save the model to disk, and open that.")
        if path.stat().st_size == 0:
            raise FileError(f"{path} is empty. Download it again.{_nearby(path)}")
        return MappedFile(path)


def _nearby(path: Path) -> str:
    folder = next((parent for parent in path.parents if os.access(parent, os.R_OK)), path.parent)
    names = sorted(other.name for other in folder.glob("*.gguf") if other != path)
    return f" The .gguf files in {folder.absolute()} are: {some_of(names)}." if names else ""


def make_part(
    location: Path | str, size: int, header: ParsedHeader, contents: Callable[[], Bytes]
) -> Part:
    """A `Part` with a lazily read tensor for each entry of the header. `contents` gives the whole file."""
    starts = [header.data_start + entry.offset for entry in header.entries]
    ends = [
        # A tensor of unknown type reaches to the next one, so that it can still be copied.
        max(start, following) if entry.nbytes is None else start + entry.nbytes
        for entry, start, following in zip(
            header.entries, starts, [*starts[1:], size], strict=False
        )
    ]

    def cut(start: int, end: int) -> Bytes:
        if ends[-1] > size:
            raise FileError(
                f"{location} is incomplete: {ends[-1] - size:,} bytes of its weights are missing "
                f"(it has {size:,} of {ends[-1]:,}). Download it again."
            )
        return contents()[start:end]

    tensors = [
        Tensor(entry.name, entry.type_id, entry.shape, end - start, partial(cut, start, end), start)
        for entry, start, end in zip(header.entries, starts, ends, strict=True)
    ]
    return Part(location, size, header, {tensor.name: tensor for tensor in tensors})


def whole_model(name: str, open_part: Callable[[str], Part]) -> GGUFFile:
    """Open the file `name` with `open_part`, and if it is a shard, all the other shards too."""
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
        first_of.setdefault(_SHARD_SUFFIX.sub("", name), name)
    return list(first_of.values())


def _shard_names(name: str, given: Part, count: int) -> list[str]:
    match = _SHARD_SUFFIX.search(name)
    if not match or int(match[2]) != count:
        number = _split_key(given, "no") + 1
        raise FileError(
            f"{given.location} is shard {number} of {count}, and the others are found by name. "
            f"Give it back its ending, -{number:05}-of-{count:05}.gguf."
        )
    return [
        _SHARD_SUFFIX.sub(f"-{number:05}-of-{count:05}", name) for number in range(1, count + 1)
    ]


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


def _only_model(folder: Path) -> Path:
    names = first_shards(path.name for path in folder.iterdir())
    names = [name for name in names if _may_be_model(folder / name)] or names
    if len(names) > 1:
        raise FileError(f"The folder {folder} holds several models: {some_of(names)}. Name one.")
    if not names:
        paths = [*folder.glob("*/*.gguf"), *(each.parent for each in folder.glob("*/*config.json"))]
        below = [str(path.relative_to(folder)) for path in sorted(set(paths))]
        found = f" Further down are: {some_of(below)}." if below else ""
        raise FileError(f"The folder {folder} holds no .gguf file and no config.json.{found}")
    return folder / names[0]


def _may_be_model(path: Path) -> bool:
    try:
        return path.is_file() and not what_else(read(path))
    except FileError:
        return may_be_model_by_name(path.name)


def what_else(file: GGUFFile) -> str | None:
    """Describe a GGUF that is not a model, such as an adapter or a projector. None for a model."""
    metadata, names = file.metadata, [name for part in file.parts for name in part.tensors]
    kind, architecture = metadata.get("general.type"), metadata.get("general.architecture")
    if is_adapter(file):
        return "a LoRA adapter, which holds only changes. Open its base, and give it as lora= or --lora."
    if is_projector(file):
        return (
            "an mmproj, the image or audio encoder of a model. Open the language model, and give "
            "it as mmproj= or --mmproj."
        )
    if kind == "imatrix":
        return "an imatrix, which holds statistics for quantizing. Open the model itself."
    if kind == "llmlab slot":
        return "a saved KV cache. Open its model, and give this file to context.restore_slot."
    if architecture == "controlvector":
        return "a control vector, which steers a model. Open that, and give it as --control-vector."
    if _is_draft(file, names):
        return "a draft head, which guesses ahead from another model's layers. Open that model."
    if file.parts and not names:
        return "a vocabulary with no weights. Open the whole model."
    return None


def is_adapter(file: GGUFFile) -> bool:
    names = (name for part in file.parts for name in part.tensors)
    return file.metadata.get("general.type") == "adapter" or any(
        n.endswith(".lora_a") for n in names
    )


def is_projector(file: GGUFFile) -> bool:
    kind, architecture = (file.metadata.get(f"general.{key}") for key in ("type", "architecture"))
    return kind in ("mmproj", "clip-vision") or architecture == "clip"


def _is_draft(file: GGUFFile, names: list[str]) -> bool:
    """Whether it is a draft head. EAGLE and DFlash name target layers; MTP has only the extra layers."""
    architecture = file.metadata.get("general.architecture")
    layers, extra, targets = (
        file.metadata.get(f"{architecture}.{key}")
        for key in ("block_count", "nextn_predict_layers", "target_layers")
    )
    has_first = any(name.startswith("blk.0.") for name in names)
    is_mtp = bool(extra and names) and (extra == layers or not has_first)
    return architecture in ("eagle3", "dflash") or targets is not None or is_mtp


def may_be_model_by_name(name: str) -> bool:
    """Guess from the name when a header is unreadable, so that a damaged model is not passed over."""
    return not re.search(r"(^|[/._-])mmproj|imatrix\.gguf$", name, re.IGNORECASE)
