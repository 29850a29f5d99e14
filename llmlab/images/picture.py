"""An image in a prompt: its file's bytes, and the pixels that a person would see."""

import base64
import binascii
import hashlib
import io
import os
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote_to_bytes
from weakref import WeakValueDictionary

import numpy as np

from llmlab.errors import InputError, warn
from llmlab.files import as_path, reporting

if TYPE_CHECKING:  # Pillow is slow to import, and most prompts have no image
    from PIL.Image import Image

MAX_BYTES, MAX_PIXELS, MAX_IMAGES = 32 * 2**20, 128_000_000, 64
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_KINDS = {
    b"\xff\xd8": "jpeg",
    b"GI": "gif",
    b"RI": "webp",
    b"BM": "bmp",
    b"\0\0": "avif",
}  # by first bytes
_KINDS |= dict.fromkeys([b"II", b"MM"], "tiff")
_open: WeakValueDictionary[str, "Picture"] = WeakValueDictionary()  # each turn sends them again


@dataclass(frozen=True)
class Picture:
    """Two are equal if their files are."""

    digest: str
    data: bytes = field(repr=False, compare=False)
    size: tuple[int, int] = field(compare=False)  # width and height, the right way up
    frames: int = field(compare=False)

    @classmethod
    def of(cls, url: str, what: str) -> "Picture":
        """From a data URL. It is decoded once now, so that a broken file cannot spoil a shared batch."""
        data = _bytes_of(url, what)
        if not (picture := _open.get(digest := hashlib.sha256(data).hexdigest())):
            image, frames = _decoded(data, what)
            picture = _open[digest] = cls(digest, data, image.size, frames)
        return picture

    @property
    def url(self) -> str:
        return _url(self.data)

    def pixels(self) -> "Image":
        return _decoded(self.data, "The image")[0]


def is_image(value: object) -> bool:
    return type(value).__module__.startswith("PIL.") and hasattr(value, "getexif")


def data_url(given: Any) -> str:
    """From a path, or an image of Pillow's."""
    if is_image(given):
        return _url(_as_a_file(given))
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"An image is a path, a data URL or Pillow's, not {type(given).__name__}.")
    if str(given).startswith(("http:", "https:")) or len(str(given)) > 1000:
        raise InputError(
            "An image is a path, or a data URL such as data:image/png;base64,... Download it first."
        )
    with reporting("read", path := as_path(given)), path.open("rb") as file:
        url = _url(file.read(MAX_BYTES + 1))
    Picture.of(url, str(path))
    return url


def _as_a_file(image: "Image") -> bytes:
    _check_size(image.size, "The image")
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
        warn("The image has several frames, and the model sees only one.")
    try:
        seen = _as_seen(image)
    except (OSError, AssertionError, ValueError) as error:
        raise InputError(f"The image is damaged, or its file was closed ({error!r:.80}).") from None
    seen.save(file := io.BytesIO(), "PNG", compress_level=1)
    if file.tell() > MAX_BYTES:
        seen.save(file := io.BytesIO(), "JPEG", quality=95)
    return file.getvalue()


def _url(data: bytes) -> str:
    return f"data:image/{_KINDS.get(data[:2], 'png')};base64,{base64.b64encode(data).decode()}"


def _bytes_of(url: str, what: str) -> bytes:
    head, _, body = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise InputError(
            f"{what} must be a data URL, such as data:image/png;base64,... "
            "llmlab fetches no address, and opens no path, that a request names."
        )
    try:
        data = base64.b64decode(b"".join(unquote_to_bytes(body).split()) + b"==", altchars=b"-_")
    except binascii.Error:
        raise InputError(f"{what} is not valid base64.") from None
    if len(data) > MAX_BYTES:
        raise InputError(
            f"{what} is larger than the limit of {MAX_BYTES >> 20} MiB. Scale it down."
        )
    return data


def _decoded(data: bytes, what: str) -> tuple["Image", int]:
    from PIL import Image, UnidentifiedImageError

    try:
        # Our own limit is above the size at which Pillow starts to warn.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(io.BytesIO(data), formats=FORMATS)  # this reads only its header
        with opened as image:
            _check_size(image.size, what)
            # A phone's JPEG may hold a depth map too, which is no second frame to a person.
            return _as_seen(image), 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{what} has more than {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise InputError(f"{what} is not an image, or not one of {', '.join(FORMATS)}.") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise InputError(f"{what} is damaged ({error!s:.80}). Save it again.") from None


def _check_size(size: tuple[int, int], what: str) -> None:
    if not all(size):
        raise InputError(f"{what} is empty.")
    if size[0] * size[1] > MAX_PIXELS:
        raise InputError(
            f"{what} is {size[0]:,} by {size[1]:,}, and the limit is {MAX_PIXELS:,} pixels. Scale it down."
        )


def _as_seen(image: "Image") -> "Image":
    """The right way up, in RGB, and on white where it is transparent."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        raise InputError(
            "An image of 32-bit numbers does not say what white is. Save it in 8 or 16 bits."
        )
    if image.mode.startswith("I;16"):  # Pillow would clip it at 255
        levels = np.asarray(image)
        is_clear = levels == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, 255, levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
