"""Opening a model by name: a path, a Modelfile, a URL, `hf:org/repo[@revision][:Q4_K_M]` or `ollama:name`.

The libraries for the network and for conversion are slow to import, so they are imported on use.
"""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmlab import gguf
from llmlab.checks import check_count, check_number, check_type, one_or_many, some_of
from llmlab.downloads.cache_folder import cache_folder
from llmlab.errors import FileError, InputError, MissingFileError
from llmlab.files import PathLike, as_path, reporting
from llmlab.gguf import GGUFFile
from llmlab.gguf.file import Adapter, Part
from llmlab.gguf.reader import first_shards, may_be_model_by_name, read_part, what_else, whole_model
from llmlab.models.adapters import with_adapters
from llmlab.models.hyperparameters import MAX_LAYERS
from llmlab.models.steering import within_layers
from llmlab.sources import ollama

if TYPE_CHECKING:
    from llmlab.conversion.checkpoint import Checkpoint
    from llmlab.downloads.hub import Snapshot

DEFAULT_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
USUAL_TAGS = ("Q4_K_M", "Q8_0")  # tried in turn when none is given


def open_source(source: PathLike | None, base: GGUFFile | None = None) -> GGUFFile:
    """Open anything that `llmlab.load` takes. None means the default model.

    A PEFT folder opens as an adapter for `base`. With no base, it opens the model that it was trained
    on, with itself on top.
    """
    if source is None:
        return default_model()
    scheme, colon, name = source.strip().partition(":") if isinstance(source, str) else ("", "", "")
    match scheme.lower() + colon:
        case "hf:":
            return open_repo(name, base)
        case "http:" | "https:":
            from llmlab.downloads.url import open_url

            if page := re.fullmatch(r"//huggingface\.co/([\w.-]+/[\w.-]+)(/tree/main)?/?", name):
                raise InputError(f"That is the model's web page. Write hf:{page[1]}")
            return open_url(str(source).strip())
        case "ollama:":
            return ollama.open_model(name)
    return _open_path(source, base)


def open_adapters(base: GGUFFile, given: Any) -> GGUFFile:
    """`base`, with the LoRA adapters that `given` names on top."""
    named = with_scales("lora", given)
    return with_adapters(base, [Adapter(open_source(name, base), scale) for name, scale in named])


def open_control_vectors(base: GGUFFile, given: Any, layers: Any) -> GGUFFile:
    named = with_scales("control_vector", given)
    if layers is not None and not (named and len(one_or_many(layers)) == 2):
        raise InputError(
            "control_vector_layers is the first and the last layer of a control_vector."
        )
    first, last = layers or (0, MAX_LAYERS)
    for layer in (first, last):
        check_count("A layer in control_vector_layers", layer)
    vectors = (
        Adapter(within_layers(open_source(name), first, last), scale) for name, scale in named
    )
    return replace(base, control_vectors=tuple(vectors))


def with_scales(what: str, given: Any) -> list[tuple[Any, float]]:
    """From a path, a (path, scale), a list of either, or a dict of scales by path."""

    def is_pair(item: object) -> bool:
        return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], Real)

    given = list(given.items()) if isinstance(given, Mapping) else given
    listed = [] if given is None else [given] if is_pair(given) else one_or_many(given)
    pairs = [item if is_pair(item) else (item, 1.0) for item in listed]
    for name, scale in pairs:
        check_type(what, name, str | os.PathLike, "a path, a (path, scale), or a list of those")
        check_number(f"A scale in {what}", scale, low=-math.inf)
    return [(name, float(scale)) for name, scale in pairs]


def default_model() -> GGUFFile:
    """Open the default model. The first call downloads and converts it."""
    path = cache_folder() / f"{DEFAULT_REPO.replace('/', '--')}-f16.gguf"
    with suppress(FileError):  # a copy that is missing or cut short is made again
        if not (file := gguf.read(path)).parts[0].missing_bytes:
            return file
    from llmlab.conversion.checkpoint import Checkpoint
    from llmlab.conversion.converter import converted_file

    file = converted_file(Checkpoint.open(f"hf:{DEFAULT_REPO}"), "f16")
    return gguf.read(file.save(path, overwrite=True, progress=True))


def _open_folder(checkpoint: "Checkpoint", base: GGUFFile | None) -> GGUFFile:
    from llmlab.conversion.converter import open_checkpoint
    from llmlab.conversion.peft import base_name, open_peft

    if not checkpoint.is_adapter:
        return open_checkpoint(checkpoint)
    if base:
        return open_peft(checkpoint, base)
    try:
        base = open_source(base_name(checkpoint))
    except FileError as error:
        advice = "Open a copy of the base, and give the adapter as lora= or --lora."
        raise FileError(f"{error} {advice * ('lora=' not in str(error))}".rstrip()) from None
    return with_adapters(base, [Adapter(open_peft(checkpoint, base))])


def _open_path(source: PathLike, base: GGUFFile | None = None) -> GGUFFile:
    path = as_path(source)
    if ollama.is_modelfile(path):
        file = ollama.open_modelfile(path, _open_path)
        return open_adapters(file, file.modelfile and file.modelfile.adapters)
    with reporting("read", path):
        # A folder of GGUF files often has the config.json of the model that they were made from.
        configs = (path / name for name in ("config.json", "adapter_config.json"))
        is_checkpoint = any(config.is_file() for config in configs) and (
            any(path.glob("*.safetensors")) or not any(path.glob("*.gguf"))
        )
    if is_checkpoint:
        from llmlab.conversion.checkpoint import Checkpoint

        return _open_folder(Checkpoint.open(path), base)
    try:
        return gguf.read(path)
    except MissingFileError as error:
        if path.is_absolute() or len(path.parts) > 2 or path.suffix == ".gguf":
            raise
        others = f"hf:{source}" if len(path.parts) == 2 else f"hf:ORG/{source} or ollama:{source}"
        raise MissingFileError(f"{error} If it is not a file, try {others}") from None


def open_repo(text: str, base: GGUFFile | None = None) -> GGUFFile:
    """Open the GGUF or the checkpoint on Hugging Face that `hf:` + `text` names."""
    from llmlab.conversion.checkpoint import Checkpoint
    from llmlab.downloads import hub
    from llmlab.downloads.url import FetchError

    name, open_gguf = hub.Name.parse(text), cache(_open_gguf)

    def meant(snapshot: hub.Snapshot) -> str:
        files = snapshot.files
        if not name.tag and (snapshot.has_checkpoint or not first_shards(files)):
            return snapshot.checkpoint_file
        if not snapshot.is_listed and not _is_sure(name.tag, files):
            raise FileError(
                f"only Hugging Face can say which file this name means. Write hf:{name.repo}:NAME "
                f"with one of: {some_of(first_shards(files))}."
            )
        return choose(name.repo, files, name.tag, partial(is_model, snapshot))

    def is_model(snapshot: hub.Snapshot, file: str) -> bool:
        if file not in snapshot.is_model:
            try:
                snapshot.is_model[file] = not what_else(open_gguf(snapshot, file))
            except FileError as error:
                if isinstance(error, FetchError) and may_be_model_by_name(file):
                    raise hub.UnreadHeader(str(error), file) from None
                return may_be_model_by_name(file)
        return snapshot.is_model[file]

    snapshot, file = hub.find(name, meant)
    if file.lower().endswith(".gguf"):
        return open_gguf(snapshot, file)
    return _open_folder(Checkpoint.of(snapshot), base)


def choose(repo: str, files: Sequence[str], tag: str, is_model: Callable[[str], bool]) -> str:
    """The one GGUF that `tag` names: a file's name, or a quantization such as Q4_K_M.

    Drafts, adapters and projectors have such tags too, and only a header tells them from a model.
    """
    ggufs, found = first_shards(files), []
    if tag.lower().endswith(".gguf"):
        found = [file for file in files if file == tag] or [f for f in files if Path(f).name == tag]
    else:
        tiers = [_tagged(ggufs, each) for each in ([tag] if tag else USUAL_TAGS)]
        for tier in tiers if tag else [*tiers, ggufs]:
            if found := list(islice(filter(is_model, tier), 2)):  # a second is one too many
                break
        found = found or (ggufs if len(ggufs) == 1 and (not tag or tiers[0]) else [])  # to inspect
    if len(found) == 1:
        return found[0]
    if not ggufs:
        raise FileError(f"{repo} has no GGUF files. To convert its checkpoint, write hf:{repo}")
    problem = "several models that fit" if found else f"no model named {tag}" if tag else "no model"
    raise FileError(
        f"{repo} has {problem}. Write hf:{repo}:NAME with one of: {some_of(ggufs, 40)}."
    )


def _is_sure(tag: str, here: Sequence[str]) -> bool:
    """Whether `tag` picks the same file from the cached ones as it would from the whole repository."""
    if tag:
        return tag in here or not tag.lower().endswith(".gguf")
    return "config.json" not in here and bool(_tagged(first_shards(here), USUAL_TAGS[0]))


def _tagged(ggufs: Sequence[str], tag: str) -> list[str]:
    """The files whose name has `tag` as a whole word: Q4_K does not match Q4_K_M, nor F16 BF16."""
    whole_word = re.compile(rf"(^|[./_-]){re.escape(tag)}[./-]", re.IGNORECASE)
    return [file for file in ggufs if whole_word.search(file)]


def _open_gguf(snapshot: "Snapshot", name: str) -> GGUFFile:
    from llmlab.downloads.url import Address, remote_part

    def open_part(file: str) -> Part:
        if (snapshot.folder / file).is_file():
            return read_part(snapshot.folder / file)
        if file not in snapshot.files:
            raise MissingFileError(f"{snapshot.repo} has no file {file}.")
        address = Address(*snapshot.address(file), refusal=snapshot.refusal)
        return remote_part(address, download=lambda: snapshot.fetch(file))

    return whole_model(name, open_part)
