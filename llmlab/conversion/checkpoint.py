"""A Hugging Face folder: JSON files that describe a model, and safetensors with its weights."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches numpy bfloat16, in which most checkpoints are stored)
import numpy as np
from safetensors import SafetensorError, safe_open

from llmlab.arrays import Floats
from llmlab.checks import one_or_many, optional, required, some_of
from llmlab.downloads import hub
from llmlab.errors import FileError, UnsupportedError
from llmlab.files import PathLike, as_path, read_json_object, without_secrets

FLOATS = ("F32", "F16", "BF16")
# The models whose image encoder is converted too, with llama.cpp's name for the projector.
PROJECTORS = {"idefics3": "idefics3", "smolvlm": "idefics3", "llava": "mlp", "gemma3": "gemma3"}
IMAGE_PARTS = re.compile(
    r"(?:model\.)?(?:vision_tower|vision_model|connector|multi_modal_projector)\."
)
# A text_config leaves out whatever has transformers' default for its type.
_TEXT_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {
        "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 2048,
    },
    "gemma3_text": {
        "vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "max_position_embeddings": 131072, "sliding_window": 4096,
    },
}  # fmt: skip


@dataclass(frozen=True)
class Weight:
    """An array that is read only when it is about to be written."""

    shape: tuple[int, ...]
    load: Callable[[], Floats]
    type: str = "F32"  # the precision that it has in the checkpoint

    def then(self, change: Callable[[Floats], Floats]) -> "Weight":
        return Weight(self.shape, lambda: change(self.load()), self.type)

    def rearranged(self, change: Callable[[Floats], Floats]) -> "Weight":
        """Like `then`, for a view that has another shape."""
        shape = change(np.broadcast_to(np.float32(0), self.shape)).shape
        return Weight(shape, self.then(change).load, self.type)

    def picked(self, index: Any) -> "Weight":
        return self.rearranged(lambda array: array[index])


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    name: str
    snapshot: hub.Snapshot | None = None  # if set, the weights may be still to fetch

    @classmethod
    def of(cls, snapshot: hub.Snapshot) -> "Checkpoint":
        return cls(snapshot.folder, Path(snapshot.repo).name, snapshot)

    @classmethod
    def open(cls, source: PathLike) -> "Checkpoint":
        if isinstance(source, str) and source.startswith("hf:"):
            if (name := hub.Name.parse(source[3:])).tag:
                raise FileError(f"{source} names a GGUF. For the checkpoint, write hf:{name.repo}")
            name = replace(name, tag=hub.CONFIG)  # the bare name may mean a GGUF
            return cls.of(hub.find(name, lambda snapshot: snapshot.checkpoint_file)[0])
        if not (folder := as_path(source)).is_dir():
            raise FileError(
                f"{without_secrets(str(source))} is not a folder. Give the folder that holds config.json, "
                "or hf:org/repo for a model on Hugging Face."
            )
        return cls(folder, folder.resolve().name)

    @property
    def location(self) -> str:
        return f"hf:{self.snapshot.repo}" if self.snapshot else str(self.folder.resolve())

    @property
    def is_adapter(self) -> bool:
        """Whether PEFT saved it. A merged model's folder may still have the adapter's config."""
        names = self.snapshot.files if self.snapshot else [p.name for p in self.folder.glob("*")]
        is_merged = any(re.fullmatch(r"model.*\.safetensors", name) for name in names)
        return hub.ADAPTER_CONFIG in names and not is_merged

    @property
    def model_type(self) -> str:
        return optional(self._whole_config, "model_type", "unknown")

    @property
    def config(self) -> dict[str, Any]:
        """config.json, with a multimodal model's `text_config` merged into the top level."""
        whole = self._whole_config
        # As in transformers, the whole model says whether the output matrix is the embeddings.
        tied = {"tie_word_embeddings": True} if whole.get("tie_word_embeddings") else {}
        text = optional(whole, "text_config", dict[str, Any]())
        return _TEXT_DEFAULTS.get(str(text.get("model_type")), {}) | whole | text | tied

    @cached_property
    def tokenizer(self) -> dict[str, Any]:
        return self.optional_json("tokenizer.json")

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.optional_json("generation_config.json")

    @property
    def template_files(self) -> dict[str, Path]:
        """The chat template files, by name. Hidden files, such as macOS leaves, are skipped."""
        others = sorted(self.folder.glob("additional_chat_templates/[!.]*.jinja"))
        named = {"default": self.folder / "chat_template.jinja"} | {p.stem: p for p in others}
        return {name: path for name, path in named.items() if path.is_file()}

    @property
    def stop_ids(self) -> frozenset[int]:
        """The ids on which transformers' `generate` stops. The tokenizer's own EOS plays no part."""
        listed = (self.generation_config or self.config).get("eos_token_id")
        return frozenset(id for id in one_or_many(listed) if isinstance(id, int))

    @property
    def files(self) -> tuple[Path, ...]:
        """The checkpoint's files, which no output may overwrite. GGUFs in the folder do not count."""
        paths = [*self.folder.glob("*"), *self.template_files.values()]
        return tuple(path for path in paths if path.suffix != ".gguf")

    def stamp(self) -> object:
        """A value that changes whenever the weights do."""
        if self.snapshot:
            return self.folder.name  # the commit
        # A copy can bring another file's mtime with it, but not its ctime.
        seen = [path.stat() for path in self._shards()]
        return [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in seen]

    @cached_property
    def _whole_config(self) -> dict[str, Any]:
        if not (self.folder / "config.json").is_file():
            below = sorted({path.parent.name for path in self.folder.glob("*/*config.json")})
            found = f" Further down are: {some_of(below)}." if below else ""
            raise FileError(
                f"{self.location} has no config.json, so it is not a whole model.{found}"
            )
        return read_json_object(self.folder / "config.json")

    def optional_json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        return read_json_object(path) if path.is_file() else {}

    def weights(self) -> dict[str, Weight]:
        return {name: weight for path in self._shards() for name, weight in _open(path).items()}

    def _shards(self) -> list[Path]:
        names = ["adapter_model.safetensors" if self.is_adapter else "model.safetensors"]
        index = self.optional_json("model.safetensors.index.json")
        if index and not (self.folder / names[0]).is_file():
            names = sorted(
                {Path(str(n)).name for n in required(index, "weight_map", dict).values()}
            )
        if self.snapshot:
            return list(map(self.snapshot.fetch, names))
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            raise FileError(
                f"{self.folder} lacks {', '.join(missing)}. llmlab does not open PyTorch pickles "
                "(.bin, .pt), which can run code. Download the model again, or use save_pretrained."
            )
        return [self.folder / name for name in names]


def _open(path: Path) -> dict[str, Weight]:
    try:
        with safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            described = {name: (s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()}
    except (SafetensorError, OSError) as error:
        raise FileError(
            f"{path} is not a whole safetensors file ({error}). Download it again; "
            "in a git clone, run: git lfs pull"
        ) from None
    for name, (type, _) in described.items():
        if type not in FLOATS and name.endswith("weight"):
            raise UnsupportedError(
                f"{name} is stored as {type}, so this checkpoint is already quantized. "
                "Convert the original, in F32, F16 or BF16."
            )
    return {
        name: Weight(shape, partial(_load, path, name), type)
        for name, (type, shape) in described.items()
    }


def _load(path: Path, name: str) -> Floats:
    with safe_open(path, framework="numpy") as file:
        return np.asarray(file.get_tensor(name))
