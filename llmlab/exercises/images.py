"""The exercises on images."""

from collections.abc import Callable
from typing import Any

import numpy as np

from llmlab.exercises.marking import Hint, exercise, is_whole
from llmlab.layers.vision import squares


@exercise("a whole number", is_whole)
def photo_positions(positions: int) -> Hint:
    hints = {
        12 * 64: "You have left out the tile of the whole picture.",
        13 * 1024: "Those are patches.",
    }
    return (
        None
        if positions == 13 * 64
        else hints.get(positions, "It is 4 tiles across. How many down?")
    )


@exercise("a function", callable)
def mean_of_squares(pool: Callable[..., Any]) -> Hint:
    grid = np.random.default_rng(0).random((8, 8, 3), np.float32)
    if (pooled := np.asarray(pool(grid.copy()))).shape != (4, 3):
        return f"From [8, 8, 3] it gives {list(pooled.shape)}, and should give [4, 3]."
    is_right = np.allclose(pooled, squares(grid, 4).mean(axis=(1, 2)), atol=1e-5)
    return (
        None
        if is_right
        else "Each mean must be of a square of neighbours, and not of two whole rows."
    )
