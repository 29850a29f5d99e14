"""Live controls around the views."""

from collections.abc import Callable
from typing import Any

from llmlab.context import Context
from llmlab.doctor.report import Report
from llmlab.errors import InputError
from llmlab.experiments.comparison import Comparison
from llmlab.experiments.sweep import Sweep, as_sweep
from llmlab.experiments.templates import TemplateScores
from llmlab.gguf import GGUFFile, Tensor
from llmlab.interpret.activations import Activations, LogitLens
from llmlab.interpret.geometry import Geometry
from llmlab.model import Model
from llmlab.prompts.model_diff import Differences
from llmlab.prompts.prompt import Prompt
from llmlab.prompts.prompt_diff import Diff
from llmlab.records.log import Traffic
from llmlab.records.run import Run, Stopping
from llmlab.sampling.trace import SamplerTrace
from llmlab.tokenizer.tokenizer import Tokenizer
from llmlab.views.prompt import differences_view
from llmlab.widgets.attention import AttentionExplorer
from llmlab.widgets.base import Explorer, Still
from llmlab.widgets.block import BlockExplorer
from llmlab.widgets.cache import CacheExplorer
from llmlab.widgets.comparison import ComparisonExplorer
from llmlab.widgets.diff import explore_diff
from llmlab.widgets.file import FileExplorer
from llmlab.widgets.geometry import GeometryExplorer
from llmlab.widgets.lens import LensExplorer
from llmlab.widgets.reply import ReplyExplorer
from llmlab.widgets.report import ReportExplorer
from llmlab.widgets.samplers import SamplerExplorer
from llmlab.widgets.stopping import StoppingExplorer
from llmlab.widgets.sweep import SweepExplorer
from llmlab.widgets.template import TemplateExplorer
from llmlab.widgets.template_scores import ScoresExplorer
from llmlab.widgets.tokenizer import TokenizerExplorer
from llmlab.widgets.traffic import TrafficExplorer

__all__ = ["explore"]

_EXPLORERS: dict[type, Callable[[Any], Explorer]] = {
    Activations: AttentionExplorer,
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
    Report: ReportExplorer,
    SamplerTrace: SamplerExplorer,
    Stopping: StoppingExplorer,
    Sweep: SweepExplorer,
    Traffic: TrafficExplorer,
    Tensor: BlockExplorer,
    Tokenizer: TokenizerExplorer,
}


def explore(thing: object) -> Explorer:
    """The live widget for `thing`. The widget's `value` is what it shows at the moment."""
    thing = as_sweep(thing)
    for kind, explorer in _EXPLORERS.items():
        if isinstance(thing, kind):
            return explorer(thing)
    advice = (
        "Give it a model, a tokenizer, a prompt, a run, a context, a report, a server or the like."
    )
    raise InputError(f"explore has no widget for {type(thing).__name__}. {advice}")
