"""`Remote`, which asks a server as a `Context` asks the local model, and gives the same records."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from llmlab.checks import check_count, check_text, check_type
from llmlab.client.api import Api, Conversation, Input, Response, Settings, Steps
from llmlab.errors import InputError, ServerError, taking_notes, warn
from llmlab.images.tiling import ImageId
from llmlab.phrases import count
from llmlab.prompts.diff import Diff, line_up
from llmlab.prompts.header import as_prompt
from llmlab.prompts.images import image_parts, with_files_read
from llmlab.prompts.prompt import Prompt, PromptLike
from llmlab.records.run import Run
from llmlab.records.step import Step
from llmlab.sampling.settings import SETTINGS
from llmlab.stopping import Stop, StopKind
from llmlab.templates.messages import MessageLike, as_messages, plain_data

INPUTS = ("tools", "variables")  # for the template
Sendable = PromptLike | Sequence[MessageLike] | Mapping[str, Any]


class RemoteStream:
    """A server's reply, step by step as it arrives. After an error, `steps` still has what had come."""

    def __init__(self, api: Api, response: Response, steps: Steps) -> None:
        self._api, self._response, self._steps = api, response, steps
        self._is_cancelled, self._seconds = False, 0.0
        self._run: Run | None = None
        self._error: Exception | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        if self._error:
            raise self._error
        started = time.perf_counter()
        try:
            if step := self._next():
                return step
        except KeyboardInterrupt:
            self.close()
            raise
        except Exception as error:
            self._error = error
            self._steps.close()
            raise
        finally:
            self._seconds += time.perf_counter() - started
        raise StopIteration

    @property
    def steps(self) -> tuple[Step, ...]:
        """The steps so far."""
        return tuple(self._response.steps)

    def cancel(self) -> None:
        """Stop after the token that is being waited for. Any thread may call this."""
        self._is_cancelled = True

    def close(self) -> None:
        """Cancel, and hang up, which frees the server's slot."""
        self.cancel()
        self._steps.close()

    def result(self) -> Run:
        """Wait for whatever is left, and give the record of the whole reply."""
        for _ in self:
            pass
        self._run = self._run or self._record()
        return self._run

    def _next(self) -> Step | None:
        if self._is_cancelled:
            self._steps.close()
            return None
        with self._api.connection.reporting():
            step = next(self._steps, None)
        if step is None and self._response.kind is None:
            raise ServerError(
                f"The stream from {self._api.connection.url} ended after "
                f"{count(len(self.steps), 'token')}, before the reply did. See the server's log."
            )
        return step

    def _record(self) -> Run:
        response, ours = self._response, len(self._response.request.prompt.tokens)
        if ours and response.prompt_tokens not in (None, ours):
            counts = f"{response.prompt_tokens:,} tokens in the prompt, and run.prompt has {ours:,}"
            note = f"The server counted {counts}. It may add text, or use another template."
            response.notes.append(note)
            warn(note)
        last = len(response.steps) - 1 if response.steps else None
        return Run(
            text=response.text,
            stop=Stop(response.kind or StopKind.CANCELLED, last, response.token_id, response.word),
            cache=response.cache,
            model_name=self._api.name,
            seconds=self._seconds,
            prompt_seconds=response.prompt_seconds,
            request=response.request,
            kernels="unknown",
            cache_type="unknown",
            slot_lengths=(),
            steps=self.steps,
            url=self._api.connection.url,
            tokens_generated=response.tokens,
            prompt_tokens=response.prompt_tokens,
            reported=response.reported,
            notes=tuple(response.notes),
        )


class Remote:
    """A served model, as `llmlab.connect` gives it. A setting that is not given is left to the server."""

    def __init__(self, api: Api, arguments: Mapping[str, Any]) -> None:
        self.url, self.name, self.n_ctx = api.connection.url, api.name, api.n_ctx
        self.model = api.header
        self.arguments = arguments  # with which another process can connect too
        self._api = api

    def __repr__(self) -> str:
        return f"<Remote {self.name!r} at {self.url}>"

    def complete(self, prompt: PromptLike, **settings: Any) -> Run:
        """As `Context.complete`. `extra` is a dict of fields that go to the server as they are."""
        return self._stream(prompt, settings, streaming=False).result()

    def chat(self, messages: Sequence[MessageLike] | Mapping[str, Any], **settings: Any) -> Run:
        """Send `messages`, or a whole request, to the server's chat route.

        It may have `tools` and `variables`. Tool calls and reasoning come back in `run.reply`.
        """
        body = messages if _is_request(messages) else {"messages": as_messages(messages)}
        return self._stream(body, settings, streaming=False).result()

    def stream(self, prompt: Sendable, **settings: Any) -> RemoteStream:
        """Like `complete` or `chat`, but gives each step as soon as it comes."""
        return self._stream(prompt, settings, streaming=True)

    def prompt(self, prompt: Sendable, *, tools: Any = None, variables: Any = None) -> Prompt:
        """The text and tokens that the server makes of messages, or of text."""
        with self._api.connection.reporting():
            return self._api.prompt(_read(prompt, tools=tools, variables=variables)[0])

    def diff(self, prompt: Sendable, *, tools: Any = None, variables: Any = None) -> Diff:
        """Line up the header's prompt and ids with the server's. `first` is where they part."""
        if self.model is None:
            raise InputError("Comparing needs the model's header. Use llmlab.connect(url, model).")
        given, _ = _read(prompt, tools=tools, variables=variables)
        if isinstance(given, Conversation) and any(image_parts(given.messages)):
            raise InputError(
                "A server does not show the tokens of an image. Compare the chat without it."
            )
        theirs = self.prompt(prompt, tools=tools, variables=variables)
        ours = (
            self._api.expected(self.model, given)
            if isinstance(given, Conversation)
            else as_prompt(self.model, given)
        )
        return line_up(
            ours, theirs, lambda token: (token.id, token.piece), ("llmlab", "The server")
        )

    def _stream(self, prompt: Any, settings: dict[str, Any], streaming: bool) -> RemoteStream:
        given, checked = _read(prompt, **settings)
        checked.check_for(given)
        with self._api.connection.reporting(), taking_notes() as notes:
            if _is_request(prompt) and prompt.get("model") not in (None, self.name):
                warn(f"The request's model is ignored: this remote is connected to {self.name}.")
            response, steps = self._api.ask(given, checked, streaming)
        response.notes += notes
        is_chat = isinstance(given, Conversation)
        response.request = replace(response.request, is_for_chat_route=is_chat)
        return RemoteStream(self._api, response, steps)


def _is_request(given: Any) -> bool:
    return isinstance(given, Mapping) and "messages" in given


def _read(given: Any, /, **settings: Any) -> tuple[Input, Settings]:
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
    """Merge a request's fields into `settings`, which win. Fields that are not settings go in `extra`."""
    names = {name: name for name in (*SETTINGS, "stop", "max_tokens", "tools")}
    names["chat_template_kwargs"] = "variables"
    # `system` becomes a message. The remote names the model, and the method streams.
    skipped = ("messages", "system", "model", "stream", "stream_options")
    fields = {n: v for n, v in request.items() if n not in skipped and v is not None}
    fields = {n: v for n, v in fields.items() if (n, v) != ("n", 1)}
    own = {name: value for name, value in settings.items() if value is not None}
    check_type("extra", own.get("extra", {}), Mapping, "a dict of the server's own fields")
    extra = {n: v for n, v in fields.items() if n not in names} | dict(own.get("extra", {}))
    return {names[n]: v for n, v in fields.items() if n in names} | own | {"extra": extra}


def _conversation(given: Any, tools: Any, variables: Any, extra: Mapping[str, Any]) -> Conversation:
    if not (messages := with_files_read(as_messages(given))):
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
    plain = [message.with_plain_role() for message in messages]
    return Conversation(plain, fields | dict(extra))


def _text_or_ids(given: Any) -> Input:
    check_type("prompt", given, str | list | Prompt, "text, ids or a Prompt")
    if not (given.text or given.tokens if isinstance(given, Prompt) else given):
        raise InputError("prompt is empty. The model needs at least one token to go on from.")
    if any(isinstance(id, ImageId) for id in (given.ids if isinstance(given, Prompt) else given)):
        raise InputError(
            "A server cannot be sent an image as ids. Give its chat route the messages."
        )
    if isinstance(given, list):
        for id in given:
            check_count("An id in prompt", id)
        return list(map(int, given))
    check_text("prompt", given if isinstance(given, str) else given.text)
    return given
