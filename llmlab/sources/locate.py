"""Opening a model by name: a path, a Modelfile, a URL, `hf:org/repo[@revision][:Q4_K_M]` or `ollama:name`.

The libraries for the network and for conversion are slow to import, so they are imported on use.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from llmlab import gguf
from llmlab.checks import some_of
from llmlab.downloads.cache_folder import cache_folder
from llmlab.errors import FileError, MissingFileError
from llmlab.files import PathLike, as_path, reporting
from llmlab.gguf import GGUFFile
from llmlab.gguf.file import Part
from llmlab.gguf.reader import first_shards, may_be_model_by_name, read_part, what_else, whole_model
from llmlab.sources import ollama

if TYPE_CHECKING:
    from llmlab.downloads.hub import Snapshot

DEFAULT_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
USUAL_TAGS = ("Q4_K_M", "Q8_0")  # tried in turn when none is given


def open_source(source: PathLike | None) -> GGUFFile:
    """Open anything that `llmlab.load` takes. None means the default model."""
    if source is None:
        return default_model()
    scheme, colon, name = source.strip().partition(":") if isinstance(source, str) else ("", "", "")
    match scheme.lower() + colon:
        case "hf:":
            return open_repo(name)
        case "http:" | "https:":
            from llmlab.downloads.url import open_url

            return open_url(str(source).strip())
        case "ollama:":
            return ollama.open_model(name)
    return _open_path(source)


def default_model() -> GGUFFile:
    """Open the default model. The first call downloads and converts it."""
    path = cache_folder() / f"{DEFAULT_REPO.replace('/', '--')}-f16.gguf"
    with suppress(FileError):  # a copy that is missing or cut short is made again
        if not (file := gguf.read(path)).parts[0].missing_bytes:
            return file
    from llmlab.conversion.converter import convert

    return gguf.read(convert(f"hf:{DEFAULT_REPO}", path, "f16", overwrite=True, progress=True))


def _open_path(source: PathLike) -> GGUFFile:
    path = as_path(source)
    if ollama.is_modelfile(path):
        return ollama.open_modelfile(path, _open_path)
    with reporting("read", path):
        # A folder of GGUF files often has the config.json of the model that they were made from.
        is_checkpoint = (path / "config.json").is_file() and (
            any(path.glob("*.safetensors")) or not any(path.glob("*.gguf"))
        )
    if is_checkpoint:
        from llmlab.conversion.checkpoint import Checkpoint
        from llmlab.conversion.converter import open_checkpoint

        return open_checkpoint(Checkpoint.open(path))
    try:
        return gguf.read(path)
    except MissingFileError as error:
        if path.is_absolute() or len(path.parts) > 2 or path.suffix == ".gguf":
            raise
        others = f"hf:{source}" if len(path.parts) == 2 else f"hf:ORG/{source} or ollama:{source}"
        raise MissingFileError(f"{error} If it is not a file, try {others}") from None


def open_repo(text: str) -> GGUFFile:
    """Open the GGUF or the checkpoint on Hugging Face that `hf:` + `text` names."""
    from llmlab.conversion.checkpoint import Checkpoint
    from llmlab.conversion.converter import open_checkpoint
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
    return open_checkpoint(Checkpoint.of(snapshot))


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
