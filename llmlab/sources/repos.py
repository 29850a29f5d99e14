"""`hf:org/repo`, with an optional `:Q4_K_M` or `:file.gguf`: choosing what to open there."""

import re
from collections.abc import Sequence
from pathlib import Path

from llmlab.checks import some_of
from llmlab.errors import FileError, MissingFileError
from llmlab.gguf import GGUFFile
from llmlab.gguf.file import Part
from llmlab.gguf.reader import read_part
from llmlab.gguf.shards import models_among, whole_model
from llmlab.sources import hub
from llmlab.sources.conversion.checkpoint import Checkpoint
from llmlab.sources.conversion.converter import open_checkpoint
from llmlab.sources.remote import Address, remote_part

USUAL_TAGS = ("Q4_K_M", "Q8_0")  # tried in turn when none is given


def open_repo(name: str) -> GGUFFile:
    repo, tag = _parse(name)
    folder = hub.snapshot(repo)
    files = hub.list_files(repo, folder)
    has_checkpoint = "config.json" in files and any(f.endswith(".safetensors") for f in files)
    if not tag and (has_checkpoint or not models_among(files)):
        return open_checkpoint(Checkpoint(folder, Path(repo).name, repo))

    def open_part(file: str) -> Part:
        if file not in files:
            raise MissingFileError(f"{repo} has no file {file}.")
        if (folder / file).is_file():
            return read_part(folder / file)
        address = Address(*hub.address(repo, folder, file))
        return remote_part(address, download=lambda: hub.fetch(repo, folder, file))

    return whole_model(choose(repo, files, tag), open_part)


def choose(repo: str, files: Sequence[str], tag: str) -> str:
    """The one GGUF that `tag` names: a file's name, or a quantization such as Q4_K_M."""
    models = models_among(files)
    if tag.lower().endswith(".gguf"):
        found = [file for file in files if file == tag] or [f for f in files if Path(f).name == tag]
    elif tag:
        found = _tagged(models, tag)
    else:
        found = next(filter(None, (_tagged(models, usual) for usual in USUAL_TAGS)), models)
    if len(found) == 1:
        return found[0]
    if not models:
        raise FileError(f"{repo} has no GGUF files. To convert its checkpoint, write hf:{repo}")
    problem = "several models that fit" if found else f"nothing named {tag}"
    raise FileError(
        f"{repo} has {problem}. Write hf:{repo}:NAME with one of: {some_of(found or models, 40)}."
    )


def _tagged(models: Sequence[str], tag: str) -> list[str]:
    """Q4_K must not find Q4_K_M, nor F16 find BF16."""
    whole_word = re.compile(rf"(^|[./_-]){re.escape(tag)}[./-]", re.IGNORECASE)
    return [file for file in models if whole_word.search(file)]


def _parse(name: str) -> tuple[str, str]:
    """A file may follow the repository after a colon or a slash."""
    repo, _, tag = name.lstrip("/").partition(":")
    owner_and_repo, rest = repo.split("/")[:2], repo.split("/")[2:]
    return "/".join(owner_and_repo), tag or "/".join(rest)
