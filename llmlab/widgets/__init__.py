"""Live controls around the views."""

from collections.abc import Callable
from typing import Any

import numpy as np

from llmlab.context import Context
from llmlab.doctor.report import Report
from llmlab.doctor.training.dataset import DataSet, TrainingRow
from llmlab.errors import InputError
from llmlab.experiments.comparison import Comparison
from llmlab.experiments.evaluation.result import Evaluation
from llmlab.experiments.interventions import Effects
from llmlab.experiments.round_trip import RoundTrip
from llmlab.experiments.sweep import Sweep, as_sweep
from llmlab.experiments.templates import TemplateScores
from llmlab.gguf import GGUFFile, Tensor
from llmlab.interpret.activations import Activations, LogitLens, from_weights
from llmlab.interpret.geometry import Geometry
from llmlab.model import Model
from llmlab.parsing.reply import Reply
from llmlab.prompts.diff import Diff, Differences
from llmlab.prompts.prompt import Prompt
from llmlab.records.log import Traffic
from llmlab.records.run import Run, Stopping
from llmlab.sampling.trace import SamplerTrace
from llmlab.tokenizer.tokenizer import Tokenizer
from llmlab.traffic.session import Session
from llmlab.views.prompt import differences_view
from llmlab.views.training import row_view
from llmlab.widgets.base import Explorer, Still
from llmlab.widgets.experiments import (
    ComparisonExplorer,
    EvaluationExplorer,
    ScoresExplorer,
    SweepExplorer,
)
from llmlab.widgets.file import BlockExplorer, FileExplorer, TokenizerExplorer
from llmlab.widgets.interpret import (
    AttentionExplorer,
    EffectsExplorer,
    GeometryExplorer,
    LensExplorer,
)
from llmlab.widgets.reply import ReplyExplorer, StoppingExplorer, explore_reply
from llmlab.widgets.report import ReportExplorer
from llmlab.widgets.requests import CacheExplorer, SessionExplorer, TrafficExplorer
from llmlab.widgets.samplers import SamplerExplorer
from llmlab.widgets.template import TemplateExplorer
from llmlab.widgets.template_editor import explore_diff
from llmlab.widgets.training import DataSetExplorer

__all__ = ["explore"]

_EXPLORERS: dict[type, Callable[[Any], Explorer]] = {
    Activations: AttentionExplorer,
    DataSet: DataSetExplorer,
    TrainingRow: lambda row: Still(row, row_view),
    Effects: EffectsExplorer,
    Evaluation: EvaluationExplorer,
    Diff: explore_diff,
    Differences: lambda found: Still(found, differences_view),
    TemplateScores: ScoresExplorer,
    Comparison: ComparisonExplorer,
    Geometry: GeometryExplorer,
    LogitLens: LensExplorer,
    Context: CacheExplorer,
    GGUFFile: FileExplorer,
    Model: lambda model: FileExplorer(model.file),
    Prompt: TemplateExplorer,
    Run: ReplyExplorer,
    Reply: explore_reply,
    RoundTrip: lambda trip: explore_reply(trip.reply),
    Report: ReportExplorer,
    SamplerTrace: SamplerExplorer,
    Stopping: StoppingExplorer,
    Sweep: SweepExplorer,
    Session: SessionExplorer,
    Traffic: TrafficExplorer,
    Tensor: BlockExplorer,
    Tokenizer: TokenizerExplorer,
}


def explore(thing: object, tokens: object = None) -> Explorer:
    """The live widget for `thing`. The widget's `value` is what it shows at the moment.

    A plain array of attention weights is drawn against `tokens`: a prompt, its tokens or their texts.
    """
    if tokens is not None or isinstance(thing, np.ndarray):
        thing = from_weights(thing, tokens)
    thing = as_sweep(thing)
    for kind, explorer in _EXPLORERS.items():
        if isinstance(thing, kind):
            return explorer(thing)
    advice = (
        "Give it a model, a tokenizer, a prompt, a run, a context, a report, a server or the like."
    )
    raise InputError(f"explore has no widget for {type(thing).__name__}. {advice}")
