"""The layout in which mlx-lm saves a model, whether or not it is quantized."""

import re
from collections.abc import Mapping

import numpy as np

from q7x2.io.stored import Container
from q7x2.io.tensor import Tensor

# MLX stacks the experts of each projection. The standard name for that is `mlp.experts.up_proj`.
_EXPERTS = re.compile(r"\b((mlp|block_sparse_moe)\.switch_mlp|experts\.switch_glu)\.")
_HYBRID_QWEN = ("qwen3_next", "qwen3_5")


def with_standard_experts(names: Mapping[str, str]) -> dict[str, str]:
    """`names` with the keys of MLX's experts renamed, unless the new name is taken."""
    renamed = {name: _EXPERTS.sub("mlp.experts.", name) for name in names}
    return {old if new in names else new: names[old] for old, new in renamed.items()}


def with_standard_norms(tensors: dict[str, Tensor], container: Container) -> dict[str, Tensor]:
    """The norms of Qwen3-Next and Qwen3.5 as offsets from one, if MLX has added the one."""
    if not has_shifted_norms(tensors, container):
        return tensors
    return {
        name: _minus_one(tensor)
        if name.endswith("norm.weight") and ".linear_attn." not in name
        else tensor
        for name, tensor in tensors.items()
    }


def has_shifted_norms(tensors: Mapping[str, Tensor], container: Container) -> bool:
    """MLX shifts the norms when it turns the convolution from `[C, 1, K]` to `[C, K, 1]`.

    The header's `format` counts only where there is no such shape, as scripts lose or keep it.
    """
    for name, tensor in tensors.items():
        if name.endswith("linear_attn.conv1d.weight") and len(tensor.shape) == 3:
            return tensor.shape[1] > 1
    is_hybrid = str(container.metadata.get("model_type")).startswith(_HYBRID_QWEN)
    return is_hybrid and container.file_metadata.get("format") == "mlx"


def _minus_one(norm: Tensor) -> Tensor:
    return Tensor("F32", norm.shape, lambda: norm.floats().astype(np.float32) - 1, norm.sources)
