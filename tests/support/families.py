"""A tiny model of every family, and ways to rewrite one as other people publish theirs."""

import copy
import functools
import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import q7x2
from q7x2.models.mapping.bindings import bind
from tests.support.cases import CASES, GLOBAL, LINEAR, LOCAL
from tests.support.tiny import write_tiny_model


def write_case(folder, name, **changes):
    model_type, settings = CASES[name]
    write_tiny_model(folder, **copy.deepcopy({"model_type": model_type} | settings | changes))
    return rewritten(folder, folder, tensors=_sharpened)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Gives a case's folder, which all tests share and none may change."""
    return functools.partial(_shared_folder, tmp_path_factory.getbasetemp())


@functools.cache
def _shared_folder(root, name):
    return write_case(root / "families" / name, name)


def _sharpened(tensors):
    """Slow decay, so that a recurrent state outlives a chunk; and values that gpt-oss clamps."""
    for name, values in tensors.items():
        if name.endswith("A_log"):
            tensors[name] = np.linspace(-5, 0, len(values), dtype=np.float32)
        elif name.endswith("gate_up_proj_bias"):
            values[:, ::7] *= 30
    return tensors


def rewritten(source, target, config=lambda old: old, tensors=lambda old: old, format="pt"):
    """A copy of a folder, with its config and its tensors each passed through a function."""
    if source != target:
        shutil.copytree(source, target, dirs_exist_ok=True)
    settings, weights = target / "config.json", target / "model.safetensors"
    settings.write_text(json.dumps(config(json.loads(settings.read_text()))))
    arrays = {name: np.array(old, order="C") for name, old in tensors(load_file(weights)).items()}
    save_file(arrays, weights, {"format": format})
    return target


def in_older_spelling(config):
    """config.json as transformers 4 and the first Gemma 4 releases wrote it."""
    config["torch_dtype"] = config.pop("dtype")
    if "text_config" in config:
        return config | {"text_config": in_older_spelling({"dtype": None} | config["text_config"])}
    if kinds := config.pop("layers_block_type", None):
        letters = {LINEAR: "M", GLOBAL: "*", "mlp": "-", "moe": "E"}
        pattern = "".join(map(letters.get, kinds))
        return config | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(kinds)}
    if "per_layer_config" in config:
        wide = [*config.pop("per_layer_config").values()][-1]
        return config | {
            "global_head_dim": wide["head_dim"],
            "num_global_key_value_heads": wide.get("num_key_value_heads"),
        }
    if "rope_parameters" not in config:
        return config
    if config["model_type"] == "deepseek_v4":
        blocks = config.pop("compress_rates")
        config["compress_ratios"] = [blocks.get(kind, 0) for kind in config.pop("layer_types")]
        config["num_hash_layers"] = config.pop("mlp_layer_types").count("hash_moe")
        del config["partial_rotary_factor"]
        return config | {"rope_scaling": config.pop("rope_parameters")["compress"]}
    rope = config.pop("rope_parameters")
    kinds = config.pop("layer_types", None)
    if config["model_type"] == "granitemoehybrid":
        config["layer_types"] = ["mamba" if k in ("mamba", LINEAR) else "attention" for k in kinds]
    elif config["model_type"] == "lfm2":
        config["full_attn_idxs"] = [number for number, kind in enumerate(kinds) if kind == GLOBAL]
        config["block_ff_dim"] = config.pop("intermediate_size")
    if GLOBAL in rope:
        config["rope_local_base_freq"], rope = rope[LOCAL]["rope_theta"], rope[GLOBAL]
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if "num_local_experts" in config and config["model_type"].startswith("qwen"):
        config["num_experts"] = config.pop("num_local_experts")
    rope["type"] = rope.pop("rope_type")
    return config | {"rope_scaling": None if rope == {"type": "default"} else rope}


def nested(tensors, prefix="model.language_model."):
    return {re.sub(r"^model\.", prefix, name): values for name, values in tensors.items()}


def bound(source):
    bindings = bind(q7x2.open_checkpoint(source))
    bindings.complete()
    return bindings


def assert_same_model(source, original):
    found, expected = bound(source), bound(original)
    assert found.spec == expected.spec
    assert found.tensors.keys() == expected.tensors.keys()
    for name, tensor in expected.tensors.items():
        np.testing.assert_array_equal(found.tensors[name].floats(), tensor.floats(), name)
