"""Controls for what a template is given beside the messages: its tools and its variables."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import ipywidgets
from markupsafe import Markup

from llmlab.errors import InputError
from llmlab.templates.template import Template
from llmlab.views.prompt import source_view
from llmlab.widgets.base import dispose
from llmlab.widgets.controls import WIDEST, Editor, button, labelled, row, show

# Many templates ask whether a switch is defined at all, so "unset" is not the same as "false".
POSITIONS = {"unset": None, "true": True, "false": False}
NEW_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Gives the weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The city's name."}},
            "required": ["city"],
        },
    },
}


class JsonEditor(ipywidgets.VBox):  # type: ignore[misc]
    """Edits a list or a dict as JSON. An empty one is hidden until it is asked for."""

    def __init__(self, name: str, data: Any, changed: Callable[[], None]) -> None:
        super().__init__()
        self.name, self._data, self._changed = name, data, changed
        self._text = as_json(data)  # what `_data` was read from
        self.editor: Editor | None = None  # made when it is needed, since each brings CodeMirror
        if data:
            self.reveal()

    def reveal(self) -> Editor:
        if not self.editor:
            self.editor = Editor(value=self._text, language="json", label=self.name)
            self.editor.observe(lambda _: self._changed(), "value")
            self.children = [ipywidgets.Label(f"{self.name}, as JSON"), self.editor]
        return self.editor

    @property
    def text(self) -> str:
        return self.editor.value if self.editor else self._text

    @text.setter
    def text(self, text: str) -> None:
        if text != self.text:
            self.reveal().value = text

    def write(self, data: Any) -> None:
        self.text = as_json(data)

    def read(self) -> Any:
        """The parsed value. If the text is not JSON of the right kind, this marks the line and raises."""
        if not (editor := self.editor):
            return self._data
        kind = type(self._data)
        try:
            if editor.value != self._text:
                data = json.loads(editor.value) if editor.value.strip() else kind()
                if not isinstance(data, kind):
                    shape = "a list, in [ ]" if kind is list else "an object, in { }"
                    raise InputError(f"{self.name} must be {shape}.")
                self._data, self._text = data, editor.value
        except json.JSONDecodeError as error:
            editor.mark = (error.lineno, "error")
            raise InputError(
                f"{self.name}: line {error.lineno} is not valid JSON. {error.msg}, at column {error.colno}."
            ) from None
        editor.mark = (0, "picked")
        return self._data


class VariableEditor(ipywidgets.VBox):  # type: ignore[misc]
    """Edits the tools and variables as JSON, with a switch for each boolean that the template reads."""

    def __init__(self, given: Mapping[str, Any], changed: Callable[[], None]) -> None:
        others = {name: value for name, value in given.items() if name != "tools"}
        self.tools = JsonEditor("Tools", list(given.get("tools") or []), changed)
        self.variables = JsonEditor("Variables", others, changed)
        self.switches: dict[str, ipywidgets.ToggleButtons] = {}
        self._row, self._is_following = row(), False
        self._show_button = button("Edit variables", self._reveal, "Give the template any variable")
        self.buttons = [button("Add a tool", self.add_tool), self._show_button]
        show(self._show_button, not others)
        super().__init__([self.tools, self._row, self.variables], layout={"max_width": WIDEST})

    def read(self) -> dict[str, Any]:
        tools = self.tools.read()
        return self.variables.read() | ({"tools": tools} if tools else {})

    def add_tool(self) -> None:
        with suppress(InputError):  # which is already on show
            self.tools.write([*self.tools.read(), NEW_TOOL])

    def suit(self, template: Template) -> None:
        """Show a switch for each boolean that `template` reads, as the variables have it."""
        names = sorted(template.switches - {"add_generation_prompt", "tools", "documents"})
        if names != list(self.switches):
            before, self.switches = self._row.children, {name: self._switch(name) for name in names}
            self._row.children = list(self.switches.values())
            dispose(*before)
        for switch in self.switches.values():
            switch.disabled = True  # and stays so, if the JSON that it would write into is broken
        given, self._is_following = self.variables.read(), True
        for name, switch in self.switches.items():
            is_set = isinstance(given.get(name), bool)  # null or "false" is neither true nor false
            position = json.dumps(given[name]) if is_set else None if name in given else "unset"
            switch.value, switch.disabled = position, False
        self._is_following = False

    def typed(self) -> Markup:
        boxes = [box for box in (self.tools, self.variables) if box.editor]
        return Markup().join(source_view(box.name, box.text) for box in boxes)

    def _reveal(self) -> None:
        self.variables.reveal()
        show(self._show_button, False)

    def _switch(self, name: str) -> ipywidgets.ToggleButtons:
        style = {"button_width": "auto"}
        switch = labelled(ipywidgets.ToggleButtons, name, None, options=[*POSITIONS], style=style)
        switch.observe(partial(self._switched, name), "value")
        return switch.add_class("llmlab-switch")

    def _switched(self, name: str, change: Any) -> None:
        if not self._is_following:
            given = self.variables.read() | {name: POSITIONS[change.new]}
            if change.new == "unset":
                del given[name]
            self._reveal()
            self.variables.write(given)


def as_json(data: Any) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False)
