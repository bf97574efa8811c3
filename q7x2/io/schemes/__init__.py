"""Reading quantized safetensors: GPTQ, AWQ, MLX, FP4, FP8 and compressed-tensors.

These schemes store a weight as several tensors: its codes (the quantized values), their scales, and
perhaps zero points. Such a set is a `Module`, as in PyTorch. Each scheme has a reader that turns a
module into one `Tensor`, which stays packed and is read on demand.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from q7x2.errors import SourceError, UnsupportedError
from q7x2.io.container import Container
from q7x2.io.schemes import compressed, floats, gptq, mlx
from q7x2.io.schemes.module import Module, Unreadable
from q7x2.io.settings import Settings
from q7x2.io.tensor import Tensor
from q7x2.io.text import read_json

Reader = Callable[[Module, Settings], Tensor]

_READERS: dict[str, Reader] = {
    "awq": gptq.read_awq,
    "compressed-tensors": compressed.read,
    "fp8": floats.read_fp8,
    "gptq": gptq.read_gptq,
    "mlx": mlx.read,
    "modelopt": floats.read_modelopt,
    "mxfp4": floats.read_blocks,
}
# Older tools keep their settings beside config.json.
_SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
# The last part of the name of a tensor that holds codes, and how its type's name starts.
_CODE_NAMES = ("weight", "qweight", "weight_packed")
_CODE_TYPES = ("U8", "I8", "U16", "I16", "U32", "I32", "F8_", "F4", "F6_")


def tensors_of(container: Container) -> dict[str, Tensor]:
    """The container's tensors in file order, with each quantized module as one.

    A module that is damaged, or of an unknown kind, raises only when it is used.
    """
    packed = dict(_packed(container)) if container.kind == "safetensors" else {}
    by_codes = {tensor.sources[0]: name for name, tensor in packed.items()}
    consumed = {source for tensor in packed.values() for source in tensor.sources}
    tensors = {}
    for name, stored in container.tensors.items():
        if name in by_codes:
            tensors[by_codes[name]] = packed[by_codes[name]]
        elif name not in consumed:
            tensors[name] = Tensor.stored(stored)
    return tensors


def _packed(container: Container) -> Iterator[tuple[str, Tensor]]:
    method, config = _scheme(container)
    consumed: set[str] = set()
    for module, reader in _modules(container, method):
        if module.codes.name in consumed:
            continue
        try:
            if module.name != module.codes.name and module.name in container.tensors:
                raise module.damaged(f"is also stored as {module.name!r}")
            tensor = reader(module, config)
        except (SourceError, UnsupportedError) as error:
            tensor = Unreadable.of(module, error)
        consumed.update(tensor.sources)
        yield module.name, tensor


def _modules(container: Container, method: str | None) -> Iterator[tuple[Module, Reader]]:
    """Each tensor that may hold codes as a module, with the reader for it.

    Integer tensors with unfamiliar names come last, since they may turn out to be the zero points
    or indices of a module that was recognised. Those that are not get a reader that refuses them.
    """
    stored = container.tensors
    doubtful = []
    for name, codes in stored.items():
        stem, _, leaf = name.rpartition(".")
        prefix = f"{stem}." if stem else ""
        if name.endswith(("_blocks", ".blocks")):
            base = name.removesuffix("blocks")
            if method == "mxfp4" or (codes.format == "U8" and f"{base}scales" in stored):
                weight = f"{base[:-1].removesuffix('.weight')}.weight"
                yield Module(weight, base, codes, stored), floats.read_blocks
        elif method and len(codes.shape) > 1 and codes.format.startswith(_CODE_TYPES):
            if leaf in _CODE_NAMES:
                module = Module(f"{prefix}weight", prefix, codes, stored)
                yield module, _READERS.get(method) or partial(_refuse, method)
            elif method == "fp8" and f"{name}_scale_inv" in stored:  # stacked experts
                yield Module(name, prefix, codes, stored), floats.read_fp8
            elif method not in _READERS or not any(prefix + own in stored for own in _CODE_NAMES):
                doubtful.append(Module(f"{prefix}weight", prefix, codes, stored))
    for module in doubtful:
        if module.name not in stored and not module.leaf.endswith("bias"):
            yield module, partial(_refuse, f"{method}, in a variant that stores {module.leaf}")


def _refuse(scheme: str, module: Module, config: Settings) -> Tensor:
    raise module.unsupported(f"the scheme {scheme!r:.80}")


def _scheme(container: Container) -> tuple[str | None, Settings]:
    """The name of the quantization method, if there is one, and its settings."""
    config, folder = container.metadata, container.folder
    assert folder is not None
    origin = f"{folder / 'config.json'} (quantization)"
    if own := _section(config, "quantization"):
        return _method(own), Settings(own, origin)
    own = _section(config, "quantization_config")
    own = own or _section(_section(config, "text_config"), "quantization_config")
    for name, method in _SIDE_FILES.items():
        if (not own or _method(own) == method) and os.path.lexists(folder / name):
            side = read_json(folder / name)
            own = {"quant_method": method, **side, **_section(side, "quantization"), **own}
            return _method(own), Settings(own, f"{origin} with {name}")
    return _method(own) if own else None, Settings(own, origin)


def _method(settings: dict[str, Any]) -> str:
    """The name of the method in a quantization config. ModelOpt and MLX are known by their keys."""
    if "quant_algo" in settings:
        return "modelopt"
    unnamed = "mlx" if "bits" in settings else "unnamed"
    return str(settings.get("quant_method", unnamed)).lower().replace("_", "-")


def _section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    return section if isinstance(section := settings.get(key), dict) else {}
