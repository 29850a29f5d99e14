"""The exercises on the loop: a reply's tokens, the KV cache, samplers and stopping."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llmlab.context import Context
from llmlab.exercises.marking import (
    Hint,
    exercise,
    is_dict,
    is_number,
    is_stop,
    is_text,
    is_whole,
    list_of,
    stop_hint,
)
from llmlab.model import Model
from llmlab.phrases import count, percent
from llmlab.records.run import Run
from llmlab.sampling.chain import Sampling

FRANCE = ({"role": "user", "content": "What is the capital of France?"},)


@exercise("a token's text", is_text)
def least_sure_token(text: str, run: Run) -> Hint:
    least = min(run.steps, key=lambda step: step.logprob)
    if text == least.token.text:
        return None
    if text.replace("·", " ").strip() == least.token.text.strip():
        return "That is the token, but mind its spaces. The widget draws a space as ·."
    if same := [step.probability for step in run.steps if step.token.text.strip() == text.strip()]:
        return f"That token had {percent(min(same))}, and another had less."
    return "The reply has no such token. Look for the shortest underline."


@exercise("a stop string", is_stop)
def first_line_only(stop: str, model: Model, prompt: str) -> Hint:
    context = Context(model)
    whole = context.complete(prompt, max_tokens=30, temperature=0).text
    cut = context.complete(prompt, max_tokens=30, temperature=0, stop=stop).text
    return stop_hint(cut, whole.partition("\n")[0])


@exercise("a function from a time to a prompt", callable)
def clock_that_spares_the_cache(prompt_at: Callable[[str], str], model: Model, rules: str) -> Hint:
    prompts = {time: prompt_at(time) for time in ("10:15", "10:16")}
    for time, prompt in prompts.items():
        if not isinstance(prompt, str):
            return f"The function must return text, not {prompt!r}."
        if missing := [n for n, part in (("time", time), ("rules", rules)) if part not in prompt]:
            return f"The prompt has lost the {missing[0]}."
    dropped = model.forecast(prompts["10:15"], prompts["10:16"]).dropped
    return None if dropped <= 5 else f"It drops {dropped} tokens: all from the time onwards."


@exercise("a number", is_number)
def cache_bytes_a_token(nbytes: float, model: Model) -> Hint:
    right, geometry = model.kv_size(1, "F16").total, model.geometry
    slips = {
        right * geometry.heads / geometry.kv_heads: "Only the KV heads are stored.",
        right / len(geometry.windows): "That is one layer's.",
        right / 4: "There is a key and a value, and each number takes two bytes.",
        right / 2: "That is half. Did you count both keys and values, at two bytes a number?",
        right * 2: "That is double. An F16 number takes two bytes.",
        right: None,
    }
    return slips.get(
        nbytes, "Count the numbers that one token adds in all layers, then their bytes."
    )


@exercise("a list or an array of ids", list_of(is_whole))
def top_n_sigma(kept: Sequence[int], model: Model, prompt: str) -> Hint:
    logits = model.logits(model.tokenizer.encode(prompt))[-1]
    right = set(np.asarray(Sampling(top_n_sigma=1).apply(logits).stages[0].kept).tolist())
    if set(kept) == right:
        return None
    lacking, extra = len(right - set(kept)), len(set(kept) - right)
    return (
        f"That lacks {count(lacking, 'token')}, and has {extra} too many. "
        "Measure down from the best logit, by the deviation of all the logits."
    )


@exercise("a dict from a token's text to a number", is_dict)
def penguin_bias(bias: dict[Any, Any], model: Model, prompt: str) -> Hint:
    said = Context(model).complete(prompt, logit_bias=bias, temperature=0, max_tokens=1).text
    if any(amount is False or not np.isfinite(amount) for amount in bias.values()):
        return "That bans a token. Push the penguin up instead."
    if said == " penguin":
        return None
    if pushed := {" penguin", *model.tokenizer.encode(" penguin", add_special=False)} & bias.keys():
        advice = (
            "Push harder." if bias[pushed.pop()] > 0 else "Only a positive bias raises a token."
        )
        return f"It says {said!r}. {advice}"
    return f"It says {said!r}. The token to push is ' penguin', with its space."


@exercise("a dict of settings", is_dict)
def stop_despite_penalty(cure: dict[str, Any], model: Model) -> Hint:
    given: dict[str, Any] = {"temperature": 0, "max_tokens": 24, "presence_penalty": 2}
    if barred := sorted(cure.keys() & {*given, "stop"}):
        return f"Do it without setting {barred[0]}."
    context = Context(model)
    run = context.chat(FRANCE, **given | cure)
    if run.steps and "penalties" not in [stage.name for stage in run.steps[0].samplers]:
        return "That switches the penalty off, and it must still act."
    if (
        run.stop.kind == "eos"
        and run.text == context.chat(FRANCE, temperature=0, max_tokens=24).text
    ):
        return None
    if run.stop.kind == "eos" and "Paris." not in run.text:
        return f"It gives {run.text!r}, so it now stops too soon."
    return f"It gives {run.text!r}. The end token is still held down. What would raise it?"
