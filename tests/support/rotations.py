"""Storing a float32 GGUF's matrices rotated, with `prism.hadamard.*` keys."""

import re
from functools import reduce

import numpy as np

KEY, BLOCK, EMBEDDING = "prism.hadamard.", 32, "token_embd.weight"
H = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 5) / BLOCK**0.5
# One layer's keys stay plain, so that a fused product must be taken apart.
LISTED = re.compile(
    r"(?!blk\.1\.attn_k)(output|blk\.\d\.(attn_(q|k|v|qkv|gate|output)|ssm_out"
    r"|ffn_(gate|up|down|gate_up)(_exps|_shexp)?))\.weight"
)


def rotate(keys, arrays, has_signs=True):
    names, architecture = list(filter(LISTED.fullmatch, arrays)), keys["general.architecture"]
    widths, random = sorted({arrays[name].shape[-1] for name in names}), np.random.default_rng(0)
    signs = {width: random.choice([1, -1 if has_signs else 1], width) for width in widths}
    is_tied, is_tiled = "output.weight" not in arrays, architecture.startswith("qwen35")
    for name in [*names, EMBEDDING]:
        w = arrays[name]
        if is_tiled and "ssm_out" in name:  # 6 value heads of 16, for 2 key heads
            w = w[:, np.concatenate([16 * head + np.arange(16) for head in (0, 2, 4, 1, 3, 5)])]
        arrays[name] = ((w * signs[w.shape[-1]]).reshape(-1, BLOCK) @ H).reshape(w.shape)
        arrays[name] = arrays[name].astype(np.float32)
    own = {
        "version": np.uint32(1 + is_tied),
        "tied_output": is_tied,
        "block_size": np.uint32(BLOCK),
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit" if has_signs else "identity",
        "weight_names": names,
        "inverse_weight_names": [EMBEDDING],
        "gdn_v_grouped": is_tiled,
    }
    if has_signs:
        own["sign_widths"] = np.int32(widths)
        own["sign_values"] = np.concatenate(list(signs.values()), dtype=np.int32)
    keys |= {KEY + key: value for key, value in own.items()}
