"""Tiny models with a draft layer, and its logits from transformers and from llama.cpp."""

import ctypes

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from transformers.modeling_layers import MtpModel

from tests.support.cases import GLOBAL
from tests.support.families import rewritten

_OWN = {  # GGUF's name, DeepSeek's and Qwen's, and the shape
    "nextn.eh_proj": ("eh_proj", "fc", (64, 128)),
    "nextn.enorm": ("enorm", "pre_fc_norm_embedding", 64),
    "nextn.hnorm": ("hnorm", "pre_fc_norm_hidden", 64),
    "nextn.shared_head_norm": ("shared_head.norm", "norm", 64),
    "nextn.embed_tokens": ("embed_tokens", None, (320, 64)),
    "nextn.shared_head_head": ("shared_head.head", None, (320, 64)),
}


def own_tensors(is_qwen):
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(0, 0.1, shape).astype("f4")
        if "norm" not in name
        else rng.normal(not is_qwen, 0.3, shape).astype("f4")
        for name, (_, qwen, shape) in _OWN.items()
        if qwen or not is_qwen
    }


def with_draft(folder, target, like=1, noise=0.0):
    """A copy of a two-layer model with a draft layer, which has the weights of layer `like`."""
    is_qwen = any("linear_attn" in name for name in load_file(folder / "model.safetensors"))
    old, new = f"model.layers.{like}.", "mtp.layers.0." if is_qwen else "model.layers.2."

    def add(tensors):
        draft = {name.replace(old, new): each for name, each in tensors.items() if old in name}
        rng = np.random.default_rng(1)
        draft = {name: x * rng.normal(1, noise, x.shape).astype("f4") for name, x in draft.items()}
        for name, values in own_tensors(is_qwen).items():
            module = f"mtp.{_OWN[name][1]}" if is_qwen else new + _OWN[name][0]
            draft[f"{module}.weight"] = values
        return tensors | draft

    return rewritten(folder, target, tensors=add)


def transformers_logits(folder, tokens):
    """The model's logits `[B, T, V]`, and its draft's `[B, T - 1, V]` from the second token on."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, [GLOBAL]
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"^model\.layers\.2\."]
    draft, ids = MtpModel.from_pretrained(model), torch.tensor(np.asarray(tokens))
    stored = load_file(folder / "model.safetensors")
    with torch.no_grad():
        main = model(ids, use_cache=False, output_hidden_states=True)
        # transformers takes GLM's own embedding and head to be copies of the model's.
        embedding, head = (
            torch.tensor(
                stored.get(f"model.layers.2.{name}.weight", shared.weight.detach().numpy())
            )
            for name, shared in [
                ("embed_tokens", draft.embed_tokens),
                ("shared_head.head", draft.shared_head),
            ]
        )
        positions = torch.arange(1, ids.shape[1]).expand(len(ids), -1)
        if model.config.model_type.startswith("qwen3_5"):  # which takes three axes of positions
            positions = positions[None]
        states = draft.forward_layer(
            0, main.hidden_states[-1][:, :-1], positions, None, inputs_embeds=embedding[ids[:, 1:]]
        )
        return main.logits.numpy(), (states @ head.T).numpy()


def llama_cpp_draft_logits(path, tokens):
    """For int `[1, T]`, from the states that llama.cpp itself hands to the draft."""
    api = pytest.importorskip("llama_cpp", reason="llama.cpp comes with the `peer` extra")
    loading, settings = api.llama_model_default_params(), api.llama_context_default_params()
    loading.load_mtp = True
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 128, 1, 1
    settings.type_k = settings.type_v = settings.flash_attn_type = 0  # exact attention
    model = api.llama_model_load_from_file(bytes(path), loading)
    width, size = (
        api.llama_model_n_embd(model),
        api.llama_vocab_n_tokens(api.llama_model_get_vocab(model)),
    )

    def run(kind, first, read, columns, states=None):
        settings.ctx_type = kind
        context = api.llama_init_from_model(model, settings)
        api.llama_set_embeddings_nextn(context, True, False)
        batch, ids = api.llama_batch_ext_init(context), tokens[0, first:].tolist()
        for row, token in enumerate(ids):
            assert api.llama_batch_ext_add_token(batch, 0, token) == row
            assert api.llama_batch_ext_set_pos(batch, row, (api.llama_pos * 4)(*[first + row] * 3))
            assert api.llama_batch_ext_set_output_logits(batch, row, True)
            if states is not None:
                state = states[row].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
                assert api.llama_batch_ext_set_embd_state(
                    batch, row, api.llama_embd(state, 1, width)
                )
        assert api.llama_process(context, api.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        rows = np.float32([read(context, row)[:columns] for row in range(len(ids))])
        api.llama_batch_ext_free(batch)
        api.llama_free(context)
        return rows

    states = run(api.LLAMA_CONTEXT_TYPE_DEFAULT, 0, api.llama_get_embeddings_nextn_ith, width)
    logits = run(api.LLAMA_CONTEXT_TYPE_MTP, 1, api.llama_get_logits_ith, size, states)
    api.llama_model_free(model)
    return logits[None]
