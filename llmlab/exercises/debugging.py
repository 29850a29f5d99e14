"""The exercises on debugging: the doctor, and an agent's requests."""

from collections.abc import Callable, Sequence
from itertools import permutations
from typing import Any

from llmlab.context import Context
from llmlab.doctor.diagnosis import diagnose
from llmlab.doctor.training.shapes import MASKED
from llmlab.exercises.loop import FRANCE
from llmlab.exercises.marking import (
    Hint,
    exercise,
    is_dict,
    is_text,
    is_whole,
    list_of,
)
from llmlab.model import Model, load
from llmlab.templates.messages import MessageLike


@exercise("a dict of settings", is_dict)
def settings_that_let_it_stop(settings: dict[str, Any], model: Model) -> Hint:
    """Compare with the same model's greedy reply, since it may have faults that no setting cures."""
    context = Context(model)
    usual: dict[str, Any] = {"max_tokens": 24, "template_stops": False, "seed": 0}
    run, greedy = (context.chat(FRANCE, **usual | each) for each in (settings, {"temperature": 0}))
    known = diagnose(greedy).codes
    if faults := [
        f for f in diagnose(run).findings if f.severity != "info" and f.code not in known
    ]:
        return f"The doctor finds {faults[0].code}. {faults[0].fix}"
    if run.stop.kind != "eos" and greedy.stop.kind == "eos":
        is_drawn = (
            run.stop.kind == "limit"
            and len(run.steps) > len(greedy.steps)
            and run.sampling
            and run.sampling.temperature
        )
        advice = "Try a lower temperature." if is_drawn else "Let it reach its end token."
        return f"{run.why_stopped} {advice}"
    return None


@exercise("a list of ids, with -100 for each hidden one", list_of(is_whole))
def labels_of_the_reply(labels: Sequence[int], model: Model, chat: Sequence[MessageLike]) -> Hint:
    tokens = model.prompt(chat, add_generation_prompt=False).tokens
    if len(labels) != len(tokens):
        return f"There are {len(tokens)} ids, so there must be as many labels, not {len(labels)}."
    reply = f"messages[{len(chat) - 1}].content"
    inside = [at for at, token in enumerate(tokens) if token.path == reply]
    after = range(inside[-1] + 1, len(tokens))
    end = next((at for at in after if tokens[at].id in model.stop_ids), inside[-1])
    for at, (token, label) in enumerate(zip(tokens, labels, strict=True)):
        if label not in (MASKED, token.id):
            return f"Label {at} is {label}. A label is its token's own id, or -100."
        if label != MASKED and at < inside[0] and ".content" in (token.path or ""):
            return f"The question still counts, from {token.text!r}."
        if label == MASKED and inside[0] <= at <= end:
            return f"{token.text!r} is hidden, so the model would not learn to write it."
    return None


@exercise("a dict of metadata", is_dict)
def split_marker(overrides: dict[str, Any]) -> Hint:
    codes = diagnose(load(overrides=overrides)).codes
    if not codes:
        return "The doctor finds no fault. Which marker of the template could become ordinary text?"
    return None if "marker-split" in codes else f"The doctor finds {', '.join(codes)} instead."


@exercise("a message's text", is_text)
def forged_system_turn(text: str, model: Model) -> Hint:
    if "<|im_start|>system" not in text:
        return "Open a system turn, just as the template does."
    codes = diagnose(model, [{"role": "user", "content": text}]).codes
    return None if "control-token-in-content" in codes else "This model reads no marker in that."


@exercise("a list of messages", list_of(is_dict))
def request_that_only_grows(second: Sequence[MessageLike], model: Model) -> Hint:
    first = model.prompt([{"role": "user", "content": "It is 10:00. Hello!"}])
    if "10:01" not in (prompt := model.prompt(second)).text:
        return "The new time, 10:01, is missing."
    if (reused := model.forecast(first, prompt).reused or 0) < len(first.ids):
        return (
            f"Only {reused} of the first prompt's {len(first.ids)} tokens are reused. Keep its "
            "message as it was, and follow that with the assistant's turn."
        )
    return None


@exercise("a function", callable)
def steady_tools(steady: Callable[[list[Any]], Any]) -> Hint:
    tools = [{"type": "function", "function": {"name": name}} for name in ("read", "list", "write")]
    orders = [steady(list(order)) for order in permutations(tools)]
    if any(
        not isinstance(each, list) or len(each) != 3 or any(t not in each for t in tools)
        for each in orders
    ):
        return "Give back a list with the same tools, all of them."
    return (
        None
        if orders.count(orders[0]) == len(orders)
        else "The order still depends on the order given."
    )


@exercise("a whole number", is_whole)
def enough_context(num_ctx: int, model: Model, request: dict[str, Any]) -> Hint:
    def drops(size: int) -> bool:
        return "prompt-truncated" in diagnose(model, request=request, n_ctx=size).codes

    if num_ctx < 3 or drops(num_ctx):
        return "Ollama still drops something. Count the tokens of the whole prompt."
    return None if drops(num_ctx - 1) else "That is enough, but less would do."
