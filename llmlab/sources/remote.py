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

from llmlab.errors import FileError, MissingFileError
from llmlab.files import reporting, without_secrets
from llmlab.gguf import GGUFFile
from llmlab.gguf.cursor import BadHeader, CutHeader
from llmlab.gguf.file import Part
from llmlab.gguf.header import Header, parse_header
from llmlab.gguf.mapping import MappedFile
from llmlab.gguf.reader import make_part, map_file
from llmlab.gguf.shards import whole_model
from llmlab.progress import Progress
from llmlab.sources.cache_folder import cache_folder, fingerprint

FIRST_BYTES = 2**18  # then twice as many each time, until the header is whole
TIMEOUT_SECONDS = 30
# The parts of a query with which S3, Google and CloudFront sign a link. Any other may pick the file.
_SIGNATURE = re.compile(
    r"(?<=[?&])(X-(Amz|Goog)-[\w-]+|Signature|Expires|Policy|Key-Pair-Id)=[^&]*"
)


@dataclass(frozen=True)
class Address:
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    refusal: str = ""  # what a 401 or a 403 would mean, if that is known

    def __str__(self) -> str:
        return without_secrets(self.url)


@dataclass(frozen=True)
class Edition:
    """Enough to tell whether the file on the server is still the same one."""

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
    """`download` fetches the whole file, for a host that has a cache of its own."""
    header, start, edition = _fetch_header(address)

    @cache
    def downloaded() -> MappedFile:
        mapped = map_file(download() if download else _download(address, edition, start))
        if len(mapped.data) != edition.size or mapped.data[: len(start)] != start:
            raise _changed(address)
        return mapped

    return make_part(str(address), edition.size, header, lambda: downloaded().contents())


def _fetch_header(address: Address) -> tuple[Header, bytes, Edition]:
    data, known = bytearray(), None
    while True:
        wanted = max(FIRST_BYTES, 2 * len(data))
        with _get(address, len(data), wanted, known) as (edition, start, chunks):
            del data[start:]
            for chunk in chunks:
                data += chunk
                if len(data) >= wanted:  # a server that ignores ranges would go on to the end
                    break
        try:
            header = parse_header(bytes(data))
        except BadHeader as problem:
            if not isinstance(problem, CutHeader) or not wanted <= len(data) != edition.size:
                raise FileError(f"{address} {problem}") from None
            known = edition
            continue
        if not edition.size:
            raise FileError(f"{address} is sent with no length. Download it, and open the file.")
        return header, bytes(data[: header.end]), edition


def _download(address: Address, edition: Edition, header: bytes) -> Path:
    """Fetch the whole file into the cache, going on from where an earlier try broke off."""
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
            _get(address, have, edition.size, edition) as (_, start, chunks),
            partial.open("ab") as file,
            Progress("Downloading", edition.size, "B", shown=True, done=start) as bar,
        ):
            file.truncate(start)
            for chunk in chunks:
                bar.advance(file.write(chunk))
        if partial.stat().st_size != edition.size:
            raise FileError(f"The download of {address} broke off. Try again, and it will go on.")
        return partial.replace(path)


@contextmanager
def _get(
    address: Address, start: int, end: int, known: Edition | None
) -> Iterator[tuple[Edition, int, Iterator[bytes]]]:
    """Ask for a range. Gives the edition, where the answer really starts, and its bytes."""
    headers = {
        **address.headers,
        "Range": f"bytes={start}-{end - 1}",
        "Accept-Encoding": "identity",
    }
    try:
        with httpx.stream(
            "GET", address.url, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS
        ) as response:
            _check_status(address, response)
            edition, first = _described(response)
            if first > start or known not in (None, edition):
                raise _changed(address)
            yield edition, first, response.iter_bytes()
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise FileError(
            f"Could not fetch {address} ({error or type(error).__name__}). "
            "Check the address and the network, and try again."
        ) from None


def _described(response: httpx.Response) -> tuple[Edition, int]:
    headers = response.headers
    stamp = headers.get("ETag") or headers.get("Last-Modified", "")
    if ranged := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers.get("Content-Range", "")):
        return Edition(int(ranged[2]), stamp), int(ranged[1])
    # A page that is made on request has no length, and will be named for what it is.
    return Edition(int(headers.get("Content-Length", 0)), stamp), 0


def _check_status(address: Address, response: httpx.Response) -> None:
    said = f"{address} answered {response.status_code} {response.reason_phrase}."
    if response.status_code == 404:
        raise MissingFileError(f"{said} Check the address.")
    if response.status_code in (401, 403):
        login = f"{said} On Hugging Face, run `hf auth login` and use hf:org/repo."
        raise FileError(address.refusal or login)
    if response.status_code == 416:
        raise FileError(f"{address} is empty.")
    if not response.is_success:
        raise FileError(f"{said} Try again later.")


def _changed(address: Address) -> FileError:
    return FileError(f"{address} changed on the server after it was opened. Load it again.")
