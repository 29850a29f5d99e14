"""`hf:org/repo`, with an optional `@revision` and `:Q4_K_M` or `:file.gguf`: what to open there."""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path

from llmlab.checks import some_of
from llmlab.errors import FileError, MissingFileError
from llmlab.gguf import GGUFFile
from llmlab.gguf.file import Part
from llmlab.gguf.kinds import may_be_model_by_name, what_else
from llmlab.gguf.reader import read_part
from llmlab.gguf.shards import first_shards, whole_model
from llmlab.sources import hub
from llmlab.sources.conversion.checkpoint import Checkpoint
from llmlab.sources.conversion.converter import open_checkpoint
from llmlab.sources.remote import Address, FetchError, remote_part

USUAL_TAGS = ("Q4_K_M", "Q8_0")  # tried in turn when none is given


def open_repo(text: str) -> GGUFFile:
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
    """Whether a name picks the same file from those that are here as it would from all."""
    if tag:
        return tag in here or not tag.lower().endswith(".gguf")
    return hub.CONFIG not in here and bool(_tagged(first_shards(here), USUAL_TAGS[0]))


def _tagged(ggufs: Sequence[str], tag: str) -> list[str]:
    """Q4_K must not find Q4_K_M, nor F16 find BF16."""
    whole_word = re.compile(rf"(^|[./_-]){re.escape(tag)}[./-]", re.IGNORECASE)
    return [file for file in ggufs if whole_word.search(file)]


def _open_gguf(snapshot: hub.Snapshot, name: str) -> GGUFFile:
    def open_part(file: str) -> Part:
        if (snapshot.folder / file).is_file():
            return read_part(snapshot.folder / file)
        if file not in snapshot.files:
            raise MissingFileError(f"{snapshot.repo} has no file {file}.")
        address = Address(*snapshot.address(file), refusal=snapshot.refusal)
        return remote_part(address, download=lambda: snapshot.fetch(file))

    return whole_model(name, open_part)
