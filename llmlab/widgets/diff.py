"""Two templates side by side, with the tokens that differ marked."""

from dataclasses import replace

import ipywidgets
from markupsafe import Markup

from llmlab.errors import InputError, LLMLabError, gathering_warnings
from llmlab.prompts.chat import make_prompt
from llmlab.prompts.prompt import Prompt
from llmlab.prompts.prompt_diff import Diff, diff_prompts
from llmlab.views.prompt import diff_view
from llmlab.widgets.base import Explorer, Still
from llmlab.widgets.controls import WIDEST
from llmlab.widgets.template_editor import TemplateEditor


def explore_diff(first: Diff) -> Explorer:
    """A server's prompt, or raw text, has no template to edit."""
    is_editable = all(prompt.chat and prompt.model for prompt in (first.left, first.right))
    return DiffExplorer(first) if is_editable else Still(first, diff_view)


class Side(TemplateEditor):
    def __init__(self, prompt: Prompt, name: str) -> None:
        assert prompt.chat
        assert prompt.model
        super().__init__(prompt.model, prompt.chat.template, name)
        self._model, self._chat = prompt.model, prompt.chat
        self.prompt = prompt
        self.error: LLMLabError | None = None

    def render(self) -> None:
        try:
            with gathering_warnings():  # the view shows each side's notes
                self.prompt = make_prompt(self._model, replace(self._chat, template=self.template))
            self.error = None
        except LLMLabError as error:
            self.error = error


class DiffExplorer(Explorer):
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
