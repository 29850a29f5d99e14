"""Sliders over one step's logits, with stages that can be put in another order."""

from dataclasses import replace
from typing import Any

from markupsafe import Markup

from llmlab.sampling.chain import run_chain
from llmlab.sampling.parsing import STAGES, OwnSampler, name_of
from llmlab.sampling.settings import SETTINGS
from llmlab.sampling.trace import SamplerTrace
from llmlab.views.samplers import trace_view
from llmlab.views.saving import background
from llmlab.widgets.base import Explorer
from llmlab.widgets.controls import Stages, button, row


class SamplerExplorer(Explorer):
    def __init__(self, trace: SamplerTrace) -> None:
        super().__init__()
        self.shown = trace  # its `sampling` has the settings
        self._first, self._sampling = trace, trace.sampling.seeded()
        listed = trace.sampling.samplers
        # A stage that the run left out is there to be switched on.
        self._chain = [*listed, *(name for name in STAGES if name not in listed)]
        lines = [self._line(sampler, "chain") for sampler in self._chain]
        lines += [self._line("guidance", "before")] * (trace.inputs.negative_logits is not None)
        lines += [self._line("mirostat", "after")]
        names = [slider["name"] for line in lines for slider in line["sliders"]]
        self._start: dict[str, Any] = {
            "order": list(range(len(self._chain))),
            "on": list(range(len(listed))),
            "values": {name: getattr(self._sampling, name) for name in names},
        }
        self.stages = Stages(lines=lines, state=self._start, idle=self._idle(self._start["values"]))
        self.stages.observe(lambda _: self.refresh(), "state")
        reset = button("Reset", self.reset, "Go back to the settings that it started with")
        self.children = [self.stages, row(reset), self.problem, self.pane]
        self.redraw()

    def view(self) -> Markup:
        return trace_view(self.shown)

    def whole_page(self) -> Markup:
        return self.on_show() + background(self.shown)

    def reset(self) -> None:
        self.stages.state = self._start

    def compute(self) -> None:
        state, inputs = self.stages.state, self._first.inputs
        self.stages.idle = self._idle(state["values"])
        order = [self._chain[index] for index in state["order"] if index in state["on"]]
        changes: dict[str, Any] = state["values"] | {"samplers": order}
        sampling = replace(self._sampling, **changes)
        if sampling.mirostat_tau != self._sampling.mirostat_tau:
            inputs = replace(inputs, mu=None)  # the run's ceiling was found under another tau
        self.shown = run_chain(sampling, self._first.logits, inputs)

    def _idle(self, values: dict[str, float]) -> list[int]:
        """The stages to grey out: Mirostat takes the place of every one but temperature."""
        others = [index for index, sampler in enumerate(self._chain) if sampler != "temperature"]
        return others if values["mirostat"] else []

    def _line(self, sampler: str | OwnSampler, place: str) -> dict[str, Any]:
        sliders = []
        for name, spec in SETTINGS.items():
            if spec.slider and spec.stage == sampler:
                (label, low, high, step), value = spec.slider, getattr(self._sampling, name)
                span = {"low": min(low, value), "high": max(high, value), "step": step}
                sliders.append({"name": name, "label": label, **span})
        return {"name": name_of(sampler), "place": place, "sliders": sliders}
