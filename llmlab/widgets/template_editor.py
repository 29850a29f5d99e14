"""Controls for choosing a template and editing its source, and two such editors side by side."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import ipywidgets
from markupsafe import Markup

from llmlab.errors import InputError, LLMLabError, TemplateError, gathering_warnings
from llmlab.files import read_text
from llmlab.model import Model
from llmlab.prompts.diff import Diff, diff_prompts
from llmlab.prompts.prompt import Prompt
from llmlab.templates.template import FORMATS, Template
from llmlab.views.prompt import diff_view, source_view
from llmlab.widgets.base import Explorer, Still
from llmlab.widgets.controls import WIDEST, Editor, labelled


class TemplateEditor(ipywidgets.VBox):  # type: ignore[misc]
    """A list of templates and an editor for the chosen one. An edit becomes a new entry of the list."""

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
        """The template in the editor. Raises if it does not parse."""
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
        """Add entries at the end of the list, since the browser identifies its choice by index."""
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
        """Store `text`, an edit of the entry `name`, and give the name of the entry that holds it."""
        if known := self._name_of(text):  # as after Ctrl+Z
            return known
        if name not in self.edits:
            names = (f"{name}, edited" + f" ({n})" * (n > 1) for n in count(1))
            name = next(each for each in names if each not in self._sources)
        self.add({name: text})
        return name

    def _name_of(self, source: str) -> str | None:
        return next((name for name, each in self._sources.items() if each == source), None)


class Side(TemplateEditor):
    def __init__(self, prompt: Prompt, name: str) -> None:
        assert prompt.chat
        assert prompt.model
        super().__init__(prompt.model, prompt.chat.template, name)
        self._model: Model = prompt.model
        self._chat = prompt.chat
        self.prompt = prompt
        self.error: LLMLabError | None = None

    def render(self) -> None:
        try:
            with gathering_warnings():  # the view shows each side's notes
                self.prompt = self._model.prompt_of_chat(
                    replace(self._chat, template=self.template)
                )
            self.error = None
        except LLMLabError as error:
            self.error = error


class DiffExplorer(Explorer):
    """Two templates side by side, with the tokens that differ marked."""

    def __init__(self, first: Diff) -> None:
        super().__init__(first)
        self.shown = first
        self._sides = self.left, self.right = Side(first.left, "Left"), Side(first.right, "Right")
        for side in self._sides:
            side.source.observe(lambda _, side=side: side.render(), "value")
        self.follow(self.left.source, self.right.source)
        columns = "repeat(auto-fit, minmax(300px, 1fr))"
        grid = ipywidgets.GridBox(
            self._sides, layout={"grid_template_columns": columns, "max_width": WIDEST}
        )
        self.children = [grid, self.problem, self.pane]
        self.redraw()

    def compute(self) -> None:
        if failed := [f"{s.choice.description}: {s.error}" for s in self._sides if s.error]:
            raise InputError("\n".join(failed))
        self.shown = diff_prompts(self.left.prompt, self.right.prompt)

    def view(self) -> Markup:
        first = (not self.error and self.shown.first) or (None, None)
        for side, token in zip(self._sides, first, strict=True):
            side.mark(token.line if token else None, side.error)
        return diff_view(self.shown)

    def typed(self) -> Markup:
        return self.left.typed() + self.right.typed()


def explore_diff(first: Diff) -> Explorer:
    """Two template editors, or a static diff if a side is raw text or a server's prompt."""
    is_editable = all(prompt.chat and prompt.model for prompt in (first.left, first.right))
    return DiffExplorer(first) if is_editable else Still(first, diff_view)
