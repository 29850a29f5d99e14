"""Attention by layer and head. Click a token to see what it attends to."""

import ipywidgets
from markupsafe import Markup

from llmlab.arrays import Floats
from llmlab.errors import InputError
from llmlab.interpret.activations import Activations
from llmlab.views.attention import attention_view
from llmlab.widgets.base import Explorer
from llmlab.widgets.controls import checkbox, labelled, row


class AttentionExplorer(Explorer):
    def __init__(self, activations: Activations) -> None:
        if not (layers := activations.layers_with("attention")):
            raise InputError(
                'These activations have no attention weights. Add "attention" to kinds.'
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
        self.redraw_on(self.layer, self.without_first)
        self.children = [row(self.layer, self.without_first), self.problem, self.pane]
        self.redraw()

    @property
    def shown(self) -> Floats:
        """The weights of the head on show, [tokens, tokens]."""
        return self._activations[f"blk.{self.layer.value}.attention"][self.head]

    def view(self) -> Markup:
        chosen = (self.layer.value, self.head, self.query, self.without_first.value)
        return attention_view(self._activations, *chosen)

    def pick(self, kind: str, number: int) -> None:
        self.head, self.query = (number, self.query) if kind == "head" else (self.head, number)
