"""Connecting to a server, and asking it as one would a context."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from llmlab.checks import check_count, check_names, check_text, check_type
from llmlab.engine.diff import Diff, line_up
from llmlab.engine.loading import load
from llmlab.engine.model import Model
from llmlab.engine.prompt import Prompt, PromptLike, as_prompt
from llmlab.engine.remote.dialect import Asked, Conversation, Dialect
from llmlab.engine.remote.discovery import APIS, discover
from llmlab.engine.remote.link import Link
from llmlab.engine.remote.record import RemoteRun
from llmlab.engine.remote.settings import Settings
from llmlab.engine.remote.stream import RemoteStream
from llmlab.engine.step import TOP
from llmlab.errors import InputError, gathering_warnings, warn
from llmlab.files import PathLike
from llmlab.sampling.settings import SETTINGS
from llmlab.templates.messages import Message, as_messages, plain_data

INPUTS = ("tools", "variables")  # for the template
Askable = PromptLike | Sequence[Message] | Mapping[str, Any]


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
    """Reach a running llama-server, or a server with OpenAI's API, such as vLLM or Ollama.

    `model` is the served model, or its source. Only its header is read, for the doctor and for
    `diff`. `name` chooses among several served models. Each token comes with so many
    `alternatives`; 0 asks for no probabilities. `timeout` is the longest silence, in seconds.
    """
    check_names("api", [api], APIS)
    check_count("alternatives", alternatives, high=TOP)
    check_type("name", name, str | None, "text")
    link = Link(url, api_key, timeout)
    header = model if isinstance(model, Model | None) else load(model)
    with link.reporting():
        dialect = discover(link, header, name, api, alternatives)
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

    def chat(self, messages: Sequence[Message] | Mapping[str, Any], **settings: Any) -> RemoteRun:
        """Send `messages`, or a whole request, to the server's chat route.

        It may have `tools` and `variables`. Tool calls and reasoning come back in `run.reported`.
        """
        body = messages if _is_request(messages) else {"messages": as_messages(messages)}
        return self._stream(body, settings, streaming=False).result()

    def stream(self, prompt: Askable, **settings: Any) -> RemoteStream:
        """Like `complete` or `chat`, but gives each step as soon as it comes."""
        return self._stream(prompt, settings, streaming=True)

    def prompt(self, prompt: Askable, *, tools: Any = None, variables: Any = None) -> Prompt:
        """The text and tokens that the server makes of messages, or of text."""
        with self._dialect.link.reporting():
            return self._dialect.prompt(_read(prompt, tools=tools, variables=variables)[0])

    def diff(self, prompt: Askable, *, tools: Any = None, variables: Any = None) -> Diff:
        """Line up the header's prompt and ids with the server's. `first` is where they part."""
        if self.model is None:
            raise InputError("Comparing needs the model's header. Use llmlab.connect(url, model).")
        theirs = self.prompt(prompt, tools=tools, variables=variables)
        asked, _ = _read(prompt, tools=tools, variables=variables)
        ours = (
            self._dialect.expected(self.model, asked)
            if isinstance(asked, Conversation)
            else as_prompt(self.model, asked)
        )
        return line_up(
            ours, theirs, lambda token: (token.id, token.piece), ("llmlab", "The server")
        )

    def _stream(self, prompt: Any, settings: dict[str, Any], streaming: bool) -> RemoteStream:
        asked, checked = _read(prompt, **settings)
        with self._dialect.link.reporting(), gathering_warnings() as notes:
            if _is_request(prompt) and prompt.get("model") not in (None, self.name):
                warn(f"The request's model is ignored: this remote is connected to {self.name}.")
            heard, steps = self._dialect.ask(asked, checked, streaming)
        for note in notes:
            heard.notes.append(note)
            warn(note)
        return RemoteStream(self._dialect, heard, steps)


def _is_request(given: Any) -> bool:
    return isinstance(given, Mapping) and "messages" in given


def _read(given: Any, /, **settings: Any) -> tuple[Asked, Settings]:
    if not isinstance(given, str | bytes | Mapping) and np.iterable(given):
        given = list(given)
    if _is_request(given):
        settings = _with_fields_of(given, settings)
    tools, variables = (settings.pop(name, None) for name in INPUTS)
    checked = Settings.read(settings)
    if isinstance(given, Mapping) or (
        given and isinstance(given, list) and isinstance(given[0], Mapping)
    ):
        return _conversation(given, tools, variables, checked.extra), checked
    if tools or variables:
        raise InputError("tools and variables are for messages, and this is a prompt.")
    return _text_or_ids(given), checked


def _with_fields_of(request: Mapping[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """A request's fields, as settings where they have such a name. The caller's own win."""
    names = {name: name for name in (*SETTINGS, "stop", "max_tokens", "tools")}
    names["chat_template_kwargs"] = "variables"
    # `system` is among the messages by now. The remote names the model, and the method streams.
    skipped = ("messages", "system", "model", "stream", "stream_options")
    fields = {n: v for n, v in request.items() if n not in skipped and v is not None}
    fields = {n: v for n, v in fields.items() if (n, v) != ("n", 1)}
    own = {name: value for name, value in settings.items() if value is not None}
    check_type("extra", own.get("extra", {}), Mapping, "a dict of the server's own fields")
    extra = {n: v for n, v in fields.items() if n not in names} | dict(own.get("extra", {}))
    return {names[n]: v for n, v in fields.items() if n in names} | own | {"extra": extra}


def _conversation(given: Any, tools: Any, variables: Any, extra: Mapping[str, Any]) -> Conversation:
    if not (messages := as_messages(given)):
        raise InputError("messages is empty, so there is nothing to answer.")
    check_type("variables", variables, Mapping | None, "a dict of the template's variables")
    fields = {
        "tools": plain_data(tools, "tools"),
        "chat_template_kwargs": plain_data(variables, "variables"),
    }
    fields = {name: value for name, value in fields.items() if value}
    if twice := sorted(fields.keys() & extra.keys()):
        raise InputError(
            f"extra has {twice[0]}, which would replace the one that is given beside it."
        )
    plain = [message | {"role": message["role"].strip().lower()} for message in messages]
    return Conversation(plain, fields | dict(extra))


def _text_or_ids(given: Any) -> Asked:
    check_type("prompt", given, str | list | Prompt, "text, ids or a Prompt")
    if not (given.text or given.tokens if isinstance(given, Prompt) else given):
        raise InputError("prompt is empty. The model needs at least one token to go on from.")
    if isinstance(given, list):
        for id in given:
            check_count("An id in prompt", id)
        return list(map(int, given))
    check_text("prompt", given if isinstance(given, str) else given.text)
    return given
