"""Putting some items to one model in one format. This is the part that runs on an executor's workers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from llmlab.checks import one_or_many
from llmlab.client.remote import Remote
from llmlab.context import Context
from llmlab.errors import InputError, LLMLabError, UnsupportedError, gathering_warnings, warn
from llmlab.experiments.evaluation.formats import OWN, Format, gap_before_reply
from llmlab.experiments.evaluation.items import Item
from llmlab.experiments.evaluation.progress import Outcome
from llmlab.experiments.sweep import confounds
from llmlab.experiments.workers import Recipe
from llmlab.interpret.parts import UserHooks, as_hooks
from llmlab.interpret.scoring import Question, Scorer, as_question
from llmlab.model import Model
from llmlab.prompts.header import as_prompt
from llmlab.prompts.prompt import Prompt
from llmlab.templates.examples import SOME_DAY


@dataclass
class Asker:
    """It keeps a cache from one call to the next, so the shots and the system message are read once."""

    recipe: Recipe
    format: Format
    shots: Sequence[Item]
    settings: Mapping[str, Any] = field(default_factory=dict)  # for generating
    n_ctx: int = 2048
    hooks: UserHooks | None = None

    def __call__(self, items: Sequence[Item]) -> list[Outcome]:
        outcomes, questions, notes = dict[int, Outcome](), dict[int, Question](), []
        for index, item in enumerate(items):
            with gathering_warnings() as warned:
                try:
                    if not item.choices:
                        outcomes[index] = Outcome(text=self._generate(item), note=" ".join(warned))
                    elif isinstance(self._engine, Remote):
                        outcomes[index] = Outcome(
                            _by_server(self._engine, self._question(item)), note=" ".join(warned)
                        )
                    else:
                        questions[index] = self._question(item)
                except LLMLabError as error:
                    outcomes[index] = Outcome(error=str(error))
            notes.append(" ".join(warned))
        scores = self._scorer(list(questions.values())) if questions else []
        for index, each in zip(questions, scores, strict=True):
            is_sound = all(map(math.isfinite, each))
            problem = None if is_sound else "The model gave NaN or infinity."
            outcomes[index] = Outcome(tuple(each.tolist()), note=notes[index], error=problem)
        return [outcomes[index] for index in range(len(items))]

    def prompt(self, item: Item) -> Prompt:
        asked = self.format.ask(item, self.shots)
        as_typed = [*item.choices, item.question if isinstance(asked, str) else ""]
        if spelled := self._model.tokenizer.control_tokens_in(" ".join(as_typed)):
            warn(f"It spells {spelled[0].text}, which is read as that control token.")
        if isinstance(asked, str):
            return as_prompt(self._model, asked)
        prompt = self._model.prompt(asked, now=SOME_DAY)  # so that a date in it changes no result
        for remark in (
            confounds(prompt, self._own) if self.format.template not in (None, OWN) else ()
        ):
            warn(remark)
        return prompt

    def _question(self, item: Item) -> Question:
        prompt = self.prompt(item)
        if prompt.chat and not prompt.chat.messages[-1].is_reply:
            choices = [self._gap + choice.lstrip() for choice in item.choices]
        else:
            choices = [self.format.answer(prompt.text, choice) for choice in item.choices]
        question = as_question(self._model, prompt, choices)
        if question.note:
            warn(question.note)
        return question

    def _generate(self, item: Item) -> str:
        asked, engine = self.format.ask(item, self.shots), self._engine
        settings = dict(self.settings)
        if isinstance(asked, str):
            settings["stop"] = [*one_or_many(settings.get("stop") or ()), self.format.between]
        if isinstance(engine, Remote) and (
            isinstance(asked, str) or self.format.template in (None, OWN)
        ):
            run = (
                engine.complete(asked, **settings)
                if isinstance(asked, str)
                else engine.chat(asked, **settings)
            )
        else:
            run = (engine if isinstance(engine, Remote) else self._context).complete(
                self.prompt(item), **settings
            )
        if run.stop.kind in ("limit", "context"):
            warn("The reply was cut off, by max_tokens or n_ctx.")
        text = run.text if isinstance(asked, str) else run.reply.content
        if not text.strip():
            advice = (
                ' To ask it as a chat, use Format(template="own"), or --chat-template own.'
                if isinstance(asked, str)
                else ""
            )
            warn(f"The reply is empty. {run.why_stopped}{advice}")
        return text

    @cached_property
    def _engine(self) -> Model | Remote:
        return self.recipe.open()

    @property
    def _own(self) -> Model:
        model = self._engine.model if isinstance(self._engine, Remote) else self._engine
        if model is None:
            raise InputError("This needs the model's header. Use llmlab.connect(url, model).")
        return model

    @cached_property
    def _model(self) -> Model:
        return self.format.model_for(self._own)

    @cached_property
    def _gap(self) -> str:
        return gap_before_reply(self._model)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(
            self._model.decoder,
            self._model.measuring_kernels,
            as_hooks(self.hooks, self._model.decoder),
        )

    @cached_property
    def _context(self) -> Context:
        return Context(self._model, self.n_ctx, hooks=self.hooks)

    def free(self) -> None:
        """Drop its caches."""
        for name in ("_scorer", "_context"):
            vars(self).pop(name, None)


def _by_server(remote: Remote, question: Question) -> tuple[float, ...]:
    """A server gives the model's own probability of what it writes, so a bias picks each token."""

    def logprob(before: list[int], id: int) -> float:
        run = remote.complete(before, max_tokens=1, temperature=0, logit_bias={id: 100})
        if run.ids != [id] or math.isnan(run.steps[0].logprob):
            raise UnsupportedError("The server does not give the probability of a chosen token.")
        return run.steps[0].logprob

    return tuple(
        sum(logprob(question.context + ids[:n], id) for n, id in enumerate(ids))
        for ids in question.continuations
    )
