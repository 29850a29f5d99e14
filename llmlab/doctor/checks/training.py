"""Was the model trained on what it will be served, and on where to stop?"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from llmlab.cache.reuse import common_prefix
from llmlab.doctor.exam import Exam
from llmlab.doctor.examples import MASKED, MOST_EXAMPLES, Example, read_example
from llmlab.doctor.finding import WARNING, Evidence, Finding, named
from llmlab.errors import TemplateError
from llmlab.tokenizer.token import Token

Fault = tuple[str, str, Evidence]  # what is wrong, the fix, and how we know


def training_mismatch(exam: Exam) -> Iterator[Finding]:
    """One finding for each kind of fault, since a data set usually has it throughout."""
    examples = exam.given.examples[:MOST_EXAMPLES]
    if len(exam.given.examples) > MOST_EXAMPLES:
        exam.gaps.append(f"the training examples after the first {MOST_EXAMPLES}")
    seen: dict[tuple[str, str], list[tuple[int, Evidence]]] = {}
    for index, given in enumerate(examples):
        try:
            faults = list(_faults(exam, read_example(exam.tokenizer, given, f"examples[{index}]")))
        except TemplateError as error:
            faults = [
                (
                    "cannot be rendered",
                    "Give it the roles that the template expects.",
                    Evidence(str(error).rstrip(".")),
                )
            ]
        for what, fix, evidence in faults:
            seen.setdefault((what, fix), []).append((index, evidence))
    for (what, fix), [(index, evidence), *more] in seen.items():
        share = f" So do {len(more)} more of the {len(examples)}." if more else ""
        yield Finding(
            "training-mismatch", WARNING, f"examples[{index}] {what}.{share}", evidence, fix
        )


def _faults(exam: Exam, example: Example) -> Iterator[Fault]:
    tools: dict[str, Any] = {"tools": example.tools} if example.tools else {}
    tokens = example.tokens
    if example.messages:
        asked, whole = (
            exam.served(example.messages[:-1], **tools).tokens,
            exam.served(example.messages, False, **tools),
        )
        tokens = tokens or whole.tokens
        if len(tokens) <= len(asked) and not _differs(tokens, asked, may_end=True):
            fix = "Raise the trainer's maximum length, or leave out the examples that pass it."
            yield "is cut off before its reply", fix, Evidence("It ends", tuple(tokens[-8:]))
            return
        fault = _differs(tokens, asked)
        # The reply must agree too, unless the template shows a past one without its reasoning.
        if (
            not fault
            and example.messages[-1].text in whole.text
            and not _differs(whole.tokens, asked)
        ):
            reply = whole.tokens[: _after_first_stop(exam, whole.tokens, len(asked))]
            fault = _differs(tokens, reply, may_end=True)
        start = _start_of_reply(exam, tokens) if fault else len(asked)
    else:
        fault, start = _lacks_the_frame(exam, tokens), _start_of_reply(exam, tokens)
    if fault:
        yield (
            "has other ids than the same chat gets when it is served, so the model is tuned for "
            "prompts that it will never see",
            "Make the training text with the serving template, and tokenize it whole, with "
            "add_special_tokens=False. Or serve with the template that it was trained on.",
            fault,
        )
    # A closer that is no stop token is the header's fault, and has a finding of its own.
    closers = [token.id for token in exam.enders]
    enough = exam.vocabulary.stop_ids
    enough = enough | {*closers[:1]} if enough.isdisjoint(closers) else enough
    stops = [i for i in range(start, len(tokens)) if tokens[i].id in enough]
    ending = Evidence("It ends", tuple(tokens[-8:]))
    if not stops:
        fix = "End each reply with the template's closer or EOS, and see that no length limit cuts it off."
        yield (
            "has no stop token after its reply, so the model will never learn to stop",
            fix,
            ending,
        )
    elif closers and not fault and not any(tokens[i].id in closers for i in stops):
        yield (
            f"ends its reply with {named(tokens[stops[0]])}, where the template writes "
            f"{named(exam.enders[0])}, so the model learns an end that some engines do not stop on",
            "End each reply with the template's closer.",
            ending,
        )
    elif set(example.labels) == {MASKED}:
        fix = "If the collator seeks a marker for the reply, give it the ids that it has in its place."
        yield "has every label masked, so the model learns nothing from it", fix, ending
    elif example.labels and all(example.labels[i] == MASKED for i in stops):
        yield (
            f"has its stop token masked out of the loss (the label is {MASKED}), so the model will "
            "never learn to write it",
            "Pad with a token other than the end token, or mask by position and not by id.",
            Evidence(f"{named(tokens[stops[0]])} is masked", tuple(tokens[: stops[0] + 1][-8:])),
        )


def _differs(
    trained: Sequence[Token], served: Sequence[Token], may_end: bool = False
) -> Evidence | None:
    at = common_prefix([token.id for token in trained], [token.id for token in served])
    if at == len(served) or (may_end and at == len(trained)):
        return None
    start = max(at - 4, 0)
    caption = f"At position {at}, serving has {named(served[at])}, and training has"
    return Evidence(caption, tuple(trained[start : at + 4]), frozenset({at - start}))


def _after_first_stop(exam: Exam, tokens: Sequence[Token], start: int) -> int:
    stops = (i + 1 for i in range(start, len(tokens)) if tokens[i].id in exam.vocabulary.stop_ids)
    return next(stops, len(tokens))


def _lacks_the_frame(exam: Exam, tokens: Sequence[Token]) -> Evidence | None:
    """With no messages to render, the start and the assistant's header are all that can be compared."""
    bos = exam.vocabulary.roles.get("bos")
    trained, served = (
        [token.id == bos for token in each[:2]] for each in (tokens, exam.usual_start)
    )
    if any(ours != theirs for ours, theirs in zip(trained, served, strict=False)):
        return _differs(tokens, exam.usual_start)
    if _header(exam) not in b"".join(token.piece for token in tokens):
        caption = f"Serving puts {_header(exam).decode()!r} before a reply. The example does not, and starts"
        return Evidence(caption, tuple(tokens[:16]))
    return None


def _header(exam: Exam) -> bytes:
    """Without any thought that the template opens, which an example may fill in."""
    text = exam.turns.before_reply.partition("<think>")[0].strip() if exam.turns else ""
    return text.encode()


def _start_of_reply(exam: Exam, tokens: Sequence[Token]) -> int:
    """The first token after the last header or, with no header, after the first token."""
    text, header = b"".join(token.piece for token in tokens), _header(exam)
    if not header or header not in text:
        return 1
    ends = list(accumulate(len(token.piece) for token in tokens))
    return bisect_right(ends, text.rindex(header) + len(header))
