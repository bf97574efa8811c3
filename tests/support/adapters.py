"""PEFT adapters: made by peft, which is the oracle for their logits, or written in its layout."""

import json
import warnings

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def train_with_peft(base, folder, tokens, *, vocab_size=None, kind=None, **settings):
    """Save an adapter with random values. Returns peft's logits, once it has loaded that."""
    peft = pytest.importorskip("peft", reason="peft comes with the `oracles` extra")

    def load_base():
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        model = (kind or transformers.AutoModelForCausalLM).from_pretrained(base, **options)
        if vocab_size is not None:
            model.resize_token_embeddings(vocab_size, mean_resizing=False)
        return model

    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": PROJECTIONS} | settings)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        trained = peft.get_peft_model(load_base(), config)
        for tensor in trained.parameters():
            if tensor.requires_grad:
                tensor.add_(0.1 * torch.randn_like(tensor))
        trained.save_pretrained(folder)
        loaded = peft.PeftModel.from_pretrained(load_base(), folder)
        return loaded(torch.tensor(tokens), use_cache=False).logits.numpy()


def logits_in_peft(base, folder, tokens):
    """Fails if peft finds a tensor missing."""
    peft = pytest.importorskip("peft", reason="peft comes with the `oracles` extra")
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(base, **options)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        warnings.filterwarnings("error", ".*missing adapter keys")
        loaded = peft.PeftModel.from_pretrained(model, folder)
        return loaded(torch.tensor(tokens), use_cache=False).logits.numpy()


def write_adapter(base, folder, modules=("q_proj", "down_proj"), extra=None, **settings):
    """An adapter of rank 2 and scale 2. Returns each changed matrix's sum, by its name."""
    random, tensors, sums = np.random.default_rng(2), dict(extra or {}), {}
    for name, weight in load_file(base / "model.safetensors").items():
        if (module := name.removesuffix(".weight")).endswith(tuple(modules)):
            a = 0.1 * random.standard_normal((2, weight.shape[1]), np.float32)
            b = 0.1 * random.standard_normal((weight.shape[0], 2), np.float32)
            tensors[f"base_model.model.{module}.lora_A.weight"] = a
            tensors[f"base_model.model.{module}.lora_B.weight"] = b
            sums[name] = weight + 2 * b @ a
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": list(modules)}
    config |= {"base_model_name_or_path": str(base)} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
    return sums
