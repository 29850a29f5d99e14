"""A glass-box llama.cpp: GGUF models in readable numpy, with every stage on show.

To read the code, start with `reference.py`, which runs a whole Llama in one file.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from llmlab.errors import LLMLabError, LLMLabWarning

if TYPE_CHECKING:
    from llmlab import gguf, quant
    from llmlab.client.connect import connect
    from llmlab.context import Context
    from llmlab.doctor.diagnosis import diagnose
    from llmlab.experiments.comparison import compare
    from llmlab.experiments.diff import diff
    from llmlab.experiments.evaluation.formats import Format
    from llmlab.experiments.evaluation.running import evaluate
    from llmlab.experiments.interventions import (
        ablate_heads,
        attribute_logit,
        control_vector,
        heads_off,
        patch_activations,
    )
    from llmlab.experiments.perplexity import perplexity
    from llmlab.experiments.reciter import reciter
    from llmlab.experiments.round_trip import round_trip
    from llmlab.experiments.sweep import sweep
    from llmlab.experiments.templates import compare_templates
    from llmlab.experiments.tiny_hybrid import tiny_hybrid
    from llmlab.model import Model, load
    from llmlab.models.steering import ControlVector
    from llmlab.prompts.prompt import Prompt
    from llmlab.records.run import Run
    from llmlab.sampling.chain import Sampling
    from llmlab.server.launch import proxy, serve
    from llmlab.sources.converting import convert
    from llmlab.sources.quantizer import quantize_model
    from llmlab.templates.template import Template
    from llmlab.traffic.session import replay
    from llmlab.views.saving import save_html
    from llmlab.views.sweep import plot
    from llmlab.widgets import explore

__all__ = [
    "Context",
    "ControlVector",
    "Format",
    "LLMLabError",
    "LLMLabWarning",
    "Model",
    "Prompt",
    "Run",
    "Sampling",
    "Template",
    "ablate_heads",
    "attribute_logit",
    "compare",
    "compare_templates",
    "connect",
    "control_vector",
    "convert",
    "diagnose",
    "diff",
    "evaluate",
    "explore",
    "gguf",
    "heads_off",
    "load",
    "patch_activations",
    "perplexity",
    "plot",
    "proxy",
    "quant",
    "quantize_model",
    "reciter",
    "replay",
    "round_trip",
    "save_html",
    "serve",
    "sweep",
    "tiny_hybrid",
]

# A name's module is imported when the name is first used, so that each command starts quickly.
_HOMES = {
    "ControlVector": "models.steering",
    "Format": "experiments.evaluation.formats",
    "evaluate": "experiments.evaluation.running",
    "ablate_heads": "experiments.interventions",
    "attribute_logit": "experiments.interventions",
    "control_vector": "experiments.interventions",
    "heads_off": "experiments.interventions",
    "patch_activations": "experiments.interventions",
    "Context": "context",
    "Model": "model",
    "Prompt": "prompts.prompt",
    "Run": "records.run",
    "Sampling": "sampling.chain",
    "Template": "templates.template",
    "compare": "experiments.comparison",
    "compare_templates": "experiments.templates",
    "diagnose": "doctor.diagnosis",
    "diff": "experiments.diff",
    "convert": "sources.converting",
    "explore": "widgets",
    "connect": "client.connect",
    "plot": "views.sweep",
    "save_html": "views.saving",
    "reciter": "experiments.reciter",
    "tiny_hybrid": "experiments.tiny_hybrid",
    "round_trip": "experiments.round_trip",
    "serve": "server.launch",
    "proxy": "server.launch",
    "replay": "traffic.session",
    "sweep": "experiments.sweep",
    "load": "model",
    "perplexity": "experiments.perplexity",
    "quantize_model": "sources.quantizer",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"llmlab.{_HOMES[name]}"), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("llmlab")
    if name in __all__:
        return importlib.import_module(f"llmlab.{name}")
    raise AttributeError(f"module 'llmlab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    importlib.import_module("llmlab.views.static").register(_shell)
