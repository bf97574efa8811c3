"""The `prism.hadamard.*` keys, which say that some of a GGUF's matrices are stored rotated."""

import re
from collections.abc import Mapping
from typing import Any

from q7x2.errors import UnsupportedError
from q7x2.io.container import Container
from q7x2.io.names import EMBEDDING, HEAD
from q7x2.io.settings import Settings
from q7x2.io.tensor import Tensor
from q7x2.quants.hadamard import Hadamard

PREFIX = "prism.hadamard."
UNDO_FIRST = "Undo the rotation with `q7x2 dequantize --hf`, and start from that folder."

# What llama.cpp accepts, and so what has a meaning that can be checked.
_KNOWN: dict[str, tuple[Any, ...]] = {
    f"{PREFIX}version": (1, 2),
    f"{PREFIX}transform": ("normalized-sylvester-walsh-hadamard",),
    f"{PREFIX}axis": ("input-last-dimension",),
    f"{PREFIX}sign_mode": ("identity", "explicit"),
    "general.architecture": ("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next"),
}
_LISTED = {
    "weight_names": re.compile(
        r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ssm_(out|alpha|beta)"
        r"|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps))\.weight"
    ),
    "inverse_weight_names": re.compile(re.escape(EMBEDDING)),
}


def is_rotated(metadata: Mapping[str, Any]) -> bool:
    return any(key.startswith(PREFIX) for key in metadata)


def check_unrotated(container: Container, job: str) -> None:
    """Refuse a job, such as "Calibration", that does not work in the basis of the stored rows."""
    if is_rotated(container.metadata):
        raise UnsupportedError(
            f"{job} needs plain weights, but those of {container.origin} are stored rotated, as "
            f"its {PREFIX}* keys say. {UNDO_FIRST}"
        )


def as_meant(container: Container, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The file's tensors with the values that they stand for. Their stored bits stay packed."""
    rotations = rotations_of(container)
    return {name: tensor.rotated(rotations.get(name)) for name, tensor in stored.items()}


def as_stored(container: Container, new: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """New values for some of the file's tensors, as its keys say that they must be stored."""
    rotations = rotations_of(container)
    if EMBEDDING in rotations and HEAD in new and HEAD not in container.tensors:
        raise UnsupportedError(
            f"This change unties the head, which {PREFIX}tied_output in {container.origin} "
            f"forbids. {UNDO_FIRST}"
        )
    return {name: tensor.in_basis(rotations.get(name)) for name, tensor in new.items()}


def rotations_of(container: Container) -> dict[str, Hadamard]:
    """The rotation of each tensor that has one. Raises unless the keys are known and fit."""
    if not is_rotated(container.metadata):
        return {}
    whole, tensors = Settings(container.metadata, container.origin), container.tensors
    for key, known in _KNOWN.items():
        if (value := whole.values.get(key)) not in known:
            raise _unknown(whole, f"{key} = {value!r:.80}", ", ".join(map(repr, known)))
    keys = Settings(whole.values, whole.origin, PREFIX)
    names, signs, block_size = _names(keys, container), _signs(keys), keys.count("block_size")
    if block_size.bit_count() != 1:
        raise keys.error(f"has {PREFIX}block_size = {block_size}, which is no power of two")

    rotations = {}
    for name in names:
        width = tensors[name].shape[-1]
        if width % block_size:
            raise keys.error(f"has a {PREFIX}block_size that does not divide the rows of {name!r}")
        if signs is not None and width not in signs:
            raise keys.error(f"lacks {width} in {PREFIX}sign_widths, which {name!r} needs")
        is_grouped = ".ssm_out." in name and keys.flag("gdn_v_grouped", False)
        heads = _value_heads(whole, width) if is_grouped else (1, 1)
        rotations[name] = Hadamard(block_size, signs[width] if signs else "+" * width, heads)
    return rotations


def _unknown(keys: Settings, found: str, known: str) -> UnsupportedError:
    return UnsupportedError(
        f"{keys.origin} has weights that are stored rotated, as its {PREFIX}* keys say, with "
        f"{found}. q7x2 knows only {known}."
    )


def _names(keys: Settings, container: Container) -> list[str]:
    """The rotated tensors. Rotating the embedding's rows back is the same map as for a matrix."""
    names = []
    for key, pattern in _LISTED.items():
        for name in map(str, keys.items(key) if key == "weight_names" else keys.items(key, [])):
            if not pattern.fullmatch(name):
                found = f"{name!r:.200} in {PREFIX}{key}"
                raise _unknown(keys, found, "the matrices that llama.cpp rotates")
            if name not in container.tensors or len(container.tensors[name].shape) < 2:
                raise keys.error(f"has no matrix {name!r:.200}, which {PREFIX}{key} lists")
            names.append(name)
    is_tied = EMBEDDING in names and HEAD not in container.tensors
    if not is_tied == keys.flag("tied_output", False) == (keys.count("version") == 2):
        raise keys.error(
            f"must have {PREFIX}version 2 and {PREFIX}tied_output if, and only if, a rotated "
            "embedding is also its head"
        )
    return names


def _signs(keys: Settings) -> dict[int, str] | None:
    """The signs for rows of each length, or None if none is flipped."""
    if keys.text("sign_mode") == "identity":
        return None
    values, signs, start = keys.items("sign_values"), {}, 0
    widths = [keys.at(i).count("sign_widths") for i in range(len(keys.items("sign_widths")))]
    if sum(widths) != len(values) or any(value not in (1, -1) for value in values):
        raise keys.error(f"lacks a 1 or a -1 in {PREFIX}sign_values for each of its sign_widths")
    for width in widths:
        signs[width] = "".join("+" if value > 0 else "-" for value in values[start : start + width])
        start += width
    return signs


def _value_heads(whole: Settings, width: int) -> tuple[int, int]:
    """The delta rule's value heads are tiled, but `ssm_out` was rotated with them by key head."""
    keys = Settings(whole.values, whole.origin, f"{whole.text('general.architecture')}.")
    value_heads, key_heads = keys.count("ssm.time_step_rank"), keys.count("ssm.group_count")
    if value_heads % key_heads or width % value_heads:
        raise keys.error(f"has {PREFIX}gdn_v_grouped, but heads that do not divide ssm_out's rows")
    return value_heads // key_heads, key_heads
