"""Widgets for a model's file: its metadata and tensors, one quantized block, and its tokenizer."""

import ipywidgets
from markupsafe import Markup

from llmlab.errors import InputError
from llmlab.gguf import GGUFFile, Tensor
from llmlab.models.overview import overview
from llmlab.models.sizes import LLAMA_CPP_CACHE_TYPES
from llmlab.quant import dequantize, quantize
from llmlab.quant.anatomy import Block
from llmlab.quant.table import BLOCK_FORMATS, find_format
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import Tokenizer
from llmlab.views.file import byte_map, contents_view, overview_view
from llmlab.views.prompt import history_view, source_view, tokens_view
from llmlab.views.quantization import block_view
from llmlab.widgets.base import Explorer
from llmlab.widgets.controls import Pane, checkbox, labelled, row, text_box

AS_STORED = "as stored"
EXAMPLE = "Tokenizers don't see letters: strawberry, 12345, naïve 🍓"


class FileExplorer(Explorer):
    """A model file's byte map, metadata and tensors, and the size of its KV cache."""

    def __init__(self, file: GGUFFile) -> None:
        super().__init__(file)
        self._file = file
        self._region = 0
        self._inner: int | None = None
        self._opened: str | None = None
        self.shown = overview(file)  # the facts on show
        self.n_ctx = labelled(
            ipywidgets.IntText, "Size the cache for", 240, value=self.shown.n_ctx or 1
        )
        self.cache_type = labelled(
            ipywidgets.Dropdown, "positions, in", 180, options=LLAMA_CPP_CACHE_TYPES, value="F16"
        )
        self.search = labelled(
            ipywidgets.Text, "Search", 420, placeholder="keys, values, tokens and tensors"
        )
        self.map, self.contents = self.add_pane(), self.add_pane()
        self.follow(self.n_ctx, self.cache_type)
        self.search.observe(lambda _: self.pages.clear(), "value")  # its lists are new ones
        self.redraw_on(self.search)
        sizing = [row(self.n_ctx, self.cache_type)] if self.shown.kv_size else []
        self.children = [self.pane, *sizing, self.problem, self.map, self.search, self.contents]
        self.compute()
        self.redraw()

    def view(self) -> Markup:
        return overview_view(self.shown)

    def views(self) -> dict[Pane, Markup]:
        return super().views() | {
            self.map: byte_map(self._file, self._region, self._inner),
            self.contents: contents_view(self._file, self.search.value, self._opened),
        }

    def pick(self, kind: str, number: int) -> None:
        if kind == "key":
            key = list(self._file.metadata)[number]
            self._opened = None if key == self._opened else key
        elif kind == "region":
            self._region, self._inner = number, None
        else:
            self._inner = number

    def compute(self) -> None:
        self.shown = overview(self._file, self.n_ctx.value, self.cache_type.value)


class BlockExplorer(Explorer):
    """One block of a tensor, as it is stored or as another format would store it."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self._weight = 0  # the one whose sum is shown
        self._tensor, self._data = tensor, tensor.blocks.reshape(-1)
        self._stored = find_format(tensor.type)
        choices = [AS_STORED] if self._stored.block_size > 1 else []
        choices += [format.name for format in BLOCK_FORMATS if format.block_size <= tensor.size]
        if tensor.size < 32:
            raise InputError(f"{tensor.name} has {tensor.size} weights, and a block takes 32.")
        first = AS_STORED if AS_STORED in choices else "Q4_0"
        self.type = labelled(ipywidgets.Dropdown, "Format", 180, options=choices, value=first)
        self.index = labelled(ipywidgets.IntText, "Block", 160, value=0)
        self.follow(self.type, self.index)
        self.children = [row(self.type, self.index), self.problem, self.pane]
        self.compute()
        self.redraw()

    def view(self) -> Markup:
        return block_view(self.shown, self._weight % self.shown.format.block_size)

    def pick(self, kind: str, number: int) -> None:
        self._weight = number

    def compute(self) -> None:
        as_stored = self.type.value == AS_STORED
        format = self._stored if as_stored else find_format(self.type.value)
        blocks = self._tensor.size // format.block_size
        if not 0 <= self.index.value < blocks:
            raise InputError(f"In {format.name}, this tensor has blocks 0 to {blocks - 1:,}.")
        # Blocks of two formats differ in size, so read the stored ones that cover this one.
        start = self.index.value * format.block_size
        unit = max(format.block_size, self._stored.block_size)
        first, skipped = start // unit * unit, start % unit
        data = self._data[self._stored.row_bytes(first) : self._stored.row_bytes(first + unit)]
        if as_stored:
            self.shown = Block(format, data.tobytes(), before=None)
        else:
            weights = dequantize(data, self._stored.name)[skipped : skipped + format.block_size]
            self.shown = Block(format, quantize(weights, format.name).tobytes(), weights)


class TokenizerExplorer(Explorer):
    """Type a text and see its tokens. Click one to replay the merges that made it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        self._clicked: Token | None = None
        self._tokenizer = tokenizer
        self.text = text_box(EXAMPLE, 3)
        self.add_special = checkbox("Add BOS and EOS, if this vocabulary does", True)
        self.parse_special = checkbox("Read control tokens in the text", True)
        self.follow(self.text, self.add_special, self.parse_special)
        self.children = [
            self.text,
            row(self.add_special, self.parse_special),
            self.problem,
            self.pane,
        ]
        self.compute()
        self.redraw()

    def view(self) -> Markup:
        view = tokens_view(self._text, self.shown, self._index)
        if self.shown:
            view += history_view(self._tokenizer.history(self.shown[self._index]))
        return view

    def typed(self) -> Markup:
        return source_view("Text", self.text.value)

    def pick(self, kind: str, number: int) -> None:
        if number < len(self.shown):
            self._index, self._clicked = number, self.shown[number]

    def compute(self) -> None:
        text = self.text.value
        self.shown = self._tokenizer.tokenize(
            text, self.add_special.value, self.parse_special.value
        )
        self._text = text
        merged = [0 if token.special else len(token.piece) for token in self.shown[:500]]
        self._index = merged.index(max(merged)) if merged else 0  # the longest has most to show
        if self._clicked in self.shown:
            self._index = self.shown.index(self._clicked)
