"""What was asked for, checked before any work is done."""

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeAlias

from llmlab.checks import check_count, check_names, check_text, check_type
from llmlab.engine.model import Model
from llmlab.engine.prompt import Prompt
from llmlab.errors import InputError
from llmlab.sampling.settings import Sampling
from llmlab.stopping.rules import StopRules
from llmlab.stopping.strings import stop_strings

PromptLike: TypeAlias = str | Iterable[int] | Prompt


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
    if max_tokens is not None:
        check_count("max_tokens", max_tokens)
    sampling = _sampling(settings.pop("sampling", None) or Sampling(), settings)
    prompt = _as_prompt(model, prompt)
    if not prompt.tokens:
        raise InputError("prompt is empty. The model needs at least one token to go on from.")
    if len(prompt.tokens) >= n_ctx:
        raise InputError(
            f"The prompt has {len(prompt.tokens):,} tokens, which leaves no room for a reply in a "
            f"context of {n_ctx:,}. Shorten it, or raise n_ctx (-c); this model takes up to "
            f"{model.trained_length:,}."
        )
    rules = StopRules(model.stop_ids, stop_strings(stop), max_tokens, n_ctx - len(prompt.tokens))
    return Request(prompt, sampling, rules, n_ctx)


def _sampling(base: Sampling, changes: Mapping[str, Any]) -> Sampling:
    check_type("sampling", base, Sampling, "an llmlab.Sampling")
    check_names("setting", changes, ["max_tokens", "stop", "sampling", *asdict(base)])
    sampling = replace(base, **changes)
    return sampling if sampling.seed is not None else replace(sampling, seed=secrets.randbits(31))


def _as_prompt(model: Model, prompt: PromptLike) -> Prompt:
    tokenizer = model.tokenizer
    if isinstance(prompt, Prompt):
        if prompt.model is not model:
            same = tokenizer.tokens(tokenizer.check_ids(prompt.ids, "prompt"))
            if [token.piece for token in same] != [token.piece for token in prompt.tokens]:
                raise InputError(
                    "prompt was made with another vocabulary. Use this model's prompt()."
                )
        return replace(prompt, model=model)
    if isinstance(prompt, str):
        check_text("prompt", prompt)
        return Prompt(prompt, tuple(tokenizer.tokenize(prompt)), model=model)
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping):
        raise InputError("prompt is a list of messages. Pass model.prompt(messages) instead.")
    ids = tokenizer.check_ids(prompt, "prompt")
    # As in any other prompt, the text leaves out a BOS that the tokenizer would add.
    added = tokenizer.vocabulary.add_bos and ids[:1] == [tokenizer.vocabulary.roles["bos"]]
    text = tokenizer.decode(ids[1:] if added else ids, special=True)
    return Prompt(text, tuple(tokenizer.tokens(ids)), model=model)
