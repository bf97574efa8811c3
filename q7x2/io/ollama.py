"""The GGUF files that Ollama's own converter writes, in llama.cpp's spelling.

Ollama's engine hard-codes some settings that llama.cpp reads from keys, and has other names for
some keys and tensors. A file in llama.cpp's spelling passes through here unchanged.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from q7x2.errors import UnsupportedError
from q7x2.io.container import StoredTensor
from q7x2.io.names import GGML
from q7x2.io.settings import Settings
from q7x2.io.tensor import Tensor

Keys = dict[str, Any]
Tensors = Mapping[str, Tensor | StoredTensor]  # only their shapes are needed

_ARCHITECTURE = "general.architecture"
_HYBRID_QWEN = ("qwen3next", "qwen35", "qwen35moe")
# By architecture: how a tensor's name ends in Ollama's files, and in llama.cpp's.
_TENSOR_NAMES = {
    "gptoss": {
        ".attn_out.weight": ".attn_output.weight",
        ".attn_out.bias": ".attn_output.bias",
        ".attn_sinks": ".attn_sinks.weight",
        ".ffn_norm.weight": ".post_attention_norm.weight",
    },
    "gemma4": {".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale"},
    **{name: {".ssm_dt": ".ssm_dt.bias"} for name in _HYBRID_QWEN},
}
_LFM2_NORM = "output_norm.weight"  # llama.cpp calls this `token_embd_norm.weight`
_GEMMA3_KEYS = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
    "gemma3.rope.scaling.beta_fast": "q7x2.rope.yarn_beta_fast",
    "gemma3.rope.scaling.beta_slow": "q7x2.rope.yarn_beta_slow",
}
_GEMMA3_EPSILON = "gemma3.attention.layer_norm_rms_epsilon"
# Keys that only Ollama writes into a Gemma 3 file.
_GEMMA3_MARKS = (
    *_GEMMA3_KEYS,
    "gemma3.mm.tokens_per_image",
    GGML + "add_padding_token",
    GGML + "add_unknown_token",
)
_GEMMA3_SCALED_CONTEXT = 131072  # the sizes with this context have RoPE scaled eightfold
_GEMMA3_SCALING = {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
_GPT_OSS_FUSED = re.compile(r"(blk\.\d+\.)(attn_qkv|ffn_gate_up_exps)(\.weight|\.bias)")


def keys(metadata: Mapping[str, Any], tensors: Tensors) -> Keys:
    """A GGUF's keys as llama.cpp spells them. Those that need no change keep their type."""
    respell = _RESPELLERS.get(str(metadata.get(_ARCHITECTURE)))
    return respell(dict(metadata), tensors) if respell else dict(metadata)


def tensors(metadata: Mapping[str, Any], stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A GGUF's tensors as llama.cpp names and divides them, in their order."""
    architecture = str(metadata.get(_ARCHITECTURE))
    endings = _TENSOR_NAMES.get(architecture, {})
    result: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        parts = {name: tensor}
        for old, new in endings.items():
            if name.startswith("blk.") and name.endswith(old):
                parts = {name.removesuffix(old) + new: tensor}
        if (architecture, name) == ("lfm2", _LFM2_NORM):
            parts = {"token_embd_norm.weight": tensor}
        if architecture == "gptoss" and tensor.shape and (fused := _GPT_OSS_FUSED.fullmatch(name)):
            layer, kind, suffix = fused.groups()
            rows = _gpt_oss_rows(kind, _settings(metadata, "gptoss"))
            parts = {layer + part + suffix: _rows(tensor, rows[part], suffix) for part in rows}
        # A file with both spellings keeps both, so that the spare one is reported.
        result |= {name: tensor} if any(part in stored for part in parts) else parts
    return result


def _gemma3(keys: Keys, tensors: Tensors) -> Keys:
    has_tower = any(name.startswith(("v.", "mm.")) for name in tensors)
    if _GEMMA3_EPSILON in keys and not (has_tower or keys.keys() & _GEMMA3_MARKS):
        return keys
    keys = {_GEMMA3_KEYS.get(key, key): value for key, value in keys.items()}
    defaults: Keys = {
        _GEMMA3_EPSILON: 1e-6,
        "gemma3.rope.freq_base": 1e6,
        "gemma3.rope.freq_base_swa": 1e4,
        GGML + "add_space_prefix": False,
    }
    if _settings(keys, "gemma3").count("context_length", 1) >= _GEMMA3_SCALED_CONTEXT:
        defaults |= _GEMMA3_SCALING
    # The image token is listed, although the embedding has no row for it.
    if (embedding := tensors.get("token_embd.weight")) and embedding.shape:
        for key in (GGML + "tokens", GGML + "scores", GGML + "token_type"):
            if isinstance(keys.get(key), list | np.ndarray):
                keys[key] = keys[key][: embedding.shape[0]]
    return _with_defaults(keys, defaults)


def _gemma4(keys: Keys, tensors: Tensors) -> Keys:
    """Ollama labels Gemma 4's tokenizer `llama`, although it is a BPE with ranked merges."""
    is_mislabelled = str(keys.get(GGML + "model")) == "llama" and GGML + "merges" in keys
    return keys | {GGML + "model": "gemma4"} if is_mislabelled else keys


def _gpt_oss(keys: Keys, tensors: Tensors) -> Keys:
    keys = {re.sub(r"^gptoss\.", "gpt-oss.", key): value for key, value in keys.items()}
    defaults: Keys = {"gpt-oss.rope.scaling.type": "yarn"}
    if (down := tensors.get("blk.0.ffn_down_exps.weight")) and down.shape:
        defaults["gpt-oss.expert_feed_forward_length"] = down.shape[-1]
    if _has_no_pre_tokenizer(keys):
        keys[GGML + "pre"] = "gpt-4o"
    return _with_defaults(keys, defaults) | {_ARCHITECTURE: "gpt-oss"}


def _lfm2(keys: Keys, tensors: Tensors) -> Keys:
    """Ollama may state the feed-forward width as config.json does, before it is adjusted."""
    if _LFM2_NORM not in tensors:
        return keys
    if (down := tensors.get("blk.0.ffn_down.weight")) and down.shape:
        keys["lfm2.feed_forward_length"] = down.shape[-1]
    return keys | {GGML + "pre": "lfm2"} if _has_no_pre_tokenizer(keys) else keys


def _llama(keys: Keys, tensors: Tensors) -> Keys:
    """Early Llama 3 files do not name their pre-tokenizer."""
    tokens = keys.get(GGML + "tokens")
    if _has_no_pre_tokenizer(keys) and isinstance(tokens, list):
        is_llama3 = "<|start_header_id|>" in tokens and "<|eot_id|>" in tokens
        return keys | {GGML + "pre": "llama-bpe"} if is_llama3 else keys
    return keys


def _hybrid_qwen(keys: Keys, tensors: Tensors) -> Keys:
    """Ollama lists each layer's count of KV heads, with 0 for Gated DeltaNet layers."""
    gguf = _settings(keys, keys[_ARCHITECTURE])
    if keys[_ARCHITECTURE] != "qwen3next" and not gguf.flag("ssm.v_head_reordered", True):
        raise UnsupportedError(
            "The GGUF has ssm.v_head_reordered = false, an order of heads that q7x2 does not read. "
            "Convert the model from its folder."
        )
    changes: Keys = {}
    if gguf.is_list(key := "attention.head_count_kv"):
        heads = [gguf.at(layer).count(key, least=0) for layer in range(len(gguf.items(key)))]
        if len(attending := set(heads) - {0}) == 1 and 0 in heads:
            changes[key] = attending.pop()
            changes |= _recurrent_layers(gguf, [count == 0 for count in heads])
    if gguf.is_list(key := "rope.dimension_sections") and len(gguf.items(key)) == 3:
        changes[key] = [*gguf.items(key), 0]
    if not gguf.flag("norm_top_k_prob", True):
        changes["q7x2.expert_weights_norm"] = False
    return dict(gguf.changed(changes).values)


def _recurrent_layers(gguf: Settings, is_recurrent: list[bool]) -> Keys:
    """The key that says which layers are recurrent, unless the interval says it already."""
    interval = gguf.count("full_attention_interval", 4)
    if is_recurrent == [(layer + 1) % interval != 0 for layer in range(len(is_recurrent))]:
        return {}
    return {"attention.recurrent_layers": np.array(is_recurrent)}


_RESPELLERS: dict[str, Callable[[Keys, Tensors], Keys]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gptoss": _gpt_oss,
    "lfm2": _lfm2,
    "llama": _llama,
    **dict.fromkeys(_HYBRID_QWEN, _hybrid_qwen),
}


def _gpt_oss_rows(fused: str, gguf: Settings) -> dict[str, slice]:
    """The rows of each projection in a tensor that the first gpt-oss files keep fused."""
    if fused == "ffn_gate_up_exps":
        return {"ffn_gate_exps": slice(0, None, 2), "ffn_up_exps": slice(1, None, 2)}
    dim = gguf.count("attention.key_length")
    queries = dim * gguf.count("attention.head_count")
    keys = queries + dim * gguf.count("attention.head_count_kv")
    return {"attn_q": slice(queries), "attn_k": slice(queries, keys), "attn_v": slice(keys, None)}


def _rows(tensor: Tensor, rows: slice, suffix: str) -> Tensor:
    """Some of the outputs of a weight or a bias. A quantized weight stays packed."""
    is_matrix = suffix == ".weight" and len(tensor.shape) > 1
    index = (..., rows, slice(None)) if is_matrix else (..., rows)
    shape = np.broadcast_to(0, tensor.shape)[index].shape
    if not is_matrix:
        return Tensor("F32", shape, lambda: tensor.floats()[index].astype("f4"), tensor.sources)
    return Tensor.from_blocks(
        tensor.format, shape, lambda: np.ascontiguousarray(tensor.blocks()[index]), tensor.sources
    )


def _settings(keys: Mapping[str, Any], architecture: str) -> Settings:
    return Settings(keys, "The GGUF", f"{architecture}.")


def _has_no_pre_tokenizer(keys: Keys) -> bool:
    is_byte_level = str(keys.get(GGML + "model")) == "gpt2"
    return is_byte_level and str(keys.get(GGML + "pre", "")) in ("", "default")


def _with_defaults(keys: Keys, defaults: Keys) -> Keys:
    return keys | {key: value for key, value in defaults.items() if key not in keys}
