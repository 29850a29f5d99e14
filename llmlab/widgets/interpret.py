"""Widgets for the inside of a model: attention by layer and head, the logit lens, the mask and RoPE."""

import ipywidgets
from markupsafe import Markup

from llmlab.arrays import Floats
from llmlab.errors import InputError
from llmlab.experiments.interventions import Effects
from llmlab.interpret.activations import Activations, Guess, LogitLens
from llmlab.interpret.geometry import Geometry
from llmlab.views.effects import effects_view, strongest
from llmlab.views.interpret import MASK_TOKENS, geometry_view, layer_view, lens_view, mixing_layers
from llmlab.widgets.base import Explorer
from llmlab.widgets.controls import checkbox, labelled, row


class AttentionExplorer(Explorer):
    """Attention by layer and head. Click a token to see what it attends to, or what is left of others."""

    def __init__(self, activations: Activations) -> None:
        if not (layers := mixing_layers(activations)):
            raise InputError(
                'These activations have no attention weights. Add "attention" to kinds, '
                'or "state" for a recurrent layer.'
            )
        super().__init__(activations)
        self._activations = activations
        self.head, self.query = 0, len(activations.prompt.tokens) - 1
        # A slider over a list would let a number be typed beside it, and then ignore that.
        if list(layers) == list(range(layers[0], layers[-1] + 1)):
            span = {"min": layers[0], "max": layers[-1], "value": layers[0]}
            self.layer = labelled(ipywidgets.IntSlider, "Layer", 380, **span)
        else:
            self.layer = labelled(ipywidgets.Dropdown, "Layer", 140, options=layers)
        self.without_first = checkbox("Leave out the first token", False)
        self.follow(self.layer, self.without_first)
        self.children = [row(self.layer, self.without_first), self.problem, self.pane]
        self.refresh()

    @property
    def shown(self) -> Floats:
        """The weights of the head on show, [tokens, tokens]. In a recurrent layer, its state."""
        return self._heads()[self.head]

    def compute(self) -> None:
        self.without_first.disabled = f"blk.{self.layer.value}.state" in self._activations
        self.head = min(self.head, len(self._heads()) - 1)  # layers may differ in their number

    def _heads(self) -> Floats:
        name, arrays = f"blk.{self.layer.value}", self._activations
        return arrays[f"{name}.state" if f"{name}.state" in arrays else f"{name}.attention"]

    def view(self) -> Markup:
        chosen = (self.layer.value, self.head, self.query, self.without_first.value)
        return layer_view(self._activations, *chosen)

    def pick(self, kind: str, number: int) -> None:
        self.head, self.query = (number, self.query) if kind == "head" else (self.head, number)


class LensExplorer(Explorer):
    """The logit lens. Click a guess to see the runners-up."""

    def __init__(self, lens: LogitLens) -> None:
        super().__init__(lens)
        self._lens, self._cell = lens, (lens.layers[-1], lens.positions[-1])
        self.children = [self.problem, self.pane]
        self.redraw()

    @property
    def shown(self) -> tuple[Guess, ...]:
        """The guesses in the chosen cell."""
        return self._lens[self._cell]

    def view(self) -> Markup:
        return lens_view(self._lens, self._cell)

    def pick(self, kind: str, number: int) -> None:
        self._cell = divmod(number, len(self._lens.prompt.tokens))


class GeometryExplorer(Explorer):
    """Move a token along, and watch its mask and its RoPE angles."""

    def __init__(self, geometry: Geometry) -> None:
        super().__init__(geometry)
        self._geometry = geometry
        windows = [
            ("the layer's", None),
            ("none", 0),
            *((str(size), size) for size in range(1, MASK_TOKENS)),
        ]
        self.layer = labelled(ipywidgets.IntSlider, "Layer", 230, max=len(geometry.windows) - 1)
        self.position = labelled(ipywidgets.IntSlider, "Position", 330, value=5, max=255)
        self.window = labelled(ipywidgets.Dropdown, "Window", 180, options=windows)
        self.redraw_on(self.layer, self.position, self.window)
        self.children = [row(self.layer, self.position, self.window), self.problem, self.pane]
        self.redraw()

    @property
    def shown(self) -> dict[str, int]:
        """The settings on show."""
        real, window = self._geometry.windows[self.layer.value] or 0, self.window.value
        if window is None:  # a real one may be too long to draw, and then a short one stands for it
            window = MASK_TOKENS // 3 if real >= MASK_TOKENS else real
        return {"layer": self.layer.value, "position": self.position.value, "window": window}

    def view(self) -> Markup:
        return geometry_view(self._geometry, **self.shown)


class EffectsExplorer(Explorer):
    """Ablation, patching or attribution. Click a cell for its value."""

    def __init__(self, effects: Effects) -> None:
        super().__init__(effects)
        self._effects = effects
        self.shown = strongest(effects)  # the chosen (layer, column)
        self.children = [self.problem, self.pane]
        self.redraw()

    def view(self) -> Markup:
        return effects_view(self._effects, self.shown)

    def pick(self, kind: str, number: int) -> None:
        self.shown = divmod(number, len(self._effects.columns))
