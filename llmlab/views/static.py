"""The view that each kind of object gets as the last value of a cell."""

from collections.abc import Callable
from typing import Any

from markupsafe import Markup

from llmlab.context import Context
from llmlab.doctor.finding import Finding
from llmlab.doctor.report import Repair, Report
from llmlab.doctor.training.dataset import DataSet, TrainingRow
from llmlab.errors import InputError
from llmlab.experiments.comparison import Comparison
from llmlab.experiments.evaluation.result import Evaluation
from llmlab.experiments.interventions import Effects
from llmlab.experiments.round_trip import RoundTrip
from llmlab.experiments.sweep import Sweep
from llmlab.experiments.templates import TemplateScores
from llmlab.gguf import GGUFFile, Tensor
from llmlab.interpret.activations import Activations, LogitLens
from llmlab.interpret.geometry import Geometry
from llmlab.model import Model
from llmlab.models.overview import overview
from llmlab.parsing.reply import Reply
from llmlab.prompts.cache_use import CacheUse
from llmlab.prompts.diff import Diff, Differences
from llmlab.prompts.prompt import Addition, Prompt
from llmlab.quant.comparison import FormatCosts
from llmlab.records.log import Exchange, Traffic
from llmlab.records.run import Run, Stopping
from llmlab.records.step import Step
from llmlab.sampling.trace import SamplerTrace
from llmlab.tokenizer.bpe import History
from llmlab.traffic.request import Request
from llmlab.traffic.session import Session
from llmlab.views.effects import effects_view
from llmlab.views.evaluation import evaluation_view
from llmlab.views.file import file_view, overview_view
from llmlab.views.interpret import activations_view, geometry_view, lens_view
from llmlab.views.listing import tensor_facts
from llmlab.views.page import fill, standalone
from llmlab.views.prompt import (
    addition_view,
    diff_view,
    differences_view,
    history_view,
    prompt_view,
    scores_view,
)
from llmlab.views.quantization import comparison_view, costs_view
from llmlab.views.reply import run_view, stopping_view
from llmlab.views.report import finding_view, repair_view, report_view
from llmlab.views.requests import cache_view, exchange_view, traffic_view, use_view
from llmlab.views.round_trip import parsed_view, round_trip_view
from llmlab.views.samplers import step_view, trace_view
from llmlab.views.sweep import sweep_view
from llmlab.views.traffic import request_view, session_view
from llmlab.views.training import dataset_view, row_view
from llmlab.views.words import cache_story

VIEWS: dict[type, Callable[[Any], Markup]] = {
    Activations: activations_view,
    Addition: addition_view,
    DataSet: dataset_view,
    TrainingRow: row_view,
    Effects: effects_view,
    Evaluation: evaluation_view,
    Diff: diff_view,
    Differences: differences_view,
    TemplateScores: scores_view,
    Comparison: comparison_view,
    Geometry: geometry_view,
    LogitLens: lens_view,
    Context: lambda context: cache_view(context.runs),
    FormatCosts: costs_view,
    GGUFFile: file_view,
    History: history_view,
    Model: lambda model: overview_view(overview(model.file)),
    Prompt: prompt_view,
    Run: run_view,
    Reply: parsed_view,
    RoundTrip: round_trip_view,
    Report: report_view,
    Repair: repair_view,
    Finding: finding_view,
    CacheUse: lambda use: (
        use_view(use) if use.cause else fill("facts", title="Cache", facts=[("", cache_story(use))])
    ),
    SamplerTrace: trace_view,
    Step: step_view,
    Stopping: stopping_view,
    Sweep: sweep_view,
    Session: session_view,
    Request: request_view,
    Traffic: traffic_view,
    Exchange: lambda exchange: (
        exchange_view(exchange) + (run_view(exchange.run) if exchange.run else "")
    ),
    Tensor: lambda tensor: fill("facts", title=tensor.name, facts=tensor_facts(tensor)),
}


def static_view(thing: object) -> Markup:
    for kind, view in VIEWS.items():
        if isinstance(thing, kind):
            return view(thing)
    raise InputError(
        f"There is no view of a {type(thing).__name__}. Give a run, a prompt or the like."
    )


def static_html(thing: object) -> str:
    return standalone(static_view(thing))


def register(shell: Any) -> None:
    """Tell IPython about the views, so that records need no display methods of their own."""
    for kind in VIEWS:
        shell.display_formatter.formatters["text/html"].for_type(kind, static_html)
