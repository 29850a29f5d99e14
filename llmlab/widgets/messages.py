"""Controls for editing a conversation."""

import json
from collections.abc import Callable, Sequence

import ipywidgets

from llmlab.templates.messages import Message
from llmlab.widgets.base import button

ROLES = ("system", "user", "assistant", "tool")


class MessageRow(ipywidgets.HBox):  # type: ignore[misc]
    def __init__(self, message: Message, editor: "MessageEditor") -> None:
        self._message = message  # fields with no control, such as tool calls, pass through
        content = message.get("content")
        self.role = ipywidgets.Dropdown(
            options=list(dict.fromkeys([*ROLES, message["role"]])),
            value=message["role"],
            layout={"width": "100px", "flex": "none"},
        )
        self.content = ipywidgets.Textarea(
            content if isinstance(content, str) else json.dumps(content, default=str),
            disabled=not isinstance(content, str),
            rows=2,
            layout={"width": "auto", "flex": "1"},
        )
        self.remove = button("Remove", lambda: editor.remove(self), "Remove this message")
        for control in (self.role, self.content):
            control.observe(lambda _: editor.changed(), "value")
        super().__init__([self.role, self.content, self.remove])

    @property
    def message(self) -> Message:
        content = {} if self.content.disabled else {"content": self.content.value}
        return {**self._message, "role": self.role.value, **content}


class MessageEditor(ipywidgets.VBox):  # type: ignore[misc]
    children: Sequence[MessageRow]

    def __init__(self, messages: Sequence[Message], changed: Callable[[], None]) -> None:
        self.changed = changed
        rows = [MessageRow(message, self) for message in messages]
        super().__init__(rows, layout={"max_width": "980px"})

    @property
    def messages(self) -> list[Message]:
        return [row.message for row in self.children]

    def add(self) -> None:
        """Add an empty message from whoever's turn it is."""
        after_user = bool(self.children) and self.messages[-1]["role"] == "user"
        message = {"role": "assistant" if after_user else "user", "content": ""}
        self.children = [*self.children, MessageRow(message, self)]
        self.changed()

    def remove(self, row: MessageRow) -> None:
        self.children = [other for other in self.children if other is not row]
        self.changed()
