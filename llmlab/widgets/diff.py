"""Two templates side by side, with the tokens that differ marked."""

from dataclasses import replace

import ipywidgets
from markupsafe import Markup

from llmlab.engine.chat_prompt import make_prompt
from llmlab.engine.diff import Diff, diff
from llmlab.engine.prompt import Prompt
from llmlab.views.prompt import diff_view
from llmlab.widgets.base import Explorer, Still
from llmlab.widgets.template_editor import TemplateEditor


def explore_diff(first: Diff) -> Explorer:
    """A server's prompt, or raw text, has no template to edit."""
    is_editable = all(prompt.chat and prompt.model for prompt in (first.left, first.right))
    return DiffExplorer(first) if is_editable else Still(first, diff_view)


class DiffExplorer(Explorer):
    def __init__(self, first: Diff) -> None:
        super().__init__()
        self.value = first
        self.left, self.right = _editor(first.left), _editor(first.right)
        self.follow(self._line_up, self.left.source, self.right.source)
        layout = {"grid_template_columns": "1fr 1fr", "max_width": "980px"}
        self.children = [
            ipywidgets.GridBox([self.left, self.right], layout=layout),
            self.problem,
            self.pane,
        ]
        self.redraw()

    def view(self) -> Markup:
        return diff_view(self.value)

    def _line_up(self) -> None:
        self.value = diff(_again(self.value.left, self.left), _again(self.value.right, self.right))


def _editor(prompt: Prompt) -> TemplateEditor:
    assert prompt.chat is not None
    assert prompt.model is not None
    return TemplateEditor(prompt.model, prompt.chat.template)


def _again(prompt: Prompt, editor: TemplateEditor) -> Prompt:
    assert prompt.chat is not None
    assert prompt.model is not None
    return make_prompt(prompt.model, replace(prompt.chat, template=editor.template))
