"""Opening an adapter of either kind, and finding the model that it belongs to."""

import os
from collections.abc import Callable
from functools import partial

from q7x2.errors import ArgumentError, SourceError, naming_place
from q7x2.io.checkpoint import Checkpoint
from q7x2.io.container import Container
from q7x2.io.paths import StrPath, expand_home
from q7x2.io.schemes.module import Unreadable
from q7x2.io.sources import (
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    hub_id_of,
    is_peft,
    open_container,
    open_headers,
)
from q7x2.io.tensor import Tensor
from q7x2.lora.adapter import Adapter, only_factors
from q7x2.lora.gguf_file import read_gguf_adapter
from q7x2.lora.peft import peft_adapter
from q7x2.lora.peft_folder import Peft, read_peft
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

    The base's weights are fetched only if the adapter's change depends on them.
    """
    peft = read_peft(container)
    opener = (
        open_container
        if peft.needs_weights and download
        else partial(open_headers, tokenizer=False)
    )
    if base is None:
        named = _base_of(peft)
        with naming_place(f"The base model of {peft.folder} (name another with --base, or base=)"):
            stored = opener(named)
    else:
        stored = opener(base)
    bindings = bind_base(stored)
    adapter = peft_adapter(peft, bindings, bool(stored.remote_bytes))
    return only_factors(adapter, bindings), bindings, stored


def bind_base(stored: Container) -> Bindings[ModelSpec]:
    """An adapter's base, whose weights may be in a scheme that q7x2 cannot read, as QLoRA's are."""
    checkpoint = Checkpoint(stored)
    packed = {name: x for name, x in checkpoint.tensors.items() if isinstance(x, Unreadable)}
    checkpoint.tensors |= {n: _AnyShape("F32", (), x.read, x.sources) for n, x in packed.items()}
    bindings = bind(checkpoint)
    # The scheme's other tensors have no place in the model.
    return bindings if packed and not bindings.missing else bindings.complete()


class _AnyShape(Tensor):
    """A weight that has whichever shape the model's settings give it."""

    def reshaped(self, shape: tuple[int, ...]) -> Tensor:
        return Tensor(self.format, shape, self.read, self.sources)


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
