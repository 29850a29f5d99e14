"""The sampling defaults in a checkpoint's generation_config.json, as GGUF metadata."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from llmlab.errors import InputError
from llmlab.gguf.values import Stored, replacement

_WHOLE, _REAL = np.int32(), np.float32()
# Each setting's key under `general.sampling`, and a value of the type that llama.cpp writes.
_KEYS: dict[str, tuple[str, Stored]] = {
    "sequence": ("sequence", ""),
    "temperature": ("temp", _REAL),
    "repetition_penalty": ("penalty_repeat", _REAL),  # transformers' name for it
    **{name: (name, _WHOLE) for name in ("top_k", "penalty_last_n", "mirostat")},
    **{name: (name, _REAL) for name in ("top_p", "min_p", "xtc_probability", "xtc_threshold")},
    **{name: (name, _REAL) for name in ("penalty_repeat", "mirostat_tau", "mirostat_eta")},
}
# Settings that change what is generated and are not carried over, with the value that is "off".
_OTHERS: dict[str, Any] = {
    "do_sample": True, "num_beams": 1, "typical_p": 1, "top_h": None, "epsilon_cutoff": 0,
    "eta_cutoff": 0, "penalty_alpha": 0, "guidance_scale": 1, "presence_penalty": 0,
    "frequency_penalty": 0, "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0,
    "max_new_tokens": None, "stop_strings": [], "suppress_tokens": [], "begin_suppress_tokens": [],
    "bad_words_ids": [], "sequence_bias": [], "forced_bos_token_id": None,
    "forced_eos_token_id": None, "exponential_decay_length_penalty": None,
}  # fmt: skip


def sampling_metadata(settings: Mapping[str, Any]) -> tuple[dict[str, Stored], tuple[str, ...]]:
    """The keys, and the names of the settings that they leave out."""
    metadata = {}
    left_out = [name for name, off in _OTHERS.items() if settings.get(name) not in (None, off)]
    for name, (key, usual) in _KEYS.items():
        if settings.get(name) is not None:
            try:
                metadata[f"general.sampling.{key}"] = replacement(key, usual, settings[name])
            except InputError:
                left_out.append(name)
    return metadata, tuple(
        f"The setting {name}={settings[name]!r:.40} in generation_config.json" for name in left_out
    )
