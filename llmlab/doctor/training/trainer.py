"""What a trainer makes of an example: its ids, and the mask of those that count in the loss.

Beside that goes what the engine makes of the same chat, since the two must agree.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from operator import itemgetter
from typing import Any

from llmlab.doctor.exam import Exam
from llmlab.doctor.training.generation_tag import has_generation_tag
from llmlab.doctor.training.shapes import MASKED, Example
from llmlab.errors import InputError, LLMLabError
from llmlab.prompts.normalising import normalised
from llmlab.templates.environment import LLAMA_CPP, REASONING
from llmlab.templates.messages import Message
from llmlab.templates.template import Marked, Template, ToRender
from llmlab.tokenizer.tokenizer import Place


class Loss(StrEnum):
    """Which tokens the loss covers."""

    LABELS = "the tokens that have a label"
    MARKER = "each reply, from the reply marker to its stop token"
    GENERATION = "what the template's {% generation %} marks"
    COMPLETION = "the completion"
    ALL = "every token"


@dataclass
class Trained:
    example: Example
    ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    loss: Loss = Loss.ALL
    text: str | None = None  # that the ids were made from, unless the row has ids of its own
    prompt: list[int] | None = None  # the ids of its prompt alone, if it has a completion
    # As the engine would read them: the prompt for its last reply, and the whole.
    asked: list[int] | None = None
    served: list[int] | None = None
    dropped: str = ""  # characters that the vocabulary lacks
    error: LLMLabError | None = None


class Trainer:
    """Follows transformers' `apply_chat_template` and TRL's `SFTTrainer`."""

    def __init__(self, exam: Exam) -> None:
        self.exam, self.tokenizer = exam, exam.tokenizer
        # A trainer has the checkpoint's Jinja, even if the model is then served by Ollama.
        plain = exam.model.under(LLAMA_CPP)
        self.model = plain if plain.templates or not exam.model.modelfile else exam.model
        # A chat's renders have most of their text in common.
        self._memo: dict[tuple[str, str], list[int]] = {}
        marker = exam.given.reply_marker
        self.marker = (
            self.encode(marker)
            if isinstance(marker, str)
            else self.tokenizer.check_ids(marker or (), "reply_marker")
        )
        self.stop_ids = exam.vocabulary.stop_ids | {token.id for token in exam.enders[:1]}
        self._variables = {n: v for n, v in exam.variables.items() if n not in exam.trial.supplied}
        self._bos = exam.vocabulary.role_text("bos")

    def prepare(self, examples: Sequence[Example]) -> list[Trained]:
        """Many at once, since each trip to the templates' process takes longer than a render."""
        self._memo.clear()
        batch = [Trained(example) for example in examples]
        wanted: dict[Template, list[tuple[int, str, ToRender]]] = defaultdict(list)
        for index, trained in enumerate(batch):
            try:
                for name, template, chat in self._renders(trained):
                    wanted[template].append((index, name, chat))
            except LLMLabError as error:
                trained.error = error
        rendered: list[dict[str, Marked]] = [{} for _ in batch]
        for template, jobs in wanted.items():
            results = template.render_many([chat for _, _, chat in jobs])
            for (index, name, _), result in zip(jobs, results, strict=True):
                if isinstance(result, Marked):
                    rendered[index][name] = result
                else:
                    batch[index].error = result
        for trained, texts in zip(batch, rendered, strict=True):
            if not trained.error:
                self._tokenize(trained, texts)
        return batch

    def encode(self, text: str, dropped: list[str] | None = None) -> list[int]:
        on_drop = ([] if dropped is None else dropped).append
        return self.tokenizer.encode(text, add_special=False, on_drop=on_drop, memo=self._memo)

    def _renders(self, trained: Trained) -> Iterable[tuple[str, Template, ToRender]]:
        """The renders that an example needs, each with a name."""
        example = trained.example
        if not (messages := example.messages):
            return
        if (last := example.last_reply) is None:
            roles = ", ".join(dict.fromkeys(repr(message.role[:20]) for message in messages))
            raise InputError(
                f"It has no reply from the assistant to learn from. Its roles are {roles}."
            )
        variables, has_own = self._variables | dict(example.variables), example.ids or example.text
        template = self.model.template_for(variables.get("tools"))
        if not has_own:
            yield "whole", template, (messages, False, variables)
        if example.prompt is not None and not has_own:
            yield "prompt", template, (messages[: example.prompt], True, variables)
        serving = {"asked": (messages[:last], True)} | (
            {"served": (messages, False)} if has_own else {}
        )
        for name, (chat, opens) in serving.items():
            if self.exam.model.modelfile or self.exam.model.engine != LLAMA_CPP:
                setattr(trained, name, self._by_ollama(chat, opens, example))
            else:
                # llama-server has thinking on, unless a request turns it off.
                thinks = {"enable_thinking": True} if _opens_a_thought(chat, messages) else {}
                yield name, template, (normalised(chat, template), opens, thinks | variables)

    def _by_ollama(self, chat: Sequence[Message], opens: bool, example: Example) -> list[int]:
        more: dict[str, Any] = dict(example.variables)
        return self.exam.served(chat, opens, **more).ids

    def _tokenize(self, trained: Trained, texts: dict[str, Marked]) -> None:
        example, dropped, marked = trained.example, list[str](), None
        for name in texts.keys() & {"asked", "served"}:
            setattr(trained, name, self._with_bos(texts[name].text))
        if example.text is not None and not example.messages:
            trained.served = self._with_bos(example.text, dropped)
            if example.prompt is not None:
                trained.prompt = self._with_bos(example.text[: example.prompt])
        if example.ids is not None:
            trained.ids = example.ids
        elif example.text is not None:
            trained.text = example.text
            trained.ids = self._with_bos(example.text) if example.messages else trained.served or []
        elif whole := texts.get("whole"):  # to which transformers adds no BOS
            trained.text = whole.text
            if self._uses_generation_tag(example):
                places = self.tokenizer.places(whole.text, on_drop=dropped.append)
                trained.ids, marked = (
                    [id for id, _, _ in places],
                    _overlapping(places, whole.generated),
                )
            else:
                trained.ids = self.encode(whole.text, dropped)
            trained.prompt = self.encode(texts["prompt"].text) if "prompt" in texts else None
        trained.dropped = "".join(dropped)
        trained.loss, trained.mask = self._mask(trained, marked)

    def _with_bos(self, text: str, dropped: list[str] | None = None) -> list[int]:
        """Its ids, with the vocabulary's BOS unless it already starts with that."""
        adds = self.tokenizer.added_bos if not text.startswith(self._bos) else []
        return adds + self.encode(text, dropped)

    def _mask(self, trained: Trained, marked: list[bool] | None) -> tuple[Loss, list[bool]]:
        ids, labels = trained.ids, trained.example.labels
        if labels:
            return Loss.LABELS, [label != MASKED for label in labels]
        if self.marker:
            return Loss.MARKER, self._after_markers(ids)
        learnt_from = len(trained.prompt or ())
        if marked is not None:
            return Loss.GENERATION, [False] * learnt_from + marked[learnt_from:]
        mask = [False] * min(learnt_from, len(ids)) + [True] * (len(ids) - learnt_from)
        return Loss.ALL if trained.prompt is None else Loss.COMPLETION, mask

    def _uses_generation_tag(self, example: Example) -> bool:
        template = self.model.template_for(example.variables.get("tools"))
        return self.exam.given.assistant_only_loss is not False and has_generation_tag(
            template.source
        )

    def _after_markers(self, ids: list[int]) -> list[bool]:
        """A collator looks for the marker's ids, and not for its text."""
        mask, is_in_reply, size = [], False, len(self.marker)
        for index, id in enumerate(ids):
            mask.append(is_in_reply)
            if id == self.marker[-1] and ids[max(index + 1 - size, 0) : index + 1] == self.marker:
                is_in_reply = True
            elif id in self.stop_ids:
                is_in_reply = False
        return mask


def _opens_a_thought(chat: Sequence[Message], whole: Sequence[Message]) -> bool:
    """Whether the reply that follows `chat` has reasoning."""
    return any("</think>" in m.text or m.keys() & REASONING for m in whole[len(chat) :][:1])


def _overlapping(places: list[Place], ranges: list[tuple[int, int]]) -> list[bool]:
    """Whether each token overlaps one of these ranges of characters."""
    mask = [False] * len(places)
    for start, end in ranges:
        first = bisect_right(places, start, key=itemgetter(2))
        after = bisect_left(places, end, key=itemgetter(1))
        mask[first:after] = [True] * (after - first)
    return mask
