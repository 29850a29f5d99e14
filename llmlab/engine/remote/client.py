"""Connecting to a server, and asking it as one would a context."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from llmlab.checks import check_count, check_names, check_text, check_type, some_of
from llmlab.engine.diff import Diff, line_up
from llmlab.engine.loading import load
from llmlab.engine.model import Model
from llmlab.engine.prompt import Prompt, PromptLike, as_prompt
from llmlab.engine.remote.compatible import Compatible
from llmlab.engine.remote.dialect import Asked, Conversation, Dialect
from llmlab.engine.remote.link import Link
from llmlab.engine.remote.llama import Llama
from llmlab.engine.remote.record import RemoteRun
from llmlab.engine.remote.settings import Settings
from llmlab.engine.remote.stream import RemoteStream
from llmlab.engine.step import TOP
from llmlab.errors import InputError, ServerError
from llmlab.files import PathLike
from llmlab.templates.messages import Message, as_messages, plain_data

APIS = ("auto", "llama.cpp", "openai", "vllm")
INPUTS = ("tools", "variables")  # for the template
Askable = PromptLike | Sequence[Message]


def connect(
    url: str,
    model: Model | PathLike | None = None,
    *,
    name: str | None = None,
    api_key: str | None = None,
    api: str = "auto",
    alternatives: int = TOP,
    timeout: float = 600,
) -> "Remote":
    """Reach a running llama-server, or a server with OpenAI's API, such as vLLM.

    `model` is the served model, or its source. Only its header is read, for the doctor and for
    `compare`. `name` chooses among several served models. Each token comes with so many
    `alternatives`; 0 asks for no probabilities. `timeout` is the longest silence, in seconds.
    """
    check_names("api", [api], APIS)
    check_count("alternatives", alternatives, high=TOP)
    check_type("name", name, str | None, "text")
    link = Link(url, api_key, timeout)
    header = model if isinstance(model, Model | None) else load(model)
    with link.reporting():
        dialect = _dialect(link, header, name, api, alternatives)
    options = {"name": dialect.name, "api_key": api_key, "api": api}
    return Remote(
        dialect, {"url": url, **options, "alternatives": alternatives, "timeout": timeout}
    )


class Remote:
    """What `llmlab.connect` gives. A setting that is not given is left to the server."""

    def __init__(self, dialect: Dialect, arguments: Mapping[str, Any]) -> None:
        self.url, self.name, self.n_ctx = dialect.link.url, dialect.name, dialect.n_ctx
        self.model = dialect.header
        self.arguments = arguments  # with which another process can connect too
        self._dialect = dialect

    def __repr__(self) -> str:
        return f"<Remote {self.name!r} at {self.url}>"

    def complete(self, prompt: PromptLike, **settings: Any) -> RemoteRun:
        """As `Context.complete`. `extra` is a dict of fields that go to the server as they are."""
        return self._stream(prompt, settings, streaming=False).result()

    def chat(self, messages: Sequence[Message], **settings: Any) -> RemoteRun:
        """Answer `messages`, under the server's own template. It may have `tools` and `variables`."""
        return self._stream({"messages": as_messages(messages)}, settings, streaming=False).result()

    def stream(self, prompt: Askable, **settings: Any) -> RemoteStream:
        """Like `complete` or `chat`, but gives each step as soon as it comes."""
        return self._stream(prompt, settings, streaming=True)

    def prompt(self, prompt: Askable, *, tools: Any = None, variables: Any = None) -> Prompt:
        """The text and tokens that the server makes of messages, or of text."""
        with self._dialect.link.reporting():
            return self._dialect.prompt(_asked(prompt, tools, variables))

    def diff(self, prompt: Askable, *, tools: Any = None, variables: Any = None) -> Diff:
        """Line up the header's prompt and ids with the server's. `first` is where they part."""
        if self.model is None:
            raise InputError("Comparing needs the model's header. Use llmlab.connect(url, model).")
        theirs = self.prompt(prompt, tools=tools, variables=variables)
        asked = _asked(prompt, tools, variables)
        ours = (
            asked.under(self.model)
            if isinstance(asked, Conversation)
            else as_prompt(self.model, asked)
        )
        return line_up(
            ours, theirs, lambda token: (token.id, token.piece), ("llmlab", "The server")
        )

    def _stream(self, prompt: Any, settings: dict[str, Any], streaming: bool) -> RemoteStream:
        asked = _asked(prompt, **{name: settings.pop(name) for name in INPUTS if name in settings})
        with self._dialect.link.reporting():
            heard, steps = self._dialect.ask(asked, Settings.read(settings), streaming)
        return RemoteStream(self._dialect, heard, steps)


def _asked(given: Any, tools: Any = None, variables: Any = None) -> Asked:
    if not isinstance(given, str | bytes | Mapping) and np.iterable(given):
        given = list(given)
    if isinstance(given, Mapping) or (
        given and isinstance(given, list) and isinstance(given[0], Mapping)
    ):
        if not (messages := as_messages(given)):
            raise InputError("messages is empty, so there is nothing to answer.")
        check_type("variables", variables, Mapping | None, "a dict of the template's variables")
        plain = [message | {"role": message["role"].strip().lower()} for message in messages]
        return Conversation(
            plain, plain_data(tools, "tools"), plain_data(variables or {}, "variables")
        )
    if tools or variables:
        raise InputError("tools and variables are for messages, and this is a prompt.")
    check_type("prompt", given, str | list | Prompt, "text, ids or a Prompt")
    if not (given.text or given.tokens if isinstance(given, Prompt) else given):
        raise InputError("prompt is empty. The model needs at least one token to go on from.")
    if isinstance(given, list):
        for id in given:
            check_count("An id in prompt", id)
        return list(map(int, given))
    check_text("prompt", given if isinstance(given, str) else given.text)
    return given


def _dialect(link: Link, header: Model | None, name: str | None, api: str, top: int) -> Dialect:
    props = _if_there(link, "/props") if api in ("auto", "llama.cpp") else {}
    entry = _served(link, name)
    meta, name = entry.get("meta") or {}, entry["id"]
    if header and meta.get("n_vocab", len(header.tokenizer)) != len(header.tokenizer):
        raise InputError(
            f"{name} has {meta['n_vocab']:,} tokens in its vocabulary, and the header has "
            f"{len(header.tokenizer):,}. Give the header of the model that is served."
        )
    if api == "llama.cpp" or "default_generation_settings" in props:
        n_ctx = props.get("default_generation_settings", {}).get("n_ctx") or None
        return Llama(link, name, n_ctx, header, top, props)
    is_vllm = api == "vllm" or (api == "auto" and entry.get("owned_by") == "vllm")
    return Compatible(
        link, name, entry.get("max_model_len") or meta.get("n_ctx"), header, top, is_vllm
    )


def _if_there(link: Link, path: str) -> Mapping[str, Any]:
    """A server that lacks a route may say so in any way, even with a web page."""
    try:
        return dict(link.ask(path))
    except ServerError as error:
        if error.status in (401, 503) or not (error.status or error.__cause__):
            raise
        return {}


def _served(link: Link, name: str | None) -> Mapping[str, Any]:
    listed = _if_there(link, "/v1/models") if name else link.ask("/v1/models")
    entries = {entry["id"]: entry for entry in listed.get("data", ())}
    if name is None and len(entries) != 1:
        served = some_of(list(entries)) or "no model that it lists"
        raise InputError(f"{link.url} serves {served}. Choose one with name=.")
    return entries.get(name, {"id": name}) if name else next(iter(entries.values()))
