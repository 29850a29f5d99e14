"""Move a token along, and watch its mask and its RoPE angles."""

import ipywidgets
from markupsafe import Markup

from llmlab.interpret.geometry import Geometry
from llmlab.views.geometry import TOKENS, geometry_view
from llmlab.widgets.base import Explorer
from llmlab.widgets.controls import labelled, row


class GeometryExplorer(Explorer):
    def __init__(self, geometry: Geometry) -> None:
        super().__init__(geometry)
        self._geometry = geometry
        windows = [
            ("the layer's", None),
            ("none", 0),
            *((str(size), size) for size in range(1, TOKENS)),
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
            window = TOKENS // 3 if real >= TOKENS else real
        return {"layer": self.layer.value, "position": self.position.value, "window": window}

    def view(self) -> Markup:
        return geometry_view(self._geometry, **self.shown)
