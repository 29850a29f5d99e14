"""Downloads from Hugging Face. Its own library keeps the cache."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from tqdm.auto import tqdm

from llmlab.errors import FileError, InputError

DESCRIPTIONS = ("*.json", "*.jinja", "tokenizer.model")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)
_USE_LOCAL = 'A model on disk needs no network: give its path, as in llmlab.load("model.gguf").'


def _bar(**fixed: Any) -> Any:
    """A class of progress bar for the library to use, with some of its options fixed."""

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | fixed)

    return Bar


def snapshot(repo: str) -> Path:
    """A folder with the small files that describe a model. Offline, it is the last one fetched."""
    with explaining(repo):
        folder = huggingface_hub.snapshot_download(
            repo,
            allow_patterns=list(DESCRIPTIONS),
            ignore_patterns=["*/*"],
            tqdm_class=_bar(disable=True),
        )
    return Path(folder)


def list_files(repo: str, folder: Path) -> list[str]:
    """The files in a `snapshot`'s commit. Offline, those of them that are here."""
    try:
        with explaining(repo):
            # Unlike list_repo_files, this fails at once when there is no network.
            files = huggingface_hub.model_info(repo, revision=folder.name).siblings
            return [file.rfilename for file in files or ()]
    except FileError:
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def address(repo: str, folder: Path, name: str) -> tuple[str, dict[str, str]]:
    """A file's URL, and the headers that carry the user's login."""
    url = huggingface_hub.hf_hub_url(repo, name, revision=folder.name)
    return url, build_hf_headers()


def fetch(repo: str, folder: Path, name: str) -> Path:
    """Add one large file to a `snapshot`, with a progress bar."""
    bar = _bar(desc=f"Downloading {repo}", disable=False)
    with explaining(repo):  # the folder is named after its commit
        return Path(
            huggingface_hub.hf_hub_download(repo, name, revision=folder.name, tqdm_class=bar)
        )


@contextmanager
def explaining(repo: str) -> Iterator[None]:
    """Turn the hub's errors into ours."""
    try:
        yield
    except errors.HFValidationError:
        raise InputError(f"{repo!r} is not a Hugging Face name. Write hf:org/repo.") from None
    except errors.GatedRepoError as error:
        raise FileError(
            f"{repo} is gated. Accept its terms at huggingface.co/{repo}, then run: hf auth login"
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise FileError(
            f"{repo} has no safetensors weights. llmlab does not open PyTorch pickles."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise FileError(
            f"Hugging Face has no model {repo}. Check the name. If it is private: hf auth login"
        ) from error
    except Exception as error:  # each version of the library has its own errors for a bad network
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise FileError(f"Could not save the download of {repo}: {error}.") from error
        raise FileError(
            f"Could not download {repo} from Hugging Face, and there is no copy here. "
            f"Check the network, and that the name is org/repo. {_USE_LOCAL}"
        ) from error
