"""Look through a model file: its byte map, its metadata and tensors, and the size of its cache."""

import ipywidgets
from markupsafe import Markup

from llmlab.engine.overview import overview
from llmlab.gguf import GGUFFile
from llmlab.transformer.sizes import CACHE_TYPES
from llmlab.views.file import byte_map, contents_view, file_view, overview_view
from llmlab.widgets.base import Explorer, labelled, row
from llmlab.widgets.pane import Pane


class FileExplorer(Explorer):
    def __init__(self, file: GGUFFile) -> None:
        super().__init__()
        self._file = file
        self._region = 0
        self._inner: int | None = None
        self._opened: str | None = None
        self.value = overview(file)  # the facts on show
        self.n_ctx = labelled(
            ipywidgets.IntText, "Size the cache for", 240, value=self.value.n_ctx or 1
        )
        self.cache_type = labelled(
            ipywidgets.Dropdown, "positions, in", 180, options=CACHE_TYPES, value="F16"
        )
        self.search = labelled(
            ipywidgets.Text, "Search", 420, placeholder="keys, values, tokens and tensors"
        )
        self.facts, self.contents = Pane(), self.add_pane()
        self.follow(self._resize, self.n_ctx, self.cache_type)
        self.follow(lambda: None, self.search)
        sizing = [row(self.n_ctx, self.cache_type)] if self.value.kv_size else []
        self.children = [self.facts, *sizing, self.problem, self.pane, self.search, self.contents]
        self._resize()
        self.redraw()

    def view(self) -> Markup:
        return byte_map(self._file, self._region, self._inner)

    def views(self) -> dict[Pane, Markup]:
        contents = contents_view(self._file, self.search.value, self._opened)
        return super().views() | {self.contents: contents}

    def static_view(self) -> Markup:
        return file_view(self._file)

    def pick(self, kind: str, number: int) -> None:
        if kind == "key":
            key = list(self._file.metadata)[number]
            self._opened = None if key == self._opened else key
        elif kind == "region":
            self._region, self._inner = number, None
        else:
            self._inner = number
        self.redraw()

    def _resize(self) -> None:
        self.value = overview(self._file, self.n_ctx.value, self.cache_type.value)
        self.facts.html = str(overview_view(self.value))
