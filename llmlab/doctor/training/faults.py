"""Faults in a training example's ids and mask: where it differs from serving, ends, or is cut."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from llmlab.cache.reuse import common_prefix
from llmlab.doctor.finding import Evidence, named, setting
from llmlab.doctor.training import kinds
from llmlab.doctor.training.content import ContentJudge, functions_in, thought_and_answer
from llmlab.doctor.training.kinds import Fault, Kind, said
from llmlab.doctor.training.shapes import MASKED, Example
from llmlab.doctor.training.trainer import Loss, Trained, Trainer
from llmlab.errors import LLMLabError, TemplateError
from llmlab.phrases import count
from llmlab.templates.probe import PROBE


class Turn(NamedTuple):
    """Where one reply is among a row's ids."""

    start: int
    end: int  # the place of its stop token. If it has none, that of the next turn, or the row's end
    is_closed: bool


class Judge:
    """Finds the faults of each example, against one model and one maximum length."""

    def __init__(self, trainer: Trainer, limit: int | None) -> None:
        self._trainer, self._limit, exam = trainer, limit, trainer.exam
        self._tokens, self._enders = exam.tokenizer.tokens, exam.enders
        self._bos = exam.vocabulary.roles.get("bos")
        self._usual_start = [token.id for token in exam.usual_start]
        # A closer that is no stop token is the header's fault, and has a finding of its own.
        self._closers, stops = [token.id for token in exam.enders], exam.vocabulary.stop_ids
        self._stops = stops | {*self._closers[:1]} if stops.isdisjoint(self._closers) else stops
        # The text before a reply, without any <think> that the template opens and a row may fill in.
        self._header = (
            exam.turns.before_reply.partition("<think>")[0].strip() if exam.turns else ""
        ).encode()
        markers = exam.template.reply_format(exam.variables).markers if exam.template else ""
        self._content = ContentJudge(exam.tokenizer, markers)
        # The control tokens that open a turn, and so have no place inside a reply.
        probe = (exam.plain(PROBE, True) or "") if exam.template else ""
        self._openers = {
            token.id
            for token in exam.tokenizer.control_tokens_in(probe)
            if token.text not in markers and "think" not in token.text
        } - self._stops

    def faults(self, trained: Trained) -> Iterator[Fault]:
        ids, example = trained.ids, trained.example
        if error := trained.error:
            kind = kinds.REFUSED if isinstance(error, TemplateError) else kinds.MISSHAPEN
            kind = kinds.TEXT_ARGUMENTS if self._has_text_arguments(example) else kind
            yield kind, lambda: Evidence(str(error).rstrip("."))
            return
        if not ids:
            yield kinds.EMPTY, said("It has no tokens")
            return
        if trained.dropped:
            yield kinds.UNSPELLABLE, said("It has", trained.dropped[:20])
        yield from self._content.faults(trained)
        if cut := self._cut_already(trained):
            yield cut, lambda: self._ending(ids)
            return
        difference, start = self._against_serving(trained)
        if difference:
            is_text = self._has_text_arguments(example)
            yield kinds.TEXT_ARGUMENTS if is_text else kinds.OTHER_IDS, difference
        stops = [index for index in range(start, len(ids)) if ids[index] in self._stops]
        if (limit := self._limit) and limit <= (stops or [len(ids) - 1])[0]:
            caption = f"It has {len(ids):,} tokens, and the first {limit:,} end"
            kind = kinds.REPLY_CUT if limit <= start else kinds.STOP_CUT
            yield kind, lambda: self._ending(ids[:limit], caption)
        yield from self._of_the_end(trained, stops, is_as_served=not difference)
        yield from self._of_the_mask(trained, start, stops)
        if example.ids or example.text or trained.loss is Loss.MARKER:
            yield from self._of_each_reply(trained, start, stops)

    def _has_text_arguments(self, example: Example) -> bool:
        calls = (f for m in example.messages for f in functions_in(m.get("tool_calls")))
        if not any(isinstance(call.get("arguments"), str) for call in calls):
            return False
        with suppress(LLMLabError):
            template = self._trainer.model.template_for(example.variables.get("tools"))
            return template.probe().takes_object_arguments
        return False

    def _cut_already(self, trained: Trained) -> Kind | None:
        """Whether a row's own ids were cut to a length before we got them."""
        ids, served = trained.ids, trained.served
        if trained.example.ids is None and not trained.example.messages:
            return None
        is_at_limit = len(ids) == self._limit
        if served and common_prefix(ids, served) == len(ids) < len(served):  # its messages go on
            if len(ids) <= (reply := len(trained.asked or trained.prompt or ())):
                return kinds.REPLY_CUT
            lacks_only_the_closer = served[len(ids)] in self._stops and not is_at_limit
            is_cut = self._stops.isdisjoint(ids[reply:]) and not lacks_only_the_closer
            return kinds.STOP_CUT if is_cut else None
        if trained.example.ids is None or trained.asked is not None:
            return None
        # With ids alone, the signs are a chat with no reply, or a reply that ends at the limit.
        if (start := self._after_header(ids)) is None and self._header:
            starts_as_a_chat = common_prefix(ids, self._usual_start) > 1
            is_cut = starts_as_a_chat and (is_at_limit or ids[-1] not in self._stops)
            return kinds.REPLY_CUT if is_cut else None
        return kinds.STOP_CUT if is_at_limit and self._stops.isdisjoint(ids[start or 1 :]) else None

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
        if served and served[: len(asked)] == asked and not thought_and_answer(last)[0]:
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
            yield kinds.NO_STOP, lambda: self._ending(ids)
        elif self._closers and is_as_served and not any(ids[i] in self._closers for i in stops):
            what = (
                f"ends its reply with {named(self._tokens([ids[stops[0]]])[0])}, where the template writes "
                f"{named(self._enders[0])}, so the model learns an end that some engines do not stop on"
            )
            fix = "End each reply with the template's closer."
            yield Kind("training-mismatch", what, fix), lambda: self._ending(ids)

    def _of_the_mask(self, trained: Trained, start: int, stops: list[int]) -> Iterator[Fault]:
        ids, mask, loss, prompt = trained.ids, trained.mask, trained.loss, trained.prompt
        labels = enumerate(zip(ids, trained.example.labels or (), strict=False))
        if wrong := [index for index, (id, label) in labels if label not in (id, MASKED)]:
            yield kinds.SHIFTED, lambda: self._around("This token has another label", ids, wrong[0])
        if padding := trained.example.learnt_padding:
            yield kinds.PADDING_LEARNT, said(f"It has {count(padding, 'such label')}")
        if prompt and trained.example.text and (at := common_prefix(ids, prompt)) < len(prompt):
            yield kinds.FUSED, lambda: self._around("Whole, it has", ids, at)
        if loss is Loss.MARKER and not any(mask):
            yield self._marker_missing(trained)
        elif loss is Loss.LABELS and not any(mask):
            yield kinds.ALL_MASKED, lambda: self._ending(ids)
        elif loss in (Loss.ALL, Loss.COMPLETION) or not stops:
            return
        elif start < stops[0] and not any(mask[start : stops[0]]):
            yield kinds.REPLY_MASKED, lambda: self._around("It starts here", ids, start)
        elif not any(mask[index] for index in stops):
            kind = kinds.STOP_UNMARKED if loss is Loss.GENERATION else kinds.STOP_MASKED
            yield kind, lambda: self._around("This token is not in the loss", ids, stops[0])

    def _of_each_reply(self, trained: Trained, last: int, stops: list[int]) -> Iterator[Fault]:
        """Where the template did not make the ids or the mask, any of the replies can be wrong."""
        ids, mask, example = trained.ids, trained.mask, trained.example
        is_completion = example.prompt is not None and not example.messages
        for start in [last] if is_completion else self._after_headers(ids):
            turn = self._turn(ids, start)
            is_blank = not any(t.printed.strip() for t in self._tokens(ids[turn.start : turn.end]))
            here = partial(self._around, at=turn.end, ids=ids)
            if not turn.is_closed and turn.end < len(ids):
                yield kinds.NO_STOP, partial(here, "Another turn starts here")
            elif is_blank and (turn.is_closed or is_completion) and not example.messages:
                yield kinds.EMPTY, partial(here, "It ends here")
            elif turn.is_closed and any(mask[start : turn.end]) and not mask[turn.end]:
                yield kinds.STOP_MASKED, partial(here, "This token is not in the loss")
        if (
            is_completion
            and stops
            and any(t.printed.strip() for t in self._tokens(ids[stops[0] :]))
        ):
            yield kinds.CONTROL_TOKEN, lambda: self._around("It goes on after", ids, stops[0])

    def _turn(self, ids: list[int], start: int) -> Turn:
        ends = (
            i for i in range(start, len(ids)) if ids[i] in self._stops or ids[i] in self._openers
        )
        end = next(ends, len(ids))
        return Turn(start, end, end < len(ids) and ids[end] in self._stops)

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
            return Kind("mask-mismatch", what, fix), said(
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

    def _after_headers(self, ids: list[int]) -> list[int]:
        """The index of the first token after each of the assistant's headers."""
        pieces = [token.piece for token in self._tokens(ids)] if self._header else []
        found = re.finditer(re.escape(self._header) + b"\n*", b"".join(pieces)) if pieces else ()
        ends = list(accumulate(map(len, pieces)))
        return [bisect_right(ends, match.end()) for match in found]

    def _after_header(self, ids: list[int]) -> int | None:
        return max(self._after_headers(ids), default=None)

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
