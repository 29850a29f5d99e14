"""Timing SmolVLM's image encoder, against transformers."""

import time
from collections.abc import Callable, Iterator
from importlib import import_module

import numpy as np

from llmlab.bench.measure import Result, installed
from llmlab.model import load

REPO, TILES = "HuggingFaceTB/SmolVLM-256M-Instruct", 5


def time_encoder() -> Iterator[Result]:
    """From the tiles' pixels to the language model's embeddings, in float32. Each side warms up first."""
    tiles = np.random.default_rng(0).random((TILES, 512, 512, 3), np.float32)

    def seconds(encode: Callable[[np.ndarray], object]) -> float:
        encode(tiles[:1])
        started = time.perf_counter()
        encode(tiles)
        return time.perf_counter() - started

    ours, theirs = seconds(load(f"hf:{REPO}").image_encoder.of_tiles), None
    if transformers := installed("transformers"):
        torch = import_module("torch")
        model = transformers.AutoModelForImageTextToText.from_pretrained(REPO, dtype=torch.float32)
        with torch.no_grad():
            theirs = seconds(
                lambda x: model.model.get_image_features(torch.tensor(x).permute(0, 3, 1, 2)[None])
            )
    yield Result(f"Encode an image of {TILES} tiles", ours, "transformers", theirs)
