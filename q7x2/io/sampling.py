"""A model's own generation settings, in generation_config.json and in `general.sampling.*`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from q7x2.errors import Notes
from q7x2.io.known_keys import GENERATION_CONFIG, ONLY_IN_SAMPLING
from q7x2.io.settings import Settings
from q7x2.io.text import optional_json

PREFIX = "general.sampling."
# Fields of generation_config.json, and their GGUF keys and types.
_KEYS = {
    "temperature": ("temp", np.float32),
    "top_k": ("top_k", np.int32),
    "top_p": ("top_p", np.float32),
    "min_p": ("min_p", np.float32),
    "repetition_penalty": ("penalty_repeat", np.float32),
    # llama.cpp's own samplers, which its converter reads from the same file.
    "penalty_last_n": ("penalty_last_n", np.int32),
    "xtc_probability": ("xtc_probability", np.float32),
    "xtc_threshold": ("xtc_threshold", np.float32),
    "mirostat": ("mirostat", np.int32),
    "mirostat_tau": ("mirostat_tau", np.float32),
    "mirostat_eta": ("mirostat_eta", np.float32),
}
_FIELDS = (*_KEYS, "max_new_tokens", "stop_strings", *GENERATION_CONFIG.refused)


def from_folder(folder: Path) -> dict[str, Any]:
    """The settings that generation_config.json states. `do_sample` becomes a temperature."""
    path = folder / "generation_config.json"
    config = {k: x for k, x in optional_json(path).items() if x is not None}
    if "penalty_repeat" in config:
        config["repetition_penalty"] = config["penalty_repeat"]
    if config.get("do_sample"):
        config.setdefault("temperature", 1.0)
    elif "do_sample" in config and config.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        config["temperature"] = 0.0
    neutral = GENERATION_CONFIG.refused
    return {k: config[k] for k in _FIELDS if k in config and config[k] not in neutral.get(k, ())}


def from_gguf(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The same from a GGUF's keys, under the names of generation_config.json."""
    names = {field: key for field, (key, _) in _KEYS.items()} | {"sequence": "sequence"}
    found = {field: keys[PREFIX + key] for field, key in names.items() if PREFIX + key in keys}
    return {field: _plain(value) for field, value in found.items()}


def _plain(value: Any) -> Any:
    """A float32's shortest decimal is the number that was stated."""
    is_float = isinstance(value, float | np.floating)
    return float(str(np.float32(value))) if is_float else np.asarray(value).tolist()


def to_gguf(folder: Path, notes: Notes) -> dict[str, Any]:
    """A folder's settings as a GGUF's keys."""
    config = from_folder(folder)
    if lost := [field for field in config if field not in (*_KEYS, "sequence", "max_new_tokens")]:
        notes.append(f"GGUF has no key for {', '.join(lost)} in {folder}/generation_config.json.")
    keys: dict[str, Any] = {
        PREFIX + key: kind(config[field])
        for field, (key, kind) in _KEYS.items()
        if type(config.get(field)) in (int, float) and -1 <= config[field] < 2**31
    }
    if isinstance(order := config.get("sequence"), str):
        keys[PREFIX + "sequence"] = order
    return keys


def with_defaults(own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments of `stream`: those that are `given`, and otherwise the model's `own`.

    Raises:
        UnsupportedError: If a setting that q7x2 lacks would change the reply.
    """
    stated = Settings(own, "The model's generation config")
    readers: dict[str, Callable[[str], Any]] = {
        "max_new_tokens": stated.count,
        "top_k": lambda key: max(stated.count(key, least=-1), 0),
        "stop_strings": own.get,
    }
    for name in ("temperature", "top_p", "min_p", "repetition_penalty"):
        readers[name] = lambda key: stated.number(key, positive=False)
    found = {name: read(name) for name, read in readers.items() if name in own.keys() - given}
    found |= given
    idle = [] if found.get("temperature") else list(ONLY_IN_SAMPLING)
    idle += ["penalty_last_n"] * (found.get("repetition_penalty", 1) == 1)
    remedy = "To go on without the model's settings, pass --no-model-defaults"
    active = stated.changed(dict.fromkeys(idle))
    GENERATION_CONFIG.check(active, f"{remedy} (model_defaults=False in Python).")
    return found
