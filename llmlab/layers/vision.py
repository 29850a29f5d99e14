"""The image encoder: a tile is cut into patches, which a transformer reads as if they were tokens.

A projector then turns what comes out into vectors that the language model takes for embeddings.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import field
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from llmlab.arrays import Floats
from llmlab.errors import InputError
from llmlab.images.picture import Picture
from llmlab.images.tiling import ImageId, Tiling
from llmlab.layers.basic import LayerNorm, Linear, Repeated, RMSNorm, layer
from llmlab.layers.feed_forward import MLP
from llmlab.progress import Progress

Map: TypeAlias = Callable[..., Iterable[Floats]]
ROWS = 256  # that a thread takes at once


@layer
class VisionBlock:
    """As in the language model, but with no mask and no cache: every patch sees every other."""

    attention_norm: LayerNorm
    heads: int
    q: Linear
    k: Linear
    v: Linear
    output: Linear
    feed_forward_norm: LayerNorm
    feed_forward: MLP

    def __call__(self, x: Floats, each: Map = map) -> Floats:  # [patches, width]
        """`each` is like `map`, and may spread the work over threads."""

        def by_rows(function: Callable[[Floats], Floats], x: Floats) -> Floats:
            return np.concatenate(list(each(function, np.array_split(x, max(len(x) // ROWS, 1)))))

        normed = by_rows(self.attention_norm, x)
        q, k, v = (
            np.hsplit(by_rows(part, normed), self.heads) for part in (self.q, self.k, self.v)
        )
        x = x + by_rows(self.output, np.hstack(list(each(_one_head, q, k, v))))
        return x + by_rows(lambda rows: self.feed_forward(self.feed_forward_norm(rows)), x)


def _one_head(q: Floats, k: Floats, v: Floats) -> Floats:  # each is [patches, head_dim]
    weights = (q * q.shape[1] ** -0.5) @ k.T  # [patches, patches]
    weights -= weights.max(axis=1, keepdims=True)
    np.exp(weights, out=weights)
    # This finishes the softmax. There is less to divide after the product than before it.
    return weights @ v / weights.sum(axis=1, keepdims=True)


@layer
class PixelShuffle:
    """SmolVLM's projector lays each square of patches end to end, so a tile costs fewer positions."""

    merge: int
    linear: Linear

    def __call__(self, x: Floats) -> Floats:  # [patches, width] -> [positions, n_embd]
        merged = squares(_as_grid(x), self.merge)
        return self.linear(merged.reshape(len(merged), -1))


@layer
class Pooling:
    """Gemma 3's projector takes the mean of each square of patches."""

    merge: int
    norm: RMSNorm
    weight: Floats = field(repr=False)  # [width, n_embd]

    def __call__(self, x: Floats) -> Floats:  # [patches, width] -> [positions, n_embd]
        return self.norm(squares(_as_grid(x), self.merge).mean(axis=(1, 2))) @ self.weight


@layer
class ImageEncoder:
    tiling: Tiling
    mean: Floats = field(repr=False)  # of red, green and blue
    deviation: Floats = field(repr=False)
    patch_size: int
    patch_embedding: Linear
    class_embedding: Floats | None = field(
        repr=False
    )  # CLIP has one more patch, to sum the rest up
    positions: Floats = field(repr=False)  # [patches, width], learnt
    input_norm: LayerNorm | None
    layers: Repeated[VisionBlock]
    output_norm: LayerNorm | None
    projector: Callable[[Floats], Floats]

    def __post_init__(self) -> None:
        self.embeddings = lru_cache(maxsize=4)(self._embeddings)

    def __call__(self, pixels: Floats, each: Map = map) -> Floats:
        """One tile [size, size, 3], from 0 to 1, to its embeddings [positions, n_embd]."""
        if (
            np.shape(pixels) != (shape := (self.tiling.size, self.tiling.size, 3))
            or pixels.max() > 1
        ):
            raise InputError(f"A tile is an array of the shape {shape}, with numbers from 0 to 1.")
        patches = squares((pixels - self.mean) / self.deviation, self.patch_size)
        x = self.patch_embedding(patches.transpose(0, 3, 1, 2).reshape(len(patches), -1))
        x = x if self.class_embedding is None else np.vstack([self.class_embedding, x])
        x = x + self.positions
        x = self.input_norm(x) if self.input_norm else x
        for block in self.layers:
            x = block(x, each)
        x = self.output_norm(x) if self.output_norm else x
        return self.projector(x[-len(patches) :])

    def _embeddings(self, picture: Picture) -> Floats:  # [positions of all its tiles, n_embd]
        return self.of_tiles(np.array(self.tiling.tiles(picture), np.float32) / 255)

    def of_tiles(self, tiles: Floats) -> Floats:  # [tiles, size, size, 3]
        from threadpoolctl import threadpool_info, threadpool_limits

        # numpy spreads only its products over the cores. With threads of our own, all the work is.
        cores = max(
            (pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"),
            default=1,
        )
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(cores) as threads:
            bar = Progress("Image", len(tiles), "tiles", True, brief=True)
            return np.concatenate([self(tile, threads.map) for tile in bar.over(tiles)])

    def row(self, id: ImageId) -> Floats:
        return self.embeddings(id.picture)[id.index]


def squares(grid: Floats, size: int) -> Floats:
    """[rows, columns, features] -> [squares, size, size, features], row by row."""
    count = len(grid) // size
    cut = grid[: count * size, : count * size].reshape(count, size, count, size, -1)
    return cut.swapaxes(1, 2).reshape(count * count, size, size, -1)


def _as_grid(x: Floats) -> Floats:
    side = round(len(x) ** 0.5)
    return x.reshape(side, side, -1)
