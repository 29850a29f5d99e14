"""Images in a chat: each becomes a marker for the template, and then its tiles in the prompt."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from llmlab.errors import InputError, MisplacedImageError, warn
from llmlab.images.picture import MAX_IMAGES, Picture, data_url
from llmlab.images.tiling import PLACEHOLDER, ImageId, Tiling
from llmlab.phrases import count
from llmlab.prompts.normalising import Marker
from llmlab.prompts.origins import typed_by_user
from llmlab.templates.messages import Message
from llmlab.templates.rendered import Rendered, Span, overlapping
from llmlab.templates.template import Template
from llmlab.tokenizer.token import Token, TokenType
from llmlab.tokenizer.tokenizer import Tokenizer

IMAGE_PARTS = ("image_url", "image", "input_image")
NO_PROJECTOR = "the model has no projector to see it with. Give its own as mmproj= or --mmproj."


@dataclass(frozen=True)
class Tile:
    """A tile's placeholder in a prompt's text."""

    start: int
    path: str
    picture: Picture
    number: int


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS


def image_parts(messages: Sequence[Message]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each part that is an image, after its path."""
    for number, message in enumerate(messages):
        parts = message.get("content")
        for index, part in enumerate(parts if isinstance(parts, list | tuple) else ()):
            if is_image_part(part):
                yield f"messages[{number}].content[{index}]", part


def _url_in(part: Mapping[str, Any], path: str) -> str:
    """OpenAI's, Anthropic's and transformers' parts each keep it in another place."""
    url = next(
        (part[name] for name in ("image_url", "image", "url", "path", "source") if name in part),
        None,
    )
    if isinstance(url, Mapping):
        url = f"data:;base64,{url['data']}" if "data" in url else url.get("url")
    if not isinstance(url, str):
        example = '{"type": "image_url", "image_url": {"url": "data:image/png;base64,..."}}'
        raise InputError(f"{path} must be like {example}.")
    return url


def image_part(given: Any) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": data_url(given)}}


def with_files_read(messages: Sequence[Message], may_read: bool = True) -> list[Message]:
    """In the user's own messages an image may be a path. In a request it may not."""

    def read(part: Any) -> Any:
        # A web address is left alone, since another server may fetch it.
        is_url = re.match(r"data:|https?://", url := _url_in(part, "An image"))
        if not (is_url or may_read):
            raise InputError("An image in a request must be a data URL, and not a path.")
        return part if is_url else image_part(url.removeprefix("file://"))

    return _with_each_image(messages, read)


def _with_each_image(messages: Sequence[Message], change: Callable[[Any], Any]) -> list[Message]:
    def changed(message: Message) -> Message:
        parts = [change(part) if is_image_part(part) else part for part in message["content"]]
        return Message(message, content=parts)

    return [changed(each) if any(image_parts([each])) else each for each in messages]


class Images:
    """The images of one chat."""

    def __init__(
        self,
        messages: Sequence[Message],
        tiling: Tiling | None,
        template: Template,
        as_llama_cpp: bool,
    ) -> None:
        parts = dict(image_parts(messages))
        if len(parts) > MAX_IMAGES:
            raise InputError(f"There are {len(parts):,} images, and the limit is {MAX_IMAGES}.")
        if tiling is None:
            raise MisplacedImageError(f"{next(iter(parts))} is an image, and {NO_PROJECTOR}")
        self._tiling, self._as_llama_cpp = tiling, as_llama_cpp
        self._pictures = {
            path: Picture.of(_url_in(part, path), path) for path, part in parts.items()
        }
        # A template that knows of images writes its own marker. llama.cpp never lets it: it puts a
        # marker of its own in the message's text, and so do we for any other template.
        self._is_by_template = not as_llama_cpp and bool(
            re.search(r"""["']image["']""", template.source)
        )
        stamp = next(iter(self._pictures.values())).digest[:16]  # which no text has by chance
        self._marker = tiling.marker if self._is_by_template else f"MEDIA{stamp}"
        for path in (path for path, picture in self._pictures.items() if picture.frames > 1):
            warn(f"{path} has several frames, and the model sees only the first.")

    def marked(self, messages: Sequence[Message]) -> list[Message]:
        """The messages as the template gets them."""
        part = (
            {"type": "image"} if self._is_by_template else {"type": "media", "text": self._marker}
        )
        return _with_each_image(messages, lambda _: Marker(part))

    def expanded(self, rendered: Rendered) -> tuple[Rendered, list[Tile]]:
        """The text with each marker replaced by its image's tiles, and the markers round those."""
        places = [
            found.span()
            for found in re.finditer(re.escape(self._marker), rendered.text)
            if not (self._is_by_template and typed_by_user(rendered, *found.span()))
        ]
        if len(places) != len(self._pictures):
            raise MisplacedImageError(
                f"The chat has {count(len(self._pictures), 'image')}, and the template writes "
                f"{count(len(places), 'place')} for them. Put each image in a user's message, and "
                "use the model's own template."
            )
        text, spans, tiles, done = "", list[Span](), list[Tile](), 0

        def add(part: Rendered) -> None:
            nonlocal text
            spans.extend(
                replace(s, start=s.start + len(text), end=s.end + len(text)) for s in part.spans
            )
            text += part.text

        def write(piece: str, line: int | None, path: str | None = None) -> None:
            add(Rendered(piece, (Span(0, len(piece), line, path),) * bool(piece)))

        for (start, end), (path, picture) in zip(places, self._pictures.items(), strict=True):
            add(rendered.part(done, start))
            line = next((span.line for span in overlapping(rendered.spans, start, end)), None)
            *before, after = self._tiling.markers(picture, self._as_llama_cpp)
            for number, marker in enumerate(before):
                write(marker, line)
                tiles.append(Tile(len(text), path, picture, number))
                write(PLACEHOLDER, line, path)
            write(after, line)
            done = end
        add(rendered.part(done, len(rendered.text)))
        return Rendered(text, tuple(spans), rendered.context), tiles


def tokens_round_tiles(
    rendered: Rendered,
    tiles: Sequence[Tile],
    tiling: Tiling,
    tokenizer: Tokenizer,
    tokenize: Callable[[Rendered], Sequence[Token]],
) -> Iterator[Token]:
    """The text between two tiles is tokenized by itself. A tile gives a token for each position."""
    ids, done = tokenizer.vocabulary.ids, 0
    id = ids.get(tiling.token, 0)

    def text_up_to(end: int) -> Iterator[Token]:
        for token in tokenize(rendered.part(done, end)) if end > done else ():
            yield replace(token, start=(token.start or 0) + done, end=(token.end or 0) + done)

    for tile in tiles:
        yield from text_up_to(tile.start)
        done, first = tile.start + len(PLACEHOLDER), tile.number * tiling.positions
        for index in range(first, first + tiling.positions):
            stands_for = ImageId(id, tile.picture, tiling, index)
            yield Token(
                stands_for,
                PLACEHOLDER.encode(),
                TokenType.CONTROL,
                tile.start,
                done,
                None,
                tile.path,
            )
    yield from text_up_to(len(rendered.text))
