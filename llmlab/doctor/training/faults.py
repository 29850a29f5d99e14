"""What can be wrong with one training example."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from llmlab.cache.reuse import common_prefix
from llmlab.doctor.finding import Evidence, named, setting
from llmlab.doctor.training.shapes import MASKED
from llmlab.doctor.training.trainer import Loss, Trained, Trainer
from llmlab.errors import TemplateError
from llmlab.templates.environment import REASONING
from llmlab.templates.messages import Message


class Kind(NamedTuple):
    """A fault. Its text completes a sentence that starts with the row's name."""

    code: str
    what: str
    fix: str


# Evidence is made only for the first row of each kind.
Fault = tuple[Kind, Callable[[], Evidence]]

_MEND = "Mend the row, or leave it out."
UNREADABLE = Kind("example-invalid", "cannot be read", _MEND)
MISSHAPEN = Kind("example-invalid", "is not a training example", _MEND)
REFUSED = Kind(
    "example-invalid",
    "is refused by the template",
    "Give it the roles that the template expects, in its order.",
)
EMPTY = Kind("example-invalid", "has an empty reply, which teaches the model to say nothing", _MEND)
NO_PREFERENCE = Kind(
    "example-invalid",
    "has the same reply as chosen and as rejected, so there is nothing to learn",
    _MEND,
)
UNSPELLABLE = Kind("example-invalid", "has a character that the vocabulary cannot spell", _MEND)
CONTROL_TOKEN = Kind(
    "control-token-in-content",
    "spells a control token in a message, and the trainer will read it as the real one",
    "Take it out. The template writes the markers itself.",
)
DROPPED = Kind(
    "content-dropped",
    "has a message that the template leaves out",
    "Give it a role that the template knows.",
)
THOUGHT_LOST = Kind(
    "reasoning-dropped",
    "has reasoning in its last reply that the template throws away, so the model never learns it",
    "Train with a template that keeps reasoning, or make the text yourself.",
)
OLD_THOUGHT_LOST = Kind(
    "reasoning-dropped",
    "has reasoning in an earlier reply that the template throws away, so that reply is learnt without it",
    "Make one row for each reply, and count only the last reply of a row in the loss.",
)
OTHER_IDS = Kind(
    "training-mismatch",
    "has other ids than the same chat gets when it is served, so the model is tuned for prompts that "
    "it will never see",
    "Make the training text with the serving template, and tokenize it whole, with "
    "add_special_tokens=False. Or serve with the template that it was trained on.",
)
NO_STOP = Kind(
    "training-mismatch",
    "has no stop token after its reply, so the model will never learn to stop",
    "End each reply with the template's closer or EOS. If your trainer adds that, check the "
    "ids that it makes.",
)
ALL_MASKED = Kind(
    "training-mismatch",
    "has every label masked, so the model learns nothing from it",
    "If the collator seeks a marker for the reply, give it the ids that the marker has in its place.",
)
STOP_MASKED = Kind(
    "training-mismatch",
    f"has its stop token masked out of the loss (the label is {MASKED}), so the model will never learn "
    "to write it",
    "Pad with a token other than the end token, or mask by position and not by id.",
)
_LONGER = "Raise the trainer's maximum length, or leave out the rows that pass it."
REPLY_CUT = Kind("example-truncated", "is cut off before its reply", _LONGER)
STOP_CUT = Kind(
    "example-truncated",
    "is cut off before its stop token, so it teaches the model to go on",
    _LONGER,
)
SHIFTED = Kind(
    "mask-mismatch",
    "has labels that are not its ids",
    "Copy the ids as the labels, and mask some. transformers shifts them by one itself.",
)
FUSED = Kind(
    "mask-mismatch",
    "has a prompt whose last token joins with its completion's first, so the loss starts in the wrong place",
    "Move any space at the end of the prompt to the start of the completion.",
)
STOP_UNMARKED = Kind(
    "mask-mismatch",
    "has its stop token outside {% generation %}, so the model will never learn to write it",
    "Put the closer inside {% generation %}, and that outside any macro or {% set %}.",
)
_INLINE_THOUGHT = re.compile(r"(?s)\s*(?:<think>)?(.*?)</think>(.*)")


class Judge:
    """Finds the faults of each example, against one model and one maximum length."""

    def __init__(self, trainer: Trainer, limit: int | None) -> None:
        self._trainer, self._limit, exam = trainer, limit, trainer.exam
        self._tokens, self._enders = exam.tokenizer.tokens, exam.enders
        self._bos, self._usual_start = (
            exam.vocabulary.roles.get("bos"),
            [t.id for t in exam.usual_start],
        )
        # A closer that is no stop token is the header's fault, and has a finding of its own.
        self._closers, stops = [token.id for token in exam.enders], exam.vocabulary.stop_ids
        self._stops = stops | {*self._closers[:1]} if stops.isdisjoint(self._closers) else stops
        # The text before a reply, without any <think> that the template opens and a row may fill in.
        self._header = (
            exam.turns.before_reply.partition("<think>")[0].strip() if exam.turns else ""
        ).encode()
        controls = [token.text for token in self._tokens(exam.vocabulary.control_ids)]
        self._markers = exam.template.reply_format(exam.variables).markers if exam.template else ""
        self._initials = {text[0] for text in controls if text}

    def faults(self, trained: Trained) -> Iterator[Fault]:
        if error := trained.error:
            kind = REFUSED if isinstance(error, TemplateError) else MISSHAPEN
            yield kind, lambda: Evidence(str(error).rstrip("."))
            return
        if not trained.ids:
            yield EMPTY, lambda: Evidence("It has no tokens")
            return
        yield from self._of_the_content(trained)
        if cut := self._cut_already(trained):
            yield cut, lambda: self._ending(trained.ids)
            return
        difference, start = self._against_serving(trained)
        if difference:
            yield OTHER_IDS, difference
        ids = trained.ids
        stops = [index for index in range(start, len(ids)) if ids[index] in self._stops]
        if (limit := self._limit) and limit <= (stops or [len(ids) - 1])[0]:
            caption = f"It has {len(ids):,} tokens, and the first {limit:,} end"
            yield (
                REPLY_CUT if limit <= start else STOP_CUT,
                lambda: self._ending(ids[:limit], caption),
            )
        yield from self._of_the_end(trained, stops, is_as_served=not difference)
        yield from self._of_the_mask(trained, stops)

    def _of_the_content(self, trained: Trained) -> Iterator[Fault]:
        example, text = trained.example, trained.text
        if trained.dropped:
            yield UNSPELLABLE, lambda: Evidence("It has", text=trained.dropped[:20])
        if example.text and example.prompt is not None and not example.messages:
            completion = self._tokens(self._trainer.encode(example.text[example.prompt :]))
            if not any(token.printed.strip() for token in completion):
                yield EMPTY, lambda: Evidence("Its completion is", tuple(completion))
        last = example.last_reply
        for index, message in enumerate(example.messages):
            thought, answer = _thought_and_answer(message)
            path = f"messages[{index}]"
            if message.is_reply and not (answer or message.get("tool_calls")):
                yield EMPTY, _said(f"{path} has no answer")
            if not self._initials.isdisjoint(message.text):
                spelled = self._trainer.tokenizer.control_tokens_in(message.text)
                if found := [
                    t for t in spelled if not (message.is_reply and t.text in self._markers)
                ]:
                    yield CONTROL_TOKEN, _said(f"{path} spells {named(found[0])}")
            if text is None:
                continue
            if thought and thought not in text:
                yield (
                    THOUGHT_LOST if index == last else OLD_THOUGHT_LOST,
                    _said(f"{path} has", thought),
                )
            if example.text is None and answer not in text and not _has_its_words(text, answer):
                yield DROPPED, _said(f"{path}, from {message.role!r:.40}, has", answer)

    def _cut_already(self, trained: Trained) -> Kind | None:
        """Whether a row's own ids were cut to a length before we got them."""
        ids, served = trained.ids, trained.served
        if trained.example.ids is None and not trained.example.messages:
            return None
        is_at_limit = len(ids) == self._limit
        if served and common_prefix(ids, served) == len(ids) < len(served):
            if len(ids) <= (reply := len(trained.asked or trained.prompt or ())):
                return REPLY_CUT
            lost = served[len(ids) :]  # if that is only the closer, it may never have been added
            is_cut = self._stops.isdisjoint(ids[reply:]) and (
                is_at_limit or lost[0] not in self._stops
            )
            return STOP_CUT if is_cut else None
        if trained.example.ids is None or trained.asked is not None:
            return None
        starts_as_a_chat = self._header and common_prefix(ids, self._usual_start) > 1
        if (start := self._after_header(ids)) is None and self._header:
            return (
                REPLY_CUT
                if starts_as_a_chat and (is_at_limit or ids[-1] not in self._stops)
                else None
            )
        return STOP_CUT if is_at_limit and self._stops.isdisjoint(ids[start or 1 :]) else None

    def _against_serving(self, trained: Trained) -> tuple[Callable[[], Evidence] | None, int]:
        """How it differs from what is served, if it does, and where its last reply starts."""
        ids, asked, served = trained.ids, trained.asked, trained.served
        if asked is None:
            start = len(trained.prompt) - 1 if trained.prompt else self._after_header(ids)
            return self._lacks_the_frame(ids), 1 if start is None else start + bool(trained.prompt)
        if difference := self._differs(ids, asked):
            return difference, self._after_header(ids) or common_prefix(ids, asked)
        # The reply must agree too, unless the template shows a past one without its reasoning.
        last = trained.example.messages[trained.example.last_reply or 0]
        if served and served[: len(asked)] == asked and not _thought_and_answer(last)[0]:
            end = next(
                (i + 1 for i in range(len(asked), len(served)) if served[i] in self._stops), None
            )
            difference = self._differs(ids, served[:end][: len(ids)])
        return difference, len(asked)

    def _lacks_the_frame(self, ids: list[int]) -> Callable[[], Evidence] | None:
        """With no messages, only BOS and the reply's header can be compared with serving."""
        pairs = zip(ids[:2], self._usual_start, strict=False)
        if any((ours == self._bos) != (theirs == self._bos) for ours, theirs in pairs):
            return self._differs(ids, self._usual_start)
        if self._header and self._after_header(ids) is None:
            caption = (
                f"Serving puts {self._header.decode()!r} before a reply. The example does "
                "not, and starts"
            )
            return lambda: Evidence(caption, tuple(self._tokens(ids[:16])))
        return None

    def _of_the_end(
        self, trained: Trained, stops: list[int], is_as_served: bool
    ) -> Iterator[Fault]:
        ids = trained.ids
        if not stops:
            yield NO_STOP, lambda: self._ending(ids)
        elif self._closers and is_as_served and not any(ids[i] in self._closers for i in stops):
            what = (
                f"ends its reply with {named(self._tokens([ids[stops[0]]])[0])}, where the template writes "
                f"{named(self._enders[0])}, so the model learns an end that some engines do not stop on"
            )
            fix = "End each reply with the template's closer."
            yield Kind("training-mismatch", what, fix), lambda: self._ending(ids)

    def _of_the_mask(self, trained: Trained, stops: list[int]) -> Iterator[Fault]:
        ids, mask, loss, prompt = trained.ids, trained.mask, trained.loss, trained.prompt
        labels = zip(ids, trained.example.labels or (), strict=False)
        if wrong := [
            index for index, (id, label) in enumerate(labels) if label not in (id, MASKED)
        ]:
            yield SHIFTED, lambda: self._around("This token has another label", ids, wrong[0])
        if prompt and trained.example.text and (at := common_prefix(ids, prompt)) < len(prompt):
            yield FUSED, lambda: self._around("Whole, it has", ids, at)
        if loss is Loss.MARKER and not any(mask):
            yield self._marker_missing(trained)
        elif loss is Loss.LABELS and not any(mask):
            yield ALL_MASKED, lambda: self._ending(ids)
        elif loss in (Loss.LABELS, Loss.GENERATION) and stops and not any(mask[i] for i in stops):
            kind = STOP_MASKED if loss is Loss.LABELS else STOP_UNMARKED
            yield kind, lambda: self._around("This token is not in the loss", ids, stops[0])

    def _marker_missing(self, trained: Trained) -> Fault:
        given, tokens = self._trainer.exam.given.reply_marker, self._tokens(trained.ids)
        alone = self._tokens(self._trainer.marker)
        text = (
            given.encode() if isinstance(given, str) else b"".join(token.piece for token in alone)
        )
        if (at := b"".join(token.piece for token in tokens).rfind(text)) < 0:
            what = "does not have the reply marker, so none of it is in the loss"
            fix = (
                "Use the text that the rows have before a reply. The template's is "
                f"{self._header.decode()!r}."
            )
            return Kind("mask-mismatch", what, fix), _said(
                "The marker is", text.decode(errors="replace")
            )
        ends = list(accumulate(len(token.piece) for token in tokens))
        first, end = bisect_right(ends, at), bisect_right(ends, at + len(text))
        what = "has the reply marker's text, but as other tokens, so none of it is in the loss"
        fix = "Give the marker as the ids that it has in its place. It may start with a line break."
        if isinstance(given, str) and given != given.rstrip(" "):
            fix = (
                "Leave out the last space, which joins the next word: "
                f"{setting('reply_marker', given.rstrip(' '))}."
            )
        caption = (
            f"By itself the marker is {' '.join(repr(t.text) for t in alone)}, and the row has"
        )
        shown = Evidence(caption, tuple(tokens[first : end + 1]))
        return Kind("mask-mismatch", what, fix), lambda: shown

    def _after_header(self, ids: list[int]) -> int | None:
        """The index of the first token after the last of the assistant's headers, if there is one."""
        pieces = [token.piece for token in self._tokens(ids)]
        if not self._header or (at := (text := b"".join(pieces)).rfind(self._header)) < 0:
            return None
        rest = text[at + len(self._header) :].lstrip(b"\n")
        return bisect_right(list(accumulate(map(len, pieces))), len(text) - len(rest))

    def _differs(self, trained: list[int], served: list[int]) -> Callable[[], Evidence] | None:
        if trained[: len(served)] == served:
            return None
        at = common_prefix(trained, served)
        caption = f"At position {at}, serving has {named(self._tokens([served[at]])[0])}, and training has"
        return lambda: self._around(caption, trained, at)

    def _around(self, caption: str, ids: Sequence[int], at: int) -> Evidence:
        start = max(at - 4, 0)
        return Evidence(caption, tuple(self._tokens(ids[start : at + 4])), frozenset({at - start}))

    def _ending(self, ids: Sequence[int], caption: str = "It ends") -> Evidence:
        return Evidence(caption, tuple(self._tokens(ids[-8:])))


def _said(caption: str, text: str = "") -> Callable[[], Evidence]:
    return lambda: Evidence(caption, text=text[:200])


def _thought_and_answer(message: Message) -> tuple[str, str]:
    """A message's reasoning, from its own field or from within its content, and the rest."""
    text = message.text
    if not message.is_reply:
        return "", text.strip()
    if "</think>" in text and (inline := _INLINE_THOUGHT.match(text)):
        return inline[1].strip(), inline[2].strip()
    return next((str(message[n]).strip() for n in REASONING if n in message), ""), text.strip()


def _has_its_words(text: str, content: str) -> bool:
    """A template may escape or rearrange a message, and still have it."""
    words = re.findall(r"[A-Za-z0-9]+", content)
    return not words or 2 * len({*words} & {*re.findall(r"[A-Za-z0-9]+", text)}) > len({*words})
