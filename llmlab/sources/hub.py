"""Downloads from Hugging Face. Its own library keeps the cache and draws the progress bars."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from llmlab.errors import FileError, InputError

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)
_USE_LOCAL = (
    "To use a model that is already on disk, give its path: "
    'llmlab.load("model.gguf"), or -m model.gguf on the command line.'
)


def download(repo: str, patterns: Sequence[str]) -> Path:
    """The folder that holds the repository's top-level files that match `patterns`."""
    with explaining(repo):
        folder = huggingface_hub.snapshot_download(
            repo, allow_patterns=list(patterns), ignore_patterns=["*/*"]
        )
    return Path(folder)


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
    except errors.RepositoryNotFoundError as error:
        raise FileError(
            f"Hugging Face has no model {repo}. Check the name. If it is private: hf auth login"
        ) from error
    except Exception as error:  # each version of the library has its own errors for a bad network
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise FileError(f"Could not save the download of {repo}: {error}.") from error
        raise FileError(
            f"Could not download {repo} from Hugging Face, and there is no copy here. "
            f"Check the network and the name. {_USE_LOCAL}"
        ) from error
