"""Controls for editing a conversation."""

import json
from collections.abc import Callable, Sequence

import ipywidgets

from llmlab.templates.messages import Message
from llmlab.widgets.base import button, dispose, labelled

ROLES = ("system", "user", "assistant", "tool")
PAGE = 6  # messages


class MessageRow(ipywidgets.HBox):  # type: ignore[misc]
    def __init__(self, editor: "MessageEditor", index: int) -> None:
        message = editor.messages[index]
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
        self.remove = button("Remove", lambda: editor.remove(index), "Remove this message")
        self.role.observe(lambda change: editor.edit(index, role=change.new), "value")
        self.content.observe(lambda change: editor.edit(index, content=change.new), "value")
        super().__init__([self.role, self.content, self.remove])


class MessageEditor(ipywidgets.VBox):  # type: ignore[misc]
    """Only one page of the messages has controls, since each control is slow to make."""

    def __init__(self, messages: Sequence[Message], changed: Callable[[], None]) -> None:
        super().__init__(layout={"max_width": "980px"})
        self.messages, self._changed = list(messages), changed
        self.rows: list[MessageRow] = []
        self.page = labelled(ipywidgets.BoundedIntText, "", 280, min=1)
        self.page.observe(lambda _: self._show(), "value")
        self._turn_to(len(messages))

    def add(self) -> None:
        """Add an empty message from whoever's turn it is."""
        after_user = bool(self.messages) and self.messages[-1]["role"] == "user"
        self.messages.append({"role": "assistant" if after_user else "user", "content": ""})
        self._turn_to(len(self.messages))
        self._changed()

    def edit(self, index: int, **changes: str) -> None:
        """Fields with no control, such as tool calls, stay as they are."""
        self.messages[index] = {**self.messages[index], **changes}
        self._changed()

    def remove(self, index: int) -> None:
        del self.messages[index]
        self._turn_to(index)
        self._changed()

    def _turn_to(self, index: int) -> None:
        self.page.max = 1 + max(len(self.messages) - 1, 0) // PAGE
        self.page.description = f"Page of messages (1 to {self.page.max:,})"
        self.page.value = 1 + index // PAGE  # which it keeps in range
        self._show()

    def _show(self) -> None:
        shown = range(len(self.messages))[(self.page.value - 1) * PAGE :][:PAGE]
        before, self.rows = self.rows, [MessageRow(self, index) for index in shown]
        self.children = [*[self.page] * (self.page.max > 1), *self.rows]
        dispose(*before)
