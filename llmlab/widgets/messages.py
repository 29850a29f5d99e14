"""Controls for editing a conversation: each message's role, text, reasoning and tool calls."""

import json
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from typing import Any

import ipywidgets
from markupsafe import Markup

from llmlab.prompts.images import is_image_part
from llmlab.templates.environment import REASONING
from llmlab.templates.messages import Message
from llmlab.views.prompt import source_view
from llmlab.widgets.base import dispose
from llmlab.widgets.controls import WIDEST, button, column, labelled, row, show, text_box

ROLES = ("system", "user", "assistant", "tool")
PAGE = 6  # messages
Fields = dict[str, Any]


class MessageRow(ipywidgets.HBox):  # type: ignore[misc]
    """The controls for one message. Each box edits one field, and other fields are left as they are."""

    def __init__(self, editor: "MessageEditor", message: Fields) -> None:
        self._editor, self.message = editor, message
        self.role = ipywidgets.Dropdown(
            options=list(dict.fromkeys([*ROLES, message["role"]])),
            value=message["role"],
            layout={"width": "104px", "flex": "none"},
        )
        self.role.observe(lambda _: self._suit_role(), "value")
        self._bind(self.role, message, "role")
        name = next((name for name in REASONING if name in message), REASONING[0])
        self.reasoning = self._box(message, name, 1, "Reasoning, if any", is_optional=True)
        self.texts = list(self._content_boxes())
        self.call_id = self._line(message, "tool_call_id", "Answers the call with id", 300)
        self.calls = column(*map(self._call, message.get("tool_calls") or ()))
        self._add_button = button("Add a call", self.add_call, "Add a tool call to this message")
        self.remove = button("Remove", lambda: editor.remove(message), "Remove this message")
        self.remove.add_class("llmlab-once")
        fields = column(self.reasoning, *self.texts, self.call_id, self.calls, self._add_button)
        self._add_button.layout.align_self = "flex-start"
        super().__init__([self.role, fields, self.remove])
        self.add_class("llmlab-message")
        self._suit_role()

    def add_call(self) -> None:
        function = {"name": "get_weather", "arguments": {"city": "Paris"}}
        call = {"id": self._editor.new_call_id(), "type": "function", "function": function}
        self.message["tool_calls"] = [*self.message.get("tool_calls", ()), call]
        self.calls.children += (self._call(call),)
        self._editor.changed()

    def _suit_role(self) -> None:
        role = self.role.value.strip().lower()
        show(self.reasoning, role == "assistant" or self.reasoning.value)
        show(self._add_button, role == "assistant")
        show(self.call_id, role == "tool" or self.call_id.value)

    def _content_boxes(self) -> Iterator[ipywidgets.Textarea]:
        """One text box for the content, or one for each part if it is a list of parts."""
        if not isinstance(parts := self.message.get("content"), list | tuple) or not parts:
            yield self._box(self.message, "content", 2, "Text")
            return
        self.message["content"] = parts = list(parts)
        for index, part in enumerate(parts):
            holder, key = (part, "text") if isinstance(part, dict) else (parts, index)
            if not is_image_part(part):
                yield self._box(holder, key, 2, f"Part {index + 1}")

    def _call(self, call: Fields) -> ipywidgets.VBox:
        def remove() -> None:
            left = [each for each in self.message.pop("tool_calls") if each is not call]
            self.message |= {"tool_calls": left} if left else {}
            self.calls.children = [each for each in self.calls.children if each is not controls]
            dispose(controls)
            self._editor.changed()

        function = call["function"] if isinstance(call.get("function"), dict) else call
        # Once edited, arguments are a string of JSON, as in OpenAI's API.
        arguments = self._box(function, "arguments", 1, "Arguments, as JSON")
        name = self._line(function, "name", "Calls", 190)
        id = self._line(call, "id", "with id", 170)
        controls = column(
            row(name, id, button("Remove the call", remove).add_class("llmlab-once")), arguments
        )
        arguments.add_class("llmlab-code")
        return controls

    def _box(self, holder: Any, key: Any, rows: int, hint: str, is_optional: bool = False) -> Any:
        value = holder[key] if isinstance(holder, list) else holder.get(key, "")
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        box = text_box(text, min(max(rows, text.count("\n") + 1), 8), hint)
        return self._bind(box, holder, key, is_optional)

    def _line(self, holder: Fields, key: str, label: str, width: int) -> Any:
        line = labelled(ipywidgets.Text, label, width, value=str(holder.get(key, "")))
        return self._bind(line, holder, key, is_optional=key != "name")

    def _bind(self, control: Any, holder: Any, key: Any, is_optional: bool = False) -> Any:
        def write(change: Any) -> None:
            holder[key] = change.new
            if is_optional and not change.new:
                del holder[key]
            self._editor.changed()

        control.observe(write, "value")
        return control


class MessageEditor(ipywidgets.VBox):  # type: ignore[misc]
    """Edits a conversation. Only one page of messages has controls, since each is slow to make."""

    def __init__(self, messages: Sequence[Message], changed: Callable[[], None]) -> None:
        super().__init__(layout={"max_width": WIDEST})
        self.messages, self.changed = [deepcopy(dict(message)) for message in messages], changed
        self.rows: list[MessageRow] = []
        self._removed: list[tuple[int, Fields]] = []  # each with its place
        self._undo = button("Undo Remove", self.put_back, "Put back the message that was removed")
        self.buttons = [button("Add a message", self.add), self._undo]
        self.page = labelled(ipywidgets.BoundedIntText, "", 280, min=1)
        self.page.observe(lambda _: self._show(), "value")
        self._turn_to(len(messages))

    def add(self) -> None:
        """Add an empty message from whoever's turn it is."""
        answered = {message.get("tool_call_id") for message in self.messages}
        asking = next((m for m in self.messages[::-1] if m["role"] != "tool"), {})
        if waiting := [c["id"] for c in _calls([asking]) if c.get("id") not in {None, *answered}]:
            new = {"role": "tool", "tool_call_id": waiting[0]}
        else:
            is_asked = bool(self.messages) and self.messages[-1]["role"] in ("user", "tool")
            new = {"role": "assistant" if is_asked else "user"}
        self._insert(len(self.messages), new | {"content": ""})

    def remove(self, message: Fields) -> None:
        for index, each in enumerate(self.messages):
            if each is message:  # after a double click, it has already gone
                self._removed.append((index, self.messages.pop(index)))
                self._turn_to(index)
                self.changed()

    def replace(self, messages: Sequence[Fields]) -> None:
        self.messages = deepcopy(list(messages))
        self._turn_to(len(messages))

    def put_back(self) -> None:
        if self._removed:
            self._insert(*self._removed.pop())

    def new_call_id(self) -> str:
        """An unused tool call id of nine letters and digits, as Mistral's templates require."""
        taken = [call.get("id") for call in _calls(self.messages)]
        return next(id for n in range(1, len(taken) + 2) if (id := f"call{n:05}") not in taken)

    def typed(self) -> Markup:
        lines = [json.dumps(message, ensure_ascii=False) for message in self.messages]
        return source_view("Messages", "\n".join(lines))

    def _insert(self, index: int, message: Fields) -> None:
        self.messages.insert(index, message)
        self._turn_to(index)
        self.changed()

    def _turn_to(self, index: int) -> None:
        self.page.max = 1 + max(len(self.messages) - 1, 0) // PAGE
        self.page.description = f"Page of messages (1 to {self.page.max:,})"
        self.page.value = 1 + index // PAGE  # which it keeps in range
        self._show()

    def _show(self) -> None:
        """Show the current page. A message that stays keeps its boxes, with their size and undo history."""
        before = {id(each.message): each for each in self.rows}
        shown = self.messages[(self.page.value - 1) * PAGE :][:PAGE]
        self.rows = [before.get(id(each)) or MessageRow(self, each) for each in shown]
        self.children = [self.page, *self.rows]
        show(self.page, self.page.max > 1)
        show(self._undo, self._removed)
        dispose(*(each for each in before.values() if each not in self.rows))


def _calls(messages: Sequence[Fields]) -> list[Fields]:
    return [call for message in messages for call in message.get("tool_calls") or ()]
