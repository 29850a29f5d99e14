"""Training examples, in the shapes that people have them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from llmlab.checks import one_or_many, some_of
from llmlab.errors import FileError, InputError
from llmlab.files import read_text
from llmlab.templates.messages import Message, as_messages, json_values
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import Tokenizer

MOST_EXAMPLES = 200
MASKED = -100  # the label that PyTorch's loss leaves out


@dataclass(frozen=True)
class Example:
    messages: Sequence[Message]  # up to the last reply; none if only the text is known
    tokens: Sequence[Token]  # what the trainer saw; none if it used the model's template
    labels: Sequence[int]
    tools: Any = None


def read_examples(path: Path) -> list[Any]:
    """From a JSON list, or from JSON Lines, of which only as many are read as will be checked."""
    lines = MOST_EXAMPLES + 1 if _has_a_value_a_line(path) else None
    values = json_values(read_text(path, lines), path)
    items = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    # A list of messages or of ids is itself one example.
    is_part = [
        isinstance(i, int) or (isinstance(i, dict) and i.keys() & {"role", "from"}) for i in items
    ]
    return [items] if items and all(is_part) else items


def _has_a_value_a_line(path: Path) -> bool:
    """Indented JSON is often named .jsonl too, and must not be cut in the middle of a value."""
    if path.suffix.lower() not in (".jsonl", ".ndjson") or not path.is_file():
        return False  # a pipe can be read only once
    try:
        return bool(json_values(read_text(path, lines=1), path))
    except FileError:
        return False


def read_example(tokenizer: Tokenizer, given: Any, path: str) -> Example:
    """A conversation, a text, ids, or a dict with `messages`, `text`, `input_ids` and `labels`."""
    if not isinstance(given, Mapping):
        first = next(iter(one_or_many(given)), None)
        key = (
            "text"
            if isinstance(given, str)
            else "messages"
            if isinstance(first, Mapping)
            else "input_ids"
        )
        given = {key: given}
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
    """With no mask, go by the pad token, unless that could be a real BOS or a real end."""
    vocabulary = tokenizer.vocabulary
    if len(mask) != len(tokens):
        pads = {vocabulary.roles.get("pad")} - {vocabulary.roles.get("bos"), *vocabulary.stop_ids}
        mask = [token.id not in pads for token in tokens]
        if (pad := vocabulary.roles.get("pad")) != vocabulary.roles.get("bos"):
            # Nothing starts with its own end, so these are padding even if that is a stop token.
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
