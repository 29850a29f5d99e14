"""The workbench: edit the template and the messages, and see the prompt coloured by origin."""

from typing import Any

from markupsafe import Markup

from llmlab.engine.prompt import Prompt
from llmlab.errors import InputError
from llmlab.views.prompt import prompt_view
from llmlab.widgets.base import Explorer, button, checkbox, row
from llmlab.widgets.messages import MessageEditor
from llmlab.widgets.template_editor import TemplateEditor


class TemplateExplorer(Explorer):
    def __init__(self, prompt: Prompt) -> None:
        if prompt.model is None:
            raise InputError("Editing a prompt needs its model. Use llmlab.Run.load(path, model).")
        if prompt.chat is None:
            raise InputError("This prompt has no messages to edit. Explore model.prompt(messages).")
        super().__init__()
        self.value = prompt  # the last prompt that rendered
        self._model, self._index = prompt.model, 0
        self._variables: dict[str, Any] = {**prompt.chat.variables, "now": prompt.chat.now}
        self.templates = TemplateEditor(prompt.model, prompt.chat.template)
        self.editor = MessageEditor(prompt.chat.messages, self._render)
        self.opens_reply = checkbox("Open the assistant's turn", prompt.chat.add_generation_prompt)
        self.parse_special = checkbox(
            "Read control tokens in messages, as llama.cpp does", prompt.chat.parse_special
        )
        self.shows_ids = checkbox("Show ids", True)
        switches = (self.opens_reply, self.parse_special, self.shows_ids)
        for control in (self.templates.source, *switches):
            control.observe(lambda _: self._render(), "value")
        controls = row(button("Add a message", self.editor.add), *switches)
        self.children = [self.templates, self.editor, controls, self.problem, self.pane]
        self.redraw()

    def view(self) -> Markup:
        return prompt_view(self.value, self.shows_ids.value, self._index)

    def static_view(self) -> Markup:
        return prompt_view(self.value)

    def pick(self, kind: str, number: int) -> None:
        self._index = number if number < len(self.value.tokens) else 0
        self.redraw()

    def _render(self) -> None:
        with self.reporting():
            self.value = self._model.with_template(self.templates.template).prompt(
                self.editor.messages,
                self.opens_reply.value,
                parse_special=self.parse_special.value,
                **self._variables,
            )
        self.pick("token", self._index)
