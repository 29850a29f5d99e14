"""Downloads from Hugging Face. `huggingface_hub` caches the files, in a folder for each commit."""

import errno
import io
import json
import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from tqdm import tqdm

from llmlab.downloads.cache_folder import fingerprint
from llmlab.errors import FileError, InputError, warn
from llmlab.files import read_json_object, read_text, replacing
from llmlab.progress import Line

# The small files that describe a model.
DESCRIPTIONS = re.compile(
    r"(config|adapter_config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens"
    r"|(pre)?processor_config|chat_template|model\.safetensors\.index)\.json|tokenizer\.model"
    r"|(additional_chat_templates/)?[\w.-]+\.jinja"
)
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)
_USE_LOCAL = 'A model on disk needs no network: give its path, as in llmlab.load("model.gguf").'


class Unreachable(FileError):
    """The hub cannot be reached or refuses to answer, so a cached copy may be used instead."""


class UnreadHeader(FileError):
    """A header could not be fetched, so nothing says whether its file is a model."""

    def __init__(self, why: str, file: str) -> None:
        super().__init__(why)
        self.file = file


@dataclass(frozen=True)
class Name:
    repo: str
    revision: str  # a branch, a tag or a commit
    tag: str  # a quantization or a file, or nothing

    @classmethod
    def parse(cls, text: str) -> "Name":
        """Parse `org/repo[@revision][:tag]` or `org/repo/file`, which is what follows `hf:`."""
        path, _, tag = text.strip().lstrip("/").partition(":")
        path, _, revision = path.partition("@")
        owner_and_repo, rest = path.split("/")[:2], path.split("/")[2:]
        return cls("/".join(owner_and_repo), revision or "main", tag or "/".join(rest))


@dataclass(frozen=True, eq=False)
class Snapshot:
    """One commit of a repository."""

    repo: str
    folder: Path  # named after the commit. It has the files that have been downloaded
    files: tuple[str, ...]
    is_model: dict[str, bool]  # for each GGUF whose header has been read
    is_listed: bool = True  # False if the hub was not asked, so `files` are only the cached ones
    refusal: str = ""  # why the hub may refuse to send a file

    @property
    def has_checkpoint(self) -> bool:
        return (
            not {CONFIG, ADAPTER_CONFIG}.isdisjoint(self.files) and self.checkpoint_file != CONFIG
        )

    @property
    def checkpoint_file(self) -> str:
        """The last weights file, whose presence shows a downloaded checkpoint; else config.json."""
        weights = [f for f in self.files if re.fullmatch(r"(adapter_)?model[^/]*\.safetensors", f)]
        return max(weights, default=CONFIG)

    def address(self, name: str) -> tuple[str, dict[str, str]]:
        """A file's URL, and the headers that carry the user's login."""
        url = huggingface_hub.hf_hub_url(self.repo, name, revision=self.folder.name)
        return url, build_hf_headers()

    def fetch(self, name: str) -> Path:
        """Download one large file, with a progress bar."""
        return _download(self.repo, self.folder.name, name, desc=f"Downloading {self.repo}")


def find(name: Name, meant: Callable[[Snapshot], str]) -> tuple[Snapshot, str]:
    """Resolve `name` to a commit, and to the file in it that `meant` picks.

    Each commit's list of files is cached, so that offline a name still means the same file, and never
    some other one that happens to have been downloaded.
    """
    known = _read_listings(name)
    try:
        snapshot = _ask(name)
    except Unreachable as error:
        return _recall(name, known or _listing_of_another_program(name), meant, error)
    for earlier in (each for each in known if each.folder == snapshot.folder):
        snapshot.is_model.update(earlier.is_model)
    known = [snapshot, *(each for each in known if each.folder != snapshot.folder)]
    try:
        file = meant(snapshot)
    except UnreadHeader:  # the hub lists files, but will not send them
        if found := _downloaded(known[1:], meant, newest=snapshot):
            return found
        raise
    _write_listings(name, known)
    return snapshot, file


def _ask(name: Name) -> Snapshot:
    """List the commit's files, and download the small ones."""
    with _explaining(name.repo):
        info = huggingface_hub.model_info(name.repo, revision=name.revision)
    if not re.fullmatch("[0-9a-f]{40}", commit := info.sha or ""):
        raise Unreachable(f"Hugging Face gave no commit for {name.repo}. {_USE_LOCAL}")
    files = tuple(file.rfilename for file in info.siblings or ())
    folder = _storage(name.repo) / "snapshots" / commit
    for file in filter(DESCRIPTIONS.fullmatch, files):
        # A mirror's list may lag behind its files, which then say what commit they are of.
        folder = _download(name.repo, folder.name, file, disable=True).parents[file.count("/")]
    return Snapshot(name.repo, folder, files, {}, refusal=_gated(name.repo) if info.gated else "")


def _recall(
    name: Name, known: list[Snapshot], meant: Callable[[Snapshot], str], error: Unreachable
) -> tuple[Snapshot, str]:
    """Resolve a name offline: the newest commit whose file is cached, or a checkpoint's config alone."""
    if not known:
        raise FileError(f"{error} There is no copy here. {_USE_LOCAL}")
    if found := _downloaded(known, meant, newest=known[0]):
        return found
    try:
        newest = meant(known[0])
    except UnreadHeader as unread:
        raise FileError(
            f"{error} Only a header that has not been read can say whether this name means {unread.file}."
        ) from None
    except FileError as lacking:
        raise FileError(f"{error} From what is here: {lacking}") from None
    if (known[0].folder / CONFIG).is_file() and not newest.lower().endswith(".gguf"):
        return known[0], newest
    raise FileError(f"{error} The name means {newest}, which has not been downloaded.")


def _downloaded(
    known: list[Snapshot], meant: Callable[[Snapshot], str], newest: Snapshot
) -> tuple[Snapshot, str] | None:
    for snapshot in known:
        with suppress(FileError):
            if (snapshot.folder / (file := meant(snapshot))).is_file():
                if snapshot is not newest:
                    warn(
                        f"This is the commit that is here, {snapshot.folder.name:.8}, and not the newest."
                    )
                return snapshot, file
    return None


def _listings(name: Name) -> Path:
    """Where the lists of files are cached: in the repository's folder, so that they go when it does."""
    return _storage(name.repo) / f"llmlab-{fingerprint(name.revision)}.json"


def _read_listings(name: Name) -> list[Snapshot]:
    """The cached list of files for each commit, newest first."""
    snapshots = _storage(name.repo) / "snapshots"
    saved = read_json_object(_listings(name)) if _listings(name).is_file() else {}
    return [
        Snapshot(name.repo, snapshots / commit, tuple(each["files"]), each["is_model"])
        for commit, each in saved.items()
    ]


def _write_listings(name: Name, snapshots: list[Snapshot]) -> None:
    saved = {s.folder.name: {"files": s.files, "is_model": s.is_model} for s in snapshots}
    with suppress(OSError, FileError):  # a shared cache may be read-only
        _storage(name.repo).mkdir(parents=True, exist_ok=True)
        (_storage(name.repo) / "snapshots").mkdir(exist_ok=True)  # or the library calls it corrupt
        with replacing(_listings(name)) as file:
            file.write(json.dumps(saved).encode())


def _listing_of_another_program(name: Name) -> list[Snapshot]:
    """List the files that another program has left in the cache, for want of a list of our own."""
    ref = _storage(name.repo) / "refs" / name.revision
    commit = read_text(ref).strip() if ref.is_file() else name.revision
    folder = _storage(name.repo) / "snapshots" / commit
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    return [Snapshot(name.repo, folder, tuple(files), {}, is_listed=False)] if files else []


def _storage(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _download(repo: str, commit: str, file: str, **bar: Any) -> Path:
    with _explaining(repo):
        bars = _bar(**{"disable": False} | bar)
        return Path(huggingface_hub.hf_hub_download(repo, file, revision=commit, tqdm_class=bars))


def _bar(**fixed: Any) -> Any:
    """A class of progress bar for the library to use, with some of its options fixed."""

    class Bar(tqdm):  # type: ignore[type-arg]
        # tqdm's own lock is shared by every bar, and Ctrl-C can leave it held.
        _lock, monitor_interval = threading.RLock(), 0

        def __init__(self, *args: Any, **options: Any) -> None:
            self._line = Line()
            options |= fixed | {"file": io.StringIO(), "ncols": 79}
            super().__init__(*args, **options)

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            self._line.show(str(self) if msg is None else msg)

        def close(self) -> None:
            is_open = not self.disable
            super().close()
            if is_open:
                self._line.close()

    return Bar


def _gated(repo: str) -> str:
    return f"{repo} is gated. Accept its terms at huggingface.co/{repo}, then run `hf auth login`."


@contextmanager
def _explaining(repo: str) -> Iterator[None]:
    """Turn the hub's errors into ours, and keep the library from logging each retry."""
    retries = logging.getLogger("huggingface_hub.utils._http")
    level = retries.level
    retries.setLevel(logging.ERROR)
    try:
        yield
    except errors.HFValidationError:
        raise InputError(f"{repo!r} is not a Hugging Face name. Write hf:org/repo.") from None
    except errors.GatedRepoError:
        raise Unreachable(_gated(repo)) from None
    except errors.RevisionNotFoundError:
        raise FileError(
            f"{repo} has no such branch, tag or commit. Check what follows the @."
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise FileError(
            f"{repo} has no safetensors weights. llmlab does not open PyTorch pickles."
        ) from None
    except errors.RepositoryNotFoundError:
        raise Unreachable(
            f"Hugging Face has no model {repo}. Check the name. If it is private, run `hf auth login`."
        ) from None
    except Exception as error:  # each version of the library has its own errors for a bad network
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise FileError(f"Could not save the download of {repo}: {error}.") from error
        raise Unreachable(f"Could not download {repo}. {_why_not(error)}") from None
    finally:
        retries.setLevel(level)


def _why_not(error: BaseException) -> str:
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    if (status := getattr(response, "status_code", None)) == 429:
        return (
            "Hugging Face has had too many requests from here (429). Wait, or run `hf auth login`."
        )
    if status:
        whose = (
            "The fault is on its side, so try again later." if status >= 500 else "Check the name."
        )
        return f"Hugging Face answered {status}. {whose}"
    return "Hugging Face cannot be reached. Check the network."
