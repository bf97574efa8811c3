"""Tiny random models that transformers builds, and transformers as the oracle for logits."""

import re

import numpy as np
import torch
import transformers

from tests.support.cases import GLM_TOWER, SIZES
from tests.support.tokenizer import write_tiny_tokenizer


def write_tiny_model(folder, model_type, *, dtype=torch.float32, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    whole = config
    if model_type == "muse_glimmer_text":  # it has a head only beside a tower
        tower = {"num_hidden_layers": 0, "hidden_size": 32, "num_attention_heads": 1}
        sizes = {"out_hidden_size": 128, "projector_hidden_size": 32}
        whole = transformers.MuseGlimmerConfig(text_config=config, vision_config=tower, **sizes)
    if model_type == "glm5_next_text":  # so has this
        whole = transformers.Glm5NextConfig(text_config=config, vision_config=GLM_TOWER)
    model = _class_for(whole).from_config(whole, dtype=torch.float32)
    randomize(model)
    model.to(dtype).save_pretrained(folder)
    write_tiny_tokenizer(folder, config.vocab_size)
    return folder


def _class_for(config):
    if config.model_type in ("muse_glimmer", "glm5_next"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@torch.no_grad()
def randomize(model):
    """Norms, biases and the like are random too, so that a wrong use of one shows."""
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # each token's experts, which differ
            tensor.copy_(
                torch.rand(len(tensor), model.config.n_routed_experts).topk(tensor.shape[1])[1]
            )
        elif tensor.ndim > 1 and not name.endswith("bias"):
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        elif tensor.is_floating_point():
            tensor.add_(0.2 * torch.randn_like(tensor))


def reference_logits(folder, tokens):
    model = _class_for(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.tensor(np.asarray(tokens)), use_cache=False).logits.numpy()


def as_published(tensors):
    """transformers saves DeepSeek V4 under some other names than its published ones."""
    if "head.weight" not in tensors:
        return tensors
    changes = {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc": "hc_head"}
    for old, new in (changes | {r"attn\.norm": "attn.kv_norm"}).items():
        tensors = {re.sub(old, new, name): values for name, values in tensors.items()}
    return tensors
