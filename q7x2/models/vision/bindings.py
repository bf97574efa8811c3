"""Matching a folder's or an mmproj's tensors to those that its tower needs, from headers alone."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from q7x2.errors import SourceError, UnsupportedError, warn
from q7x2.io.checkpoint import Checkpoint
from q7x2.io.container import Container
from q7x2.io.gguf.rebalanced import mark_of
from q7x2.io.names import split_layer
from q7x2.io.settings import Settings
from q7x2.io.sources import is_mmproj
from q7x2.io.tensor import FLOAT_FORMATS, MisshapenError, Tensor
from q7x2.io.text import read_json
from q7x2.models.families import family_of_config
from q7x2.models.vision.families import TOWER_FAMILIES
from q7x2.models.vision.spec import CHANNELS, LIMITS, TowerSpec, frame_names, stored_tensors
from q7x2.models.vision.table import PREFIX, Configs, TowerFamily

_AUDIO = re.compile(r"(mm\.)?a\.")  # some mmproj files hold an audio tower too
_WRAPPERS = re.compile(r"^((language_)?model\.)+")  # what a folder may put before a tower's names
_FAULTS_SHOWN = 3
_LARGEST = np.finfo(np.float32).max


@dataclass
class TowerBindings:
    """A source's tower.

    Attributes:
        metadata: An mmproj's keys: the file's own, or those that a folder's settings translate to.
        tensors: With the names and shapes that they have in an mmproj.
        sources: The source's names for all the tensors that belong to the tower.
        missing: The source's names for the tensors that it lacks.
        problems: A sentence for each tensor that is misshapen or unexpected.
    """

    origin: str
    metadata: dict[str, Any]
    spec: TowerSpec
    sources: set[str]
    tensors: dict[str, Tensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def check_complete(self) -> None:
        """Raise if any tensor is missing, misshapen or unexpected."""
        faults = [f"Tensor {name!r} is missing." for name in self.missing] + self.problems
        if faults:
            hidden = len(faults) - _FAULTS_SHOWN
            more = f" `q7x2 inspect` lists {hidden} more such faults." if hidden > 0 else ""
            raise SourceError(
                f"{self.origin} does not hold the vision tower that it describes. "
                f"{' '.join(faults[:_FAULTS_SHOWN])}{more}"
            )


def has_tower(container: Container) -> bool:
    """Whether the source's settings describe a vision tower, which q7x2 may or may not run."""
    if container.kind == "gguf":
        return is_mmproj(container) and f"{PREFIX}block_count" in container.metadata
    return container.metadata.get("vision_config") is not None


def bind_tower(checkpoint: Checkpoint) -> TowerBindings:
    """Wrong settings raise here, but wrong tensors only in `check_complete`."""
    container = checkpoint.container
    if not has_tower(container):
        remedy = ""
        if container.kind == "gguf" and not is_mmproj(container):
            remedy = (
                " A GGUF model keeps its tower, if it has one, in a file of its own, usually named "
                "mmproj-*.gguf. To ask about images, give that to --mmproj or to load_tower."
            )
        raise UnsupportedError(f"{container.origin} has no vision tower.{remedy}")
    return (_bind_mmproj if container.kind == "gguf" else _bind_folder)(checkpoint)


def _bind_mmproj(checkpoint: Checkpoint) -> TowerBindings:
    origin, metadata = checkpoint.origin, checkpoint.metadata
    gguf = Settings(metadata, origin, PREFIX)
    projector = gguf.text(
        "projector_type", Settings(metadata, origin).text("clip.projector_type", "")
    )
    families = {family.projector: family for family in TOWER_FAMILIES}
    if projector not in families:
        raise _unsupported(origin, projector, families)
    stored = {name: tensor for name, tensor in checkpoint.tensors.items() if not _AUDIO.match(name)}
    spec = families[projector].spec(gguf, {name: tensor.shape for name, tensor in stored.items()})
    spec = replace(spec, rebalancing=mark_of(metadata))

    bindings = TowerBindings(origin, metadata, spec, set(stored))
    sources = {name: name for name in stored_tensors(spec)}
    first_up = stored.get("v.blk.0.ffn_up.weight")
    if first_up and first_up.shape[:1] == (spec.width,) != first_up.shape[1:]:
        sources = {name: _swapped(name) for name in sources}
    _add_tensors(bindings, sources, stored)
    return bindings


def _swapped(name: str) -> str:
    """Early mmproj files call the feed-forward's first matrix `ffn_down`, and its last `ffn_up`."""
    return re.sub("ffn_(up|down)", lambda old: "ffn_up" if old[1] == "down" else "ffn_down", name)


def _bind_folder(checkpoint: Checkpoint) -> TowerBindings:
    family, configs = _read_configs(checkpoint.container)
    flags = {"clip.has_vision_encoder": True, "clip.use_gelu": True}
    names = {"general.architecture": "clip", "clip.projector_type": family.projector}
    gguf = Settings(names | flags, configs.vision.origin, PREFIX).changed(family.keys(configs))
    spec = family.spec(gguf, {})

    # The tower's tensors are those under its outermost modules, such as `model.visual`.
    roots = tuple({module.partition(".")[0] + "." for module in family.modules.values()})
    own_names = {_WRAPPERS.sub("", name): name for name in checkpoint.tensors}
    own_names = {short: name for short, name in own_names.items() if short.startswith(roots)}
    stored = {name: checkpoint.tensors[name] for name in own_names.values()}
    sources = {}
    for name in stored_tensors(spec):
        short = _folder_name(family, frame_names(spec)[0] if name in frame_names(spec) else name)
        sources[name] = own_names.get(short, f"model.{short}")

    bindings = TowerBindings(checkpoint.origin, dict(gguf.values), spec, set(stored))
    _add_tensors(bindings, sources, stored, family)
    return bindings


def _read_configs(container: Container) -> tuple[TowerFamily, Configs]:
    whole = Settings(container.metadata, f"{container.origin}/config.json")
    model_type = whole.text("model_type")
    families = {name: family for family in TOWER_FAMILIES for name in family.model_types}
    if model_type not in families:
        raise _unsupported(container.origin, model_type, families)
    family = families[model_type]
    vision = whole.section("vision_config").over(family.model_types[model_type])
    _, text = family_of_config(whole.values, whole.origin)
    return family, Configs(whole, vision, text, _read_processor(container).over(family.processor))


def _read_processor(container: Container) -> Settings:
    """The image processor's settings. transformers 5 nests them in processor_config.json."""
    assert container.folder is not None
    newer, older = (
        container.folder / f"{name}_config.json" for name in ("processor", "preprocessor")
    )
    if newer.is_file() and "image_processor" in (nested := Settings(read_json(newer), str(newer))):
        return nested.section("image_processor")
    if older.is_file():
        return Settings(read_json(older), str(older))
    warn(
        f"{container.origin} has no {older.name}, so images are prepared as they are for the "
        "published models of its family."
    )
    return Settings({}, container.origin)


def _folder_name(family: TowerFamily, name: str) -> str:
    """A folder's name, without any `model.` before it, for an mmproj's tensor."""
    layer, own_name = split_layer(name.removeprefix("v."))
    prefix, modules = "", family.modules
    if layer is not None:
        prefix, modules, name = family.layer.format(i=layer) + ".", family.layer_modules, own_name
    module, _, suffix = name.rpartition(".")
    return prefix + (modules.get(name) or f"{modules[module]}.{suffix}")


def _add_tensors(
    bindings: TowerBindings,
    sources: Mapping[str, str],
    stored: Mapping[str, Tensor],
    folder_family: TowerFamily | None = None,
) -> None:
    """Bind each tensor to the one in `stored` that `sources` names, or record why that fails."""
    spec, frames = bindings.spec, frame_names(bindings.spec)
    missing, problems = [], []
    for name, expected in stored_tensors(spec).items():
        if (tensor := stored.get(sources[name])) is None:
            missing.append(sources[name])
            continue
        try:
            if not (tensor.is_quantized or tensor.format in FLOAT_FORMATS):
                raise MisshapenError(f"Tensor {sources[name]!r} is {tensor.format}, not floats.")
            if folder_family is not None and name in frames:
                tensor = _kernel(tensor, folder_family, spec, frames.index(name))
            tensor = tensor.reshaped(expected.shape)
            bindings.tensors[name] = tensor if expected.is_matrix else _in_float32(tensor, name)
        except MisshapenError as error:
            problems.append(str(error))
    for name in sorted(stored.keys() - sources.values()):
        problems.append(f"Tensor {name!r} has no place in a {spec.projector} tower.")
    bindings.missing, bindings.problems = [*dict.fromkeys(missing)], [*dict.fromkeys(problems)]


def _kernel(source: Tensor, family: TowerFamily, spec: TowerSpec, frame: int) -> Tensor:
    """One frame's weights for a patch, as an mmproj has them: `[width, channel, row, column]`."""
    side = spec.patch_size
    sizes = {
        "frame": spec.frames,
        "width": spec.width,
        "channel": CHANNELS,
        "row": side,
        "column": side,
    }
    axes = family.kernel.axes
    shape = tuple(sizes[axis] for axis in axes)
    source = source.reshaped((shape[0], math.prod(shape[1:])) if family.kernel.is_flat else shape)
    order = [axes.index(axis) for axis in sizes if axis in axes]
    frames_first = tuple(sizes.values())

    def read() -> np.ndarray:
        return source.floats().reshape(shape).transpose(order).reshape(frames_first)[frame]

    return Tensor("F32", frames_first[1:], read, source.sources)


def _in_float32(tensor: Tensor, name: str) -> Tensor:
    """All but the matrices are float32. A limit that is infinite becomes the largest number."""

    def read() -> np.ndarray:
        values = tensor.floats().astype(np.float32)
        return values.clip(-_LARGEST, _LARGEST) if name.endswith(LIMITS) else values

    return Tensor("F32", tensor.shape, read, tensor.sources)


def _unsupported(origin: str, kind: str, known: Mapping[str, Any]) -> UnsupportedError:
    return UnsupportedError(
        f"{origin} has a vision tower of the kind {kind!r:.60}, which q7x2 cannot run. "
        f"It runs {', '.join(known)}."
    )
