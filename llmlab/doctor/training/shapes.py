"""The shapes that a training row comes in, and the one type that they are all read into."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from llmlab.checks import check_text, one_or_many, some_of
from llmlab.errors import InputError
from llmlab.rows import as_list
from llmlab.templates.messages import Message, as_messages, plain_data
from llmlab.templates.template import check_variables
from llmlab.tokenizer.tokenizer import Tokenizer

MASKED = -100  # the label that PyTorch's loss leaves out
_CHATS = ("messages", "conversations", "conversation")
_MASKS = ("assistant_masks", "completion_mask")
_LISTS = (*_CHATS, *_MASKS, "input_ids", "labels", "attention_mask", "tools", "history")
_EITHER = ("prompt", "completion", "chosen", "rejected")  # text, or a list of messages
COLUMNS = (
    *_CHATS,
    "text",
    *_EITHER,
    "instruction",
    "input",
    "context",
    "output",
    "system",
    "input_ids",
    "labels",
)
_READ = {*COLUMNS, *_LISTS, "question", "response", "chat_template_kwargs"}


@dataclass(frozen=True)
class Example:
    """One sequence to train on. If it has ids or text beside its messages, the trainer sees those."""

    messages: Sequence[Message] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template, with any tools
    text: str | None = None
    prompt: int | None = None  # how many of its messages, or else of its characters, are not learnt
    ids: list[int] | None = None
    labels: list[int] | None = None
    learnt_padding: int = 0  # how many labels its padding had

    @property
    def last_reply(self) -> int | None:
        return max((i for i, m in enumerate(self.messages) if i and m.is_reply), default=None)


def read_examples(row: Any, tokenizer: Tokenizer) -> list[Example]:
    """A row's one example, or for a preference pair its two."""
    given = _fields(row)
    if not given.keys() >= {"chosen", "rejected"}:
        return [_example(given, tokenizer)]
    eos = tokenizer.vocabulary.role_text("eos")
    return [
        _example(_one_side(given, given[side], eos), tokenizer) for side in ("chosen", "rejected")
    ]


def unread_columns(row: Any) -> set[str]:
    names = map(str, row) if isinstance(row, Mapping) else ()
    return {name[:40] for name in names if name.strip() and name.strip().lower() not in _READ}


def _fields(row: Any) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        is_chat = isinstance(next(iter(one_or_many(row)), None), Mapping)
        row = {"text" if isinstance(row, str) else "messages" if is_chat else "input_ids": row}
    given = {str(name).strip().lower(): value for name, value in row.items() if value is not None}
    given = {name: as_list(value) if name in _LISTS else value for name, value in given.items()}
    for name in given.keys() & _EITHER:
        if isinstance(chat := as_list(given[name]), list) and chat and isinstance(chat[0], dict):
            given[name] = chat
    # A table has every column in every row, so an empty cell is a missing field.
    empty = {name for name, value in given.items() if isinstance(value, str) and not value}
    pairs = (("prompt", "completion"), ("chosen", "rejected"), ("instruction", "output"))
    unused = {name for pair in pairs if given.keys() & pair <= empty for name in pair}
    missing = empty & {*_LISTS, "text", "system", *unused}
    return {name: value for name, value in given.items() if name not in missing}


def _one_side(given: dict[str, Any], reply: Any, eos: str) -> dict[str, Any]:
    """A preference pair, as a row that has only this reply."""
    rest = {
        name: value for name, value in given.items() if name not in ("text", "input_ids", *_CHATS)
    }
    if isinstance(reply, list):  # the reply alone, or the whole chat
        prompt = given.get("prompt", [])
        if not isinstance(prompt, list):
            prompt = [{"role": "user", "content": prompt}] if len(reply) == 1 else []
        whole = reply if reply[: len(prompt)] == prompt else [*prompt, *reply]
        return rest | {"prompt": whole[:-1], "completion": whole[-1:]}
    asked = next((given[n] for n in (*_CHATS, "prompt") if isinstance(given.get(n), list)), None)
    if asked is not None:
        last = reply if isinstance(reply, Mapping) else {"role": "assistant", "content": reply}
        return rest | {"prompt": asked, "completion": [last]}
    if "prompt" not in given and given.keys() & {"instruction", "question", "input"}:
        chat = _from_alpaca({"instruction": given.get("question", "")} | rest | {"output": reply})
        return rest | {"prompt": chat[:-1], "completion": chat[-1:]}
    check_text("chosen and rejected", reply)  # to each of which a preference trainer adds EOS
    return rest | {"prompt": given.get("prompt", ""), "completion": reply.removesuffix(eos) + eos}


def _example(given: dict[str, Any], tokenizer: Tokenizer) -> Example:
    chat = next((given[name] for name in _CHATS if name in given), None)
    text, prompt = given.get("text"), None
    if given.keys() >= {"prompt", "completion"} and chat is None:
        first, second = given["prompt"], given["completion"]
        if not any(isinstance(first, kind) and isinstance(second, kind) for kind in (str, list)):
            raise InputError(
                "Its prompt and its completion must both be text, or both be messages."
            )
        if second == []:
            raise InputError("Its completion has no messages.")
        if isinstance(first, list):
            chat, prompt = first + second, len(first) + bool(given.get("system"))
        elif text is None:
            text, prompt = first + second, len(first)
    elif "instruction" in given and given.keys() & {"output", "response"} and chat is None:
        chat = _from_alpaca(given)
    if chat is None and text is None and "input_ids" not in given:
        raise InputError(
            "It needs messages, text, input_ids, an instruction and an output, a prompt and a "
            f"completion, or chosen and rejected. It has {some_of(list(given), 6) or 'nothing'}."
        )
    if text is not None:
        check_text("text", text)
    wrapped = {"messages": [] if chat is None else chat, "system": chat and given.get("system")}
    example = Example(
        list(map(_in_openai_form, as_messages(wrapped))), _variables(given), text, prompt
    )
    return _with_ids(example, given, tokenizer) if "input_ids" in given else example


def _in_openai_form(message: Message) -> Message:
    """ShareGPT has a tool call as JSON text, from a role of its own."""
    if message.role != "function_call":
        return message if message["role"] == message.role else message.with_plain_role()
    calls = _parsed("Its function_call", message.text)
    calls = calls if isinstance(calls, list) else [calls]
    wrapped = [{"type": "function", "function": call} for call in calls]
    return Message(role="assistant", content="", tool_calls=plain_data(wrapped, "function_call"))


def _parsed(what: str, value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InputError(f"{what} is not valid JSON.") from None


def _from_alpaca(given: Mapping[str, Any]) -> list[dict[str, Any]]:
    for name in given.keys() & {"instruction", "input", "context", "output", "response"}:
        check_text(name, given[name])
    asked = "\n".join(
        filter(None, [given["instruction"], given.get("input"), given.get("context")])
    )
    turns = [
        *one_or_many(given.get("history", [])),
        (asked, given.get("output", given.get("response"))),
    ]
    if not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
        raise InputError("Its history must be a list of [question, answer].")
    roles = ("user", "assistant")
    return [
        {"role": r, "content": text} for turn in turns for r, text in zip(roles, turn, strict=True)
    ]


def _variables(given: Mapping[str, Any]) -> dict[str, Any]:
    variables = _parsed("Its chat_template_kwargs", given.get("chat_template_kwargs") or {})
    tools = given.get("tools") or []
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise InputError("Its tools must be a list of JSON schemas, as in OpenAI's API.")
    if not (variables or tools):
        return {}
    check_variables("chat_template_kwargs", variables, beside_tools=True)
    return plain_data({**variables, **({"tools": tools} if tools else {})}, "The row")


def _with_ids(example: Example, given: Mapping[str, Any], tokenizer: Tokenizer) -> Example:
    ids = tokenizer.check_ids(given["input_ids"], "input_ids")
    lists = {n: one_or_many(given[n]) for n in ("labels", *_MASKS, "attention_mask") if n in given}
    for name, items in lists.items():
        if len(items) != len(ids):
            raise InputError(f"It has {len(items):,} {name} for {len(ids):,} input_ids.")
    labels = lists.get("labels")
    for name in lists.keys() & _MASKS:
        labels = [
            id if kept else MASKED for id, kept in zip(labels or ids, lists[name], strict=True)
        ]
    real = _unpadded(ids, lists.get("attention_mask"), tokenizer)
    padding = [*labels[: real.start], *labels[real.stop :]] if labels else []
    learnt = sum(label != MASKED for label in padding)
    return replace(example, ids=ids[real], labels=labels and labels[real], learnt_padding=learnt)


def _unpadded(ids: list[int], mask: list[Any] | None, tokenizer: Tokenizer) -> slice:
    """The slice without padding: by the attention mask, or else by the pad token if that is unambiguous."""
    vocabulary = tokenizer.vocabulary
    if mask is None:
        pad, bos = vocabulary.roles.get("pad"), vocabulary.roles.get("bos")
        mask = [id != pad or id == bos or id in vocabulary.stop_ids for id in ids]
        # Leading pad tokens are padding, even if the pad token is also a stop token.
        left = len(list(takewhile(lambda id: id == pad != bos, ids)))
        mask[:left] = [False] * left
    places = [place for place, is_real in enumerate(mask) if is_real]
    return slice(places[0], places[-1] + 1) if places else slice(0, len(ids))
