"""The workbench: edit the template and all that it is given, and see the prompt by origin."""

from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from llmlab.errors import InputError, gathering_warnings
from llmlab.model import Model
from llmlab.prompts.prompt import Prompt
from llmlab.views.prompt import prompt_view
from llmlab.views.saving import model_line
from llmlab.widgets.base import Explorer
from llmlab.widgets.controls import button, checkbox, row, show
from llmlab.widgets.messages import MessageEditor
from llmlab.widgets.template_editor import TemplateEditor
from llmlab.widgets.variables import VariableEditor


@dataclass(frozen=True)
class Draft:
    """All that was typed into a workbench."""

    edits: dict[str, str]  # of templates
    source: str
    messages: list[dict[str, Any]]
    tools: str
    variables: str


# Shift+Enter in a text box runs the cell again, and that makes a new workbench. So the last draft
# is kept, by the model's file and the text that the workbench started from.
_drafts: dict[tuple[str, str], Draft] = {}


class TemplateExplorer(Explorer):
    def __init__(self, prompt: Prompt) -> None:
        if prompt.model is None:
            raise InputError("Editing a prompt needs its model. Use llmlab.Run.load(path, model).")
        if (chat := prompt.chat) is None:
            raise InputError("This prompt has no messages to edit. Explore model.prompt(messages).")
        super().__init__()
        self.shown = prompt
        self._model, self._chat, self._index = prompt.model, chat, 0
        self.templates = TemplateEditor(prompt.model, chat.template)
        self.messages = MessageEditor(chat.messages, self.refresh)
        self.inputs = VariableEditor(chat.variables, self.refresh)
        self.inputs.suit(chat.template)
        self.opens_reply = checkbox("Open the assistant's turn", chat.add_generation_prompt)
        self.parse_special = checkbox(
            "Read control tokens in messages, as llama.cpp does", chat.parse_special
        )
        self.shows_ids = checkbox("Show ids", True)
        self.follow(self.templates.source, self.opens_reply, self.parse_special)
        self.redraw_on(self.shows_ids)
        self._key = (
            prompt.model.file.location,
            prompt.text + "".join(each.digest for each in prompt.images),
        )
        self._earlier = _drafts.get(self._key)
        self._restore = button(
            "Bring back my last edits", self.restore, "From before this cell ran"
        )
        show(self._restore, self._earlier)
        self.children = [
            self._restore,
            self.templates,
            self.messages,
            row(*self.messages.buttons, *self.inputs.buttons),
            self.inputs,
            row(self.opens_reply, self.parse_special, self.shows_ids),
            self.problem,
            self.pane,
        ]
        self.redraw()

    def restore(self) -> None:
        if draft := self._earlier:
            self._earlier = None
            show(self._restore, False)
            self.templates.add(draft.edits | self.templates.edits)
            self.messages.replace(draft.messages)
            self.inputs.tools.text, self.inputs.variables.text = draft.tools, draft.variables
            self.templates.source.value = draft.source
            self.refresh()

    def compute(self) -> None:
        texts = (self.inputs.tools.text, self.inputs.variables.text)
        templates, messages = self.templates, self.messages.messages
        _drafts[self._key] = Draft(templates.edits, templates.source.value, messages, *texts)
        self.inputs.suit(template := self.templates.template)
        with gathering_warnings():  # the view shows the prompt's notes
            self.shown = self._rendered(self._model.with_template(template), self.inputs.read())

    def _rendered(self, model: Model, variables: dict[str, Any]) -> Prompt:
        messages = self.messages.messages
        opens, parse_special = self.opens_reply.value, self.parse_special.value
        if not self._chat.engine:
            variables = {"now": self._chat.now} | variables
            return model.prompt(messages, opens, parse_special=parse_special, variables=variables)
        # These fields of the request are left out, since the editors hold what they had set.
        held = {"system", *self._chat.variables}
        fields = self._chat.fields.items()
        body = {n: v for n, v in fields if n not in held and (n, v) != ("reasoning_effort", "none")}
        body |= {name: variables.pop(name, None) for name in ("tools", "continue_final_message")}
        body |= {"messages": messages, "chat_template_kwargs": variables}
        body["add_generation_prompt"] = opens and not body["continue_final_message"]
        return model.request(
            body, self._chat.engine, parse_special=parse_special, now=self._chat.now
        )

    def view(self) -> Markup:
        tokens = self.shown.tokens
        index = self._index if self._index < len(tokens) else 0
        self.templates.mark(tokens[index].line if tokens else None, self.error)
        return prompt_view(self.shown, self.shows_ids.value, index)

    def pick(self, kind: str, number: int) -> None:
        self._index = number

    def typed(self) -> Markup:
        return self.templates.typed() + self.messages.typed() + self.inputs.typed()

    def whole_page(self) -> Markup:
        return self.on_show() + model_line(self._model)
