"""Which chat template was a model trained on? Rank them by how likely it finds a good reply in each."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from llmlab.arrays import Floats
from llmlab.checks import check_type, one_or_many
from llmlab.errors import InputError, NotJinjaError, TemplateError
from llmlab.kernels.numpy.activations import log_softmax
from llmlab.model import Model
from llmlab.progress import Progress
from llmlab.prompts.prompt import Prompt, check_whole
from llmlab.stopping import StopChecker, StopRules
from llmlab.templates.loading import TemplateLike
from llmlab.templates.messages import Message, MessageLike, as_messages
from llmlab.templates.template import FORMATS
from llmlab.tokenizer.tokenizer import described

# Some formats supply a system text of their own, which would be a head start. So a conversation
# that has none gets this one.
_SYSTEM = Message(role="system", content="You are a helpful assistant.")
REFERENCES = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answer in (
        ("What is the capital of Japan?", "The capital of Japan is Tokyo."),
        ("How many legs does a spider have?", "A spider has eight legs."),
        ("Hello!", "Hello! How can I help you today?"),
        ("Why does ice float?", "Ice floats because it is less dense than liquid water."),
        ("Who are you?", "I am an AI assistant, here to answer your questions."),
        ("Correct the grammar: She go to school.", "She goes to school."),
    )
]


@dataclass(frozen=True)
class TemplateScore:
    """One template's figures, each a mean over the conversations."""

    name: str
    logprob: float  # of the whole reference reply
    stop_probability: float  # right after it
    overhead: float  # tokens that the template adds to the messages' own
    frame_logprob: float  # of the template's own tokens between the question and the reply
    score: float  # the log of the probability of all three: the frame, the reply and the stop
    example: Prompt | None = field(default=None, repr=False)  # the first conversation
    error: str | None = None  # why there are no figures


class TemplateScores(tuple[TemplateScore, ...]):
    """What `llmlab.compare_templates` gives, best first."""

    model_name: str = ""
    conversations: Sequence[Sequence[Message]] = ()


def compare_templates(
    model: Model,
    conversations: Iterable[Sequence[MessageLike]] | None = None,
    templates: Iterable[TemplateLike] | Mapping[str, TemplateLike] | None = None,
    *,
    progress: bool = False,
) -> TemplateScores:
    """Score each template on conversations that end in a reference reply.

    By default these are all the named formats and the model's own, on six short questions.
    A dict gives the templates names.
    """
    check_type("model", model, Model, "what llmlab.load() gives")
    chats = [as_messages(chat) for chat in (REFERENCES if conversations is None else conversations)]
    if not chats or not all(c and c[-1].is_reply and c[-1].get("content") for c in chats):
        raise InputError("Give conversations that each end in the assistant's reference reply.")
    chats = [c if c[0].role in ("system", "developer") else [_SYSTEM, *c] for c in chats]
    for message in (message for chat in chats for message in chat):
        model.tokenizer.encode(message.text, on_drop=partial(check_whole, "A conversation"))
    given = [*model.templates, *FORMATS] if templates is None else templates
    chosen = (
        list(given.items())
        if isinstance(given, Mapping)
        else [(_name(each, number), each) for number, each in enumerate(one_or_many(given), 1)]
    )
    bar = Progress("Templates", len(chosen), "templates", progress)
    scores = [_score(model, name, template, chats) for name, template in bar.over(chosen)]
    ranked = TemplateScores(sorted(scores, key=lambda s: math.inf if s.error else -s.score))
    ranked.model_name, ranked.conversations = model.name, chats
    return ranked


def _score(
    model: Model, name: str, template: TemplateLike, chats: Sequence[Sequence[Message]]
) -> TemplateScore:
    try:
        chosen = model.with_template(template)
        prompts = [chosen.prompt(chat, add_generation_prompt=False) for chat in chats]
        figures = np.array([_measure(prompt, chosen) for prompt in prompts])
    except NotJinjaError:
        raise
    except TemplateError as error:
        nan = math.nan
        return TemplateScore(name, nan, nan, nan, nan, nan, error=str(error))
    logprob, stop, overhead, frame = figures.T
    score = frame + logprob + np.log(np.maximum(stop, 1e-30))
    return TemplateScore(
        name,
        logprob=float(logprob.mean()),
        stop_probability=float(stop.mean()),
        overhead=float(overhead.mean()),
        frame_logprob=float(frame.mean()),
        score=float(score.mean()),
        example=prompts[0],
    )


def _measure(prompt: Prompt, model: Model) -> tuple[float, float, int, float]:
    if prompt.dropped:  # the template's own text, since the messages have been checked
        raise TemplateError(f"This vocabulary cannot spell {described(prompt.dropped[0])}.")
    ids, paths = prompt.ids, [token.path or "" for token in prompt.tokens]
    own = [i for i, path in enumerate(paths) if path.startswith("messages") and "].content" in path]
    last = max((int(paths[i][9:].partition("]")[0]) for i in own), default=-1)
    reply = [i for i in own if paths[i].startswith(f"messages[{last}]")]
    if last < 1 or len(ids) > model.trained_length:
        raise TemplateError(
            "The reply cannot be found in its text, or that is too long for the model."
        )
    first, end = reply[0], reply[-1] + 1
    rows = (row for logits in model.logits_in_batches(ids) for row in log_softmax(logits))
    logprobs = np.array([0.0, *(next(rows)[id] for id in ids[1:end])])  # nothing predicts the first
    # Whatever a template says unasked, such as the date, goes before the first question.
    asked = next((i for i in own if not paths[i].startswith("messages[0]")), first)
    frame = logprobs[[i for i in range(asked, first) if i not in own]]
    stop = stop_probability(prompt, model, end, list(rows))
    return float(logprobs[first:].sum()), stop, len(ids) - len(own), float(frame.sum())


def stop_probability(prompt: Prompt, model: Model, end: int, rows: list[Floats]) -> float:
    """The probability of stopping after the reply: by a stop token, or by the template's closing text."""
    stop_ids = model.stop_ids | prompt.stops.ids
    at_once = float(np.exp(rows[0][sorted(stop_ids)]).sum())
    checker, logprob = StopChecker(StopRules(stop_ids, prompt.stops.words, None, len(rows))), 0.0
    for count, (token, row) in enumerate(zip(prompt.tokens[end:], rows, strict=False)):
        logprob += float(row[token.id])
        checker.push(token.id, token.printed)
        if checker.stop:
            return at_once if count == 0 and token.id in stop_ids else at_once + math.exp(logprob)
    return at_once


def _name(template: TemplateLike, number: int) -> str:
    is_name = isinstance(template, Path) or (isinstance(template, str) and "{" not in template)
    return Path(str(template)).name if is_name else f"template {number}"
