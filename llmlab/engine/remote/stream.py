"""A server's reply, as its caller sees it while it arrives."""

import time
from typing import Self

from llmlab.engine.remote.dialect import Dialect, Heard, Steps
from llmlab.engine.remote.record import RemoteRun
from llmlab.engine.step import Step
from llmlab.errors import ServerError, warn
from llmlab.phrases import count
from llmlab.stopping.rules import Stop, StopKind


class RemoteStream:
    """Like a context's stream. After an error, `steps` still has what had come."""

    def __init__(self, dialect: Dialect, heard: Heard, steps: Steps) -> None:
        self._dialect, self._heard, self._steps = dialect, heard, steps
        self._is_cancelled, self._seconds = False, 0.0
        self._run: RemoteRun | None = None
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
        return tuple(self._heard.steps)

    def cancel(self) -> None:
        """Stop after the token that is being waited for. Any thread may call this."""
        self._is_cancelled = True

    def close(self) -> None:
        """Cancel, and hang up, which frees the server's slot."""
        self.cancel()
        self._steps.close()

    def result(self) -> RemoteRun:
        """Wait for whatever is left, and give the record of the whole reply."""
        for _ in self:
            pass
        self._run = self._run or self._record()
        return self._run

    def _next(self) -> Step | None:
        if self._is_cancelled:
            self._steps.close()
            return None
        with self._dialect.link.reporting():
            step = next(self._steps, None)
        if step is None and self._heard.kind is None:
            raise ServerError(
                f"The stream from {self._dialect.link.url} ended after "
                f"{count(len(self.steps), 'token')}, before the reply did. See the server's log."
            )
        return step

    def _record(self) -> RemoteRun:
        heard, ours = self._heard, len(self._heard.sent.prompt.tokens)
        if ours and heard.prompt_tokens not in (None, ours):
            counts = f"{heard.prompt_tokens:,} tokens in the prompt, and run.prompt has {ours:,}"
            note = f"The server counted {counts}. It may add text, or use another template."
            heard.notes.append(note)
            warn(note)
        last = len(heard.steps) - 1 if heard.steps else None
        return RemoteRun(
            text=heard.text,
            stop=Stop(heard.kind or StopKind.CANCELLED, last, heard.token_id, heard.word),
            cache=heard.cache,
            model_name=self._dialect.name,
            seconds=self._seconds,
            prompt_seconds=heard.prompt_seconds,
            request=heard.sent,
            steps=self.steps,
            url=self._dialect.link.url,
            tokens_generated=heard.tokens,
            prompt_tokens=heard.prompt_tokens,
            reported=heard.reported,
            notes=tuple(heard.notes),
        )
