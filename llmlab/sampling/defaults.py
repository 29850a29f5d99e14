"""The sampler settings that a model's file asks for, under `general.sampling.*`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmlab.errors import InputError, warn
from llmlab.sampling.settings import Sampling

_SAME_NAMES = ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold", "mirostat")
_SETTING_OF_KEY = {name: name for name in (*_SAME_NAMES, "mirostat_tau", "mirostat_eta")} | {
    "sequence": "samplers",
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
}


def model_defaults(metadata: Mapping[str, Any]) -> Sampling:
    sampling = Sampling()
    for key, name in _SETTING_OF_KEY.items():
        value: Any = metadata.get(f"general.sampling.{key}")
        if value is None:
            continue
        if isinstance(value, float):
            value = float(f"{value:.6g}")  # float32 holds 0.6 as 0.60000002
        elif key == "top_k" and isinstance(value, int):
            value = max(value, 0)  # some files write -1 for off
        try:
            sampling = replace(sampling, **{name: value})
        except InputError as error:
            message = f"The file's general.sampling.{key} is ignored. {error}"
            warn(message)
    return sampling
