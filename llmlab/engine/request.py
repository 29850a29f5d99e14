"""What was asked for, checked before any work is done."""

import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from llmlab.checks import check_count, check_names, check_type
from llmlab.engine.model import Model
from llmlab.engine.prompt import Prompt, PromptLike, as_prompt
from llmlab.engine.template_stops import TemplateStops
from llmlab.errors import InputError
from llmlab.sampling.settings import Sampling
from llmlab.stopping.rules import StopRules
from llmlab.stopping.strings import stop_strings


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    sampling: Sampling  # always with a seed, so that any run can be repeated
    rules: StopRules
    n_ctx: int


def make_request(
    model: Model, n_ctx: int, prompt: PromptLike, settings: Mapping[str, Any]
) -> Request:
    settings = dict(settings)
    max_tokens, stop = settings.pop("max_tokens", None), settings.pop("stop", None)
    template_stops = settings.pop("template_stops", True)
    check_type("template_stops", template_stops, bool, "True or False")
    if max_tokens is not None:
        check_count("max_tokens", max_tokens)
    sampling = _sampling(settings.pop("sampling", None) or Sampling(), settings)
    prompt = as_prompt(model, prompt)
    if len(prompt.tokens) >= n_ctx:
        more = f", or raise n_ctx (-c) up to {model.trained_length:,}" * (
            n_ctx < model.trained_length
        )
        raise InputError(
            f"The prompt has {len(prompt.tokens):,} tokens, which leaves no room for a reply in a "
            f"context of {n_ctx:,}. Shorten it{more}."
        )
    implied = prompt.stops if template_stops else TemplateStops()
    words = tuple(dict.fromkeys([*stop_strings(stop), *implied.words]))
    rules = StopRules(model.stop_ids | implied.ids, words, max_tokens, n_ctx - len(prompt.tokens))
    return Request(prompt, sampling, rules, n_ctx)


def _sampling(base: Sampling, changes: Mapping[str, Any]) -> Sampling:
    check_type("sampling", base, Sampling, "an llmlab.Sampling")
    check_names(
        "setting", changes, ["max_tokens", "stop", "template_stops", "sampling", *asdict(base)]
    )
    sampling = replace(base, **changes)
    return sampling if sampling.seed is not None else replace(sampling, seed=secrets.randbits(31))
