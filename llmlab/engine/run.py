"""The record of one request, from its prompt to the reason that it stopped."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from llmlab.arrays import Floats
from llmlab.cache.window import Shift
from llmlab.checks import check_count
from llmlab.engine.cache_use import CacheUse
from llmlab.engine.ending import why_stopped
from llmlab.engine.identity import run_fingerprint
from llmlab.engine.prompt import Prompt, as_prompt
from llmlab.engine.replaying import replay
from llmlab.engine.request import Request
from llmlab.engine.run_file import is_run, read_run, write_run
from llmlab.engine.step import Step
from llmlab.errors import FileError, InputError, warn
from llmlab.files import PathLike, as_path, check_not_input, check_output
from llmlab.sampling.settings import Sampling
from llmlab.sampling.trace import SamplerTrace
from llmlab.stopping.rules import Stop

if TYPE_CHECKING:
    from llmlab.engine.model import Model


@dataclass(frozen=True)
class Run:
    """What `Context.complete` and `Context.chat` give."""

    FORMAT: ClassVar[str] = "llmlab run"
    text: str  # the reply, without any stop string or end token
    stop: Stop
    cache: CacheUse
    model_name: str = field(repr=False)
    kernels: str = field(repr=False)
    cache_type: str = field(repr=False)
    slot_lengths: tuple[int, ...] = field(repr=False)  # the tokens in every slot, when it ended
    seconds: float = field(repr=False, compare=False)  # its share of the model and the samplers
    prompt_seconds: float = field(repr=False, compare=False)  # the part that went on the prompt
    request: Request = field(repr=False)
    steps: tuple[Step, ...] = field(repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False, compare=False)  # its warnings
    # Of the model's weights and settings. It is slow, so a run gets it only on being saved.
    fingerprint: str | None = field(default=None, repr=False, compare=False)
    is_made_here: bool = field(default=False, repr=False, compare=False, metadata={"saved": False})

    def __post_init__(self) -> None:
        if self.stop.step != (len(self.steps) - 1 if self.steps else None):
            raise InputError("A run must stop on its last step.")

    @property
    def ids(self) -> list[int]:
        """Every token generated, including those of a stop string and an end token."""
        return [step.token.id for step in self.steps]

    @property
    def length(self) -> int:
        """How many tokens were generated."""
        return len(self.steps)

    @property
    def prompt(self) -> Prompt:
        """What the reply goes on from, with any shared prefix."""
        return self.request.prompt

    @property
    def sampling(self) -> Sampling:
        """The settings that were used, with the seed."""
        return self.request.sampling

    @property
    def shifts(self) -> tuple[Shift, ...]:
        """Each time that the context was full, and the middle of it was thrown out."""
        window = self.request.window
        return window.shifts(len(self.prompt.tokens), len(self.steps)) if window else ()

    @property
    def why_stopped(self) -> str:
        """In a sentence or two."""
        return why_stopped(self)

    @property
    def stopping(self) -> "Stopping":
        """How near it came to stopping at each step. `explore` replays it."""
        return Stopping(self)

    def trace(self, step: int = 0) -> SamplerTrace:
        """What the samplers did at `step`, on the whole vocabulary. This runs the model again.

        It raises rather than show a step that contradicts the one on record.
        """
        if not self.steps:
            raise InputError("This run has no steps, so no sampler ran.")
        check_count("step", step, low=-len(self.steps), high=len(self.steps) - 1)
        return replay(self, step)

    def require_model(self) -> "Model":
        """The model, or an error that says how to get it."""
        if self.prompt.model is None:
            raise InputError(
                f"This needs the model, {self.model_name}, and the run was opened without it. "
                "Use llmlab.Run.load(path, model). What it recorded is in run.steps."
            )
        self._check_same(model := self.prompt.model)
        if (self.kernels == "rounded") != (model.kernels_name == "rounded"):
            raise InputError(f"This run was made with kernels={self.kernels!r}. Load the model so.")
        return model

    def _check_same(self, model: "Model") -> None:
        if self.fingerprint is not None and self.fingerprint != run_fingerprint(model.file):
            raise InputError(
                f"This run was made with another model: {self.model_name!r:.80}, whose weights or "
                "overrides differ from this one's. Load that file, or open the run without a model."
            )

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write it as JSON, which `Run.load` opens without the model.

        Without `overwrite`, it replaces nothing but another saved run.
        """
        path, model, saved = as_path(path), self.prompt.model, self
        check_not_input(path, [*model.file.paths, *model.file.made_from] if model else [])
        check_output(path, overwrite, is_run)
        if model and self.fingerprint is None and self.is_made_here:
            with suppress(FileError):  # the record is worth saving even if its model has gone
                saved = replace(self, fingerprint=run_fingerprint(model.file))
        write_run(path, saved, overwrite)
        return path

    @classmethod
    def load(cls, path: PathLike, model: "Model | None" = None) -> "Run":
        """Open a saved run. With its `model`, it can also be traced and continued."""
        from llmlab.engine.remote.record import RemoteRun  # which is built on this class

        run = read_run(as_path(path), [Run, RemoteRun])
        if model is None:
            return run
        if not hasattr(model, "tokenizer"):
            raise InputError(f"model must be what llmlab.load() gives, not {type(model).__name__}.")
        if not model.file.is_remote:  # whose weights are not fetched until they are needed
            run._check_same(model)
        if model.name != run.model_name and type(run) is Run and not run.fingerprint:
            warn(f"This run was made with {run.model_name!r}, and not with {model.name!r}.")
        prompt = as_prompt(model, run.prompt) if run.prompt.tokens else run.prompt
        return replace(run, request=replace(run.request, prompt=prompt))


@dataclass(frozen=True)
class Stopping:
    """What `Run.stopping` gives."""

    run: Run

    @property
    def probabilities(self) -> Floats:
        """[steps]: what the model gave all the stop tokens together."""
        return np.array([step.stop_probability for step in self.run.steps])

    @property
    def chances(self) -> Floats:
        """[steps]: the same, after the samplers."""
        return np.array([step.stop_chance for step in self.run.steps])

    @property
    def closest(self) -> int | None:
        """The step at which the model most wanted to stop, if that is known."""
        probabilities = self.probabilities
        return None if np.isnan(probabilities).all() else int(np.nanargmax(probabilities))
