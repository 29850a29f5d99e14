"""The view that each kind of object gets as the last value of a cell."""

from collections.abc import Callable
from typing import Any

from markupsafe import Markup

from llmlab.engine.context import Context
from llmlab.engine.model import Model
from llmlab.engine.prompt import Prompt
from llmlab.engine.run import Run
from llmlab.views.cache import cache_view
from llmlab.views.model import model_view
from llmlab.views.page import standalone
from llmlab.views.prompt import prompt_view
from llmlab.views.reply import run_view

VIEWS: dict[type, Callable[[Any], Markup]] = {
    Context: lambda context: cache_view(context.runs),
    Model: model_view,
    Prompt: prompt_view,
    Run: run_view,
}


def static_html(thing: object) -> str:
    return standalone(next(view for kind, view in VIEWS.items() if isinstance(thing, kind))(thing))
