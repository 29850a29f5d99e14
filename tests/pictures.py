"""Pictures, and small projectors with random weights."""

import numpy as np
from PIL import Image

from llmlab.images.picture import data_url
from tests import tiny


def noise(seed=0, size=(16, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def asking(*images, text="What is it?"):
    urls = [image if isinstance(image, str) else data_url(image) for image in images]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def write_projector(path, kind="idefics3", n_embd=64, width=8, scale=0.3, **changes):
    """A tile is 16 pixels, which are 4 by 4 patches."""
    shapes = {"v.patch_embd.weight": (width, 3, 4, 4), "v.position_embd.weight": (16, width)}
    for n in range(2 if kind == "mlp" else 1):
        sizes = {f"attn_{name}": (width, width) for name in ("q", "k", "v", "out")}
        sizes |= {"ffn_up": (2 * width, width), "ffn_down": (width, 2 * width)}
        for name, shape in (sizes | {"ln1": (width,), "ln2": (width,)}).items():
            shapes |= {f"v.blk.{n}.{name}.weight": shape, f"v.blk.{n}.{name}.bias": shape[:1]}
    shapes |= {
        "idefics3": {"mm.model.fc.weight": (n_embd, 4 * width)},
        "gemma3": {"mm.input_projection.weight": (width, n_embd), "mm.soft_emb_norm.weight": (width,)},
        "mlp": {
            "mm.0.weight": (width, width), "mm.0.bias": (width,), "mm.2.weight": (n_embd, width),
            "mm.2.bias": (n_embd,), "v.class_embd": (width,), "v.position_embd.weight": (17, width),
        },
    }.get(kind, {})  # fmt: skip
    keys = {
        "image_size": 16, "patch_size": 4, "embedding_length": width, "feed_forward_length": 2 * width,
        "block_count": 2 if kind == "mlp" else 1, "attention.head_count": 2, "projection_dim": n_embd,
        "attention.layer_norm_epsilon": 1e-5, "image_mean": [0.5] * 3, "image_std": [0.5] * 3,
        "projector.scale_factor": 2, "preproc_image_size": 32,
    } | changes  # fmt: skip
    metadata = {
        "general.architecture": "clip",
        "clip.projector_type": kind,
        "clip.has_vision_encoder": True,
    }
    random = np.random.default_rng(0)
    arrays = {name: random.normal(0, scale, shape) for name, shape in shapes.items()}
    return tiny.write(path, metadata | {f"clip.vision.{k}": v for k, v in keys.items()}, arrays)
