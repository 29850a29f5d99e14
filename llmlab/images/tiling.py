"""Cutting a picture into the square tiles that an encoder reads, and the ids that stand for them."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from llmlab.images.picture import Picture

if TYPE_CHECKING:
    from PIL.Image import Image

PLACEHOLDER = "<image>"  # a tile, in a prompt's text
_FRAME = "<fake_token_around_image>"
_LLAVAS_GREY = (122, 116, 104)


@dataclass(frozen=True)
class Tiling:
    """How one projector lays a picture out. Its header says all of this."""

    kind: str  # "idefics3", "mlp" or "gemma3"
    size: int  # the side of a tile, in pixels
    side: int  # and in positions
    longest: int = 0  # idefics3 scales a picture's longer side to this, and cuts it up

    @property
    def positions(self) -> int:
        """What one tile costs."""
        return self.side**2

    @property
    def marker(self) -> str:
        """What a template writes for an image."""
        return "<start_of_image>" if self.kind == "gemma3" else PLACEHOLDER

    @property
    def token(self) -> str:
        """The vocabulary's placeholder, if it has one."""
        return "<image_soft_token>" if self.kind == "gemma3" else PLACEHOLDER

    def grid(self, picture: Picture) -> tuple[int, int]:
        """The columns and rows of close-up tiles. One more tile always shows the whole picture."""
        columns, rows = (math.ceil(n / self.size) for n in self._stretched(self._scaled(picture)))
        return (columns, rows) if self.longest and columns * rows > 1 else (0, 0)

    def markers(self, picture: Picture, as_llama_cpp: bool) -> list[str]:
        """The text before each tile, and last of all, the text after them."""
        if self.kind == "gemma3":
            gap = "" if as_llama_cpp else "\n\n"
            return [f"{gap}<start_of_image>", f"<end_of_image>{gap}"]
        if self.kind == "mlp":
            return ["", ""]
        columns, rows = self.grid(picture)
        close_ups = [
            "\n" * (row > 0 and column == 0) + f"{_FRAME}<row_{row + 1}_col_{column + 1}>"
            for row in range(rows)
            for column in range(columns)
        ]
        gap = "\n\n" * bool(rows or as_llama_cpp)
        return [*close_ups, f"{gap}{_FRAME}<global-img>", _FRAME]

    def tiles(self, picture: Picture) -> list["Image"]:
        from PIL import Image, ImageOps

        image, size, how = picture.pixels(), self.size, Image.Resampling
        if self.kind == "gemma3":
            return [image.resize((size, size), how.BILINEAR)]
        if self.kind == "mlp":
            return [
                ImageOps.pad(
                    image.resize(_within(size, image.size)), (size, size), color=_LLAVAS_GREY
                )
            ]
        if self.longest:
            image = image.resize(self._scaled(picture), how.LANCZOS)
            image = image.resize(self._stretched(image.size), how.LANCZOS)
        columns, rows = self.grid(picture)
        corners = [(x * size, y * size) for y in range(rows) for x in range(columns)]
        close_ups = [image.crop((x, y, x + size, y + size)) for x, y in corners]
        return [*close_ups, image.resize((size, size), how.LANCZOS)]

    def _scaled(self, picture: Picture) -> tuple[int, int]:
        """The longer side becomes `longest`, and the shorter keeps in step, as an even number."""
        long, short = self.longest or self.size, _shorter(self.longest or self.size, picture.size)
        short = max(short + short % 2, 1)
        return (long, short) if picture.size[0] >= picture.size[1] else (short, long)

    def _stretched(self, size: tuple[int, int]) -> tuple[int, int]:
        """Each side is stretched to a whole number of tiles."""
        long = math.ceil(max(size) / self.size) * self.size
        short = max(math.ceil(_shorter(long, size) / self.size), 1) * self.size
        return (long, short) if size[0] >= size[1] else (short, long)


def _shorter(long: int, size: tuple[int, int]) -> int:
    aspect = size[0] / size[1]
    return int(long / aspect if aspect >= 1 else long * aspect)


def _within(side: int, size: tuple[int, int]) -> tuple[int, int]:
    short = max(_shorter(side, size), 1)
    return (side, short) if size[0] >= size[1] else (short, side)


class ImageId(int):
    """An id that stands for one of a picture's embeddings.

    As a number it is the vocabulary's placeholder. But those of two pictures are not equal, so a
    cache can tell them apart. It must not go where only the number arrives, such as to a server.
    """

    picture: Picture
    tiling: Tiling
    index: int  # among the picture's positions

    def __new__(cls, id: int, picture: Picture, tiling: Tiling, index: int) -> "ImageId":
        self = super().__new__(cls, id)
        self.picture, self.tiling, self.index = picture, tiling, index
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return int(self), self.picture, self.tiling, self.index

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ImageId):
            return self.__getnewargs__() == other.__getnewargs__()
        return int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__

    @property
    def tile(self) -> int:
        return self.index // self.tiling.positions

    @property
    def cell(self) -> int:
        """Its place within its tile, row by row."""
        return self.index % self.tiling.positions
