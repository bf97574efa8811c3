"""An importance matrix as a conversion uses it: checked against the model, and recorded."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from q7x2.calibration.imatrix import Imatrix
from q7x2.errors import ArgumentError, Notes
from q7x2.io.names import in_draft_layers, layer_of
from q7x2.io.tensor import Tensor
from q7x2.models.recipes import Choice, fallback, writing_order
from q7x2.quants.formats.table import BLOCKS

IMATRIX_KEYS = "quantize.imatrix."  # the prefix of the keys that record an imatrix
# What a model may lack, though it ran: a tied head, vision and audio towers, and draft layers.
_LEFT_OUT = re.compile(r"output\.weight$|(v|a|mm|mtp|nextn)\.")
DRAFT_FORMAT = "Q4_K"  # for a draft layer, where the choice would need it to be measured
_MAX_TEXT_BYTES = 127  # llama-quantize cuts these keys' text to this length


def fitted_importance(imatrix: Imatrix, tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """The importance of each tensor that has an entry. Raises unless every entry fits."""
    drafts = in_draft_layers(list(imatrix))
    found = {}
    for name in writing_order(imatrix):
        if name in tensors:
            found[name] = imatrix.importance(name, tensors[name].shape)
        elif not (name in drafts or _LEFT_OUT.match(name)):
            raise ArgumentError(
                f"The imatrix has an entry for {name!r}, but the model has no such tensor. "
                "Use an imatrix that was collected on this model."
            )
    return {name: values for name, values in found.items() if values is not None}


def sparing_drafts(
    tensors: Mapping[str, Tensor],
    choices: Mapping[str, Choice],
    importance: Mapping[str, np.ndarray] | None,
) -> dict[str, Choice]:
    """The choices, with more bits for any draft tensor that needs importance and has none."""
    result = dict(choices)
    for name in in_draft_layers(tensors) - set(importance or ()):
        if choices[name].needs_imatrix:
            format = fallback(DRAFT_FORMAT, tensors[name].shape[-1])
            result[name] = Choice(format, DRAFT_FORMAT, needs_imatrix=False, quantizable=True)
    return result


def check_importance(
    tensors: Mapping[str, Tensor],
    choices: Mapping[str, Choice],
    importance: Mapping[str, np.ndarray] | None,
    *,
    dry_run: bool = False,
) -> Notes:
    """Refuse formats that are useless without importance, and note gaps in an imatrix."""
    uncovered = {name: choice for name, choice in choices.items() if name not in (importance or {})}
    for name, choice in uncovered.items():
        if choice.needs_imatrix:
            cause = "none is given" if importance is None else "the one given has no entry for it"
            message = (
                f"Tensor {name!r} would be {choice.format}, which needs an imatrix, "
                f"and {cause}. Collect one with `q7x2 imatrix` and pass it with --imatrix "
                "(imatrix= in Python), or choose a larger recipe."
            )
            if not dry_run:
                raise ArgumentError(message)
            return [message]

    drafts = in_draft_layers(tensors)
    gaps = [
        name
        for name, choice in uncovered.items()
        if layer_of(name) is not None  # an imatrix usually covers only the layers
        and name not in drafts  # which do not run when it is collected
        and choice.format in BLOCKS
        and choice.format != tensors[name].format
    ]
    if importance is None or not gaps:
        return []
    return [
        f"The imatrix has no entry for {len(gaps)} tensors, first {gaps[0]!r}, so they are "
        "encoded without one. Check that it was collected on this model."
    ]


def imatrix_keys(imatrix: Imatrix, path: Path | None = None) -> dict[str, Any]:
    """The keys in which llama-quantize records an imatrix. Of its path, only the name is kept."""
    keys = {
        "file": _shortened(path.name) if path else None,
        "dataset": _shortened(imatrix.datasets[0]) if imatrix.datasets else None,
        "entries_count": len(imatrix),
        "chunks_count": imatrix.chunk_count or None,
    }
    return {IMATRIX_KEYS + key: value for key, value in keys.items() if value is not None}


def _shortened(text: str) -> str:
    return text.encode(errors="replace")[:_MAX_TEXT_BYTES].decode(errors="ignore")
