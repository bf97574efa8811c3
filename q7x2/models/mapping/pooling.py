"""Translating a model's pooling between sentence-transformers' files, GGUF keys and its spec."""

from pathlib import Path
from typing import Any

from q7x2.errors import SourceError, warn
from q7x2.io.settings import Settings
from q7x2.io.text import parse_json, read_json, read_text
from q7x2.models.mapping.family import Has
from q7x2.models.spec import Pooling

LABELS = "classifier.output_labels"
TYPE, RANK = "pooling_type", 4  # llama.cpp's key, and its value for a classifier
_OWN = "q7x2.embedding."
MAX_LENGTH, _UNSUPPORTED = _OWN + "max_length", _OWN + "unsupported"
# Each mode's number in GGUF, its name in sentence-transformers, and its flag in older versions.
_MODES: dict[Any, tuple[int, str, str]] = {
    "mean": (1, "mean", "mean_tokens"),
    "first": (2, "cls", "cls_token"),
    "last": (3, "lasttoken", "lasttoken"),
}
_FLAG = "pooling_mode_"
_MODULES, _LIMITS = "modules.json", "sentence_bert_config.json"
_PROMPTS, _POOLING_FOLDER = "config_sentence_transformers.json", "1_Pooling"


def keys(folder: Path | None, gguf: Settings) -> dict[str, Any]:
    """The GGUF keys for a folder's pooling. `gguf` has those that its config.json gave.

    An encoder without sentence-transformers' files gets what that library would give it: the mean.
    """
    modules = _modules(folder)
    if "Pooling" not in modules and gguf.flag("attention.causal", True):
        return {}
    limits, prompts = _settings(folder, _LIMITS), _settings(folder, _PROMPTS)
    prompt = prompts.section("prompts").values.get(str(prompts.values.get("default_prompt_name")))
    found: dict[str, Any] = {
        MAX_LENGTH: limits.count("max_seq_length", None),
        _OWN + "lowercase": limits.flag("do_lower_case", False) or None,
        _OWN + "prompt": prompt if prompt and isinstance(prompt, str) else None,
    }
    lacking = [
        f"a {kind} module"
        for kind in modules
        if kind not in ("Transformer", "Pooling", "Normalize")
    ]
    if TYPE not in gguf:
        asked = ["mean"]
        if "Pooling" in modules:
            assert folder is not None
            path = folder / modules["Pooling"] / "config.json"
            pooling = Settings(read_json(path), str(path))
            asked = _asked_modes(pooling)
            if prompt and not pooling.flag("include_prompt", True):
                lacking.append("pooling that leaves out the prompt")
        numbers = [number for number, *names in _MODES.values() if asked[0] in names]
        if len(asked) > 1 or not numbers:
            lacking.append(f"pooling by {' and '.join(asked):.100}")
        found[TYPE] = numbers[0] if numbers else 0
        # llama.cpp scales vectors by default, so only the opposite needs a key.
        found[_OWN + "normalize"] = None if "Normalize" in modules else False
    found[_UNSUPPORTED] = ", ".join(lacking) or None
    return {gguf.full_name(key): value for key, value in found.items() if value is not None}


def has_files(folder: Path) -> bool:
    return (folder / _MODULES).is_file()


def without_keys(gguf: Settings) -> dict[str, Any]:
    """A GGUF's keys without those that `keys` gives. A classifier keeps its type."""
    stale = (_OWN,) if gguf.count(TYPE, 0, least=0) == RANK else (_OWN, gguf.full_name(TYPE))
    return {key: value for key, value in gguf.values.items() if not key.startswith(stale)}


def spec(gguf: Settings, has: Has, is_encoder: bool) -> Pooling | None:
    """A model's `Pooling`. An encoder always has one, and a decoder if it is an embedder."""
    number, unsupported = gguf.count(TYPE, 0, least=0), str(gguf.values.get(_UNSUPPORTED, ""))
    mode = next((mode for mode, (own, *_) in _MODES.items() if own == number), None)
    if not (is_encoder or mode or unsupported):
        return None
    texts: dict[str, Any] = {
        "max_length": gguf.count(MAX_LENGTH, None),
        "prompt": str(gguf.values.get(_OWN + "prompt", "")),
        "lowercase": gguf.flag(_OWN + "lowercase", False),
        "unsupported": unsupported,
    }
    if is_encoder and has("cls.output.weight"):
        labels = len(gguf.items(LABELS, [])) or 1
        return Pooling(mode="first", labels=labels, has_pooler=has("cls.weight"), **texts)
    return Pooling(mode=mode or "mean", normalize=gguf.flag(_OWN + "normalize", True), **texts)


def files(pooling: Pooling | None, width: int) -> dict[str, Any]:
    """The content of each of sentence-transformers' JSON files, by its path in a folder."""
    found: dict[str, Any] = {}
    if pooling is None:
        return found
    if pooling.unsupported:
        warn(f"The folder's pooling will lack {pooling.unsupported}.")
    if pooling.max_length or pooling.lowercase:
        found[_LIMITS] = {"max_seq_length": pooling.max_length, "do_lower_case": pooling.lowercase}
    if pooling.prompt:
        found[_PROMPTS] = {"prompts": {"default": pooling.prompt}, "default_prompt_name": "default"}
    if pooling.labels:
        return found
    paths = {"Transformer": "", "Pooling": _POOLING_FOLDER}
    paths |= {"Normalize": "2_Normalize"} if pooling.normalize else {}
    found[_MODULES] = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(paths.items())
    ]
    flags = {_FLAG + flag: mode == pooling.mode for mode, (*_, flag) in _MODES.items()}
    return found | {f"{_POOLING_FOLDER}/config.json": {"word_embedding_dimension": width} | flags}


def _modules(folder: Path | None) -> dict[str, str]:
    """The subfolder of each of sentence-transformers' modules, by the name of its class."""
    if folder is None or not (path := folder / _MODULES).is_file():
        return {}
    listed = parse_json(read_text(path), str(path), list)
    try:
        return {each["type"].rpartition(".")[2]: Path(each["path"]).name for each in listed}
    except (TypeError, KeyError, AttributeError):
        raise SourceError(
            f"{path} is not a list of modules, each with a type and a path."
        ) from None


def _settings(folder: Path | None, name: str) -> Settings:
    """The settings in a file that a folder may lack."""
    if folder is None or not (path := folder / name).is_file():
        return Settings({}, name)
    return Settings(read_json(path), str(path))


def _asked_modes(pooling: Settings) -> list[str]:
    """The modes by name. The vectors of several are joined."""
    if pooling.is_list("pooling_mode"):
        asked = list(map(str, pooling.items("pooling_mode")))
    elif "pooling_mode" in pooling:
        asked = [pooling.text("pooling_mode")]
    else:
        flags = [
            key for key in pooling.values if key.startswith(_FLAG) and pooling.flag(key, False)
        ]
        asked = [key.removeprefix(_FLAG) for key in flags]
    if not asked:
        raise pooling.error("names no pooling mode")
    return asked
