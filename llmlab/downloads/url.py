"""A GGUF on a web server. The header comes by range requests, and the rest only when it is used."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit, urlunsplit

import httpx
from filelock import FileLock

from llmlab.downloads.cache_folder import cache_folder, fingerprint
from llmlab.errors import FileError, MissingFileError
from llmlab.files import reporting, without_secrets
from llmlab.gguf import GGUFFile
from llmlab.gguf.file import Part
from llmlab.gguf.header import ParsedHeader, parse_header
from llmlab.gguf.reader import make_part, map_file, whole_model
from llmlab.gguf.tensor import MappedFile
from llmlab.gguf.values import BadHeader, CutHeader
from llmlab.progress import Progress

FIRST_BYTES = 2**18  # then twice as many each time, until the header is whole
TIMEOUT_SECONDS = 30
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)", re.IGNORECASE)
# The parts of a query with which S3, Google and CloudFront sign a link. Any other may pick the file.
_SIGNATURE = re.compile(
    r"(?<=[?&])(X-(Amz|Goog)-[\w-]+|Signature|Expires|Policy|Key-Pair-Id)=[^&]*"
)


class FetchError(FileError):
    """The server did not send the bytes, which says nothing about the file."""


@dataclass(frozen=True)
class Address:
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    refusal: str = ""  # what a 401 or a 403 would mean, if that is known

    def __str__(self) -> str:
        return without_secrets(self.url)


@dataclass(frozen=True)
class Edition:
    """A file's size and its ETag or date, which tell whether it has changed on the server."""

    size: int
    stamp: str


def open_url(url: str) -> GGUFFile:
    try:
        parts, _ = urlsplit(url), httpx.URL(url)
    except (ValueError, httpx.InvalidURL):  # their messages may quote a password
        raise FileError(
            f"{Address(url)} is not a valid URL. Is a / or # in it not escaped?"
        ) from None
    folder, slash, name = parts.path.rpartition("/")

    def open_part(name: str) -> Part:
        return remote_part(Address(urlunsplit(parts._replace(path=folder + slash + name))))

    return whole_model(name, open_part)


def remote_part(address: Address, download: Callable[[], Path] | None = None) -> Part:
    """Open a remote file by its header. `download`, if given, replaces our own download of the rest."""
    header, start, edition = _fetch_header(address)

    @cache
    def downloaded() -> MappedFile:
        mapped = map_file(download() if download else _download(address, edition, start))
        if len(mapped.data) != edition.size or mapped.data[: len(start)] != start:
            raise _changed(address)
        return mapped

    return make_part(str(address), edition.size, header, lambda: downloaded().contents())


def _fetch_header(address: Address) -> tuple[ParsedHeader, bytes, Edition]:
    data, edition = bytearray(), None
    while True:
        edition = _fetch_more(address, data, edition)
        try:
            header = parse_header(bytes(data))
        except BadHeader as problem:
            if isinstance(problem, CutHeader) and not edition.size and data:
                raise _no_length(address) from None
            if isinstance(problem, CutHeader) and len(data) < edition.size:
                continue
            raise FileError(f"{address} {problem}") from None
        if not edition.size:
            raise _no_length(address)
        return header, bytes(data[: header.end]), edition


def _fetch_more(address: Address, data: bytearray, known: Edition | None) -> Edition:
    """Extend `data` to at least twice its length, or to the end. A server may send less than asked."""
    enough, wanted = max(1024, 2 * len(data)), max(FIRST_BYTES, 2 * len(data))
    while True:
        had = len(data)
        with _get(address, had, wanted, known) as (known, start, chunks):
            del data[start:]
            for chunk in chunks:
                data += chunk
                if len(data) >= wanted:  # a server that ignores ranges would go on to the end
                    break
        if len(data) >= min(enough, known.size):
            return known
        if len(data) <= had:
            raise FetchError(f"The server stopped sending {address} at byte {had}. Try again.")


def _download(address: Address, edition: Edition, header: bytes) -> Path:
    """Download the whole file into the cache, resuming an earlier attempt if there is one."""
    # With a stamp, a link that is signed afresh is the same file. Without one, nothing says so.
    name = _SIGNATURE.sub("", address.url) if edition.stamp else address.url
    path = cache_folder("downloads") / f"{fingerprint(name, edition, header)}.gguf"
    partial = path.with_suffix(".partial")
    with reporting("write", path), FileLock(path.with_suffix(".lock")):
        if not edition.stamp:
            partial.unlink(missing_ok=True)
        elif path.exists():
            return path
        have = min(partial.stat().st_size if partial.exists() else 0, edition.size - 1)
        with (
            partial.open("ab") as file,
            Progress("Downloading", edition.size, "B", shown=True, done=have) as bar,
        ):
            while have < edition.size:  # a server may send less than it is asked for
                had = have
                with _get(address, had, edition.size, edition) as (_, have, chunks):
                    file.truncate(have)
                    bar.advance(have - had)  # back to the start, if it ignores ranges
                    for chunk in chunks:
                        have += file.write(chunk)
                        bar.advance(len(chunk))
                if not had < have <= edition.size:
                    raise FetchError(
                        f"The download of {address} broke off. Try again, and it will go on."
                    )
        return partial.replace(path)


@contextmanager
def _get(
    address: Address, start: int, end: int, known: Edition | None
) -> Iterator[tuple[Edition, int, Iterator[bytes]]]:
    """Ask for a range. Gives the edition, where the answer really starts, and its bytes."""
    with _request(address, {"Range": f"bytes={start}-{end - 1}"}) as response:
        edition, first = _described(address, response, known)
        if known not in (None, edition):
            raise _changed(address)
        if first > start:
            raise _bad_range(address)
        yield edition, first, response.iter_bytes()


@contextmanager
def _request(address: Address, headers: Mapping[str, str]) -> Iterator[httpx.Response]:
    headers = {**address.headers, **headers, "Accept-Encoding": "identity"}
    try:
        with httpx.stream(
            "GET", address.url, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS
        ) as response:
            _check_status(address, response)
            yield response
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise FetchError(
            f"Could not fetch {address} ({error or type(error).__name__}). "
            "Check the address and the network, and try again."
        ) from None


def _described(
    address: Address, response: httpx.Response, known: Edition | None
) -> tuple[Edition, int]:
    headers = response.headers
    stamp = headers.get("ETag") or headers.get("Last-Modified", "")
    if ranged := _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "")):
        if ranged[2] == "*":  # the total is left unsaid
            return Edition(known.size if known else _whole_length(address), stamp), int(ranged[1])
        return Edition(int(ranged[2]), stamp), int(ranged[1])
    if response.status_code == 206:
        raise _bad_range(address)
    # A generated page has no length. Let it through, so that the header's parser says what it is.
    return Edition(int(headers.get("Content-Length", 0)), stamp), 0


def _whole_length(address: Address) -> int:
    """Get the file's size from a GET that is closed after its headers. A signed link may refuse HEAD."""
    with _request(address, {}) as response:
        if response.status_code == 206 or "Content-Length" not in response.headers:
            raise _no_length(address)
        return int(response.headers["Content-Length"])


def _check_status(address: Address, response: httpx.Response) -> None:
    said = f"{address} answered {response.status_code} {response.reason_phrase}."
    if response.status_code == 404:
        raise MissingFileError(f"{said} Check the address.")
    if response.status_code in (401, 403):
        login = f"{said} On Hugging Face, run `hf auth login` and use hf:org/repo."
        raise FetchError(address.refusal or login)
    if response.status_code == 416:
        raise FileError(f"{address} is empty.")
    if not response.is_success:
        raise FetchError(f"{said} Try again later.")


def _no_length(address: Address) -> FetchError:
    return FetchError(f"{address} is sent with no length. Download it, and open the file.")


def _bad_range(address: Address) -> FetchError:
    return FetchError(
        f"The server does not send the part of {address} that it is asked for. "
        "Download it, and open the file."
    )


def _changed(address: Address) -> FileError:
    return FileError(f"{address} changed on the server after it was opened. Load it again.")
