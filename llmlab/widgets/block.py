"""One block of a tensor, as it is stored or as another format would store it."""

import ipywidgets
from markupsafe import Markup

from llmlab.errors import InputError
from llmlab.gguf import Tensor
from llmlab.quant import dequantize, quantize
from llmlab.quant.anatomy import Block
from llmlab.quant.table import BLOCK_FORMATS, find_format
from llmlab.views.quantization import block_view
from llmlab.widgets.base import Explorer
from llmlab.widgets.controls import labelled, row

AS_STORED = "as stored"


class BlockExplorer(Explorer):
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
        start, unit = (
            self.index.value * format.block_size,
            max(format.block_size, self._stored.block_size),
        )
        first, skipped = start // unit * unit, start % unit
        data = self._data[self._stored.row_bytes(first) : self._stored.row_bytes(first + unit)]
        if as_stored:
            self.shown = Block(format, data.tobytes(), before=None)
        else:
            weights = dequantize(data, self._stored.name)[skipped : skipped + format.block_size]
            self.shown = Block(format, quantize(weights, format.name).tobytes(), weights)
