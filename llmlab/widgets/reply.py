"""Widgets for a reply: click a token to branch there, replay how it stopped, or see how it is parsed."""

import time
from functools import cached_property
from typing import Any

import ipywidgets
from markupsafe import Markup

from llmlab.arrays import Floats
from llmlab.context import Context, Stream
from llmlab.engine.request import settings_of
from llmlab.interpret.looking import image_attention
from llmlab.parsing.reply import Reply
from llmlab.prompts.prompt import Prompt
from llmlab.records.run import Run, Stopping
from llmlab.records.step import Step
from llmlab.views.images import images_view
from llmlab.views.page import fill
from llmlab.views.reply import growing_view, least_likely_step, run_view, stopping_view
from llmlab.views.round_trip import parsed_view
from llmlab.views.saving import background
from llmlab.widgets.base import Explorer, Still
from llmlab.widgets.controls import button, labelled, row, text_box

# If a long reply were redrawn at every token, the browser could lag so far that Stop seemed dead.
SHORT_REPLY, FRAME_SECONDS = 32, 0.15
ROOM = 1024  # tokens for a reply, when no run says how large the context is


class GeneratingExplorer(Explorer):
    """A widget that generates. It does so on a thread, so that its Stop button still works."""

    def __init__(self, subject: object) -> None:
        super().__init__(subject)
        self.stream: Stream | None = None  # set while a reply is being made
        self.stop_button = button("Stop", self.stop, "Stop generating")
        self.stop_button.disabled = True

    def view(self) -> Markup:
        if (stream := self.stream) is None:
            return self.view_at_rest()
        if self.stop_button.disabled:
            return growing_view(stream.steps, "Stopping…")
        return growing_view(stream.steps, "Generating…" if stream.steps else "Reading the prompt…")

    def view_at_rest(self) -> Markup:
        raise NotImplementedError

    def finished(self, run: Run) -> None:
        """Called with each run that this widget made."""

    def generate(self, stream: Stream) -> None:
        def follow() -> None:
            try:
                next_frame = 0.0
                for _ in stream:
                    if len(stream.steps) <= SHORT_REPLY or time.monotonic() >= next_frame:
                        self.redraw()
                        next_frame = time.monotonic() + FRAME_SECONDS
                self.finished(stream.result())
            finally:
                self.stream, self.stop_button.disabled = None, True

        stream.progress = False  # from a thread, the bar would land in some other cell
        self.stream, self.stop_button.disabled = stream, False
        self.in_background(follow)

    def stop(self) -> None:
        """Cancel the reply that is being made, if there is one."""
        if stream := self.stream:
            stream.cancel()
            self.stop_button.disabled = True
            self.redraw()

    def update_saved(self) -> None:
        """Update the notebook's static copy, but only when no reply is being generated."""
        if not self.stream:
            super().update_saved()

    def close(self) -> None:
        if stream := getattr(self, "stream", None):  # ipywidgets also closes a half-made widget
            stream.cancel()
        super().close()


class ReplyExplorer(GeneratingExplorer):
    """Token probabilities. Click a token for its alternatives, and one of those to branch from it."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._runs = [run]  # the first run, then each branch from the one before
        self._picked_step = least_likely_step(run)
        self._looked: tuple[Run, Floats] | None = None
        self._back_button = button("Back", self.back, "Return to the reply before this one")
        self.children = [row(self._back_button, self.stop_button), self.problem, self.pane]
        self.redraw()

    @property
    def shown(self) -> Run:
        """The run on show."""
        return self._runs[-1]

    def view_at_rest(self) -> Markup:
        return run_view(self.shown, self._picked_step) + self._where_it_looked()

    def _where_it_looked(self) -> Markup:
        run, step = self.shown, self._picked_step
        if step is None or not run.prompt.images or run.url or not run.prompt.model:
            return images_view(run.prompt)
        if run.shifts:
            return fill(
                "error", message="After a context shift, its attention to the picture is not shown."
            )
        if self._looked is None or self._looked[0] is not run:  # one pass gives it for every step
            self._looked = run, image_attention(run)
        return images_view(run.prompt, self._looked[1][step], run.steps[step].token)

    def whole_page(self) -> Markup:
        return self.on_show() + background(self.shown)

    def redraw(self) -> None:
        self._back_button.disabled = len(self._runs) == 1 or self.stream is not None
        super().redraw()

    def pick(self, kind: str, number: int) -> None:
        if self.stream:
            return
        if kind == "token" and self._picked_step is not None:
            self.generate(self._context.branch(self.shown, self._picked_step, number))
        elif number < len(self.shown.steps):
            self._picked_step = number

    def finished(self, run: Run) -> None:
        self._runs.append(run)
        self._keep_pick_in_range()

    def back(self) -> None:
        """Undo the latest branch."""
        if len(self._runs) > 1 and not self.stream:
            self._runs.pop()
            self._keep_pick_in_range()
            self.redraw()

    def _keep_pick_in_range(self) -> None:
        if self._picked_step is None or self._picked_step >= len(self.shown.steps):
            self._picked_step = least_likely_step(self.shown)

    @cached_property
    def _context(self) -> Context:
        """A separate context for branches, so that they leave the user's KV cache alone."""
        run = self.shown
        parts = _parts_of(run)
        return Context(
            run.require_model(), run.request.n_ctx or 0, cache_type=run.cache_type, **parts
        )


class StoppingExplorer(Explorer):
    """Replays a reply step by step: what was sent, what was held back, and how near it was to stopping."""

    def __init__(self, stopping: Stopping) -> None:
        super().__init__(stopping)
        self._stopping, last = stopping, max(len(stopping.run.steps), 1)
        self.token = labelled(ipywidgets.IntSlider, "Token", 380, value=last, min=1, max=last)
        self.redraw_on(self.token)
        play = ipywidgets.Play(value=last, min=1, max=last, interval=400, show_repeat=False)
        ipywidgets.link((self.token, "value"), (play, "value"))
        controls = row(
            button("Previous", lambda: self.pick("step", self.token.value - 2)),
            button("Next", lambda: self.pick("step", self.token.value)),
            self.token,
            play,
        )
        self.children = [controls, self.problem, self.pane]
        self.redraw()

    @property
    def shown(self) -> Step | None:
        """The step on show."""
        steps = self._stopping.run.steps
        return steps[self.token.value - 1] if steps else None

    def view(self) -> Markup:
        return stopping_view(self._stopping, self.token.value - 1)

    def pick(self, kind: str, number: int) -> None:
        self.token.value = number + 1  # the slider keeps it in range


class RoundTripExplorer(GeneratingExplorer):
    """Paste a raw reply, or generate one, to see how it is parsed and what the next prompt makes of it."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self.shown = self._made = reply  # `_made` still has the model's own tokens
        source = reply.source
        self._run = source if isinstance(source, Run) else None
        self._prompt: Prompt = self._run.prompt if self._run else source
        self.text = text_box(reply.text, 5, "Paste what the model wrote, with its tags")
        self.text.description = "Raw reply"
        self.follow(self.text)
        self._button = button("Generate", self.generate_reply, "Have the model answer the prompt")
        self.children = [
            row(self.text),
            row(self._button, self.stop_button),
            self.problem,
            self.pane,
        ]
        self.redraw()

    def compute(self) -> None:
        is_as_made = self.text.value == self._made.text
        self.shown = self._made if is_as_made else self._prompt.parse(self.text.value)

    def view_at_rest(self) -> Markup:
        return parsed_view(self.shown)

    def redraw(self) -> None:
        self._button.disabled = self.text.disabled = self.stream is not None
        super().redraw()

    def whole_page(self) -> Markup:
        return self.on_show() + background(self.shown)

    def generate_reply(self) -> None:
        """Generate with a new seed, and the settings of the run that this started from, if any."""
        if self.stream:
            return
        with self.acting():
            model = self._run.require_model() if self._run else self._prompt.model
            settings = settings_of(self._run.request, model) if self._run else {}
            n_ctx = self._run and self._run.request.n_ctx
            context = Context(
                model, n_ctx or len(self._prompt.tokens) + ROOM, **_parts_of(self._run)
            )
            self.generate(context.stream(self._prompt, **settings, seed=None))

    def finished(self, run: Run) -> None:
        self.shown = self._made = run.reply
        self.text.value = run.reply.text


def _parts_of(run: Run | None) -> dict[str, Any]:
    """What a new context needs, to compute as this run's did."""
    if run is None:
        return {}
    return {"hooks": run.request.hooks, "evict": run.request.shift and run.request.shift.evict}


def explore_reply(reply: Reply) -> Explorer:
    """A reply from a bare `Rendered` has no prompt with which to parse another text."""
    return RoundTripExplorer(reply) if reply.source else Still(reply, parsed_view)
