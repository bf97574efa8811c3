"""Plans: files that give each matrix a format, for users to keep and edit."""

from collections.abc import Mapping
from difflib import get_close_matches

from q7x2.errors import ArgumentError, Error, SourceError, UnsupportedError
from q7x2.io.atomic import atomic_write
from q7x2.io.paths import StrPath, expand_home
from q7x2.io.tensor import FLOAT_FORMATS, Tensor
from q7x2.io.text import json_bytes, read_json
from q7x2.models.recipes import is_quantizable, writing_order
from q7x2.quants.formats import GGUF_FORMATS
from q7x2.quants.formats.table import byte_count

PLAN_VERSION = 1


def matrices(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of the tensors that a plan covers, in writing order."""
    return [name for name in writing_order(tensors) if is_quantizable(name, tensors[name].shape)]


def write_plan(path: StrPath, tensors: Mapping[str, Tensor], *, overwrite: bool) -> None:
    """Save the matrices' formats.

    A file that holds this plan already needs no `overwrite`, so a stopped run can be repeated.
    """
    formats = {name: tensors[name].format for name in matrices(tensors)}
    data = json_bytes({"format_version": PLAN_VERSION, "formats": formats})
    existing = expand_home(path)
    if not existing.is_file() or existing.read_bytes() != data:
        with atomic_write(path, overwrite=overwrite) as stream:
            stream.write(data)


def read_plan(path: StrPath, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """The format that a plan gives each matrix. It must name all of them, and nothing else."""
    plan = read_json(path)
    formats, version = plan.get("formats"), plan.get("format_version")
    if not isinstance(formats, dict):
        raise SourceError(f"{path} is not a plan. Make one with --save-plan.")
    if not isinstance(version, int):
        raise SourceError(
            f'{path} needs "format_version": {PLAN_VERSION}, a whole number, not {version!r:.40}.'
        )
    if version != PLAN_VERSION:
        raise UnsupportedError(f"{path} is a plan of version {version}. Upgrade q7x2 to read it.")
    names = matrices(tensors)
    formats = {name.strip(): format for name, format in formats.items()}
    if unknown := formats.keys() - set(names):
        name = min(unknown)
        nearest = get_close_matches(name, names, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise SourceError(f"{path} names {name!r:.100}, which is no matrix of this model.{hint}")
    try:
        return {name: checked_format(name, tensors[name], formats.get(name)) for name in names}
    except Error as error:
        raise SourceError(f"{path}: {error}") from None


def checked_format(name: str, tensor: Tensor, format: object) -> str:
    """A format as a user wrote it, in its proper spelling, if the tensor `name` can have it."""
    quantized = [key for key, declared in GGUF_FORMATS.items() if declared.block_size > 1]
    known = [*quantized, *FLOAT_FORMATS]
    if (spelled := str(format).strip().upper()) not in known:
        raise ArgumentError(f"Tensor {name!r} needs one of {', '.join(known)}, not {format!r:.40}.")
    byte_count(name, spelled, tensor.shape)  # raises if the rows are no multiple of the block
    return spelled
