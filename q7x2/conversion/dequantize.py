"""Writing a model as floats, a tensor at a time: to one safetensors file, or to a folder."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from q7x2 import tokenizer
from q7x2.errors import ArgumentError, Notes, SourceError
from q7x2.io.atomic import atomic_folder, atomic_write, check_target
from q7x2.io.checkpoint import Checkpoint
from q7x2.io.container import Container, TensorInfo
from q7x2.io.gguf import rotations
from q7x2.io.names import GGML, scale_name
from q7x2.io.paths import StrPath, has_local_path
from q7x2.io.progress import progress_bar
from q7x2.io.safetensors import write_safetensors
from q7x2.io.tensor import FLOAT_FORMATS, Tensor
from q7x2.io.text import json_bytes, read_json
from q7x2.models.mapping import pooling_writer
from q7x2.models.mapping.reverse import config_of, restored
from q7x2.quants.array import PLAIN_FORMATS
from q7x2.quants.formats.table import DTYPES, SCALED_FORMATS
from q7x2.source import Source, open_source
from q7x2.tokenizer.vocabulary import EXTRA_STOPS_KEY, TEMPLATE_KEY

_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."  # followed by a tensor's name

_ROLES = {"bos": "bos", "eos": "eos", "pad": "padding"}  # their names in config.json and in GGUF
# The files that are copied as they are, when the source is a folder.
_COPIED = (
    "tokenizer*.json",
    "tokenizer.model",
    "tekken.json",
    "tiktoken.model",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "sentencepiece.bpe.model",
    "added_tokens.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)


def write_floats(
    source: StrPath, path: StrPath, dtype: str, *, overwrite: bool = False, progress: bool = False
) -> None:
    """Write a source's tensors to the safetensors file `path`, as floats of type `dtype`.

    Tensors keep their names and the order of their rows. Integer tensors keep their type too. Any
    rotation is undone.
    """
    rotations.rotations_of((opened := open_source(source)).container)  # raises before any download
    check_target(path, overwrite=overwrite, inputs=opened.files, suffix=".safetensors")
    checkpoint = (opened := opened.fetched).checkpoint
    meant = _with_scales_applied(rotations.as_meant(opened.container, checkpoint.tensors))
    tensors = {name: _in_original_shape(name, tensor, checkpoint) for name, tensor in meant.items()}
    with atomic_write(path, overwrite=overwrite, inputs=opened.files) as stream:
        write_tensors(stream, tensors, dtype, progress)
        opened.check_unchanged()


def write_tensors(
    stream: BinaryIO, tensors: Mapping[str, Tensor], dtype: str, progress: bool
) -> None:
    """Write `tensors` as safetensors with floats of type `dtype`, reading one at a time."""
    infos = [TensorInfo(name, _format_for(t, dtype), t.shape) for name, t in tensors.items()]
    total = sum(math.prod(info.shape) for info in infos)
    with progress_bar("Dequantizing", total, "weights", progress) as bar:

        def read(info: TensorInfo) -> np.ndarray:
            values = tensors[info.name].floats()
            with np.errstate(over="ignore"):
                cast = values.astype(DTYPES[info.format], copy=False)
            if info.format == "F16" and (np.isinf(cast) & np.isfinite(values)).any():
                raise ArgumentError(
                    f"Tensor {info.name!r} has values beyond float16's range. Use bfloat16."
                )
            bar.update(values.size)
            return cast

        write_safetensors(stream, infos, map(read, infos), {"format": "pt"})


def _with_scales_applied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Multiply each NVFP4 or F8_E4M3 matrix by any `.scale` tensor that GGUF keeps beside it."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        beside = scale_name(name)
        scale = tensors.get(beside)
        is_scaled = tensor.format in SCALED_FORMATS and name.endswith(".weight")
        if is_scaled and scale and scale.shape == (tensor.shape[:-2] or (1,)):
            result[name] = tensor.scaled(result.pop(beside))
    return result


def _in_original_shape(name: str, tensor: Tensor, checkpoint: Checkpoint) -> Tensor:
    """ComfyUI's files recut some weights into rows that fit a block, and keep the true shape."""
    if (shape := checkpoint.metadata.get(_ORIGINAL_SHAPE + name)) is None:
        return tensor
    is_shape = isinstance(shape, list) and all(type(n) is int and n >= 0 for n in shape)
    if not is_shape or math.prod(shape) != math.prod(tensor.shape):
        raise SourceError(
            f"In {checkpoint.origin}, the key {_ORIGINAL_SHAPE}{name} is {shape!r:.80}, which does "
            f"not fit the tensor's shape {tensor.shape}. Convert the model again."
        )
    format = "F32" if tensor.is_quantized else tensor.format
    return Tensor(format, tuple(shape), lambda: tensor.floats().reshape(shape), tensor.sources)


def _format_for(tensor: Tensor, dtype: str) -> str:
    is_float = tensor.format in (*FLOAT_FORMATS, "F64") or tensor.format.startswith("F8")
    return PLAIN_FORMATS[dtype] if tensor.is_quantized or is_float else tensor.format


def write_folder(
    source: StrPath, path: StrPath, dtype: str, *, overwrite: bool = False, progress: bool = False
) -> None:
    """Write the text model's config, tokenizer and weights to the folder `path`.

    The weights are floats of type `dtype`, with the names and row order that transformers uses.
    """
    (opened := open_source(source)).bindings.complete()  # before any download
    bindings = (opened := opened.fetched).bindings
    opened.note(*bindings.left_out())
    family, spec = bindings.family, bindings.spec
    config = config_of(family, bindings.settings, spec, bindings.tensors)
    config |= {"dtype": dtype, "torch_dtype": dtype}
    text_config = config.get("text_config", config)
    # Where the model's own config has an id, as for the end of an n-gram, that one must stay.
    text_config |= _token_ids(opened.container) | text_config
    body, weights = pooling_writer.weight_files(spec.pooling, bindings.tensors)
    weights["model.safetensors"] = restored(config, spec, body)

    with atomic_folder(path, overwrite=overwrite, inputs=opened.files) as folder:
        (folder / "config.json").write_bytes(json_bytes(config, sort_keys=True))
        _write_tokenizer(opened, folder, text_config)
        for name, value in pooling_writer.files(spec.pooling, spec.width, bindings.tensors).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(json_bytes(value))
        for name, tensors in weights.items():
            with (folder / name).open("wb") as stream:
                write_tensors(stream, tensors, dtype, progress)
        opened.check_unchanged()


def _token_ids(container: Container) -> dict[str, Any]:
    """The special tokens' ids for config.json.

    An absent id is written as null, because transformers' default may lie outside the vocabulary.
    """
    values = container.metadata
    if container.folder is None:
        found = {role: values.get(f"tokenizer.ggml.{key}_token_id") for role, key in _ROLES.items()}
        return {f"{role}_token_id": i if type(i) is int else None for role, i in found.items()}
    values = values | (values.get("text_config") or {})
    return {f"{role}_token_id": values.get(f"{role}_token_id") for role in _ROLES}


def _own_stops(source: Source) -> list[int]:
    """The tokens that a GGUF names as ending generation, or that end turns in its chat template.

    llama.cpp also stops at tokens that it only knows by name, such as `<reponame>`. Those are no
    setting of the model's.
    """
    values = source.container.metadata
    stated = [values.get(f"{GGML}{role}_token_id") for role in ("eos", "eot", "eom")]
    stated += values.get(EXTRA_STOPS_KEY, [])
    templates = "".join(str(text) for key, text in values.items() if key.startswith(TEMPLATE_KEY))
    tokens = values[GGML + "tokens"]
    return [i for i in source.stop_tokens if i in stated or tokens[i] in templates]


def _write_tokenizer(source: Source, folder: Path, config: dict[str, Any]) -> None:
    if (origin := source.container.folder) is None:
        tokenizer.write_folder(source.gguf_keys, folder, notes := Notes())
        source.note(*notes)
        ids = {key: value for key, value in config.items() if key.endswith("_token_id")}
        stops = _own_stops(source)
        ids["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
        if suppressed := tokenizer.suppressed_tokens_from_gguf(source.gguf_keys):
            ids["suppress_tokens"] = list(suppressed)
        if (own := source.sampling).get("temperature"):
            ids["do_sample"] = True
        ids |= {key: value for key, value in own.items() if key != "temperature" or value}
        (folder / "generation_config.json").write_bytes(json_bytes(ids, sort_keys=True))
        settings = read_json(path := folder / "tokenizer_config.json")
        limit = {"model_max_length": config["max_position_embeddings"]}
        path.write_bytes(json_bytes(settings | limit))
        return
    for pattern in _COPIED:
        for file in filter(Path.is_file, origin.glob(pattern)):
            target = folder / file.relative_to(origin)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
    if (path := folder / "tokenizer_config.json").exists():  # transformers notes where it loaded
        settings = read_json(path)
        places = (key for key in settings if key.endswith(("_file", "_path")))
        if local := [key for key in places if has_local_path(str(settings[key]))]:
            path.write_bytes(json_bytes({k: x for k, x in settings.items() if k not in local}))
