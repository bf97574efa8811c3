"""The arguments of `convert` as one value, checked before the model is opened.

Sizes in bytes, as people write them.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path

from q7x2.arguments import as_list, checked_count
from q7x2.calibration.imatrix import Imatrix
from q7x2.calibration.self_text import SELF
from q7x2.conversion.overrides import Overrides, Value, parse_overrides
from q7x2.errors import ArgumentError, SourceError
from q7x2.io.paths import StrPath, expand_home, failed_download, reading
from q7x2.io.text import read_json, read_text
from q7x2.models.recipes import Recipe, get_recipe
from q7x2.tokenizer.vocabulary import TEMPLATE_KEY

DEFAULT_RECIPE = "Q4_K_M"
MIN_CHUNKS = 2  # one to learn from, and one to hold out

TensorTypes = Mapping[str, str] | Iterable[str | tuple[str, str]]


@dataclass(frozen=True)
class FormatRequest:
    """How the formats are to be chosen: by a recipe (`quant`), for a `size`, or by a `plan`.

    The last three fields fix the formats of some tensors, whichever way the rest are chosen.
    """

    quant: str | None = None
    size: int | str | None = None
    plan: StrPath | None = None
    pure: bool = False
    tensor_types: Sequence[tuple[str, str]] = ()
    output_type: str | None = None
    embedding_type: str | None = None

    def __post_init__(self) -> None:
        if sum(way is not None for way in (self.quant, self.size, self.plan)) > 1:
            raise ArgumentError("Give only one of a recipe (quant), a size and a plan.")
        if self.recipe is None and self.pure:
            raise ArgumentError("pure applies to a recipe, not to a size or a plan.")
        if self.size is not None:
            byte_budget(self.size, weights=1)  # raises if it is not a size

    @property
    def is_default(self) -> bool:
        """Whether nothing at all is said about the formats."""
        return not any(vars(self).values())

    @property
    def recipe(self) -> Recipe | None:
        """None for a size or a plan."""
        if self.size is not None or self.plan is not None:
            return None
        return get_recipe(DEFAULT_RECIPE if self.quant is None else self.quant)


@dataclass(frozen=True)
class Sample:
    """The text that the model is run on. Without `paths`, the model writes it from `seed`."""

    paths: tuple[Path, ...]
    chunks: int | None  # None leaves it to `default_chunks`
    seed: int


@dataclass(frozen=True, kw_only=True)
class Options:
    """What `convert` is asked to do. Its docstring describes the fields."""

    path: StrPath
    formats: FormatRequest
    imatrix: Imatrix | StrPath | None = None
    save_plan: StrPath | None = None
    calibrate: StrPath | Iterable[StrPath] | None = None
    chunks: int | None = None
    seed: int = 0
    allow_requantize: bool = False
    dry_run: bool = False
    overwrite: bool = False
    split_max_tensors: int | None = None
    split_max_size: int | str | None = None
    progress: bool = False
    mmproj: StrPath | None = None
    lora: StrPath | None = None
    base: StrPath | None = None
    override_kv: Overrides = ()
    chat_template: StrPath | None = None
    rebalance: bool = False

    def __post_init__(self) -> None:
        has_size = self.formats.size is not None
        if self.calibrate is not None and self.imatrix is not None:
            raise ArgumentError("Calibrating gathers its own statistics. Leave out the imatrix.")
        if self.rebalance and self.imatrix is not None:
            raise ArgumentError(
                "An imatrix does not fit rebalanced weights, so rebalancing gathers its own "
                "statistics. Leave out the imatrix."
            )
        if self.chunks is not None and not (self.is_calibrated or has_size):
            raise ArgumentError("chunks counts calibration text, so it needs calibrate or size.")
        if has_size and self.is_split:
            raise ArgumentError("A size is for one file. Convert, then split with the recipe COPY.")
        if not isinstance(self.path, str | os.PathLike):
            raise ArgumentError(f"The output is a path, not {self.path!r:.80}.")
        if not isinstance(self.mmproj, str | os.PathLike | None):
            raise ArgumentError(
                f"mmproj is the path to write the tower to, not {self.mmproj!r:.80}."
            )
        if not isinstance(self.imatrix, Imatrix | str | os.PathLike | None):
            raise ArgumentError(f"imatrix is a q7x2.Imatrix or a path, not {self.imatrix!r:.80}.")
        for name in ("lora", "base", "chat_template"):
            if not isinstance(value := getattr(self, name), str | os.PathLike | None):
                raise ArgumentError(f"{name} is a path, not {value!r:.80}.")

    @property
    def is_split(self) -> bool:
        return self.split_max_tensors is not None or self.split_max_size is not None

    @property
    def is_calibrated(self) -> bool:
        """Whether weights are rounded with error feedback, which some options imply."""
        is_implied = self.rebalance or (self.formats.size is not None and self.imatrix is None)
        return self.calibrate is not None or is_implied

    @property
    def edits_only(self) -> bool:
        """Whether metadata is to change, and nothing is asked that would change a tensor."""
        changes_tensors = self.is_calibrated or self.imatrix is not None or self.lora is not None
        return bool(self.edits) and self.formats.is_default and not changes_tensors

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
            raise ArgumentError(f"Calibrate on {SELF!r} or on files, not both.")
        return Sample(
            paths=tuple(expand_home(text) for text in texts if text != SELF),
            chunks=None
            if self.chunks is None
            else checked_count("chunks", self.chunks, MIN_CHUNKS),
            seed=checked_count("seed", self.seed, 0),
        )

    @cached_property
    def edits(self) -> dict[str, Value]:
        """The keys that the user sets, with any chat template among them."""
        values = parse_overrides(self.override_kv)
        if self.chat_template is None:
            return values
        if TEMPLATE_KEY in values:
            raise ArgumentError(f"Give a chat template, or override {TEMPLATE_KEY}, but not both.")
        return values | {TEMPLATE_KEY: _read_template(self.chat_template)}

    def input_files(self) -> list[StrPath]:
        """The files that the conversion reads, besides the model's and the adapter's."""
        others = [self.imatrix_path, self.formats.plan, self.chat_template]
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


def _read_template(path: StrPath) -> str:
    """The Jinja in a file, or under `chat_template` in a JSON file such as a tokenizer's config."""
    is_json = Path(path).suffix.lower() == ".json"
    text = read_json(path).get("chat_template") if is_json else read_text(path)
    if not isinstance(text, str):
        raise SourceError(f"{path} has no chat_template that is one string. Give a Jinja file.")
    if problem := failed_download(text.strip().encode(errors="replace")):
        raise SourceError(f"The chat template {path} {problem}")
    return text


def type_patterns(tensor_types: TensorTypes) -> list[tuple[str, str]]:
    """Pairs of a regex and a format, from a mapping, pairs, or llama-quantize's `REGEX=FORMAT`."""
    entries = tensor_types.items() if isinstance(tensor_types, Mapping) else as_list(tensor_types)
    patterns = []
    for entry in entries:
        match entry.rsplit("=", 1) if isinstance(entry, str) else entry:
            case [str(pattern), str(format)] if pattern.strip():
                patterns.append((pattern.strip(), format.strip()))
            case _:
                raise ArgumentError(
                    f"{entry!r:.80} is not a tensor pattern with a format, such as attn_v=Q8_0."
                )
    return patterns


_SIZE = re.compile(
    r"(?P<number>\d{1,20}(\.\d{1,20})?)\s*((?P<prefix>[KMGT])(?P<binary>i)?)?B?",
    re.ASCII | re.IGNORECASE,
)
_BITS_PER_WEIGHT = re.compile(r"\s*(\d{1,2}(?:\.\d{1,9})?)\s*bpw\s*", re.ASCII | re.IGNORECASE)
_POWERS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


def byte_budget(size: int | str, weights: int) -> int:
    """`parse_size`, which also takes `4.5bpw`: the whole file's bits for each of the `weights`."""
    if isinstance(size, str) and (match := _BITS_PER_WEIGHT.fullmatch(size)):
        return int(Fraction(match[1]) * weights / 8)
    return parse_size(size)


def parse_size(size: int | str) -> int:
    """Bytes from `91892832`, `800MB` or `800M` (powers of 1000), or `2GiB` (powers of 1024)."""
    if not isinstance(size, str):
        return checked_count("A size in bytes", size)
    match = _SIZE.fullmatch(size.strip())
    # "1.500" with no unit is more likely grouped digits than a byte and a half.
    if match and (match["prefix"] or "." not in match["number"]):
        base = 1024 if match["binary"] else 1000
        unit = base ** _POWERS[(match["prefix"] or "").upper()]
        if count := int(Fraction(match["number"]) * unit):
            return count
    raise ArgumentError(
        f"{size!r:.60} is not a size above zero. Write it as 91892832, 800MB, 1.5G or 2GiB."
    )
