"""`llmlab.save_html`: a view as one HTML file."""

from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

from markupsafe import Markup

from llmlab.context import Context
from llmlab.doctor.report import Repair, Report
from llmlab.experiments.evaluation.result import Evaluation
from llmlab.experiments.interventions import Effects
from llmlab.experiments.round_trip import RoundTrip
from llmlab.experiments.sweep import Sweep, as_sweep
from llmlab.experiments.templates import TemplateScores
from llmlab.files import PathLike, as_path
from llmlab.gguf import Tensor
from llmlab.interpret.activations import Activations, LogitLens
from llmlab.interpret.geometry import Geometry
from llmlab.model import Model
from llmlab.parsing.reply import Reply
from llmlab.prompts.diff import Diff
from llmlab.prompts.prompt import Addition, Prompt
from llmlab.records.log import Exchange, Traffic
from llmlab.records.run import Run, Stopping
from llmlab.sampling.parsing import name_of
from llmlab.sampling.settings import SamplerSettings
from llmlab.sampling.trace import SamplerTrace
from llmlab.templates.messages import transcript
from llmlab.tokenizer.tokenizer import Tokenizer
from llmlab.views.listing import Facts
from llmlab.views.page import check_page, fill, write_page
from llmlab.views.reply import stop_rules
from llmlab.views.static import static_view
from llmlab.views.sweep import sweep_page

_ALWAYS_NAMED = ("temperature", "top_k", "top_p", "min_p", "seed")


def save_html(thing: object, path: PathLike, *, overwrite: bool = False) -> Path:
    """Write a record's static view, or what a widget shows, as one self-contained HTML file.

    Without `overwrite`, it replaces nothing but another such page. A page may hold a conversation,
    so only its owner can read a new one.
    """
    check_page(path := as_path(path), overwrite)
    if hasattr(thing, "whole_page"):
        view = thing.whole_page()
    elif isinstance(rows := as_sweep(thing), Sweep):
        view = sweep_page(rows)
    else:
        view = static_view(thing) + background(thing)
    write_page(path, view, overwrite)
    return path


def background(thing: object) -> Markup:
    """What a saved page adds to a view so that it stands alone: the model, prompt, settings and reply."""
    match thing:
        case Run() | Stopping():
            return _section(_of_run(thing if isinstance(thing, Run) else thing.run))
        case Context():
            return _of_runs(thing.runs.numbered().items())
        case Traffic():
            return _of_runs((n, each.run) for n, each in thing.requests.numbered().items())
        case Exchange():
            return background(thing.run)
        case Report() | Repair():
            report = thing if isinstance(thing, Report) else thing.report
            return Markup().join(map(background, report.runs))
        case Prompt():
            return _section(_of_prompt(thing))
        case Activations() | LogitLens() | Effects():
            return background(thing.prompt)
        case Reply() | RoundTrip():
            return background((thing if isinstance(thing, Reply) else thing.reply).source)
        case Addition():
            return background(thing.after)
        case Diff():
            sides = zip(thing.names, (thing.left, thing.right), strict=True)
            return Markup().join(_section(_of_prompt(prompt), name) for name, prompt in sides)
        case TemplateScores():
            chats = [("Conversation", transcript(chat)) for chat in thing.conversations]
            return _section([("Model", thing.model_name), *chats])
        case SamplerTrace():
            return _section(_of_trace(thing))
        case Geometry() | Tokenizer():
            return _section([("Model", thing.model_name)])
        case Evaluation():
            models = {(row["model"], row["model_hash"]): None for row in thing.rows}
            return _section(
                [*models, *((name, str(value or "")) for name, value in thing.made_with.items())]
            )
        case Tensor():
            return _section([("Tensor", thing.name)])
    return Markup()


def model_line(model: Model) -> Markup:
    return _section([("Model", model.name)])


def _section(facts: Facts, title: str = "Made from") -> Markup:
    return fill("facts", title=title, facts=[fact for fact in facts if fact[1]])


def _of_runs(runs: Iterable[tuple[int, Run | None]]) -> Markup:
    return Markup().join(_section(_of_run(run), f"Request {n}") for n, run in runs if run)


def _of_run(run: Run) -> Facts:
    return [
        ("Model", ", with ".join([run.model_name, *run.changes])),
        *_of_prompt(run.prompt)[1:],
        ("Settings", _settings(run.sampling) if run.sampling else "unknown"),
        ("Stop rules", ", ".join(stop_rules(run))),
        ("Reply", run.text),
    ]


def _of_prompt(prompt: Prompt) -> Facts:
    variables = ", ".join(f"{name}={value!r}" for name, value in prompt.variables.items())
    return [
        ("Model", prompt.model.name if prompt.model else ""),
        ("Asked", transcript(prompt.chat.messages if prompt.chat else []) or prompt.text),
        ("Variables", variables),
    ]


def _of_trace(trace: SamplerTrace) -> Facts:
    settings, tokenizer = ("Settings", _settings(trace.sampling)), trace.inputs.vocabulary
    if not isinstance(tokenizer, Tokenizer):
        return [settings]
    text = tokenizer.decode(trace.inputs.history, special=True)
    return [("Model", tokenizer.model_name), ("After", text), settings]


def _settings(sampling: SamplerSettings) -> str:
    """The main sampler settings, and any other that is not at its default."""
    changed = {
        each.name: list(map(name_of, value)) if each.name == "samplers" else value
        for each in fields(sampling)
        if (value := getattr(sampling, each.name)) != each.default or each.name in _ALWAYS_NAMED
    }
    return ", ".join(f"{name}={value!r}" for name, value in changed.items())
