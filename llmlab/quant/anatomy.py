"""One block taken apart: its bytes, the scales that they hold, and the weights that come out."""

from dataclasses import dataclass

import numpy as np

from llmlab.arrays import Floats
from llmlab.quant.format import Format, Scaled


@dataclass(frozen=True, eq=False)
class Block:
    format: Format
    data: bytes
    before: Floats | None  # the weights that it was made from, if they are known

    @property
    def fields(self) -> dict[str, bytes]:
        """Its bytes, divided as the decoder divides them."""
        record = np.frombuffer(self.data, self.format.layout)
        return {name: record[name].tobytes() for name in self.format.layout.names or ()}

    @property
    def scaled(self) -> Scaled:
        return self.format.decode(np.frombuffer(self.data, self.format.layout))

    @property
    def after(self) -> Floats:
        return self.scaled.weights()[0]
