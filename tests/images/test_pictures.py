"""Image files as people really have them, and files that are none."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from llmlab import LLMLabError
from llmlab.images.picture import MAX_BYTES, Picture
from tests.pictures import noise


def url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def seen(data):
    return np.asarray(Picture.of(url(data), "It").pixels())


def test_a_turned_photo_is_the_right_way_up():
    exif, upright = Image.Exif(), noise(size=(8, 4))
    exif[0x0112] = 6
    data = saved(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert (Picture.of(url(data), "It").size, seen(data).tolist()) == (
        (8, 4),
        np.asarray(upright).tolist(),
    )


@pytest.mark.parametrize(
    ("mode", "colour", "options", "wanted"),
    [
        ("RGBA", (0, 0, 0, 0), {}, (255, 255, 255)),
        ("LA", (0, 128), {}, (127, 127, 127)),
        ("P", 0, {"transparency": 0}, (255, 255, 255)),
        ("L", 90, {}, (90, 90, 90)),
        ("I;16", 90 * 257, {}, (90, 90, 90)),
        ("1", 1, {}, (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), {"format": "JPEG"}, (0, 255, 255)),
    ],
)
def test_each_mode_gives_what_a_person_sees(mode, colour, options, wanted):
    assert seen(saved(Image.new(mode, (8, 8), colour), **options))[0, 0] == pytest.approx(
        wanted, abs=2
    )


def claiming(width, height):
    """A PNG whose header claims this size."""
    data = saved(noise())
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (lambda: url(b"hello"), "not an image"),
        (lambda: url(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"), "not an image"),
        (lambda: url(saved(noise())[:99]), "damaged"),
        (lambda: url(claiming(12_000, 11_000)), "limit is 128,000,000"),
        (lambda: url(claiming(90_000, 90_000)), "128,000,000"),
        (lambda: url(claiming(12_000, 9_000)), "damaged"),  # a phone's size is within the limit
        (lambda: url(bytes(MAX_BYTES + 1)), "32 MiB"),
        (lambda: "data:image/png;base64,A", "base64"),
        (lambda: "https://example.com/a.png", "fetches no address"),
    ],
)
def test_a_refusal_names_its_cause(given, words):
    with pytest.raises(LLMLabError, match=words):
        Picture.of(given(), "It")
