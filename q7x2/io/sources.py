"""Opening a source (a path or a Hub id), and telling a model from the files that look like one."""

import os
import re
from pathlib import Path

from q7x2.errors import ArgumentError, SourceError, UnsupportedError
from q7x2.io import hub, model_files
from q7x2.io.container import Container, MappedFile
from q7x2.io.gguf.layout import MAGIC
from q7x2.io.gguf.reader import open_gguf
from q7x2.io.paths import StrPath, expand_home, unreadable
from q7x2.io.safetensors import open_safetensors

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json")
_PICKLE_MAGICS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_ONE_EXPERT = re.compile(r"blk\.\d+\.ffn_(gate|up|down)\.\d+\.weight")
_LORA_FACTOR = re.compile(r"\.lora_(embedding_)?[AB](\.|$)")


def open_container(source: StrPath) -> Container:
    """Open a GGUF file or shard, a safetensors file, a model's folder or a Hub id."""
    path = locate(source)
    try:
        return open_gguf(path) if is_gguf(path) else open_safetensors(path)
    except SourceError:
        model_files.refuse_parts([path.name], str(path.absolute().parent))
        raise


def open_headers(source: StrPath, *, tokenizer: bool = True) -> Container:
    """As `open_container`, but no weights are downloaded. Those on the Hub cannot be read.

    With `tokenizer=False`, the tokenizer's files and the model card stay on the Hub with them.
    If `remote_bytes` is 0, the result is just what `open_container` gives.
    """
    hub_id = hub_id_of(source)
    found = source if hub_id is None else hub.preview(hub_id, tokenizer=tokenizer)
    return found if isinstance(found, Container) else open_container(found)


def locate(source: StrPath, *, weights: bool = True) -> Path:
    """The local file or safetensors folder of a source, downloaded if it is a Hub id.

    Hub ids are `owner/name`, `owner/name/path/file.gguf` and `owner/name:Q4_K_M`, with any
    `@revision` after the name. With `weights=False`, only the config and tokenizer of a safetensors
    repository are fetched.
    """
    if not isinstance(source, str | os.PathLike) or source == "":
        raise ArgumentError(f"A source is a path or a Hub id, not {source!r:.80}.")
    if (hub_id := hub_id_of(source)) is not None:
        return hub.fetch(hub_id, weights=weights)
    path = expand_home(source)
    try:
        path.stat()
    except (OSError, ValueError) as error:
        raise SourceError(f"{unreadable(path, error)}{_hub_hint(source)}") from None
    if path.is_dir() and model_files.has_only_gguf(names := model_files.file_names(path)):
        return path / model_files.only_gguf_model(model_files.gguf_models(names), str(path))[0]
    return model_files.body_folder(path)


def is_gguf(path: Path) -> bool:
    """Whether a path from `locate` should be read as GGUF and not as safetensors."""
    if path.is_dir():
        return False
    head = MappedFile(path).head
    if head.startswith(MAGIC):
        return True
    if head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{"):  # a length, then JSON
        return False
    if head.startswith(_PICKLE_MAGICS):
        raise UnsupportedError(
            f"{path} is a PyTorch pickle or a zip archive. Pickles can run code and are never "
            "loaded: use a safetensors or GGUF version of the model."
        )
    # The content is neither. Go by the suffix, so that the error speaks of the intended format.
    return path.suffix.lower() != ".safetensors"


def hub_id_of(source: object) -> hub.HubId | None:
    """What a source names on the Hub, or None if it is a path."""
    if not isinstance(source, str):
        return None
    hub_id = hub.HubId.parse(source)
    if hub.names_the_hub(source) and not os.path.lexists(source):
        return hub_id
    if hub_id is None or hub_id.repo.lower().endswith(_FILE_SUFFIXES):
        return None
    # "models/tiny" is a path, mistyped or not, wherever there is a folder called "models".
    return None if os.path.lexists(source.partition("/")[0]) else hub_id


def _hub_hint(source: object) -> str:
    """A sentence to add to "no such file", if the user may have meant a Hub id."""
    if not isinstance(source, str):
        return ""
    if hub.HubId.parse(source):
        return f" For the Hub repository of that name, write hf://{source}."
    if "://" in source or ("/" not in source and not source.lower().endswith(_FILE_SUFFIXES)):
        return " A Hub id is owner/name, owner/name:Q4_K_M or owner/name/file.gguf."
    return ""


def is_mmproj(container: Container) -> bool:
    """Whether this is the file in which llama.cpp keeps a model's vision or audio tower."""
    return container.kind == "gguf" and container.metadata.get("general.architecture") == "clip"


def is_peft(container: Container) -> bool:
    """Whether these are the weights that PEFT saves for an adapter, without a model beside them."""
    if container.folder is None or not all(f.name.startswith("adapter") for f in container.files):
        return False
    has_factors = any(map(_LORA_FACTOR.search, container.tensors))
    return has_factors or (container.folder / PEFT_CONFIG).exists()


def check_is_model(container: Container) -> None:
    """Refuse an adapter, and a model that is stored in a way that q7x2 would misread."""
    origin, names = container.origin, container.tensors
    if container.kind == "gguf":
        if container.metadata.get("general.type") == "adapter":
            raise UnsupportedError(
                f"{origin} is a LoRA adapter, not a model. Give its base model as the source, "
                "and this file with --lora."
            )
        if is_mmproj(container):
            raise UnsupportedError(
                f"{origin} is an mmproj, which holds only a model's towers. Give the model as the "
                "source, and this file to --mmproj or to load_tower."
            )
        if any(map(_ONE_EXPERT.fullmatch, names)):
            raise UnsupportedError(
                f"{origin} has a tensor for each expert, as Mixtral's files from before April 2024 "
                "do. Use a newer GGUF of this model, or convert its safetensors."
            )
    elif is_peft(container):
        raise UnsupportedError(
            f"{origin} holds a PEFT adapter, not a model. Give its base model as the source, "
            "and this folder with --lora."
        )
