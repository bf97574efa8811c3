"""Models with random weights, most with the shapes of published ones.

python -m benchmarks.synthetic llama-3.2-3b Q4_K_M -o llama-3.2-3b-Q4_K_M.gguf
"""

import argparse
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path

import numpy as np

from q7x2.conversion.write import write_files
from q7x2.io.container import TensorInfo
from q7x2.io.gguf.writer import _header, gguf_size, plan_shards
from q7x2.io.names import NGRAM_TABLE
from q7x2.io.settings import Settings
from q7x2.io.tensor import Slabs, Tensor
from q7x2.models.expected import expected_tensors
from q7x2.models.families import family_of_config
from q7x2.models.recipes import choose_formats
from q7x2.quants.formats.table import byte_count
from q7x2.quants.quantizers import encode


def _config(model_type, vocabulary, layers, width, hidden, heads, head_dim, **more):
    return {
        "model_type": model_type,
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": head_dim,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        **more,
    }


_GPT_OSS = {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128}
_QWEN3_235B = {
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
    "norm_topk_prob": True,
}
_GRANITE4 = {
    "layer_types": ["attention" if number % 10 == 5 else "mamba" for number in range(40)],
    "mamba_n_heads": 128,
    "mamba_d_state": 128,
    "num_local_experts": 72,
    "num_experts_per_tok": 10,
    "shared_intermediate_size": 1536,
    "tie_word_embeddings": True,
}
_DEEPSEEK_YARN = {
    "type": "yarn",
    "factor": 40,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 4096,
}
CONFIGS = {
    "170m": _config("llama", 32768, 12, 1024, 2816, 16, 64, tie_word_embeddings=True),
    "llama-3.2-3b": _config("llama", 128256, 28, 3072, 8192, 24, 128, tie_word_embeddings=True),
    "llama-3-8b": _config("llama", 128256, 32, 4096, 14336, 32, 128),
    "llama-3-70b": _config("llama", 128256, 80, 8192, 28672, 64, 128),
    "qwen3-235b": _config("qwen3_moe", 151936, 94, 4096, 12288, 64, 128, **_QWEN3_235B),
    "gpt-oss-20b": _config("gpt_oss", 201088, 24, 2880, 2880, 64, 64, **_GPT_OSS),
    "granite-4.0-h-small": _config("granitemoehybrid", 100352, 40, 4096, 768, 32, 128, **_GRANITE4),
    "deepseek-v3-11-layers": {  # the family's defaults are this model's shapes
        "model_type": "deepseek_v3",
        "num_hidden_layers": 11,  # of 61, so that it fits one H100
        "max_position_embeddings": 163840,
        "rope_scaling": _DEEPSEEK_YARN,
    },
    "deepseek-v4-flash-2-layers": {  # of 43, with both kinds of block and of router
        "model_type": "deepseek_v4",
        "num_hidden_layers": 2,
        "compress_ratios": [4, 128],
        "num_hash_layers": 1,
    },
    "qwen3.8-flash-next-4-layers": {  # of 48
        "model_type": "qwen4_exp_text",
        "num_hidden_layers": 4,
        "hidden_size": 2560,
        "num_attention_heads": 24,
        "partial_rotary_factor": 0.25,
        "linear_num_value_heads": 48,
        "output_gate_type": "sigmoid",
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
        "indexer_n_heads": 4,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "eos_token_id": 248044,
    },
}


def random_model(config, recipe, **choices):
    """GGUF metadata, the spec and lazy tensors for a config.json."""
    family, settings = family_of_config(config, "the config")
    metadata = {"general.architecture": family.architecture, **family.metadata(settings)}
    promised = [*family.promised(settings), *family.generated(settings)]
    promised += [] if config.get("tie_word_embeddings") else ["output.weight"]

    def has(name):
        return any(fnmatchcase(name, pattern) for pattern in promised)

    spec = family.spec(Settings(metadata, "", f"{family.architecture}."), has)
    wanted = {
        name: each for name, each in expected_tensors(spec).items() if each.required or has(name)
    }
    floats = {  # ssm_a is the logarithm of a decay
        name: Tensor(
            "F32",
            each.shape,
            partial(np.full, each.shape, np.float32(-1 if "ssm_a" in name else 1)),
            (name,),
        )
        for name, each in wanted.items()
    }
    chosen = choose_formats(floats, metadata, recipe, **choices)
    tensors = {
        name: random_tensor(chosen[name].format, each.shape) if each.is_matrix else floats[name]
        for name, each in wanted.items()
    }
    if spec.ngrams:
        tensors[NGRAM_TABLE] = _repeated_row(tensors[NGRAM_TABLE].format, spec.ngrams.table_shape)
    return metadata, spec, tensors


def _repeated_row(format, shape):
    """A table of any size in no memory."""
    row = random_tensor(format, (1, shape[1])).blocks()
    rows = np.broadcast_to(row, (shape[0], row.shape[1]))
    slabs = partial(np.array_split, rows, shape[0] // 65536 + 1)
    blocks = Slabs(lambda: rows, lambda: map(np.ascontiguousarray, slabs()))
    return Tensor.from_blocks(format, shape, blocks, (format,))


def write_model(path, config, recipe, tokenizer_keys, **choices):
    """Write a `random_model` as GGUF, and return its spec."""
    metadata, spec, tensors = random_model(config, recipe, **choices)
    infos = [TensorInfo(name, tensor.format, tensor.shape) for name, tensor in tensors.items()]
    shards = plan_shards(path, metadata | tokenizer_keys, infos)
    write_files(shards, tensors)
    return spec


def write_hollow_model(path, config, tokenizer_keys):
    """A BF16 model for dry runs, whose weights are a hole in the file."""
    metadata, _, tensors = random_model(config, "BF16")
    infos = [TensorInfo(name, tensor.format, tensor.shape) for name, tensor in tensors.items()]
    with path.open("wb") as stream:
        stream.write(_header(metadata | tokenizer_keys, infos))
        stream.truncate(gguf_size(metadata | tokenizer_keys, infos))


def random_tensor(format, shape):
    def read():
        pool, size = _stretches(format), byte_count("a tensor", format, shape)
        picks = np.random.default_rng(size).integers(len(pool), size=size // pool.shape[1] + 1)
        return pool[picks].ravel()[:size].reshape(*shape[:-1], -1)

    return Tensor.from_blocks(format, shape, read, (format,))


@cache
def _stretches(format):
    """Encoding billions of weights would take minutes, so tensors are drawn from these."""
    weights = np.random.default_rng(0).normal(0, 0.02, (1024, 256)).astype(np.float32)
    return encode(weights, format, np.ones(256, np.float32))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shapes", choices=CONFIGS)
    parser.add_argument("recipe")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--pure", action="store_true")
    options = parser.parse_args()
    no_tokenizer = {"tokenizer.ggml.model": "none"}
    write_model(
        options.output, CONFIGS[options.shapes], options.recipe, no_tokenizer, pure=options.pure
    )


if __name__ == "__main__":
    main()
