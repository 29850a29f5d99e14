"""The markers with which a message could end its turn, or speak as somebody else."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from llmlab.cache.plan import common_prefix
from llmlab.templates.markers import belongs_within_a_reply
from llmlab.templates.messages import Message
from llmlab.templates.template import Template
from llmlab.templates.turns import ANSWERS, ASKS, PROBE, suited
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import Tokenizer

BRACKETED = re.compile(r"\W.*\w.*\W")  # a special token may also be a plain word
_THOUGHT = re.compile("think|thought", re.IGNORECASE)


@dataclass(frozen=True)
class _Frames:
    """What a template wrote for some made-up conversations."""

    between_turns: str
    with_instructions: str  # a system or developer message, and any text that the template adds
    call: str  # a turn that calls a tool
    is_complete: bool  # false if the template refused to show its turns


def forging_markers(
    template: Template, tokenizer: Tokenizer, variables: Mapping[str, Any]
) -> frozenset[int]:
    """The control tokens, and the template's markers but for those that belong inside a reply.

    A marker whose use the probes do not show counts as forging: it may open a role that they lack.
    """
    vocabulary = tokenizer.vocabulary
    usual = {f"{role}_token": vocabulary.role_text(role) for role in ("bos", "eos")}
    frames = _frames(template, json.dumps({**usual, **variables}, skipkeys=True))

    def markers(text: str) -> list[Token]:
        return [token for token in tokenizer.special_tokens_in(text) if token.text.strip()]

    spelled = markers(template.source)
    others = markers(frames.with_instructions)
    if frames.is_complete:
        in_call = {token.id for token in markers(frames.call)[:-1]}  # the last may close the turn
        others += [token for token in spelled if BRACKETED.fullmatch(token.text)]
        others = [t for t in others if t.id not in in_call and not belongs_within_a_reply(t.text)]
    else:
        others += spelled
    found = markers(frames.between_turns) + others
    return vocabulary.control_ids | {t.id for t in found if not _THOUGHT.search(t.text)}


@lru_cache(maxsize=32)
def _frames(template: Template, variables_json: str) -> _Frames:
    variables = json.loads(variables_json)

    def text_of(*chat: Message, opens_reply: bool = True) -> str:
        return template.probe(suited(chat, template), opens_reply, **variables) or ""

    asks, answers, _ = PROBE
    function = {"name": "f", "arguments": {"x": "y"}}
    call = {"id": "call00001", "type": "function", "function": function}
    calls = answers | {"tool_calls": [call]}
    result = {"role": "tool", "content": "zq7result", "tool_call_id": call["id"], "name": "f"}

    plain = text_of(*PROBE)
    with_call, with_result = text_of(asks, calls, opens_reply=False), text_of(asks, calls, result)
    shared = with_result[: common_prefix(with_call, with_result)]
    shared = re.sub(r"[<\[][^<>\[\]\s]*\Z", "", shared)  # two markers may start alike
    after_call = with_result[len(shared) :].rpartition(ANSWERS)[2]
    old_style = text_of(asks, answers, result | {"role": "function"}).partition(ASKS)[2]
    instructed = (text_of({"role": r, "content": "zq7"}, asks) for r in ("system", "developer"))
    return _Frames(
        between_turns="\n".join([plain.partition(ASKS)[2], after_call, old_style]),
        with_instructions="\n".join([plain, *instructed]),
        call=with_call.rpartition(ASKS)[2],
        is_complete=ASKS in plain and bool(with_call and with_result),
    )
