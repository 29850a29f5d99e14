"""An open GGUF file: its metadata, its lazily read tensors, and a map of where its bytes lie."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from types import MappingProxyType
from typing import Any

from llmlab.checks import check_type
from llmlab.errors import InputError
from llmlab.files import PathLike, as_path, check_not_input, check_output, replacing
from llmlab.gguf.header import ParsedHeader
from llmlab.gguf.overrides import check_new_key, check_token_ids
from llmlab.gguf.tensor import MappedFile, Tensor
from llmlab.gguf.values import Stored, replacement, to_plain
from llmlab.gguf.writer import write_to
from llmlab.habits import Habits
from llmlab.modelfile import Modelfile

STOP_KEYS = [f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom")]
FIXED_BYTES = 24  # magic, version and the two counts


@dataclass(frozen=True, eq=False)
class Part:
    """One file, on a disk or a server. A split model has one for each shard."""

    location: Path | str  # a str is a URL
    size: int
    header: ParsedHeader = field(repr=False)
    tensors: Mapping[str, Tensor] = field(repr=False)
    mapped: MappedFile | None = field(default=None, repr=False)  # if it is on a disk

    @property
    def missing_bytes(self) -> int:
        """How many bytes a truncated file lacks. GGUF has no checksum, so nothing else shows it."""
        ends = ((tensor.offset or 0) + tensor.nbytes for tensor in self.tensors.values())
        return max(0, max(ends, default=0) - self.size)


@dataclass(frozen=True, eq=False)
class GGUFFile:
    """A model's metadata and tensors, as `llmlab.gguf.read` gives them."""

    location: str  # where it came from, for messages
    stored: Mapping[str, Stored] = field(repr=False)  # the metadata, with the file's own types
    find_tensors: Callable[[], Mapping[str, Tensor]] = field(repr=False)
    parts: tuple[Part, ...] = field(default=(), repr=False)  # none for a Hugging Face checkpoint
    made_from: tuple[Path, ...] = field(default=(), repr=False)  # a checkpoint's files
    habits: Habits | None = field(default=None, repr=False)  # only a checkpoint has them
    # For a checkpoint: checks and notes what would be lost in a GGUF.
    before_writing: Callable[["GGUFFile"], "GGUFFile"] | None = field(default=None, repr=False)
    modelfile: Modelfile | None = field(default=None, repr=False)  # if it came from Ollama
    adapters: tuple["Adapter", ...] = field(default=(), repr=False)  # LoRAs that run on top of it
    control_vectors: tuple["Adapter", ...] = field(default=(), repr=False)
    projector: "GGUFFile | None" = field(default=None, repr=False)  # its image encoder
    # For a checkpoint: its tensors' shapes, which need no conversion.
    find_shapes: Callable[[], Mapping[str, tuple[int, ...]]] | None = field(
        default=None, repr=False
    )
    # What came with the model and is not applied, such as "Ollama's draft model for this model".
    unread: tuple[str, ...] = field(default=(), repr=False)

    @cached_property
    def metadata(self) -> Mapping[str, Any]:
        """Every key's value, as ordinary Python."""
        return MappingProxyType({key: to_plain(value) for key, value in self.stored.items()})

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """The tensors by name, in the file's order. A Hugging Face checkpoint is converted first."""
        return self.find_tensors()

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each tensor's shape, by name."""
        if self.find_shapes:
            return dict(self.find_shapes())
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    @property
    def path(self) -> Path | None:
        """The file, or a split model's first shard, if it is on this machine."""
        return next(iter(self.paths), None)

    @property
    def paths(self) -> list[Path]:
        """The paths of all its shards, if they are on this machine."""
        return [part.location for part in self.parts if isinstance(part.location, Path)]

    @property
    def is_remote(self) -> bool:
        """Whether using its weights may mean a download."""
        return not self.paths and (bool(self.parts) or self.location.startswith("hf:"))

    @property
    def version(self) -> int:
        """The version of the GGUF format."""
        return self.parts[0].header.version if self.parts else 3

    @property
    def parameters(self) -> int:
        """The number of weights in all its tensors."""
        return sum(tensor.size for tensor in self.tensors.values())

    @property
    def bits_per_weight(self) -> float:
        """The mean number of bits for each weight, over all tensors, scales included."""
        bits = (t.size * t.bits if t.bits else 8 * t.nbytes for t in self.tensors.values())
        return sum(bits) / max(self.parameters, 1)

    def with_metadata(self, changes: Mapping[str, Any]) -> "GGUFFile":
        """The same tensors under changed metadata. A value of None removes its key.

        Nothing on disk is touched until `save`.
        """
        check_type("The changes to the metadata", changes, Mapping, "a dict of keys and values")
        stored = dict(self.stored)
        architecture = {**stored, **changes}.get("general.architecture") or "ARCH"
        for key, value in changes.items():
            check_type("A metadata key", key, str, "text")
            if key.startswith("split."):
                raise InputError(f"{key} describes a shard, and llmlab writes whole models only.")
            check_new_key(key, stored, str(architecture))
            if value is None:
                stored.pop(key, None)
            else:
                stored[key] = replacement(key, stored.get(key), value)
        check_token_ids(changes, stored)
        habits = self.habits
        if habits and "tokenizer.chat_template" in changes:
            habits = replace(habits, template_problem=None)
        if habits:  # an id that loses its role no longer stops generation
            before = {self.metadata.get(key) for key in changes if key in STOP_KEYS}
            habits = replace(habits, stop_ids=habits.stop_ids - before)
        return replace(self, stored=stored, habits=habits)

    def check_unchanged(self) -> None:
        """Raises if the file has been written to since it was opened."""
        for part in self.parts:
            if part.mapped:
                part.mapped.check_unchanged()

    @property
    def inputs(self) -> list[Path]:
        """Every file that it and its adapters were read from. No output may replace one."""
        others = (
            path
            for adapter in (*self.adapters, *self.control_vectors)
            for path in adapter.file.inputs
        )
        projector = self.projector.inputs if self.projector else []
        return [*self.paths, *self.made_from, *others, *projector]

    def save(self, path: PathLike, *, overwrite: bool = False, progress: bool = False) -> Path:
        """Write a copy, as one file. The tensors are streamed across byte for byte."""
        path = as_path(path)
        check_not_input(path, self.inputs)
        check_output(path, overwrite)
        stored = self.stored if self.before_writing is None else self.before_writing(self).stored
        # Writers differ on whether a file with no tensors ends in padding, so do as this one did.
        padded = any(part.size > part.header.end for part in self.parts)
        with replacing(path, overwrite) as output:
            write_to(output, stored, self.tensors.values(), self.version, padded, progress)
        return path


@dataclass(frozen=True)
class Adapter:
    """A file of changes to a model, and how strongly they are applied."""

    file: GGUFFile
    scale: float = 1.0

    def __str__(self) -> str:
        return Path(self.file.location).name + f" at scale {self.scale:g}" * (self.scale != 1)


@dataclass(frozen=True)
class Region:
    name: str
    kind: str  # "header", "metadata", "padding", or a tensor type
    start: int
    end: int
    inside: tuple["Region", ...] = ()

    @property
    def size(self) -> int:
        return self.end - self.start


def regions(part: Part) -> list[Region]:
    """A file's byte map: the header, then each layer or lone tensor, with what is inside each."""
    tensors = [
        Region(tensor.name, tensor.type, tensor.offset or 0, (tensor.offset or 0) + tensor.nbytes)
        for tensor in part.tensors.values()
    ]
    layers = groupby(tensors, key=lambda region: _layer_of(region.name))
    return [_header(part), *(_joined(name, tuple(inside)) for name, inside in layers)]


def _header(part: Part) -> Region:
    header = part.header
    edges = [FIXED_BYTES, *header.key_ends]
    inside = [
        Region("magic, version and counts", "header", 0, FIXED_BYTES),
        *(Region(key, "metadata", edges[i], edges[i + 1]) for i, key in enumerate(header.stored)),
        Region("tensor descriptions", "header", edges[-1], header.end),
        Region("padding", "padding", header.end, min(header.data_start, part.size)),
    ]
    return Region("header", "header", 0, inside[-1].end, tuple(r for r in inside if r.size))


def _joined(name: str, inside: tuple[Region, ...]) -> Region:
    largest = max(inside, key=lambda region: region.size)
    return Region(name, largest.kind, inside[0].start, inside[-1].end, inside)


def _layer_of(name: str) -> str:
    """blk.3.ffn_up.weight is in blk.3, and output.weight in output."""
    numbered = re.match(r"\D{1,64}\.\d+(?=\.)", name)
    return numbered[0] if numbered else name.partition(".")[0]
