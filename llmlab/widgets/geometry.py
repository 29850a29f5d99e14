"""Move a token along, and watch its mask and its RoPE angles."""

import ipywidgets
from markupsafe import Markup

from llmlab.engine.geometry import Geometry
from llmlab.views.geometry import TOKENS, geometry_view
from llmlab.widgets.base import Explorer, labelled, row


class GeometryExplorer(Explorer):
    def __init__(self, geometry: Geometry) -> None:
        super().__init__()
        self._geometry = geometry
        windows = [("none", 0), *((str(size), size) for size in range(1, TOKENS))]
        self.layer = labelled(ipywidgets.IntSlider, "Layer", 230, max=len(geometry.windows) - 1)
        self.position = labelled(ipywidgets.IntSlider, "Position", 330, value=5, max=255)
        self.window = labelled(ipywidgets.Dropdown, "Window", 140, options=windows)
        self.follow(self._suit_layer, self.layer)
        self.follow(lambda: None, self.position, self.window)
        self.children = [row(self.layer, self.position, self.window), self.problem, self.pane]
        self._suit_layer()
        self.redraw()

    @property
    def value(self) -> dict[str, int | None]:
        """The settings on show."""
        return {name: getattr(self, name).value for name in ("layer", "position", "window")}

    def view(self) -> Markup:
        return geometry_view(
            self._geometry, self.layer.value, self.position.value, self.window.value
        )

    def _suit_layer(self) -> None:
        real = self._geometry.windows[self.layer.value] or 0
        self.window.value = TOKENS // 3 if real >= TOKENS else real
