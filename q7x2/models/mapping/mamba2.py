"""The keys, rules and spec of Mamba-2 layers, for the tables of the hybrids that have them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from q7x2.errors import UnsupportedError
from q7x2.io.names import in_layer
from q7x2.io.settings import Settings
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Rule
from q7x2.models.mapping.transforms import DECAY_RATE
from q7x2.models.spec import Mamba2

BIASES = ("ssm_conv1d", "ssm_dt")
# How transformers writes "no limit" on time steps.
_UNLIMITED = ([0, float("inf")], [0, {"__float__": "Infinity"}])


def rules(module: str) -> tuple[Rule, ...]:
    """The rules for the mixer that a layer calls `module`."""
    return (
        layer_rule("ssm_in.*", f"{module}.in_proj.*"),
        layer_rule("ssm_conv1d.weight", f"{module}.conv1d.weight", unit_axis=1),
        layer_rule("ssm_conv1d.bias", f"{module}.conv1d.bias"),
        layer_rule("ssm_dt.bias", f"{module}.dt_bias"),
        layer_rule("ssm_a", f"{module}.A_log", flat=True, values=DECAY_RATE),
        layer_rule("ssm_d", f"{module}.D", flat=True),
        layer_rule("ssm_norm.weight", f"{module}.norm.weight", flat=True),
        layer_rule("ssm_out.*", f"{module}.out_proj.*"),
    )


def keys(
    config: Settings, inner_width: int, heads: int, groups: int, state_size: int, conv_kernel: int
) -> dict[str, Any]:
    """The GGUF keys for mixers of these sizes."""
    if config.items("time_step_limit", _UNLIMITED[0]) not in _UNLIMITED:
        raise UnsupportedError(f"{config.origin} has a time_step_limit, which q7x2 lacks.")
    return {
        "ssm.conv_kernel": conv_kernel,
        "ssm.state_size": state_size,
        "ssm.group_count": groups,
        "ssm.inner_size": inner_width,
        "ssm.time_step_rank": heads,
    }


def zero_biases(
    config: Settings, gguf_keys: dict[str, Any], is_mamba: Sequence[bool]
) -> dict[str, np.ndarray]:
    """Zeros for convolutions that have no bias, since llama.cpp always adds one."""
    zeros = np.broadcast_to(0.0, spec(Settings(gguf_keys, config.origin)).channels)
    return {in_layer(n, "ssm_conv1d.bias"): zeros for n, flag in enumerate(is_mamba) if flag}


def spec(gguf: Settings) -> Mamba2:
    heads, groups = gguf.count("ssm.time_step_rank"), gguf.count("ssm.group_count")
    inner = gguf.count("ssm.inner_size")
    if inner % heads or heads % groups:
        raise gguf.error(f"divides a width of {inner} among {heads} Mamba heads in {groups} groups")
    return Mamba2(
        heads=heads,
        head_dim=inner // heads,
        state_size=gguf.count("ssm.state_size"),
        groups=groups,
        conv_kernel=gguf.count("ssm.conv_kernel"),
    )
