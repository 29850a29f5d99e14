"""Look through a model file: its byte map, its metadata and tensors, and the size of its cache."""

import ipywidgets
from markupsafe import Markup

from llmlab.gguf import GGUFFile
from llmlab.models.hyperparameters import LLAMA_CPP_CACHE_TYPES
from llmlab.models.overview import overview
from llmlab.views.file import byte_map, contents_view, overview_view
from llmlab.widgets.base import Explorer
from llmlab.widgets.controls import labelled, row
from llmlab.widgets.elements import Pane


class FileExplorer(Explorer):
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
