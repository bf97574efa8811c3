"""Which of the files in a folder or a Hub repository hold a model's weights."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath, PureWindowsPath

from q7x2.errors import SourceError, UnsupportedError
from q7x2.io.gguf.layout import SHARD_NAME
from q7x2.io.paths import reading
from q7x2.io.terminal import printable
from q7x2.io.text import parse_json, read_json, read_text

INDEX = "model.safetensors.index.json"
MODULES = "modules.json"  # sentence-transformers' list

_SINGLE = "model.safetensors"
_NUMBERED = re.compile(r"(.*-)([0-9]{1,6})(-of-([0-9]{1,6})\.safetensors)")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_DRAFTS = "(mtp|eagle3|dflash|dspark)"  # kinds of small models for speculative decoding
# GGUF files that are published beside models: vision projectors, importance matrices and drafts.
_COMPANIONS = re.compile(rf"mmproj|(^|[-_.])imatrix\.gguf$|^imatrix|^{_DRAFTS}-", re.IGNORECASE)
# Elsewhere in a path, such a word may also mark a whole model that has its draft layers inside.
_MAYBE_DRAFT = re.compile(rf"(?<![a-z0-9]){_DRAFTS}(?![a-z0-9])", re.IGNORECASE)
# A file that was cut by bytes, to get past a limit on uploads.
_PART = re.compile(r"(?P<whole>.*\.gguf)(\.part\d+(of\d+)?|-split-[a-z]+)", re.IGNORECASE)


def file_names(folder: Path) -> list[str]:
    with reading(folder):
        return sorted(path.name for path in folder.iterdir())


def listed_modules(folder: Path) -> list[tuple[str, str]]:
    """The class and the subfolder of each of sentence-transformers' modules, in order."""
    if not os.path.isfile(path := folder / MODULES):  # noqa: PTH113 (it never raises)
        return []
    listed = parse_json(read_text(path), str(path), list)
    try:
        return [(each["type"].strip(), Path(each["path"]).name) for each in listed]
    except (TypeError, KeyError, AttributeError):
        raise SourceError(
            f"{path} is not a list of modules, each with a type and a path."
        ) from None


def body_folder(folder: Path) -> Path:
    """`folder`, or the subfolder where sentence-transformers' first versions put the model."""
    first = next((name for _, name in listed_modules(folder)), "")
    return folder / first if first.startswith("0_") and (folder / first).is_dir() else folder


def safetensors_files(names: Collection[str]) -> list[str]:
    """The files that hold the model when no index says so."""
    if _SINGLE in names:
        return [_SINGLE]
    found = [name for name in _with_suffix(names, ".safetensors") if "/" not in name]
    # Mistral ships every weight twice: once more under its own names, in consolidated files.
    return [name for name in found if not name.startswith("consolidated")] or found


def safetensors_weights(
    folder: Path, names: Collection[str], origin: str
) -> tuple[list[str], dict[str, str]]:
    """The weight files among `names`, and the index's map of tensor to file, if it applies.

    Only the index is read from `folder`. `origin` names the model in errors.
    """
    files = safetensors_files(names)
    index = _read_index(folder / INDEX) if INDEX in names else {}
    listed = sorted(set(index.values()))
    # Tools that merge or reshard a model often copy the old index along with the config.
    if files and files[0].startswith("model") and set(files).isdisjoint(listed):
        index = {}
    if index:
        files, absent = listed, [name for name in listed if name not in names]
        missing = [name for name in absent if not ("/" in name and (folder / name).is_file())]
    else:
        missing = _missing_shards(files)
    if missing:
        raise SourceError(f"{origin} lacks {_some_of(missing)}. Download the rest of the model.")
    if files:
        return files, index
    refuse_parts(names, origin)
    if pickles := _with_suffix(names, _PICKLES):
        raise UnsupportedError(
            f"{origin} has only {_some_of(pickles)}. Pickles can run code and are never loaded: "
            "use a safetensors or GGUF version of the model."
        )
    raise SourceError(f"{origin} holds no safetensors or GGUF model. Check the name.")


def has_only_gguf(names: Collection[str]) -> bool:
    return not safetensors_files(names) and bool(gguf_models(names))


def gguf_models(names: Collection[str]) -> dict[str, list[str]]:
    """The files of each GGUF model, keyed by its first file. Companion files are left out."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in _with_suffix(names, ".gguf"):
        if not _COMPANIONS.search(PurePosixPath(name).name):
            groups.setdefault(model_key(name), []).append(name)
    models = {files[0]: files for files in groups.values()}
    certain = {name: files for name, files in models.items() if not _MAYBE_DRAFT.search(name)}
    return certain or models


def refuse_parts(names: Collection[str], origin: str) -> None:
    """Raise if any of the files is only a part of a GGUF file."""
    if match := next(filter(None, map(_PART.fullmatch, sorted(names))), None):
        whole = printable(match["whole"])
        raise SourceError(
            f"{printable(match[0])} in {origin} is one part of a GGUF file that was cut up. "
            f"Put them all in one folder, and join them in order: cat {whole}?* > {whole}"
        )


def model_key(name: str) -> tuple[str, ...]:
    """A key that is equal for all shards of one GGUF model, and differs between models."""
    match = SHARD_NAME.fullmatch(name)
    return (match["stem"], match["count"]) if match else (name,)


def only_gguf_model(models: dict[str, list[str]], origin: str) -> list[str]:
    """The files of the one model in `models`. If there are several, the error lists them."""
    if len(models) > 1:
        raise SourceError(f"{origin} holds several GGUF models. {choices(models, origin)}")
    return next(iter(models.values()))


def choices(models: Collection[str], origin: str) -> str:
    if not models:
        return "It has no GGUF files at all."
    return "Name one of:" + "".join(f"\n  {origin}/{printable(name)}" for name in models)


def is_inside(name: str) -> bool:
    """Whether a relative path stays in its folder, on any system."""
    path = PureWindowsPath(name)  # splits at either slash, and knows drives
    return bool(path.parts) and not path.anchor and ".." not in path.parts and name.isprintable()


def _read_index(path: Path) -> dict[str, str]:
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise SourceError(f"{path} has no weight_map of tensors to files. Download it again.")
    for name in set(index.values()):
        if not is_inside(name):
            raise SourceError(
                f"{path} names {name!r}, which is outside its folder. "
                "Get the model from a source that you trust."
            )
    return {tensor: name.removeprefix("./") for tensor, name in index.items()}


def _missing_shards(files: list[str]) -> list[str]:
    """The first absent file of each numbered series, which may count from 0 or from 1."""
    series: dict[tuple[str, int, str, int], set[int]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, files)):
        prefix, number, suffix, count = match.groups()
        series.setdefault((prefix, len(number), suffix, int(count)), set()).add(int(number))
    missing = []
    for (prefix, width, suffix, count), numbers in series.items():
        expected = range(count) if 0 in numbers else range(1, count + 1)
        if (absent := next((n for n in expected if n not in numbers), None)) is not None:
            missing.append(f"{prefix}{absent:0{width}}{suffix}")
    return missing


def _with_suffix(names: Collection[str], suffix: str | tuple[str, ...]) -> list[str]:
    # macOS leaves a hidden "._" twin beside each file that it copies to another file system.
    visible = (name for name in names if not PurePosixPath(name).name.startswith("."))
    return sorted(name for name in visible if name.lower().endswith(suffix))


def _some_of(names: list[str]) -> str:
    """The first three names, and how many more there are."""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return printable(", ".join(names[:3])) + more
