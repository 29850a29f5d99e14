"""Reading training examples, and checking that they match the served prompt and teach the model to stop."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any

from llmlab.cache.reuse import common_prefix
from llmlab.checks import one_or_many, some_of
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import WARNING, Evidence, Finding, named
from llmlab.errors import FileError, InputError, TemplateError
from llmlab.files import read_text
from llmlab.templates.messages import Message, as_messages, json_values
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import Tokenizer

MOST_EXAMPLES = 200
MASKED = -100  # the label that PyTorch's loss leaves out
Fault = tuple[str, str, Evidence]  # what is wrong, the fix, and how we know


@dataclass(frozen=True)
class Example:
    messages: Sequence[Message]  # up to the last reply; none if only the text is known
    tokens: Sequence[Token]  # what the trainer saw; none if it used the model's template
    labels: Sequence[int]
    tools: Any = None


def read_examples(path: Path) -> list[Any]:
    """Read a JSON list or JSON Lines. Of JSON Lines, only as many are read as will be checked."""
    lines = MOST_EXAMPLES + 1 if _has_a_value_a_line(path) else None
    values = json_values(read_text(path, lines), path)
    items = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    # A list of messages or of ids is itself one example.
    is_part = [
        isinstance(i, int) or (isinstance(i, dict) and i.keys() & {"role", "from"}) for i in items
    ]
    return [items] if items and all(is_part) else items


def _has_a_value_a_line(path: Path) -> bool:
    """Whether the file is really JSON Lines. Indented JSON is often named .jsonl too."""
    if path.suffix.lower() not in (".jsonl", ".ndjson") or not path.is_file():
        return False  # a pipe can be read only once
    try:
        return bool(json_values(read_text(path, lines=1), path))
    except FileError:
        return False


def read_example(tokenizer: Tokenizer, given: Any, path: str) -> Example:
    """Parse a conversation, a text, ids, or a dict with `messages`, `text`, `input_ids` and `labels`."""
    if not isinstance(given, Mapping):
        first = next(iter(one_or_many(given)), None)
        key = "messages" if isinstance(first, Mapping) else "input_ids"
        given = {"text" if isinstance(given, str) else key: given}
    if given.keys() >= {"prompt", "completion"}:  # both texts, or both lists of messages
        given = {**_joined(given["prompt"], given["completion"]), **given}
    messages = (
        _up_to_last_reply(given, path) if given.keys() & {"messages", "conversations"} else []
    )
    tokens = []
    if "input_ids" in given:
        tokens = tokenizer.tokens(
            tokenizer.check_ids(_plain(given["input_ids"]), f"{path}.input_ids")
        )
    elif isinstance(text := given.get("text"), str):
        # Whether a trainer would add a second BOS cannot be told from the text.
        tokens = tokenizer.tokenize(
            text, not text.startswith(tokenizer.vocabulary.role_text("bos"))
        )
    if not (messages or tokens):
        raise InputError(
            f"{path} needs messages, text or input_ids, or a prompt and a completion, as the "
            f"trainer gets them. It has {some_of(list(map(str, given)), 6) or 'nothing'}."
        )
    labels = one_or_many(_plain(given["labels"])) if "labels" in given else []
    if labels and len(labels) != len(tokens):
        raise InputError(f"{path} has {len(labels):,} labels for {len(tokens):,} input_ids.")
    real = _unpadded(tokenizer, tokens, one_or_many(_plain(given.get("attention_mask", []))))
    return Example(messages, tokens[real], labels[real], given.get("tools"))


def _joined(prompt: Any, completion: Any) -> dict[str, Any]:
    for key, kind in (("text", str), ("messages", list)):
        if isinstance(prompt, kind) and isinstance(completion, kind):
            return {key: prompt + completion}  # type: ignore[operator]
    return {}


def _unpadded(tokenizer: Tokenizer, tokens: Sequence[Token], mask: Sequence[Any]) -> slice:
    """The slice without padding: by the attention mask, or else by the pad token if that is unambiguous."""
    vocabulary = tokenizer.vocabulary
    if len(mask) != len(tokens):
        pads = {vocabulary.roles.get("pad")} - {vocabulary.roles.get("bos"), *vocabulary.stop_ids}
        mask = [token.id not in pads for token in tokens]
        if (pad := vocabulary.roles.get("pad")) != vocabulary.roles.get("bos"):
            # Leading pad tokens are padding, even if the pad token is also a stop token.
            left = len(list(takewhile(lambda token: token.id == pad, tokens)))
            mask[:left] = [False] * left
    places = [place for place, is_real in enumerate(mask) if is_real]
    return slice(places[0], places[-1] + 1) if places else slice(None)


def _up_to_last_reply(given: Mapping[str, Any], path: str) -> list[Message]:
    messages = as_messages(given)
    replies = [i for i, m in enumerate(messages) if i and m.is_reply]
    if not replies:
        raise InputError(f"{path} has no reply from the assistant to learn from.")
    return messages[: replies[-1] + 1]


def _plain(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values  # an array or a tensor


def training_mismatch(exam: Exam) -> Iterator[Finding]:
    """Check the training examples. Each kind of fault is reported once, as it usually runs throughout."""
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
    """Evidence that an example with no messages differs from serving, in its BOS or its reply's header."""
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
    """The text before a reply, without any <think> that the template opens and an example may fill in."""
    text = exam.turns.before_reply.partition("<think>")[0].strip() if exam.turns else ""
    return text.encode()


def _start_of_reply(exam: Exam, tokens: Sequence[Token]) -> int:
    """The index of the first token after the last assistant header, or 1 if there is no header."""
    text, header = b"".join(token.piece for token in tokens), _header(exam)
    if not header or header not in text:
        return 1
    ends = list(accumulate(len(token.piece) for token in tokens))
    return bisect_right(ends, text.rindex(header) + len(header))
