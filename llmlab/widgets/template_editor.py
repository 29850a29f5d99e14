"""Controls for choosing a template and editing its source."""

from collections.abc import Mapping
from itertools import count
from typing import Any

import ipywidgets
from markupsafe import Markup

from llmlab.errors import TemplateError
from llmlab.files import read_text
from llmlab.model import Model
from llmlab.templates.template import FORMATS, Template
from llmlab.views.prompt import source_view
from llmlab.widgets.controls import WIDEST, labelled
from llmlab.widgets.elements import Editor


class TemplateEditor(ipywidgets.VBox):  # type: ignore[misc]
    """An edit never changes an entry of the list. It becomes an entry of its own."""

    def __init__(self, model: Model, template: Template, label: str = "Template") -> None:
        sources = {f"the file's {name}": source for name, source in model.templates.items()}
        self._sources = sources | {name: read_text(path) for name, path in FORMATS.items()}
        self.edits: dict[str, str] = {}  # the entries that were made here
        self._template, name = template, self._name_of(template.source) or "as given"
        self._sources[name] = template.source
        self.choice = labelled(
            ipywidgets.Dropdown, label, 320, options=[*self._sources], value=name
        )
        self.source = Editor(value=template.source, label=label)
        self._is_listing = False
        self.choice.observe(self._chosen, "value")
        self._entry_of = {self.source.loaded[0]: name}  # by the editor's number for each text
        self.source.observe(self._edited, "value")
        self.source.observe(self._typed_late, "typed")
        super().__init__([self.choice, self.source], layout={"max_width": WIDEST, "min_width": "0"})

    @property
    def template(self) -> Template:
        """Raises if what is in the box does not parse."""
        if self._template.source != self.source.value:
            self._template = Template(self.source.value)
        return self._template

    def mark(self, line: int | None, error: Exception | None) -> None:
        """Light up a line or, while there is an error, the line that has it."""
        if error:
            line = error.line if isinstance(error, TemplateError) else None
        self.source.mark = (line or 0, "error" if error else "picked")

    def typed(self) -> Markup:
        """The template on show, and every edit."""
        chosen, label = self.choice.value, self.choice.description
        return Markup().join(
            source_view(
                f"{label}: {name}", self._sources[name], self.source.mark[0] * (name == chosen)
            )
            for name in dict.fromkeys([chosen, *self.edits])
        )

    def add(self, edits: Mapping[str, str]) -> None:
        """New entries go last: the browser names its choice by its place in the list."""
        self.edits |= edits
        self._sources |= edits
        chosen, self._is_listing = self.choice.value, True  # new options would undo the choice
        self.choice.options = [*self._sources]
        self.choice.value, self._is_listing = chosen, False

    def _chosen(self, change: Any) -> None:
        if not self._is_listing:
            self.source.value = self._sources[change.new]
            self._entry_of[self.source.loaded[0]] = change.new

    def _edited(self, change: Any) -> None:
        if self._sources[self.choice.value] != change.new:
            self.choice.value = self._kept(self.choice.value, change.new)
        self._entry_of[self.source.loaded[0]] = self.choice.value

    def _typed_late(self, change: Any) -> None:
        number, text = change.new
        if number != self.source.loaded[0]:
            self._entry_of[number] = name = self._kept(self._entry_of[number], text)
            if name == self.choice.value:
                self.source.value = text

    def _kept(self, name: str, text: str) -> str:
        """The entry that has `text`, which is an edit of the entry `name`."""
        if known := self._name_of(text):  # as after Ctrl+Z
            return known
        if name not in self.edits:
            names = (f"{name}, edited" + f" ({n})" * (n > 1) for n in count(1))
            name = next(each for each in names if each not in self._sources)
        self.add({name: text})
        return name

    def _name_of(self, source: str) -> str | None:
        return next((name for name, each in self._sources.items() if each == source), None)
