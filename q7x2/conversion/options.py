"""The arguments of `convert` as one checked value, for Python, the command line and job files."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from jax.sharding import AxisType, Mesh

from q7x2.arguments import as_list, checked_count
from q7x2.calibration.imatrix import Imatrix
from q7x2.calibration.self_text import SELF
from q7x2.conversion.metadata import Value, parse_overrides
from q7x2.conversion.sizes import byte_budget, parse_size
from q7x2.errors import ArgumentError, SourceError
from q7x2.io.paths import StrPath, expand_home, failed_download, reading
from q7x2.io.text import read_json, read_text
from q7x2.models.recipes import Recipe, format_name, get_recipe, name_pattern
from q7x2.models.weights.sharding import DATA, checked_mesh
from q7x2.source import Source
from q7x2.tokenizer.vocabulary import TEMPLATE_KEY

DEFAULT_RECIPE = "Q4_K_M"
MIN_CHUNKS = 2  # one to learn from, and one to hold out

TensorTypes = Mapping[str, str] | Iterable[str | tuple[str, str]]


@dataclass(frozen=True)
class Sample:
    """The text that the model is run on. Without `paths`, the model writes it from `seed`."""

    paths: tuple[Path, ...]
    chunks: int | None  # None leaves it to `default_chunks`
    seed: int


def _type_patterns(tensor_types: TensorTypes) -> list[tuple[str, str]]:
    """Pairs of a regex and a format, from a mapping, pairs, or llama-quantize's `REGEX=FORMAT`."""
    entries = tensor_types.items() if isinstance(tensor_types, Mapping) else as_list(tensor_types)
    patterns = []
    for entry in entries:
        match entry.rsplit("=", 1) if isinstance(entry, str) else entry:
            case [str(pattern), str(format)] if pattern.strip():
                patterns.append(
                    (name_pattern(pattern.strip()).pattern, format_name(format.strip()))
                )
            case _:
                raise ArgumentError(
                    f"{entry!r:.80} is not a tensor pattern with a format, such as attn_v=Q8_0."
                )
    return patterns


def _size(size: int | str) -> str:
    byte_budget(size, weights=1)  # raises if it is not a size
    return "".join(str(size).split())


def _option(default: Any = None, check: Callable[[Any], Any] | None = None) -> Any:
    """An option that a job file may set too. `check` gives a value its one spelling, or raises."""
    return field(default=default, metadata={"check": check})


@dataclass(frozen=True, kw_only=True)
class Options:
    """What `convert` is asked to do. Its docstring describes the fields."""

    source: StrPath | Source
    path: StrPath | None = None
    quant: str | None = _option(check=lambda name: get_recipe(name).name)
    size: str | None = _option(check=_size)
    plan: StrPath | None = _option()
    pure: bool = _option(False)
    tensor_types: Sequence[tuple[str, str]] = _option((), _type_patterns)
    output_type: str | None = _option(check=format_name)
    embedding_type: str | None = _option(check=format_name)
    allow_requantize: bool = _option(False)
    q7x2_only: bool = _option(False)
    split_max_tensors: int | None = _option()
    split_max_size: int | None = _option(check=parse_size)
    calibrate: StrPath | Iterable[StrPath] | None = _option()
    text_only: bool = _option(False)
    rebalance: bool = _option(False)
    seed: int = _option(0)
    mmproj: StrPath | None = _option()
    override_kv: Mapping[str, Value] = _option((), parse_overrides)
    chat_template: StrPath | None = _option()
    imatrix: Imatrix | StrPath | None = None
    chunks: int | None = None
    lora: StrPath | None = None
    base: StrPath | None = None
    save_plan: StrPath | None = None
    mesh: Mesh | None = None
    dry_run: bool = False
    overwrite: bool = False
    progress: bool = False

    def __post_init__(self) -> None:
        if self.path is None and not self.dry_run:
            raise ArgumentError("Give the path of the file to write. Only a dry run needs none.")
        if sum(way is not None for way in (self.quant, self.size, self.plan)) > 1:
            raise ArgumentError("Give only one of a recipe (quant), a size and a plan.")
        for name, check in JOB_OPTIONS.items():
            if check and (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(value))
        if self.recipe is None and self.pure:
            raise ArgumentError("pure applies to a recipe, not to a size or a plan.")
        if self.calibrate is not None and self.imatrix is not None:
            raise ArgumentError("Calibrating gathers its own statistics. Leave out the imatrix.")
        if self.rebalance and self.imatrix is not None:
            raise ArgumentError(
                "An imatrix does not fit rebalanced weights, so rebalancing gathers its own "
                "statistics. Leave out the imatrix."
            )
        if self.chunks is not None and not (self.is_calibrated or self.size):
            raise ArgumentError("chunks counts calibration text, so it needs calibrate or size.")
        if self.text_only and not self.sample.paths:
            raise ArgumentError(
                "text_only applies to calibrating on files. Give one, or leave it out."
            )
        if (mesh := checked_mesh(self.mesh)) and len(mesh.local_devices) < mesh.size:
            raise ArgumentError("Calibration runs on the devices of one host. Give a smaller mesh.")
        if self.size and self.is_split:
            raise ArgumentError("A size is for one file. Convert, then split with the recipe COPY.")
        if not isinstance(self.imatrix, Imatrix | str | os.PathLike | None):
            raise ArgumentError(f"imatrix is a q7x2.Imatrix or a path, not {self.imatrix!r:.80}.")
        for name in ("path", "mmproj", "lora", "base", "chat_template"):
            if not isinstance(value := getattr(self, name), str | os.PathLike | None):
                what = "The output" if name == "path" else name
                raise ArgumentError(f"{what} is a path, not {value!r:.80}.")

    @property
    def output(self) -> StrPath:
        """`path`, or a dry run's stand-in for it. Measuring for a plan saves progress beside it."""
        return f"{self.save_plan or 'model'}.gguf" if self.path is None else self.path

    @property
    def recipe(self) -> Recipe | None:
        """None for a size or a plan."""
        return None if self.size or self.plan else get_recipe(self.quant or DEFAULT_RECIPE)

    @property
    def has_pins(self) -> bool:
        """Whether some tensors' formats are fixed, whichever way the rest are chosen."""
        return bool(self.tensor_types or self.output_type or self.embedding_type)

    @property
    def shapes_tensors(self) -> bool:
        """Whether anything but a recipe is asked that would change a tensor."""
        has_formats = any((self.size, self.plan, self.pure, self.has_pins))
        return has_formats or self.is_calibrated or bool(self.lora) or self.imatrix is not None

    @property
    def is_split(self) -> bool:
        return self.split_max_tensors is not None or self.split_max_size is not None

    @property
    def is_calibrated(self) -> bool:
        """Whether weights are rounded with error feedback, which some options imply."""
        is_implied = self.rebalance or (self.size is not None and self.imatrix is None)
        return self.calibrate is not None or is_implied

    @property
    def edits_only(self) -> bool:
        """Whether metadata is to change, and no tensor."""
        return bool(self.override_kv or self.chat_template) and not (
            self.quant or self.shapes_tensors
        )

    @property
    def devices(self) -> Mesh | None:
        """All the devices of `mesh` along `data`. One layer fits a device, so none is split."""
        return self.mesh and Mesh(self.mesh.devices.ravel(), (DATA,), (AxisType.Auto,))

    @property
    def imatrix_path(self) -> Path | None:
        return expand_home(self.imatrix) if isinstance(self.imatrix, str | os.PathLike) else None

    @cached_property
    def sample(self) -> Sample:
        """The text for calibrating, and for measuring what each format would cost."""
        given = SELF if self.calibrate is None else self.calibrate
        texts = as_list(given)
        if not texts or not all(isinstance(text, str | os.PathLike) for text in texts):
            raise ArgumentError(f"calibrate is {SELF!r} or paths of text, not {given!r:.80}.")
        if SELF in texts and len(texts) > 1:
            raise ArgumentError(
                f"Give {SELF!r} or files, not both. The model adds its own text to files unasked."
            )
        chunks = None if self.chunks is None else checked_count("chunks", self.chunks, MIN_CHUNKS)
        return Sample(
            paths=tuple(expand_home(text) for text in texts if text != SELF),
            chunks=chunks,
            seed=checked_count("seed", self.seed, 0),
        )

    @cached_property
    def edits(self) -> dict[str, Value]:
        """The keys that the user sets, with any chat template among them."""
        values = dict(self.override_kv)
        if self.chat_template is None:
            return values
        if TEMPLATE_KEY in values:
            raise ArgumentError(f"Give a chat template, or override {TEMPLATE_KEY}, but not both.")
        return values | {TEMPLATE_KEY: _read_template(self.chat_template)}

    def input_files(self) -> list[StrPath]:
        """The files that the conversion reads, besides the model's and the adapter's."""
        others = [self.imatrix_path, self.plan, self.chat_template]
        return [*self.sample.paths, *filter(None, others)]

    def check_input_files(self) -> None:
        """Refuse a text that is absent, or edits that are malformed, before any download."""
        for path in self.sample.paths:
            with reading(path):
                path.stat()
        _ = self.edits

    def load_imatrix(self) -> Imatrix | None:
        if isinstance(self.imatrix, str | os.PathLike):
            return Imatrix.load(self.imatrix)
        return self.imatrix


JOB_OPTIONS = {each.name: each.metadata["check"] for each in fields(Options) if each.metadata}


def _read_template(path: StrPath) -> str:
    """The Jinja in a file, or under `chat_template` in a JSON file such as a tokenizer's config."""
    is_json = Path(path).suffix.lower() == ".json"
    text = read_json(path).get("chat_template") if is_json else read_text(path)
    if not isinstance(text, str):
        raise SourceError(f"{path} has no chat_template that is one string. Give a Jinja file.")
    if problem := failed_download(text.strip().encode(errors="replace")):
        raise SourceError(f"The chat template {path} {problem}")
    return text
