"""The round trip: a reply is parsed, and its message is written back into the next prompt.

The KV cache holds what the model wrote. It serves the next turn only as far as the template writes
the same tokens again.
"""

from dataclasses import dataclass, field, replace

from llmlab.cache.reuse import common_prefix
from llmlab.checks import check_type
from llmlab.errors import InputError, gathering_warnings
from llmlab.parsing.reply import Kind, Reply
from llmlab.phrases import count, printable
from llmlab.prompts.cache_use import Cached, Cause, explain_reuse
from llmlab.prompts.forecast import as_generated
from llmlab.prompts.prompt import Prompt
from llmlab.records.run import Run
from llmlab.stopping import StopKind
from llmlab.templates.messages import Message, as_messages
from llmlab.tokenizer.token import Token

GOES_ON, RESULT = "Go on.", "Done."  # what follows the reply: the user's words, or a tool's
_WHY = {
    Kind.REASONING: "the template does not write the thought back as it was",
    Kind.TOOL_CALL: "the template spells the call in its own way, which is not the model's",
    Kind.UNPARSED: "the template changes the text of a call that did not parse",
    Kind.MARKER: "the template writes other markers or white space than the model did",
    Kind.CONTENT: "the template trims or changes the content",
}


@dataclass(frozen=True)
class RoundTrip:
    """What `llmlab.round_trip` gives."""

    reply: Reply
    prompt: Prompt = field(repr=False)
    written: tuple[Token, ...] = field(repr=False)  # the prompt, and then the model's own tokens
    next_prompt: Prompt = field(repr=False)
    shared: int  # how many tokens those two start with
    why: str  # they part there; "" if all that was written comes back
    notes: tuple[str, ...] = field(repr=False)

    @property
    def lost(self) -> int:
        """How many cached tokens the next turn cannot use."""
        return len(self.written) - self.shared

    @property
    def first(self) -> tuple[Token, Token | None] | None:
        """The first token that differs: as it was written, and in the next prompt. None if none does."""
        again = next(iter(self.next_prompt.tokens[self.shared :]), None)
        return (self.written[self.shared], again) if self.lost else None

    @property
    def summary(self) -> str:
        shared = count(self.shared, "token")
        if not self.lost:
            return (
                f"The next prompt starts with all {shared} of this turn, so the cache keeps them."
            )
        return f"The next prompt parts from this turn after {shared}, and loses {self.lost:,}: {self.why}."

    def __str__(self) -> str:
        return printable("\n".join([self.summary, *self.notes]))


def round_trip(reply: Reply | Run) -> RoundTrip:
    """Append a reply's message to its chat, and find where the next prompt parts from what was written.

    It takes a run, or what `prompt.parse(text)` gives. It needs no weights.
    """
    check_type("reply", reply, Reply | Run, "a run, or what prompt.parse(text) gives")
    reply = reply.reply if isinstance(reply, Run) else reply
    run = reply.source if isinstance(reply.source, Run) else None
    prompt = run.prompt if run else reply.source
    if not (prompt and prompt.chat and prompt.model):
        raise InputError(
            "The next prompt needs messages and a tokenizer. Parse with model.prompt(messages), or "
            "for a template alone, with llmlab.reciter(template, []).prompt(messages)."
        )
    model, ids = prompt.model, _written_ids(reply, prompt, run)
    with gathering_warnings():
        variables = {n: v for n, v in prompt.variables.items() if n != "continue_final_message"}
        messages = _next_messages(prompt.chat.messages, reply)
        chat = replace(
            prompt.chat, messages=messages, variables=variables, add_generation_prompt=True
        )
        later = model.prompt_of_chat(chat)
    written = (*prompt.tokens[prompt.shared :], *model.tokenizer.tokens(ids))
    if prompt.shared:  # a context's shared prefix goes before both, and takes the BOS
        later = replace(later, tokens=later.tokens[len(model.tokenizer.added_bos) :])
    ids = [token.id for token in written]
    shared, start = common_prefix(ids, later.ids), len(prompt.tokens) - prompt.shared
    cause = explain_reuse(model.tokenizer, Cached(ids, len(ids), prompt, reply.text), later).cause
    if shared == len(written):
        why = ""
    elif cause == Cause.RETOKENIZED:
        why = "the text is the same, but the tokenizer cuts it into other tokens"
    elif shared < start:
        why = "the template writes the last prompt differently, now that a turn follows it"
    else:
        why = _why_in_reply(reply, written[start:shared], later)
    notes = [note for note in later.notes if note not in prompt.notes]
    notes += [
        "The reply's tokens are the tokenizer's. A model may cut the same text differently."
    ] * (not run)
    return RoundTrip(reply, prompt, written, later, shared, why, tuple(notes))


def _written_ids(reply: Reply, prompt: Prompt, run: Run | None) -> list[int]:
    """The reply's ids, without its end token, which never goes through the model."""
    if not run:
        end = next((span.start for span in reply.spans if span.kind == Kind.END), None)
        return as_generated(prompt.model, prompt, reply.text[:end])
    if min(run.ids, default=0) < 0 or run.length != len(run.steps):
        raise InputError(
            "The server did not report every token of this reply, so those cannot be compared."
        )
    return run.ids[:-1] if run.stop.kind == StopKind.EOS else run.ids


def _next_messages(messages: list[Message], reply: Reply) -> list[Message]:
    message = reply.message
    if messages and messages[-1].is_reply and not messages[-1].get("tool_calls"):  # a prefill
        *messages, begun = messages
        message["content"] = begun.text + reply.content
        if thought := begun.get("reasoning_content", "") + reply.reasoning:
            message["reasoning_content"] = thought
    results = [
        {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": RESULT}
        for call in reply.tool_calls
    ]
    return [
        *messages,
        *as_messages([message, *(results or [{"role": "user", "content": GOES_ON}])]),
    ]


def _why_in_reply(reply: Reply, kept: tuple[Token, ...], later: Prompt) -> str:
    at = len(b"".join(token.piece for token in kept).decode(errors="ignore"))
    if reply.spans and at >= len(reply.text):
        return "the stop string is cut off the reply, and so does not come back"
    thought_ends = [span.end for span in reply.spans if span.kind == Kind.REASONING]
    if (
        reply.reasoning
        and reply.reasoning not in later.text
        and at <= max(thought_ends, default=at)
    ):
        return "the template leaves the thought out"
    kind = next((span.kind for span in reply.spans if span.end > at), None)
    return _WHY.get(kind or Kind.END, "the template writes the message in its own way")
