"""Writing an adapter as a PEFT folder, by undoing its model's family table."""

import re
from typing import Any

import numpy as np

from q7x2.errors import UnsupportedError
from q7x2.io.atomic import atomic_folder
from q7x2.io.container import Container, TensorInfo
from q7x2.io.hub import origin_of
from q7x2.io.names import EMBEDDING
from q7x2.io.paths import StrPath
from q7x2.io.safetensors import write_safetensors
from q7x2.io.sources import PEFT_CONFIG, PEFT_WEIGHTS
from q7x2.io.text import json_bytes
from q7x2.lora.adapter import Adapter
from q7x2.lora.peft_folder import EXPERT_PARAMETERS
from q7x2.models.mapping.bindings import Bindings
from q7x2.models.mapping.translation import candidates, layer_spec_of
from q7x2.models.spec import ModelSpec

Pair = tuple[np.ndarray, np.ndarray]
_STACKS = tuple(f".experts.{leaf}" for leaf in EXPERT_PARAMETERS)


def write_peft(
    path: StrPath, adapter: Adapter, base: Bindings[ModelSpec], stored: Container, overwrite: bool
) -> None:
    """Write the factors of an adapter that fits `base`, whose files are `stored`."""
    parts: dict[tuple[str, str], list[Pair]] = {}
    for name in adapter.factors:
        target, pair = _restored(name, adapter, base)
        kind = "parameter" if "_exps." in name or ".ffn_gate_inp." in name else "module"
        parts.setdefault((target, "embedding" if name == EMBEDDING else kind), []).append(pair)

    rank = min(change.rank for change in adapter.factors.values())
    alpha, tensors, ranks = adapter.alpha or rank, dict[str, np.ndarray](), {}
    modules, parameters = list[str](), list[str]()
    for (target, kind), pairs in parts.items():
        # Projections that transformers fuses become one, of the sum of their ranks.
        all_a, all_b = zip(*pairs, strict=True)
        a, b = np.concatenate(all_a, -2), np.concatenate(all_b, -1)
        module, own_rank = target.rpartition(".")[0], a.shape[-2]
        b = b * np.float32(own_rank / alpha)
        if a.ndim > 2:
            a, b = a.reshape(-1, a.shape[-1]), np.moveaxis(b, 0, -1).reshape(b.shape[1], -1)
        is_inner = target.endswith(".gate_up_proj") and (f"{module}.down_proj", kind) in parts
        prefix = f"base_model.model.{module}{'.base_layer' * is_inner}.lora_"
        if kind == "embedding":
            tensors |= {f"{prefix}embedding_A": b.T, f"{prefix}embedding_B": a.T}
        else:
            tensors |= {f"{prefix}A.weight": a, f"{prefix}B.weight": b}
        listed, key = (parameters, target) if kind == "parameter" else (modules, module)
        listed.append(key)
        if own_rank != rank:
            ranks[re.escape(key)] = own_rank

    on_hub = origin_of(stored.folder) if stored.folder else None  # a local path is never written
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": None if base.spec.pooling else "CAUSAL_LM",
        "base_model_name_or_path": on_hub and on_hub.repo,
        "revision": on_hub and on_hub.revision,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "rank_pattern": ranks,
        "target_modules": modules,
    }
    if parameters:  # the version says which layout stacked experts' factors have
        config |= {"target_parameters": parameters, "peft_version": "0.20.0"}
    infos = [TensorInfo(name, "F32", values.shape) for name, values in tensors.items()]
    with atomic_folder(path, overwrite=overwrite, inputs=stored.files) as folder:
        (folder / PEFT_CONFIG).write_bytes(json_bytes(config))
        with (folder / PEFT_WEIGHTS).open("wb") as stream:
            arrays = map(np.ascontiguousarray, tensors.values())
            write_safetensors(stream, infos, arrays, {"format": "pt"})


def _restored(name: str, adapter: Adapter, base: Bindings[ModelSpec]) -> tuple[str, Pair]:
    """transformers' name for a matrix, and the factors in its order, with their scale in `b`."""
    found = list(candidates(base.family.rules, name))
    if "_exps." in name:  # transformers stacks the experts, however a checkpoint stores them
        found = [each for each in found if each[1].endswith(_STACKS)]
    elif ".ffn_gate_inp." in name:  # a table lists a router's present name last
        found.reverse()
    else:
        found.sort(key=lambda each: each[1] not in base.stored.own_names)
    if not found or found[0][0].by_head or found[0][0].values:
        raise UnsupportedError(
            f"PEFT has no module that low-rank factors of {name!r} would fit. Leave it out of "
            "the adapter's targets, or merge the adapter."
        )
    (rule, source), change, layer = found[0], adapter.factors[name], layer_spec_of(base.spec, name)

    def scattered(factor: np.ndarray, select: Any) -> np.ndarray:
        if select is None:
            return factor
        whole = np.zeros((*factor.shape[:-1], select(layer).total), np.float32)
        whole[..., select(layer).index] = factor
        return whole

    a, b = change.read()
    pair = scattered(a, rule.columns), scattered(b.mT * np.float32(change.scale), rule.rows).mT
    own_names = base.stored.own_names
    if not source.startswith("model."):
        return own_names.get(source, source), pair
    # The checkpoint's prefix, such as a multimodal model's `model.language_model.`
    embedding = own_names.get("model.embed_tokens.weight", "model.embed_tokens.weight")
    return embedding.partition("embed_tokens.")[0] + source.removeprefix("model."), pair
