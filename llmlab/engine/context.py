"""A context: the place where requests are made, and where their cache lives between them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llmlab.checks import check_count, check_memory, check_type
from llmlab.engine.log import RunLog
from llmlab.engine.model import Model
from llmlab.engine.prompt import PromptLike
from llmlab.engine.reply import Reply
from llmlab.engine.request import make_request
from llmlab.engine.run import Run
from llmlab.engine.slot import Slot
from llmlab.engine.stream import Stream
from llmlab.errors import InputError
from llmlab.templates.messages import Message


class Context:
    """Generates with `model`, and reuses what it can of one request for the next.

    `n_ctx` is the most tokens that a prompt and its reply may have together. As in llama-server,
    it is cut down to the length that the model was trained on.
    """

    def __init__(self, model: Model, n_ctx: int = 2048) -> None:
        check_type("model", model, Model, "what llmlab.load() gives")
        check_count("n_ctx", n_ctx, low=2)
        shape = model.decoder.config.cache_shape
        self.model = model
        self.n_ctx = min(int(n_ctx), model.trained_length)
        check_memory(
            f"A cache of {self.n_ctx:,} tokens", shape.nbytes(self.n_ctx), "Lower n_ctx (-c)."
        )
        self.runs = RunLog()
        self._slot = Slot(model, self.n_ctx)

    def __repr__(self) -> str:
        return f"<Context on {self.model.name!r}: {len(self._slot.cache)} of {self.n_ctx} tokens>"

    def complete(self, prompt: PromptLike, **settings: Any) -> Run:
        """Continue `prompt`, which is text, ids or a `Prompt`.

        The settings are `max_tokens` (no limit by default), `stop` (one string or several),
        `template_stops` (whether to stop where a prompt's template ends a turn; it is on), and
        the fields of `Sampling`, either one by one or together as `sampling`.
        """
        return self.stream(prompt, **settings).result()

    def chat(self, messages: Sequence[Message], **settings: Any) -> Run:
        """Answer `messages`. This is `complete(model.prompt(messages))`."""
        if not messages:
            raise InputError("messages is empty, so there is nothing to answer.")
        return self.complete(self.model.prompt(messages), **settings)

    def stream(self, prompt: PromptLike, **settings: Any) -> Stream:
        """Like `complete`, but gives each step as soon as it is made."""
        request = make_request(self.model, self.n_ctx, prompt, settings)
        return self._start(Reply(request, self.model.tokenizer))

    def branch(self, run: Run, step: int, token_id: int) -> Stream:
        """What if `run` had taken another token at `step`? It goes on with the same settings."""
        check_type("run", run, Run, "a Run")
        check_count("step", step, high=len(run.steps) - 1)
        check_count("token_id", token_id, high=len(self.model.tokenizer) - 1)
        request = make_request(self.model, self.n_ctx, run.prompt, {"sampling": run.sampling})
        request = replace(request, rules=replace(run.request.rules, room=request.rules.room))
        check_count("step", step, high=request.rules.room - 1)
        return self._start(Reply(request, self.model.tokenizer, run.steps[:step], int(token_id)))

    def _start(self, reply: Reply) -> Stream:
        return Stream(reply, self._slot, self.runs, self.model.kernels.name)
