"""Edit the messages, and see the text and the tokens that the template makes of them."""

from markupsafe import Markup

from llmlab.engine.prompt import Prompt
from llmlab.errors import InputError
from llmlab.views.prompt import prompt_view
from llmlab.widgets.base import Explorer, button, checkbox, row
from llmlab.widgets.messages import MessageEditor


class TemplateExplorer(Explorer):
    def __init__(self, prompt: Prompt) -> None:
        if prompt.chat is None or prompt.model is None:
            raise InputError("This prompt has no messages to edit. Explore model.prompt(messages).")
        super().__init__()
        self.value = prompt  # the last prompt that rendered
        self._model, self._variables = prompt.model, prompt.chat.variables
        self.editor = MessageEditor(prompt.chat.messages, self._render)
        self.opens_reply = checkbox("Open the assistant's turn", prompt.chat.add_generation_prompt)
        self.shows_ids = checkbox("Show ids", True)
        self.follow(self._render, self.opens_reply, self.shows_ids)
        controls = row(button("Add a message", self.editor.add), self.opens_reply, self.shows_ids)
        self.children = [self.editor, controls, self.problem, self.pane]
        self.redraw()

    def view(self) -> Markup:
        return prompt_view(self.value, ids=self.shows_ids.value)

    def _render(self) -> None:
        with self.reporting():
            messages, opens_reply = self.editor.messages, self.opens_reply.value
            self.value = self._model.prompt(messages, opens_reply, **self._variables)
        self.redraw()
