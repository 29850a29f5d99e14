"""Sliders over one step's logits, with stages that can be put in another order."""

from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets
from markupsafe import Markup

from llmlab.sampling.chain import run_chain
from llmlab.sampling.order import ORDER, OwnSampler, name_of
from llmlab.sampling.trace import SamplerTrace
from llmlab.views.samplers import trace_view
from llmlab.widgets.base import Explorer, button, labelled

# For each stage, its sliders: the setting, its label, and its least value, most value and step.
SLIDERS: dict[str, list[tuple[str, str, float, float, float]]] = {
    "guidance": [("cfg_scale", "scale", 0, 4, 0.05)],
    "penalties": [
        ("repeat_penalty", "repeat", 0.5, 2, 0.01),
        ("frequency_penalty", "frequency", 0, 2, 0.05),
        ("presence_penalty", "presence", 0, 2, 0.05),
    ],
    "dry": [
        ("dry_multiplier", "multiplier", 0, 3, 0.05),
        ("dry_base", "base", 1, 4, 0.05),
        ("dry_allowed_length", "length", 0, 10, 1),
    ],
    "top_n_sigma": [("top_n_sigma", "n", -1, 4, 0.05)],
    "top_k": [("top_k", "k", 0, 100, 1)],
    "tfs_z": [("tfs_z", "z", 0, 1, 0.01)],
    "typ_p": [("typical_p", "p", 0, 1, 0.01)],
    "top_p": [("top_p", "p", 0, 1, 0.01)],
    "min_p": [("min_p", "p", 0, 1, 0.01)],
    "xtc": [
        ("xtc_probability", "chance", 0, 1, 0.05),
        ("xtc_threshold", "threshold", 0, 0.5, 0.01),
    ],
    "temperature": [("temperature", "T", 0, 3, 0.05), ("dynatemp_range", "dynamic ±", 0, 2, 0.05)],
    "mirostat": [("mirostat", "version", 0, 2, 1), ("mirostat_tau", "tau", 0, 10, 0.1)],
}
Sampler = str | OwnSampler


class SamplerExplorer(Explorer):
    def __init__(self, trace: SamplerTrace) -> None:
        super().__init__()
        self.value = trace  # the last one that worked; its `sampling` has the settings
        self.sliders: dict[str, Any] = {}
        self._first, self._sampling = trace, trace.sampling.seeded()
        listed = trace.sampling.samplers
        # A stage that the run left out is there to be switched on.
        self._stages = [self._line(s, True) for s in listed]
        self._stages += [self._line(name, False) for name in ORDER if name not in listed]
        self._start = [(line, line.is_on.value) for line in self._stages]
        self._before = [self._fixed_line("guidance")] * (trace.scene.negative_logits is not None)
        reset = button("Reset", self.reset, "Go back to the settings that it started with")
        self._after = [self._fixed_line("mirostat", reset)]
        lines = self._before + self._stages + self._after
        panel = ipywidgets.VBox(lines, layout={"max_width": "980px"})
        self.children = [panel, self.problem, self.pane]
        self._lay_out()
        self._grey_out()
        self.redraw()

    def view(self) -> Markup:
        return trace_view(self.value)

    def move(self, index: int, by: int) -> None:
        """Move the stage at `index` up (-1) or down (1)."""
        self._stages.insert(max(index + by, 0), self._stages.pop(index))
        self._reorder()

    def reset(self) -> None:
        for name, slider in self.sliders.items():
            slider.value = getattr(self._first.sampling, name)
        self._stages = [line for line, _ in self._start]
        for line, is_on in self._start:
            line.is_on.value = is_on
        self._reorder()

    def _change(self, **settings: Any) -> None:
        with self.reporting():
            self._sampling = replace(self._sampling, **settings)
            scene = self._first.scene
            if self._sampling.mirostat_tau != self._first.sampling.mirostat_tau:
                scene = replace(scene, mu=None)  # the run's ceiling was found under another tau
            self.value = run_chain(self._sampling, self._first.logits, scene)
            self.redraw()
        self._grey_out()

    def _grey_out(self) -> None:
        """Mirostat takes the place of every stage but temperature."""
        for line in self._stages:
            for control in line.children:
                control.disabled = bool(self._sampling.mirostat) and line.sampler != "temperature"

    def _reorder(self) -> None:
        self._lay_out()
        self._change(samplers=[line.sampler for line in self._stages if line.is_on.value])

    def _lay_out(self) -> None:
        """By the style's `order`, since a line that was drawn anew would lose the keyboard's focus."""
        for place, line in enumerate(self._before + self._stages + self._after):
            line.layout.order = str(place)

    def _line(self, sampler: Sampler, is_on: bool) -> Any:
        name, line = name_of(sampler), ipywidgets.HBox()
        arrows = [
            button("▲", lambda: self.move(self._stages.index(line), -1), f"Run {name} earlier"),
            button("▼", lambda: self.move(self._stages.index(line), 1), f"Run {name} later"),
        ]
        line.sampler, line.is_on = (
            sampler,
            ipywidgets.Checkbox(is_on, description=name, indent=False),
        )
        line.is_on.layout.width = "calc(6.5 * var(--jp-widgets-font-size) + 28px)"
        line.is_on.observe(lambda _: self._reorder(), "value")
        line.children = [*arrows, line.is_on, *(self._sliders(name) if name == sampler else [])]
        return line.add_class("llmlab-stage")

    def _fixed_line(self, name: str, *more: ipywidgets.Widget) -> ipywidgets.HBox:
        label = ipywidgets.Label(name, layout={"width": "90px", "margin": "0 2px 0 80px"})
        return ipywidgets.HBox([label, *self._sliders(name), *more]).add_class("llmlab-stage")

    def _sliders(self, stage: str) -> list[Any]:
        for name, label, low, high, step in SLIDERS[stage]:
            value = getattr(self._sampling, name)
            kind = ipywidgets.IntSlider if isinstance(value, int) else ipywidgets.FloatSlider
            span = {"min": min(low, value), "max": max(high, value), "step": step}
            slider = self.sliders.setdefault(name, labelled(kind, label, 250, value=value, **span))
            slider.observe(partial(self._slid, name), "value")
        return [self.sliders[name] for name, *_ in SLIDERS[stage]]

    def _slid(self, name: str, change: Any) -> None:
        self._change(**{name: change.new})
