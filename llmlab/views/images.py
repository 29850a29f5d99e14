"""A prompt's pictures: their tiles, and the attention that a token paid to them."""

import base64
import io
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from markupsafe import Markup

from llmlab.arrays import Floats
from llmlab.images.picture import Picture
from llmlab.images.tiling import ImageId, Tiling
from llmlab.prompts.prompt import Prompt
from llmlab.tokenizer.token import Token
from llmlab.views.page import fill

if TYPE_CHECKING:
    from PIL.Image import Image

SHOWN, MOST_IMAGES = 112, 4  # a tile's side in pixels
_GLOW = (255, 140, 0)


def images_view(
    prompt: Prompt, attention: Floats | None = None, token: Token | None = None
) -> Markup:
    """Each tile under its markers. `attention` [image positions] lights up where `token` looked."""
    images = list(_images(prompt, attention))
    if not images:
        return Markup()
    share = None if attention is None else float(attention.sum())
    return fill("images", images=images, total=len(prompt.images), token=token, share=share)


def _images(prompt: Prompt, attention: Floats | None) -> Iterator[dict[str, Any]]:
    tokens, done = prompt.tokens, 0
    starts = [n for n, t in enumerate(tokens) if isinstance(t.id, ImageId) and not t.id.cell]
    each_image: list[list[int]] = []  # where each of its tiles starts
    for place in starts:
        if not (each_image and cast(ImageId, tokens[place].id).tile):
            each_image.append([])
        each_image[-1].append(place)
    for places in each_image[:MOST_IMAGES]:
        id = tokens[places[0]].id
        assert isinstance(id, ImageId)
        tiling, tiles = id.tiling, []
        for place, small in zip(places, _thumbnails(id.picture, tiling), strict=False):
            if attention is not None:
                small = _lit(
                    small, attention[done : done + tiling.positions] / (attention.max() or 1)
                )
            before = [
                t for t in tokens[max(place - 2, 0) : place] if t.special and tiling.kind != "mlp"
            ]
            tiles.append({"url": _url(small), "markers": before})
            done += tiling.positions
        after = tokens[places[-1] + tiling.positions :][: 0 if tiling.kind == "mlp" else 1]
        yield {
            "path": tokens[places[0]].path,
            "size": id.picture.size,
            "tiles": tiles,
            "columns": tiling.grid(id.picture)[0] or 1,
            "each": tiling.positions,
            "after": after,
        }


@lru_cache(maxsize=MOST_IMAGES)
def _thumbnails(picture: Picture, tiling: Tiling) -> list["Image"]:
    side = SHOWN if tiling.grid(picture)[0] else 2 * SHOWN
    return [tile.resize((side, side)) for tile in tiling.tiles(picture)]


def _lit(tile: "Image", weights: Floats) -> "Image":
    from PIL import Image

    side = round(len(weights) ** 0.5)
    levels = (220 * np.sqrt(weights)).astype(np.uint8).reshape(side, side)
    mask = Image.fromarray(levels).resize(tile.size, Image.Resampling.NEAREST)
    return Image.composite(
        Image.new("RGB", tile.size, _GLOW), tile.convert("L").convert("RGB"), mask
    )


def _url(image: "Image") -> str:
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
