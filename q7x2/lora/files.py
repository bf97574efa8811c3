"""Opening an adapter of either kind, and finding the model that it belongs to."""

import os
from collections.abc import Callable
from functools import partial

from q7x2.errors import ArgumentError, SourceError, naming_place
from q7x2.io.checkpoint import Checkpoint
from q7x2.io.container import Container
from q7x2.io.paths import StrPath, expand_home
from q7x2.io.sources import (
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    hub_id_of,
    is_peft,
    open_container,
    open_headers,
)
from q7x2.lora.adapter import Adapter, only_factors
from q7x2.lora.gguf_file import read_gguf_adapter
from q7x2.lora.peft import Peft, peft_adapter, read_peft
from q7x2.models.mapping.bindings import Bindings, bind
from q7x2.models.spec import ModelSpec


def open_adapter(source: StrPath, opener: Callable[[StrPath], Container]) -> Container:
    """Open a GGUF adapter, a PEFT folder or either of its two files, or a Hub id of one."""
    if isinstance(source, str | os.PathLike) and hub_id_of(source) is None:
        path = expand_home(source)
        folder = path.parent if path.name == PEFT_CONFIG else path
        if os.path.lexists(folder / PEFT_WEIGHTS):  # the folder may hold a model too
            source = folder / PEFT_WEIGHTS
    container = opener(source)
    if container.kind == "safetensors" and not is_peft(container):
        raise SourceError(
            f"{container.origin} is not a LoRA adapter. Give a GGUF adapter, or a folder with "
            f"PEFT's {PEFT_CONFIG} and {PEFT_WEIGHTS}."
        )
    return container


def read_adapter(
    container: Container, base: Callable[[], Bindings], is_base_remote: bool
) -> Adapter:
    """A GGUF adapter has GGUF's names already. A PEFT one is translated by its `base` model."""
    if container.kind == "gguf":
        return read_gguf_adapter(container)
    return peft_adapter(read_peft(container), base().complete(), is_base_remote)


def peft_factors(
    container: Container, base: StrPath | None, *, download: bool = True
) -> tuple[Adapter, Bindings[ModelSpec], Container]:
    """A PEFT adapter as factors alone, and its `base`, which by default is the one that it names.

    The base's weights are fetched only to compare whole tensors with.
    """
    peft = read_peft(container)
    opener = open_container if peft.whole and download else partial(open_headers, tokenizer=False)
    if base is None:
        named = _base_of(peft)
        with naming_place(f"The base model of {peft.folder} (name another with --base, or base=)"):
            stored = opener(named)
    else:
        stored = opener(base)
    bindings = bind(Checkpoint(stored)).complete()
    adapter = peft_adapter(peft, bindings, bool(stored.remote_bytes))
    return only_factors(adapter, bindings), bindings, stored


def _base_of(peft: Peft) -> StrPath:
    """The source that the adapter names as its base model."""
    remedy = "Give the model that it was trained on with --base (base= in Python)."
    if peft.base is None:
        raise ArgumentError(f"{peft.config.origin} does not name its base model. {remedy}")
    if hub_id_of(peft.base) is not None:
        revision = peft.config.values.get("revision")
        return f"{peft.base}@{revision}" if revision else peft.base
    if not os.path.exists(expand_home(peft.base)):  # noqa: PTH110 (Path.exists can raise)
        raise SourceError(
            f"{peft.config.origin} names the base model {peft.base!r:.200}, which is not on this "
            f"machine. {remedy}"
        )
    return peft.base
